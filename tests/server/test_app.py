"""Concurrent clients, client disconnects, engine failures and mounting."""

import gc
import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import openai
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from surecall.engines.base import EngineOutput
from surecall.engines.options import Options
from surecall.errors import EngineError
from surecall.server.app import create_app
from surecall.testing import ScriptedEngine, call
from tests.server.live_server import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PATHS,
    RESPONSES,
    build_request_body,
    get_metric,
    run_test_server,
    wait_until,
)
from tests.server.response_parsing import parse_output
from tests.tiny_models import build_tiny_model

TOOL_CALLING_PATHS = [CHAT, RESPONSES, MESSAGES]


def generate_numbered_call(prompt):
    """Return the call for the request number in `prompt`, which must list only that request's tool."""
    number = int(re.search(r"job (\d+)", prompt)[1])
    assert set(re.findall(r"tool_\d+", prompt)) == {f"tool_{number}"}
    return call(f"tool_{number}", {f"key_{number}": number})


def check_numbered_request(client, number):
    """Send a request whose tool and schema are unique to `number`, and check the returned call."""
    path = TOOL_CALLING_PATHS[number % len(TOOL_CALLING_PATHS)]
    key = f"key_{number}"
    schema = {"type": "object", "properties": {key: {"const": number}}, "required": [key]}
    body = build_request_body(path, f"job {number}", {f"tool_{number}": schema}, stream=number % 2 == 1)
    assert parse_output(client.post(path, json=body)).calls == [(f"tool_{number}", {key: number})]


def test_64_concurrent_clients_each_get_their_own_call():
    barrier = threading.Barrier(64, timeout=30)

    def reply_after_barrier(prompt):
        barrier.wait()
        return generate_numbered_call(prompt)

    with run_test_server(ScriptedEngine(reply_after_barrier)) as client, ThreadPoolExecutor(64) as executor:
        list(executor.map(lambda number: check_numbered_request(client, number), range(128)))
        assert get_metric(client, "surecall_requests_total", status="200") == 128


def test_unique_schemas_do_not_leak_memory():
    """The first 1,200 requests fill the caches. benchmarks/server.py measures 10,000 requests."""

    def count_allocated_blocks_after(numbers):
        for number in numbers:
            check_numbered_request(client, number)
        gc.collect()
        return sys.getallocatedblocks()

    with run_test_server(ScriptedEngine(generate_numbered_call)) as client:
        baseline_blocks = count_allocated_blocks_after(range(1200))
        final_blocks = count_allocated_blocks_after(range(1200, 1600))
        assert final_blocks - baseline_blocks < 400 * 5  # under 5 blocks per request


class InfiniteEngine(ScriptedEngine):
    """Decodes until cancelled or, with `stall_in_prefill`, never produces a token."""

    def __init__(self, stall_in_prefill):
        super().__init__([])
        self.stall_in_prefill = stall_in_prefill
        self.started = threading.Event()
        self.stopped = threading.Event()

    def generate(self, request, cancel_event):
        try:
            self.started.set()
            yield EngineOutput()
            while not cancel_event.wait(0.005):
                if not self.stall_in_prefill:
                    yield EngineOutput(tuple(self.model_config.tokenizer.encode("a")))
        finally:
            self.stopped.set()


@pytest.mark.parametrize("stall_in_prefill", [False, True], ids=["decode", "prefill"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_client_disconnect_aborts_generation(path, stream, stall_in_prefill):
    engine = InfiniteEngine(stall_in_prefill)
    with run_test_server(engine) as client:
        if stream:
            with client.stream("POST", path, json=build_request_body(path, stream=True)):
                assert engine.started.is_set()
        else:
            with pytest.raises(httpx2.ReadTimeout):
                client.post(path, json=build_request_body(path), timeout=httpx2.Timeout(10, read=0.1))
        assert engine.stopped.wait(20)
        wait_until(lambda: get_metric(client, "surecall_requests_total", status="499", error="") == 1)
        assert get_metric(client, "surecall_requests_in_flight") == 0
        assert get_metric(client, "surecall_queue_depth") == 0


@pytest.mark.parametrize("path", PATHS)
def test_text_is_streamed_during_generation(path):
    with (
        run_test_server(InfiniteEngine(stall_in_prefill=False)) as client,
        client.stream("POST", path, json=build_request_body(path, stream=True)) as response,
    ):
        assert any('"a"' in line for line in response.iter_lines())


class CrashingEngine(ScriptedEngine):
    def generate(self, request, cancel_event):
        yield EngineOutput(tuple(self.model_config.tokenizer.encode("So far")))
        raise EngineError("The engine crashed.")


def create_sdk_stream(http_client, path):
    """Start a stream through the official SDK for the protocol at `path`."""
    body = build_request_body(path, model="any", stream=True)
    if path == MESSAGES:
        client = anthropic.Anthropic(base_url=http_client.base_url, api_key="none", http_client=http_client)
        return client.messages.create(max_tokens=99, **body)
    client = openai.OpenAI(base_url=f"{http_client.base_url}/v1", api_key="none", http_client=http_client)
    resources = {CHAT: client.chat.completions, RESPONSES: client.responses, COMPLETIONS: client.completions}
    return resources[path].create(**body)


@pytest.mark.parametrize("path", PATHS)
def test_mid_stream_error_raises_in_the_sdk(path):
    with run_test_server(CrashingEngine([])) as client:
        stream = create_sdk_stream(client, path)
        with pytest.raises((openai.APIError, anthropic.APIError), match="The engine crashed"):
            list(stream)
        labels = {"route": path, "error": "engine_error"}
        wait_until(lambda: get_metric(client, "surecall_requests_total", **labels) == 1)
        assert client.post(path, json=build_request_body(path)).status_code == 503


def test_app_can_be_mounted_under_a_prefix():
    app = Starlette(routes=[Mount("/llm", create_app(Options(engine=ScriptedEngine(["Hello."]))))])
    client = TestClient(app, base_url="http://localhost/llm")
    assert client.post(MESSAGES, json=build_request_body(MESSAGES)).json()["content"][0]["text"] == "Hello."
    assert get_metric(client, "surecall_requests_total", route=MESSAGES) == 1


def test_request_cannot_load_another_model(monkeypatch):
    served_model = build_tiny_model()
    other_model = build_tiny_model(architecture="qwen2")
    monkeypatch.setattr("surecall.server.app.DEFAULT_MODEL", served_model)
    with run_test_server(Options()) as client:
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [served_model]
        for path in PATHS:
            response = client.post(path, json=build_request_body(path, model=other_model))
            assert response.status_code == 404
            assert "model_not_found" in json.dumps(response.json())
        response = client.post(CHAT, json=build_request_body(CHAT, model="gpt-4o", max_tokens=1))
        assert response.json()["model"] == served_model
