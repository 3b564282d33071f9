"""Request bodies recorded from real client libraries."""

import json
from pathlib import Path

import pytest

from surecall.testing import ScriptedEngine, call
from tests.server.live_server import CHAT, COMPLETIONS, MESSAGES, RESPONSES, run_test_server
from tests.server.response_parsing import ModelOutput, parse_output

RECORDED_FILES = sorted((Path(__file__).parent / "recorded").glob("*.json"))
TRIP = {
    "traveler": {"name": "Ada", "age": None},
    "cabin": "economy",
    "stops": ["Oslo", "Lima"],
    "depart": "2030-05-01",
    "note": None,
}


@pytest.fixture(scope="module")
def server():
    pending_replies = []
    engine = ScriptedEngine(lambda prompt: pending_replies.pop(0))
    with run_test_server(engine) as client:
        yield client, engine, pending_replies


def infer_endpoint(file, body):
    if "prompt" in body:
        return COMPLETIONS
    if "anthropic" in file.stem:
        return MESSAGES
    return RESPONSES if "input" in body else CHAT


def get_first_tool_name(body):
    if not body.get("tools"):
        return None
    tool = body["tools"][0]
    return tool.get("function", tool)["name"]


def test_all_recorded_files_are_present():
    assert len(RECORDED_FILES) == 30


@pytest.mark.parametrize("file", RECORDED_FILES, ids=lambda file: file.stem)
def test_recorded_request_gets_the_expected_response(file, server):
    client, engine, pending_replies = server
    body = json.loads(file.read_bytes())
    path = infer_endpoint(file, body)
    tool_name = get_first_tool_name(body)
    if "thread" in body:
        response = client.post(path, json=body)
        assert response.status_code == 400
        assert response.json()["error"]["details"]["error_code"] == "thread_unsupported_request"
        return
    # For structured output, the first reply violates the schema, which must cause a retry.
    if "structured" not in file.stem:
        pending_replies[:] = ["Booked."]
        expected = ModelOutput("Booked.", [])
    elif tool_name:
        pending_replies[:] = [call(tool_name, {"stops": 1}), call(tool_name, TRIP)]
        expected = ModelOutput("", [(tool_name, TRIP)])
    else:
        pending_replies[:] = ["[]", json.dumps(TRIP)]
        expected = ModelOutput(json.dumps(TRIP), [])
    assert parse_output(client.post(path, json=body)) == expected
    assert not pending_replies
    prompt = engine.prompts[-1]
    assert "Book Ada a trip" in prompt
    if "tools" in file.stem:
        assert prompt.index("Book Ada") < prompt.index('"stops": ["Oslo", "Lima"]') < prompt.index("ZX12")
        assert ("You book trips." in prompt) == ("You book trips." in file.read_text())
