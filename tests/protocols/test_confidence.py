"""The `calls` and `withheld_calls` entries of the `surecall` field, in every protocol."""

import json

import pytest

from surecall import run_batch
from surecall.messages import ToolCall
from surecall.testing import ScriptedEngine, call
from tests.chat_requests import HELLO_MESSAGES, WEATHER_TOOL, create_completion, create_scripted_client
from tests.protocols.test_messages import create_scripted_anthropic_client
from tests.protocols.test_responses import create_response, parametrize_stream
from tests.protocols.test_tool_types import NAMESPACES
from tests.scored_events import patch_confidences

OSLO_CALL = call("get_weather", {"city": "Oslo"})
WITHHELD_ENTRY = {
    "choice": 0,
    "name": "get_weather",
    "arguments": '{"city": "Rome"}',
    "confidence": 0.1235,
    "argument_confidence": {"city": 0.2},
    "reason": "missing_value",
    "missing_arguments": ["city"],
}


@pytest.fixture
def fixed_confidences(monkeypatch):
    patch_confidences(monkeypatch, withheld_call=ToolCall("get_weather", '{"city": "Rome"}'))


def make_call_entry(**fields):
    return {
        "choice": 0,
        "name": "get_weather",
        "confidence": 0.8765,
        "argument_confidence": {"city": 1.0},
    } | fields


def assert_entries(surecall_field, call_id):
    assert surecall_field["calls"] == [make_call_entry(id=call_id)]
    assert surecall_field["withheld_calls"] == [WITHHELD_ENTRY]


def test_chat_reports_the_calls_of_every_choice(fixed_confidences):
    client, _ = create_scripted_client("Hi.", OSLO_CALL)
    completion = create_completion(client, tools=[WEATHER_TOOL], n=2)
    call_id = completion.choices[1].message.tool_calls[0].id
    assert completion.surecall["calls"] == [make_call_entry(choice=1, id=call_id)]
    assert completion.surecall["withheld_calls"] == [WITHHELD_ENTRY, WITHHELD_ENTRY | {"choice": 1}]


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_chat_stream_reports_them_once_with_the_finish_reason(fixed_confidences, include_usage):
    client, _ = create_scripted_client(OSLO_CALL)
    stream = client.chat.completions.create(
        model="any",
        messages=HELLO_MESSAGES,
        tools=[WEATHER_TOOL, {"type": "web_search"}],
        stream=True,
        stream_options={"include_usage": include_usage},
    )
    chunks = list(stream)
    (finish_chunk,) = [chunk for chunk in chunks if "calls" in chunk.surecall]
    (tool_call,) = [
        call for chunk in chunks for choice in chunk.choices for call in choice.delta.tool_calls or ()
    ]
    assert finish_chunk.choices[0].finish_reason == "tool_calls"
    assert finish_chunk.surecall["omitted_tools"] == ["web_search"]
    assert_entries(finish_chunk.surecall, tool_call.id)


def test_a_legacy_function_call_has_no_id_and_withheld_arguments_are_named(monkeypatch):
    patch_confidences(monkeypatch, withheld_arguments=("days",))
    client, _ = create_scripted_client(OSLO_CALL)
    completion = create_completion(client, functions=[WEATHER_TOOL["function"]])
    assert completion.surecall["calls"] == [make_call_entry(withheld_arguments=["days"])]
    assert "withheld_calls" not in completion.surecall


def test_a_text_answer_has_neither_entry():
    client, _ = create_scripted_client("Hi.")
    assert create_completion(client, tools=[WEATHER_TOOL]).surecall.keys() == {"repairs", "forward_passes"}


@parametrize_stream
def test_responses_uses_call_ids_and_the_names_within_namespaces(monkeypatch, stream):
    patch_confidences(monkeypatch, withheld_call=ToolCall("crm__find", '{"city": "Rome"}'))
    client, _ = create_scripted_client(call("billing__find"))
    response = create_response(client, stream, tools=NAMESPACES)
    expected_call = make_call_entry(id=response.output[0].call_id, name="find", namespace="billing")
    assert response.surecall["calls"] == [expected_call]
    assert response.surecall["withheld_calls"] == [WITHHELD_ENTRY | {"name": "find", "namespace": "crm"}]
    assert client.responses.retrieve(response.id).surecall == response.surecall


def test_messages_reports_them_in_the_message_and_in_its_delta(fixed_confidences):
    client, _ = create_scripted_anthropic_client(OSLO_CALL, OSLO_CALL)
    tools = [{"name": "get_weather", "input_schema": WEATHER_TOOL["function"]["parameters"]}]
    fields = {"model": "any", "max_tokens": 999, "messages": HELLO_MESSAGES, "tools": tools}
    message = client.messages.create(**fields)
    assert_entries(message.surecall, message.content[0].id)
    events = {event.type: event for event in client.messages.create(**fields, stream=True)}
    assert_entries(events["message_delta"].surecall, events["content_block_start"].content_block.id)


def test_batch_output_keeps_them(fixed_confidences, tmp_path):
    body = {"model": "any", "messages": HELLO_MESSAGES, "tools": [WEATHER_TOOL]}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    run_batch(tmp_path / "in.jsonl", tmp_path / "out.jsonl", engine=ScriptedEngine([OSLO_CALL]))
    completion = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]
    assert_entries(completion["surecall"], completion["choices"][0]["message"]["tool_calls"][0]["id"])
