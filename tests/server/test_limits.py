"""Limits on body size, JSON structure, requests in flight and upload time."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surecall.errors import Busy, InvalidRequest
from surecall.server import limits
from surecall.testing import ScriptedEngine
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


@pytest.fixture(scope="module")
def client():
    engine = ScriptedEngine(lambda prompt: "Hello.", context_length=4096)
    with run_test_server(engine, max_body_mib=1) as client:
        yield client


def parse_error(response):
    """Return `(status, error code)` from an error response in either protocol's format."""
    error = response.json()["error"]
    assert error["message"]
    error_code = error["details"]["error_code"] if response.url.path == MESSAGES else error["code"]
    return response.status_code, error_code


@pytest.mark.parametrize("path", PATHS)
def test_oversized_body_returns_413_with_or_without_content_length(client, path):
    body = json.dumps(build_request_body(path, "x" * 2**20)).encode()
    chunked_body = iter([body[:9], body[9:]])
    assert parse_error(client.post(path, content=body)) == (413, "request_too_large")
    assert parse_error(client.post(path, content=chunked_body)) == (413, "request_too_large")
    assert parse_output(client.post(path, json=build_request_body(path))).text == "Hello."


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 500_000],
    ids=lambda body: repr(body[:9]),
)
def test_malformed_body_returns_400(client, path, body):
    assert parse_error(client.post(path, content=body)) == (400, "invalid_request")


@pytest.mark.parametrize("path", PATHS)
def test_too_many_json_values_returns_413(client, path):
    body = build_request_body(path, user=[0] * 300_000)
    assert parse_error(client.post(path, json=body)) == (413, "request_too_large")


def test_byte_order_mark_is_ignored(client):
    body = json.dumps(build_request_body(CHAT)).encode("utf-8-sig")
    assert parse_output(client.post(CHAT, content=body)).text == "Hello."


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(alphabet='[]{},"\\n é'))
def test_depth_limit_ignores_brackets_in_strings(text):
    value = text
    for depth in range(limits.MAX_JSON_DEPTH):
        value = {text: value} if depth % 2 else [text, value]
    limits.check_json_structure(json.dumps(value).encode())
    with pytest.raises(InvalidRequest, match="160 levels"):
        limits.check_json_structure(json.dumps([value]).encode())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_invalid_request_is_rejected_before_the_stream_starts(client, path, stream):
    response = client.post(path, json=build_request_body(path, "x" * 5000, stream=stream))
    assert parse_error(response) == (400, "context_length_exceeded")
    if path != COMPLETIONS:
        too_many_tools = {f"t{index}": {} for index in range(513)}
        invalid_schema_tools = {"t": {"type": "text"}}
        for tools in (too_many_tools, invalid_schema_tools):
            response = client.post(path, json=build_request_body(path, tools=tools, stream=stream))
            assert response.status_code == 400
    assert client.post(path, json=build_request_body(path, n=129, stream=stream)).status_code == 400


@pytest.mark.parametrize("path", PATHS)
def test_full_engine_queue_returns_429(path):
    with run_test_server(ScriptedEngine([Busy("Full.")])) as client:
        response = client.post(path, json=build_request_body(path, stream=True))
        assert parse_error(response) == (429, "queue_full")


def test_requests_over_max_requests_return_429_while_admitted_ones_finish():
    unblock_engine = threading.Event()

    def reply_when_unblocked(prompt):
        assert unblock_engine.wait(30)
        return "Hello."

    engine = ScriptedEngine(reply_when_unblocked)
    with run_test_server(engine, max_requests=2) as client, ThreadPoolExecutor() as executor:
        futures = [executor.submit(client.post, CHAT, json=build_request_body(CHAT)) for _ in range(2)]
        wait_until(lambda: get_metric(client, "surecall_queue_depth") == 2)
        assert get_metric(client, "surecall_requests_in_flight") == 2
        for path in (RESPONSES, MESSAGES):
            response = client.post(path, json=build_request_body(path))
            assert parse_error(response) == (429, "queue_full")
            assert response.headers["retry-after"] == "1"
        assert client.get("/health").status_code == 200
        unblock_engine.set()
        assert [parse_output(future.result()).text for future in futures] == ["Hello."] * 2
        assert get_metric(client, "surecall_queue_depth") == 0
        assert get_metric(client, "surecall_requests_in_flight") == 0


def test_incomplete_body_times_out_with_408(client, monkeypatch):
    monkeypatch.setattr(limits, "CLIENT_TIMEOUT_SECONDS", 0.1)
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20) as connection:
        connection.sendall(b"POST /v1/responses HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
        assert connection.recv(12) == b"HTTP/1.1 408"
