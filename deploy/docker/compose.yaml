# One host with three GPUs: prefill at TP 1, decode at TP 2, the router and the daemon.
# The ranks share a private network that no other container or host reaches. Publish none of their
# ports, because SGLang's own have no key.
name: sgl-disagg

x-image: &image
  image: sgl-disagg-ext:local
  pull_policy: never
  restart: unless-stopped
  init: true

x-server: &server
  <<: *image
  environment:
    SGL_DISAGG_TOKEN: &token ${SGL_DISAGG_TOKEN:?set it to a random string}
    SGL_DISAGG_BOOTSTRAP_URL: http://bootstrap:8998
    SGL_DISAGG_PREFILL_HOSTS: prefill
    SGL_DISAGG_TRANSPORT: tcp
    HF_TOKEN:
  volumes:
    - models:/root/.cache/huggingface
  shm_size: 16g
  ulimits:
    memlock: -1
  stop_grace_period: 2m
  depends_on:
    bootstrap: {condition: service_healthy}
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:30000/health"]
    interval: 10s
    # SGLang's own check gives up after 20 s.
    timeout: 25s
    start_period: 30m

services:
  bootstrap:
    image: sgl-disagg-daemon:local
    pull_policy: never
    restart: unless-stopped
    environment:
      SGL_DISAGG_TOKEN: *token
    read_only: true
    cap_drop: [ALL]

  prefill:
    <<: *server
    command:
      - sglang
      - serve
      - --model-path=${MODEL:-Qwen/Qwen3-8B}
      - --tp-size=1
      - --host=0.0.0.0
      - --port=30000
      - --enable-metrics
      - --disaggregation-mode=prefill
      - --disaggregation-transfer-backend=mooncake_ext
      - --disaggregation-bootstrap-port=8998
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  decode:
    <<: *server
    command:
      - sglang
      - serve
      - --model-path=${MODEL:-Qwen/Qwen3-8B}
      - --tp-size=2
      - --host=0.0.0.0
      - --port=30000
      - --enable-metrics
      - --disaggregation-mode=decode
      - --disaggregation-transfer-backend=mooncake_ext
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["1", "2"], capabilities: [gpu]}

  router:
    <<: *image
    command:
      - smg
      - launch
      - --pd-disaggregation
      - --prefill
      - http://prefill:30000
      - "8998"
      - --decode=http://decode:30000
      - --host=0.0.0.0
      - --port=8000
      - --health-check-endpoint=/health/routing
      - --health-check-interval-secs=1
      - --health-check-timeout-secs=3
      - --health-failure-threshold=2
      - --retry-max-retries=10
      - --disable-circuit-breaker
    environment:
      HF_TOKEN:
    ports:
      - 127.0.0.1:8000:8000
    depends_on:
      prefill: {condition: service_healthy}
      decode: {condition: service_healthy}
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/readiness"]
      interval: 10s
      start_period: 2m

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    volumes:
      - ../monitoring:/etc/prometheus:ro
    secrets: [token]
    ports:
      - 127.0.0.1:9090:9090

secrets:
  token:
    environment: SGL_DISAGG_TOKEN

volumes:
  models:
