# A daemon with TLS and tenants, and a Prometheus that watches it. Add compose.gpu.yaml for GPUs.
name: gpupool

x-locked-down: &locked-down
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-gpupool: &gpupool
  <<: *locked-down
  image: gpupool
  pull_policy: never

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

  gpupool:
    <<: *gpupool
    depends_on:
      init: {condition: service_completed_successfully}
    command:
      - --config=/etc/gpupool/gpupoold.ini
      - --listen=unix:/run/gpupool/gpupool.sock
      - --listen=0.0.0.0:7411
      - --metrics=0.0.0.0:7412
      - --drain-timeout=30s
    stop_grace_period: 45s
    restart: unless-stopped
    # The metrics ask for no identity, so their port is not published.
    ports: ["7411:7411"]
    volumes:
      - config:/etc/gpupool:ro
      - socket:/run/gpupool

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
  prometheus:
