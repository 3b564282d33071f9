# surecall in front of vLLM on NVIDIA GPUs. See docs/deployment.md.
#   SURECALL_API_KEY=... docker compose up
services:
  surecall:
    build: .
    command: [--engine, "http://vllm:8000"]
    environment:
      SURECALL_API_KEY: ${SURECALL_API_KEY:?Set SURECALL_API_KEY to the key that clients will send}
      SURECALL_MODEL: &model ${SURECALL_MODEL:-Qwen/Qwen3-4B-Instruct-2507}
      HF_TOKEN:
      # Docker may hand the container a proxy, which must not see the prompts.
      no_proxy: vllm
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - tokenizers:/cache
    depends_on:
      vllm:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 2m

  # It publishes no port: only surecall reaches it.
  vllm:
    image: vllm/vllm-openai:${VLLM_VERSION:-v0.32.0}
    entrypoint: [vllm, serve]
    command:
      - *model
      - --structured-outputs-config={"backend":"guidance","enable_in_reasoning":true}
      - --enable-prompt-tokens-details
      - --max-model-len=${CONTEXT_LENGTH:-16384}
      - --tensor-parallel-size=${GPUS:-1}
    environment:
      VLLM_NO_USAGE_STATS: "1"
      HF_HUB_DISABLE_TELEMETRY: "1"
      HF_TOKEN:
    volumes:
      - models:/root/.cache/huggingface
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 30m
    restart: unless-stopped

volumes:
  models:
  tokenizers:
