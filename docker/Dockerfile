# From the repository's root: docker build -f docker/Dockerfile -t tensorsession .
# With --target onnx, the image can run ONNX models too.

FROM debian:trixie-slim AS python
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3 \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*

FROM python AS build
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3-pip \
 && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
# pip compiles the bytecode now, as a read-only root cannot cache it later.
RUN python3 -m venv --without-pip /opt/tensorsession \
 && python3 -m pip --python /opt/tensorsession/bin/python install --no-cache-dir --only-binary :all: . \
 && rm -rf /opt/tensorsession/lib/python3*/site-packages/numpy/*/tests

FROM build AS build-onnx
RUN python3 -m pip --python /opt/tensorsession/bin/python install --no-cache-dir --only-binary :all: '.[onnx]' \
 && rm -rf /opt/tensorsession/lib/python3*/site-packages/onnx/backend/test

FROM python AS runtime
LABEL org.opencontainers.image.title="tensorsession" \
      org.opencontainers.image.description="A remote tensor session server over gRPC" \
      org.opencontainers.image.licenses="Apache-2.0"
# Group 0 may write too, for platforms that pick a user id of their own.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data --shell /usr/sbin/nologin tensorsession \
 && install --directory --owner 10001 --group 0 --mode 0770 /data
# The first start makes a token in the volume, and clients must show it.
# hadolint ignore=DL3064
ENV PATH=/opt/tensorsession/bin:$PATH \
    TENSORSESSION_LISTEN=0.0.0.0:8470 \
    TENSORSESSION_DIRECT_LISTEN=8480 \
    TENSORSESSION_STATE_DIR=/data/state \
    TENSORSESSION_TOKEN_FILE=/data/token \
    TENSORSESSION_CREATE_TOKEN_FILE=1
# A number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
VOLUME /data
EXPOSE 8470 8480
HEALTHCHECK --interval=15s --timeout=10s --start-period=2m CMD ["tensorsession", "health"]
# No shell in between, so that SIGTERM reaches the server, which drains and saves its state.
ENTRYPOINT ["tensorsession"]
CMD ["serve"]

FROM runtime AS onnx
COPY --from=build-onnx /opt/tensorsession /opt/tensorsession

# The last stage is the default target.
FROM runtime
COPY --from=build /opt/tensorsession /opt/tensorsession
