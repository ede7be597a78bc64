# A daemon with TLS, tenants and a vault, and a Prometheus. Add compose.gpu.yaml for GPUs.
name: gpupool

x-locked-down: &locked-down
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-gpupool: &gpupool
  <<: *locked-down
  image: gpupool
  pull_policy: never
  # The daemon and the vault hold a descriptor for as little as 2 MiB of a GPU.
  ulimits: {nofile: 524288}

services:
  # The first start writes certificates, a config and the admin's token. Later ones keep them.
  init:
    <<: *gpupool
    build: {context: .., dockerfile: docker/Dockerfile}
    entrypoint: [sh, -c]
    command:
      - test -e /etc/gpupool/gpupoold.ini || gpupool init /etc/gpupool --host localhost gpupool
    network_mode: none
    volumes:
      - config:/etc/gpupool

  # It keeps the memory while the daemon's container is restarted or replaced. The image has a name
  # of its own, so that a new gpupool image does not replace this container too.
  vault:
    <<: *gpupool
    image: gpupool-vault
    build: {context: .., dockerfile: docker/Dockerfile}
    entrypoint: [gpupool-vault]
    command: ["--listen=unix:/run/gpupool-vault/vault.sock"]
    # The image's check is for the daemon.
    healthcheck: {disable: true}
    network_mode: none
    restart: unless-stopped
    volumes:
      - vault:/run/gpupool-vault

  gpupool:
    <<: *gpupool
    depends_on:
      vault: {condition: service_started}
      init: {condition: service_completed_successfully}
    command:
      - --config=/etc/gpupool/gpupoold.ini
      - --listen=unix:/run/gpupool/gpupool.sock
      - --listen=0.0.0.0:7411
      - --metrics=0.0.0.0:7412
      - --vault=unix:/run/gpupool-vault/vault.sock
      # Only a daemon whose state is not all in the vault drains.
      - --drain-timeout=30s
    stop_grace_period: 45s
    restart: unless-stopped
    # The metrics ask for no identity, so their port is not published.
    ports: ["7411:7411"]
    volumes:
      - config:/etc/gpupool:ro
      - socket:/run/gpupool
      - vault:/run/gpupool-vault:ro

  prometheus:
    <<: *locked-down
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./grafana/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

volumes:
  config:
  socket:
  vault:
  prometheus:
