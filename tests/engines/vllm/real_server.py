"""Starts and stops a real vLLM server, for `make test-vllm` and the throughput benchmark."""

import json
import os
import socket
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec

import httpx2
import psutil
import pytest

from tests.tiny_models import SMOLLM2_MODEL_ID

requires_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="requires vLLM: run `make test-vllm`")

# Loopback only, no usage statistics, and a 1 GiB KV cache on CPU.
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}
IN_PROCESS_OPTIONS = {
    "engine": "vllm",
    "dtype": "float32",
    "context_length": 2048,
    "engine_options": {"enforce_eager": True},
}
_STARTUP_TIMEOUT_SECONDS = 600


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class VllmServer:
    """A vLLM server subprocess on a free loopback port, as a context manager."""

    def __init__(self, model=SMOLLM2_MODEL_ID):
        self.model = model
        with socket.create_server(("127.0.0.1", 0)) as probe_socket:
            self.port = probe_socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        # The CPU build's `vllm` command fails to start, so run the server's module directly.
        command = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", self.model]
        command += f"--host 127.0.0.1 --port {self.port} --dtype float32 --max-model-len 2048".split()
        command += ["--enforce-eager", "--enable-prompt-tokens-details", "--structured-outputs-config"]
        command += [json.dumps({"backend": "guidance", "enable_in_reasoning": True})]
        with tempfile.TemporaryFile("w+") as log_file:
            self._process = psutil.Popen(
                command, env=VLLM_ENVIRONMENT | os.environ, stdout=log_file, stderr=log_file
            )
            deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
            try:
                while self._process.poll() is None and time.monotonic() < deadline:
                    with suppress(httpx2.TransportError):
                        if self._send_get_request("/health").is_success:
                            return
                    time.sleep(0.5)
                log_file.seek(0)
                raise RuntimeError(f"vLLM did not start:\n{log_file.read()[-4000:]}")
            except BaseException:
                self.kill()
                raise

    def _send_get_request(self, path):
        return httpx2.get(self.url + path, trust_env=False)

    def count_running_requests(self):
        lines = self._send_get_request("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:num_requests_running"))

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            kill_processes([self._process, *self._process.children(recursive=True)])
        self._process.wait()
