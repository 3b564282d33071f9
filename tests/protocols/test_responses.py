"""OpenAI Responses: output items, stream events and request fields."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from surecall.testing import call
from tests.chat_requests import WEATHER_TOOL, create_scripted_client

TOOLS = [{"type": "function", **WEATHER_TOOL["function"]}, {"type": "function", "name": "ring"}]
OSLO_CALL = call("get_weather", {"city": "Oslo"})
LIMA_CALL = call("get_weather", {"city": "Lima"})
STREAM_EVENT_ADAPTER = TypeAdapter(ResponseStreamEvent)
parametrize_stream = pytest.mark.parametrize("stream", [False, True])


def create_response(client, stream=False, **fields):
    """Return the response, validated against the SDK's types and, if streamed, against its own deltas."""
    result = client.responses.create(**{"model": "any", "input": "Hi", "stream": stream} | fields)
    if not stream:
        return Response.model_validate(result.to_dict())
    events = [STREAM_EVENT_ADAPTER.validate_python(event.to_dict()) for event in result]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for index, item in enumerate(response.output):
        item_events = [event for event in events if getattr(event, "output_index", None) == index]
        assert (item_events[0].type, item_events[0].item.id) == ("response.output_item.added", item.id)
        assert item_events[-1].item == item
        assert "".join(getattr(event, "delta", "") for event in item_events) == get_streamed_text(item)
    return response


def get_streamed_text(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else getattr(item, "input", "")


def get_function_calls(response):
    return [(item.name, item.arguments) for item in response.output if item.type == "function_call"]


@parametrize_stream
def test_reasoning_message_and_function_call_items_are_in_order(stream):
    client, _ = create_scripted_client(["<think>Two cities.</think>鱻🦩 first.", OSLO_CALL, LIMA_CALL])
    response = create_response(client, stream, tools=TOOLS)
    item_types = [item.type for item in response.output]
    assert item_types == ["reasoning", "message", "function_call", "function_call"]
    assert (response.output[0].content[0].text, response.output_text) == ("Two cities.", "鱻🦩 first.")
    expected_calls = [(tool_call.name, tool_call.arguments) for tool_call in (OSLO_CALL, LIMA_CALL)]
    assert get_function_calls(response) == expected_calls
    assert response.output[2].call_id != response.output[3].call_id
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder"])
def test_history_renders_the_same_prompt_as_chat_completions(template):
    reply = ["<think>Two cities.</think>Checking.", OSLO_CALL, LIMA_CALL]
    client, engine = create_scripted_client(reply, "Done.", reply, "Done.", template=template)
    user_message = {"role": "user", "content": "Hi"}
    messages = [{"role": "developer", "content": "Be brief."}, user_message]

    output = create_response(client, input=messages, tools=TOOLS[:1]).output
    oslo_item, lima_item = output[-2:]
    # The results are in the reverse order of the calls.
    results = [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": [{"type": "input_text", "text": text}],
        }
        for item, text in ((lima_item, "warm"), (oslo_item, "cold"))
    ]
    history = [user_message, *output, *results]
    create_response(client, instructions="Be brief.", input=history, tools=TOOLS[:1])

    completions = client.chat.completions
    message = completions.create(model="any", messages=messages, tools=[WEATHER_TOOL]).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": tool_call.id, "content": text}
        for tool_call, text in zip(message.tool_calls, ("cold", "warm"), strict=True)
    ]
    completions.create(model="any", messages=[*messages, message, *results], tools=[WEATHER_TOOL])

    assert engine.prompts[:2] == engine.prompts[2:]


@parametrize_stream
def test_truncated_response_is_incomplete_and_has_no_partial_call(stream):
    client, _ = create_scripted_client(OSLO_CALL, "A long story")
    response = create_response(client, stream, tools=TOOLS, max_output_tokens=40)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output == []
    (message,) = create_response(client, stream, max_output_tokens=6).output
    assert (message.status, message.content[0].text) == ("incomplete", "A long")


