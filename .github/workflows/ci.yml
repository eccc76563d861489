name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    # As root on Debian, where scripts/install-tools finds gRPC for Go and C++.
    container:
      image: python:3.11-bookworm
      options: --privileged # the tests of Ray make namespaces
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  image:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      COMPOSE_FILE: docker/compose.yaml
    steps:
      - uses: actions/checkout@v4
      - name: Build the image, and wait until it is healthy
        run: docker compose up --build --detach --wait
      - name: A sidecar gets the local socket
        run: test "$(docker compose run --rm --no-TTY sidecar)" = local
      - name: It stops cleanly
        run: |
          docker compose stop
          test "$(docker inspect --format '{{.State.ExitCode}}' "$(docker compose ps --all --quiet server)")" = 0
      - name: The target onnx has ONNX Runtime
        run: |
          docker build --file docker/Dockerfile --target onnx --tag tensorsession:onnx .
          docker run --rm --read-only --entrypoint python tensorsession:onnx \
            -m tensorsession_server.models.worker --try CPUExecutionProvider
      - if: failure()
        run: docker compose logs
