"""`handle_request` reports the outcome of every request through `on_finish`."""

import json

import pytest

from surecall.engines.options import Options
from surecall.errors import Busy, EngineError
from surecall.protocols.http import Request
from surecall.protocols.routes import handle_request
from surecall.registry import ModelRegistry
from surecall.testing import ScriptedEngine
from tests.server.live_server import CHAT, COMPLETIONS, MESSAGES, PATHS, build_request_body


def collect_outcomes(path, body, replies):
    """Handle one request, read its response, and return the arguments of each `on_finish` call."""
    outcomes = []
    request = Request(
        "POST", path, json.dumps(body).encode(), on_finish=lambda *outcome: outcomes.append(outcome)
    )
    response = handle_request(request, ModelRegistry(Options(engine=ScriptedEngine(replies))).get_model)
    if not isinstance(response.body, bytes):
        list(response.body)
    return outcomes


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_success_reports_usage_once(path, stream):
    [(usage, error)] = collect_outcomes(path, build_request_body(path, stream=stream), ["Hi"])
    assert (usage.completion_tokens, error) == (3, None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_failure_reports_the_typed_error_once(path, stream):
    [(usage, error)] = collect_outcomes(path, build_request_body(path, stream=stream), [Busy("Queue full.")])
    assert (usage, type(error), error.message) == (None, Busy, "Queue full.")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_mid_stream_failure_reports_the_typed_error_once(path):
    body = build_request_body(path, stream=True, n=2)
    [(usage, error)] = collect_outcomes(path, body, ["Hi", EngineError("The engine crashed.")])
    assert (usage, error.code) == (None, "engine_error")


@pytest.mark.parametrize(
    ("path", "expected_code"), [("/v1/unknown", "unknown_url"), (CHAT, "invalid_request")]
)
def test_rejected_request_reports_its_error_code(path, expected_code):
    [(usage, error)] = collect_outcomes(path, {}, [])
    assert (usage, error.code) == (None, expected_code)


def test_endpoint_without_generation_reports_no_usage():
    assert collect_outcomes(f"{MESSAGES}/count_tokens", build_request_body(MESSAGES), []) == [(None, None)]
