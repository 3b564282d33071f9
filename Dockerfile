FROM python:3.12-slim

# Triton compiles a small launcher the first time that a GPU kernel runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# `--build-arg EXTRAS=vllm` adds vLLM in process.
ARG EXTRAS=""
RUN --mount=target=/source \
    cp -r /source /tmp/source \
    && pip install --no-cache-dir "/tmp/source${EXTRAS:+[$EXTRAS]}" \
    && rm -rf /tmp/source

RUN useradd --create-home --uid 1000 surecall \
    && install --directory --owner surecall /cache
USER 1000
ENV HF_HOME=/cache HF_HUB_DISABLE_TELEMETRY=1
VOLUME /cache
EXPOSE 8000

# The first start may download the model.
HEALTHCHECK --start-period=30m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]

# On this address the server does not start without SURECALL_API_KEY or --no-api-key.
ENTRYPOINT ["surecall", "serve", "--host", "0.0.0.0"]
