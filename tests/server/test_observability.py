"""Metrics and logs."""

import io
import json
import logging
from contextlib import contextmanager

import pytest

from surecall.server.json_logging import JsonFormatter
from surecall.testing import ScriptedEngine, call
from tests.recording_engine import RecordingEngine
from tests.server.live_server import CHAT, PATHS, build_request_body, get_metric, run_test_server

TOOLS = {"ring": {"type": "object", "properties": {"times": {"type": "integer"}}}}


def test_metrics_match_the_response_usage():
    engine = ScriptedEngine([call("ring", {"times": "two"}), call("ring", {"times": 2})])
    with run_test_server(engine) as client:
        usage = client.post(CHAT, json=build_request_body(CHAT, tools=TOOLS)).json()["usage"]
        client.get("/unknown/path")
        assert get_metric(client, "surecall_prompt_tokens_total") == usage["prompt_tokens"]
        assert get_metric(client, "surecall_completion_tokens_total") == usage["completion_tokens"]
        assert get_metric(client, "surecall_repairs_total") == 1
        assert get_metric(client, "surecall_request_duration_seconds_count", route=CHAT) == 1
        assert get_metric(client, "surecall_time_to_first_token_seconds_count") == 2
        assert get_metric(client, "surecall_requests_total", route="other", status="404") == 1


@contextmanager
def capture_logs(log_content):
    logger = logging.getLogger("surecall")
    handler = logging.StreamHandler(io.StringIO())
    handler.setFormatter(JsonFormatter(log_content))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield handler.stream
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def raise_or_return_invalid_call(prompt):
    if "crash" in prompt:
        raise KeyError(prompt)
    return call("ring", {"times": "PRIVATE-ARGUMENT"})


@pytest.mark.parametrize("log_content", [False, True])
def test_logs_include_content_only_with_log_content_and_never_the_key(log_content):
    engine = ScriptedEngine(raise_or_return_invalid_call)
    with (
        capture_logs(log_content) as log_stream,
        run_test_server(engine, api_key="KEY-1", log_content=log_content) as client,
    ):
        client.headers["x-api-key"] = "KEY-1"
        responses = [
            client.post(path, json=build_request_body(path, f"PRIVATE-PROMPT {text}", TOOLS, stream=stream))
            for path in PATHS
            for text in ("ring", "crash")
            for stream in (False, True)
        ]
        responses.append(client.get("/v1/models/KEY-1?key=KEY-1", headers={"x-api-key": "KEY-2"}))
    log_text = log_stream.getvalue()
    entries = [json.loads(line) for line in log_text.splitlines()]
    request_entries = [entry for entry in entries if entry["event"] == "request"]
    assert [(entry["id"], entry["status"]) for entry in request_entries] == [
        (response.headers["x-request-id"], response.status_code) for response in responses
    ]
    error_codes = [entry["error"] for entry in request_entries]
    assert error_codes[:3] == ["invalid_model_output", "invalid_model_output", "internal_error"]
    assert any(entry.get("exception") == "KeyError" for entry in entries)
    assert ("PRIVATE-PROMPT" in log_text) == log_content
    assert ("PRIVATE-ARGUMENT" in log_text) == log_content
    assert "KEY-" not in log_text


@pytest.mark.parametrize("stream", [False, True])
def test_tokens_of_a_failed_request_are_counted(stream):
    engine = RecordingEngine(raise_or_return_invalid_call)
    with run_test_server(engine) as client:
        assert (
            "invalid_model_output"
            in client.post(CHAT, json=build_request_body(CHAT, tools=TOOLS, stream=stream)).text
        )
        prompt_token_count = sum(len(request.prompt_token_ids) for request in engine.requests)
        assert get_metric(client, "surecall_prompt_tokens_total") == prompt_token_count
        assert get_metric(client, "surecall_completion_tokens_total") > 0
