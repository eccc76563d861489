# docker compose -f docker/compose.yaml up --detach --wait
# docker compose -f docker/compose.yaml exec server cat /data/token
name: tensorsession

services:
  server:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    image: tensorsession
    ports:
      # This host alone. Set up TLS before you publish it more widely, or the token travels in the clear.
      - 127.0.0.1:8470:8470
      # The direct port. Its number must be the same inside and out.
      - 127.0.0.1:8480:8480
    volumes:
      - data:/data
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    # The server keeps its tensors within 70% of this.
    mem_limit: 4g
    # Time to drain, and then to write the last snapshot.
    stop_grace_period: 60s
    restart: unless-stopped

  # A client beside the server: docker compose -f docker/compose.yaml run --rm sidecar
  sidecar:
    profiles: [sidecar]
    image: tensorsession
    pull_policy: never
    # Sharing the server's network is all that the local socket needs.
    network_mode: service:server
    depends_on:
      server:
        condition: service_healthy
    volumes:
      - data:/data:ro # for the token
    read_only: true
    cap_drop: [ALL]
    healthcheck:
      disable: true
    entrypoint: [python, -c]
    command: ["import tensorsession as ts; print(ts.connect('localhost:8470').transport)"]

volumes:
  data:
