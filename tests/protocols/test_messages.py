"""Anthropic Messages, through the Anthropic SDK."""

import json

import anthropic
import pytest

from surecall.testing import call
from tests.chat_requests import HELLO_MESSAGES, WEATHER_TOOL, create_completion, create_scripted_client

WEATHER_SCHEMA = WEATHER_TOOL["function"]["parameters"]
ANTHROPIC_WEATHER_TOOL = {
    "name": "get_weather",
    "description": "Does get_weather.",
    "input_schema": WEATHER_SCHEMA,
}
TOOLS = [ANTHROPIC_WEATHER_TOOL, {"name": "ring", "input_schema": {"type": "object"}}]
OSLO_CALL = call("get_weather", {"city": "Oslo"})
LIMA_CALL = call("get_weather", {"city": "Lima"})
THINKING_ENABLED = {"type": "enabled", "budget_tokens": 1024}
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
parametrize_stream = pytest.mark.parametrize("stream", [False, True])


def create_anthropic_client(surecall_client):
    return anthropic.Anthropic(
        base_url="inproc://local", api_key="unused", http_client=surecall_client.http_client
    )


def create_scripted_anthropic_client(*replies, **options):
    surecall_client, engine = create_scripted_client(*replies, **options)
    return create_anthropic_client(surecall_client), engine


def create_message(client, stream=False, **fields):
    fields = {"model": "any", "max_tokens": 999, "messages": HELLO_MESSAGES} | fields
    if not stream:
        return client.messages.create(**fields)
    with client.messages.stream(**fields) as events:
        return events.get_final_message()


def get_tool_uses(message):
    return [(block.name, block.input) for block in message.content if block.type == "tool_use"]


@parametrize_stream
def test_thinking_text_and_tool_use_blocks_are_in_order(stream):
    client, engine = create_scripted_anthropic_client(
        ["<think>Two cities.</think>鱻🦩 first.", OSLO_CALL, LIMA_CALL]
    )
    message = create_message(client, stream, tools=TOOLS, thinking=THINKING_ENABLED)
    thinking_block, text_block, first_tool_use, second_tool_use = message.content
    assert thinking_block.thinking == "Two cities."
    assert thinking_block.signature
    assert (text_block.text, message.stop_reason) == ("鱻🦩 first.", "tool_use")
    assert get_tool_uses(message) == [("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Lima"})]
    assert first_tool_use.id != second_tool_use.id
    token_count = client.messages.count_tokens(
        model="any", messages=HELLO_MESSAGES, tools=TOOLS, thinking=THINKING_ENABLED
    )
    prompt_token_ids = engine.model_config.tokenizer.encode(engine.prompts[0])
    assert message.usage.input_tokens == token_count.input_tokens == len(prompt_token_ids)


@parametrize_stream
def test_thinking_is_disabled_by_default_and_can_be_omitted(stream):
    client, engine = create_scripted_anthropic_client("Hello.", template="qwen3")
    assert create_message(client, stream).stop_reason == "end_turn"
    assert "</think>" in engine.prompts[0]
    client, _ = create_scripted_anthropic_client("<think>Hm.</think>Hello.")
    message = create_message(client, stream, thinking=THINKING_ENABLED | {"display": "omitted"})
    assert [block.text for block in message.content] == ["Hello."]


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder"])
def test_history_renders_the_same_prompt_as_chat_completions(template):
    reply = ["<think>Two cities.</think>Checking.", OSLO_CALL, LIMA_CALL]
    openai_client, engine = create_scripted_client(reply, "Done.", reply, "Done.", template=template)

    anthropic_client = create_anthropic_client(openai_client)
    fields = {
        "tools": [ANTHROPIC_WEATHER_TOOL],
        "thinking": THINKING_ENABLED,
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    }
    content = create_message(anthropic_client, **fields).content
    oslo_tool_use, lima_tool_use = content[-2:]
    # The results are in the reverse order of the calls.
    user_blocks = [
        {"type": "tool_result", "tool_use_id": tool_use.id, "content": [{"type": "text", "text": text}]}
        for tool_use, text in ((lima_tool_use, "warm"), (oslo_tool_use, "cold"))
    ]
    user_blocks.append({"type": "text", "text": "Go on."})
    history = [
        *HELLO_MESSAGES,
        {"role": "assistant", "content": content},
        {"role": "user", "content": user_blocks},
    ]
    create_message(anthropic_client, messages=history, **fields)

    history = [{"role": "system", "content": "Be brief."}, *HELLO_MESSAGES]
    fields = {"tools": [WEATHER_TOOL], "reasoning_effort": "low"}
    message = create_completion(openai_client, history, **fields).choices[0].message
    history.append(message)
    for tool_call, text in zip(message.tool_calls, ("cold", "warm"), strict=True):
        history.append({"role": "tool", "tool_call_id": tool_call.id, "content": text})
    create_completion(openai_client, [*history, {"role": "user", "content": "Go on."}], **fields)

    assert engine.prompts[:2] == engine.prompts[2:]


@parametrize_stream
def test_number_literals_are_preserved_in_request_and_response(stream):
    arguments = '{"ticket": 72057594037927937, "ratio": [0.10, 0.12345678901234567890123], "mass": 3e25}'
    client, engine = create_scripted_client(call("ring", arguments))
    history = [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "ring", "input": "PLACEHOLDER"}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]},
    ]
    body = json.dumps({"messages": HELLO_MESSAGES + history, "tools": TOOLS, "stream": stream})
    body = body.replace('"PLACEHOLDER"', arguments)
    response = client.http_client.post("inproc://local/v1/messages", content=body)
    assert arguments in engine.prompts[0]
    expected_text = json.dumps(arguments) if stream else arguments  # `partial_json` is a JSON string
    assert expected_text in response.text


def test_prompt_includes_tool_errors_and_input_examples():
    client, engine = create_scripted_anthropic_client("Sorry.")
    history = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "ring", "input": {}}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": "7", "is_error": True}],
        },
    ]
    tool = ANTHROPIC_WEATHER_TOOL | {"input_examples": [{"city": "Quito"}]}
    create_message(client, messages=HELLO_MESSAGES + history, tools=[tool])
    assert "failed: 7" in engine.prompts[0]
    assert "Quito" in engine.prompts[0]


@parametrize_stream
@pytest.mark.parametrize(
    ("tool_choice", "replies", "expected_names"),
    [
        ({"type": "any"}, ["No.", OSLO_CALL], ["get_weather"]),
        ({"type": "tool", "name": "ring"}, [OSLO_CALL, call("ring")], ["ring"]),
        (
            {"type": "auto", "disable_parallel_tool_use": True},
            [[OSLO_CALL, LIMA_CALL], OSLO_CALL],
            ["get_weather"],
        ),
        ({"type": "none"}, [OSLO_CALL, "No."], []),
    ],
)
def test_tool_choice_is_enforced(stream, tool_choice, replies, expected_names):
    client, _ = create_scripted_anthropic_client(*replies)
    message = create_message(client, stream, tools=TOOLS, tool_choice=tool_choice)
    assert [name for name, _ in get_tool_uses(message)] == expected_names


@parametrize_stream
def test_stop_reason_reports_stop_sequence_and_max_tokens(stream):
    client, _ = create_scripted_anthropic_client("One. END Two.", OSLO_CALL)
    message = create_message(client, stream, stop_sequences=["END"])
    assert message.content[0].text == "One. "
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")
    message = create_message(client, stream, tools=TOOLS, max_tokens=40)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 40)


@parametrize_stream
def test_structured_output_matches_its_schema(stream):
    client, _ = create_scripted_anthropic_client('{"days": 0}', '{"city": "Oslo"}')
    output_config = {"format": {"type": "json_schema", "schema": WEATHER_SCHEMA}}
    message = create_message(client, stream, output_config=output_config)
    assert json.loads(message.content[0].text) == {"city": "Oslo"}


def test_unrepaired_output_returns_422_with_the_raw_output():
    client, _ = create_scripted_anthropic_client(call("get_weather"), max_repairs=0)
    with pytest.raises(anthropic.UnprocessableEntityError) as exc_info:
        create_message(client, tools=TOOLS)
    assert "get_weather" in exc_info.value.body["error"]["details"]["raw_output"]


@parametrize_stream
@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"extra_body": {"thread": {"type": "create"}}}, "thread"),
        ({"messages": [], "extra_body": {"thread": {"type": "continue"}}}, "thread"),
        ({"tools": [WEATHER_TOOL["function"]]}, "goes in `input_schema`"),
        ({"tools": [{"name": "ring", "inputSchema": {"type": "object"}}]}, "goes in `input_schema`"),
        ({"container": "box"}, "container"),
        ({"extra_body": {"context_management": {"edits": [{"type": "compact"}]}}}, "context_management"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        ({"messages": [{"role": "user", "content": [IMAGE_BLOCK]}]}, "image"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_use", "id": "a", "name": "f"}]}]},
            "tool_use",
        ),
        ({"tools": [ANTHROPIC_WEATHER_TOOL | {"type": "function"}]}, "check its `type`"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "other"),
    ],
)
def test_unsupported_field_returns_400_with_its_name(stream, fields, expected_message):
    client, engine = create_scripted_anthropic_client("Hi.")
    with pytest.raises(anthropic.BadRequestError) as exc_info:
        create_message(client, stream, **fields)
    error = exc_info.value.body["error"]
    assert error["type"] == "invalid_request_error"
    assert expected_message in error["message"]
    assert not engine.prompts
