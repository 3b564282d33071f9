"""Socket binding, and `surecall serve` as a subprocess."""

import json
import os
import subprocess
import sys

import httpx2
import pytest

from surecall.errors import InvalidRequest
from surecall.server.launcher import bind_socket
from surecall.server.settings import Settings
from surecall.testing import ScriptedEngine
from tests.server.live_server import COMPLETIONS, run_test_server
from tests.tiny_models import build_tiny_model, load_tokenizer

SERVE_COMMAND = [sys.executable, "-m", "surecall", "serve", "--port", "0"]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0"])
def test_non_loopback_address_requires_an_api_key(host):
    with pytest.raises(InvalidRequest, match="--no-api-key"):
        bind_socket(Settings(host=host, port=0))


@pytest.mark.parametrize("auth_settings", [{"api_key": "secret"}, {"no_api_key": True}])
def test_api_key_or_no_api_key_allows_any_address(auth_settings):
    with bind_socket(Settings(host="0.0.0.0", port=0, **auth_settings)) as listener:
        assert listener.getsockname()[0] == "0.0.0.0"


def test_port_in_use_is_named_in_the_error():
    with run_test_server(ScriptedEngine([])) as client:
        port = client.base_url.port
        with pytest.raises(InvalidRequest, match=f"port {port}"):
            bind_socket(Settings(port=port))


def test_address_is_checked_before_the_model_is_loaded(monkeypatch, tmp_path):
    monkeypatch.setenv("SURECALL_API_KEY", "")
    command = [*SERVE_COMMAND, "--host", "0.0.0.0", "--model", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("surecall: Other machines can reach 0.0.0.0")


def test_sigterm_lets_a_running_request_finish():
    (token_id,) = load_tokenizer().encode("a")
    body = {"prompt": "PRIVATE", "max_tokens": 500, "logit_bias": {token_id: 100}, "stream": True}
    headers = {"x-api-key": "secret"}
    environment = os.environ | {"SURECALL_API_KEY": "secret"}
    command = [*SERVE_COMMAND, "--model", build_tiny_model()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            log_entries = map(json.loads, server.stderr)
            ready_entry = next(entry for entry in log_entries if entry["event"] == "ready")
            base_url = ready_entry["url"].removesuffix("/v1")
            assert base_url.startswith("http://127.0.0.1:")
            with httpx2.Client(base_url=base_url, trust_env=False, timeout=60) as client:
                assert client.post(COMPLETIONS, json=body).status_code == 401
                with client.stream("POST", COMPLETIONS, json=body, headers=headers) as response:
                    server.terminate()
                    data_lines = [line for line in response.iter_lines() if line.startswith("data: {")]
            chunks = [json.loads(line.removeprefix("data: ")) for line in data_lines]
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a" * 500
            assert [entry.get("status", entry["event"]) for entry in log_entries][-3:] == [
                401,
                200,
                "stopped",
            ]
            assert server.wait(30) == 0
        finally:
            server.kill()