@parametrize_stream
@pytest.mark.parametrize(
    "tool_choice",
    [
        {"type": "function", "name": "ring"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "ring"}]},
    ],
)
def test_tool_choice_is_enforced(stream, tool_choice):
    client, _ = create_scripted_client(OSLO_CALL, call("ring"))
    response = create_response(client, stream, tools=TOOLS, tool_choice=tool_choice)
    assert get_function_calls(response) == [("ring", "{}")]


def test_parallel_tool_calls_can_be_disabled():
    client, _ = create_scripted_client([OSLO_CALL, LIMA_CALL], OSLO_CALL)
    assert len(get_function_calls(create_response(client, tools=TOOLS, parallel_tool_calls=False))) == 1


@parametrize_stream
def test_structured_output_matches_its_schema(stream):
    client, _ = create_scripted_client('{"days": 0}', '{"city": "Oslo"}')
    text_format = {"type": "json_schema", "name": "city", "schema": WEATHER_TOOL["function"]["parameters"]}
    response = create_response(client, stream, text={"format": text_format})
    assert json.loads(response.output_text) == {"city": "Oslo"}


@parametrize_stream
def test_logprobs_are_returned_when_included(stream):
    client, _ = create_scripted_client("Yes")
    response = create_response(client, stream, include=["message.output_text.logprobs"], top_logprobs=1)
    logprobs = response.output[0].content[0].logprobs
    assert [entry.top_logprobs[0].token for entry in logprobs] == ["Y", "e", "s"]


def test_effort_none_disables_thinking():
    client, engine = create_scripted_client("Hi.", "Hi.", template="qwen3")
    create_response(client)
    create_response(client, reasoning={"effort": "none"})
    assert ["</think>" in prompt for prompt in engine.prompts] == [False, True]


def test_stream_sends_progress_events_while_a_call_is_generated(monkeypatch):
    monkeypatch.setattr("surecall.protocols.responses._PROGRESS_INTERVAL_SECONDS", 0)
    client, _ = create_scripted_client(OSLO_CALL)
    with client.responses.stream(model="any", input="Hi", tools=TOOLS) as stream:
        assert [event.type for event in stream].count("response.in_progress") > 1
        assert len(get_function_calls(stream.get_final_response())) == 1


def test_ignored_fields_are_accepted():
    client, _ = create_scripted_client("Hi.")
    response = create_response(
        client,
        background=False,
        include=["reasoning.encrypted_content"],
        metadata={"run": "7"},
        previous_response_id=None,
        reasoning={"summary": "auto"},
        store=True,
        text={"verbosity": "low"},
        truncation="auto",
        user="ada",
    )
    assert (response.output_text, response.metadata) == ("Hi.", {"run": "7"})


@parametrize_stream
@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"background": True}, "background"),
        ({"extra_body": {"guided_json": {"type": "object"}}}, "guided_json"),
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "text": "Hi"}]}, "goes in `content`"),
        ({"tools": [{"type": "custom", "name": f"t{index}"} for index in range(513)]}, "512 custom tools"),
        ({"input": [{"type": "item_reference"}]}, "requires `id`"),
        ({"input": [{"type": "function_call_output", "output": "1"}]}, "call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "input_image"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_text", "content": "Hi"}]}]},
            "goes in `text`",
        ),
        ({"tools": [{"name": "ring", "input_schema": {"type": "object"}}]}, "goes in `parameters`"),
        ({"tools": [WEATHER_TOOL]}, "no `function` here"),
        ({"text": {"type": "json_schema", "schema": {"type": "object"}}}, "goes in `format`"),
        ({"tools": [TOOLS[0] | {"type": "functions"}]}, "check its `type`"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "other"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "schema"),
    ],
)
def test_unsupported_field_returns_400_with_its_name(stream, fields, expected_message):
    client, engine = create_scripted_client("Hi.")
    with pytest.raises(openai.BadRequestError) as exc_info:
        create_response(client, stream, **fields)
    assert expected_message in exc_info.value.body["message"]
    assert not engine.prompts
