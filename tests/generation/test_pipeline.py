"""Tool choice, finish reasons and reasoning, tested through the client with and without streaming."""

import openai
import pytest

from surecall.testing import call
from tests.chat_requests import (
    TEMPLATE_PER_CALL_SYNTAX,
    WEATHER_TOOL,
    create_completion,
    create_scripted_client,
    get_tool_calls,
    make_tool,
    make_tool_with_schema,
)

OSLO_CALL = call("get_weather", {"city": "Oslo"})
LIMA_CALL = call("get_weather", {"city": "Lima"})
TOOLS = [WEATHER_TOOL, make_tool("close_gate")]
parametrize_templates = pytest.mark.parametrize("template", TEMPLATE_PER_CALL_SYNTAX)
pytestmark = pytest.mark.parametrize("stream", [False, True])


def make_tool_choice(name):
    return {"type": "function", "function": {"name": name}}


@parametrize_templates
def test_required_tool_choice_returns_a_call_without_text(template, stream):
    # Llama's calls have no marker, so they are not recognized after text.
    second_output = OSLO_CALL if template == "llama3_1" else ["Very well.\n", OSLO_CALL]
    client, _ = create_scripted_client("Good evening to you.", second_output, template=template)
    response = create_completion(client, tools=TOOLS, tool_choice="required", stream=stream)
    assert get_tool_calls(response) == [("get_weather", {"city": "Oslo"})]
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (None, "tool_calls")


@parametrize_templates
def test_tool_choice_none_returns_text(template, stream):
    client, engine = create_scripted_client(OSLO_CALL, "I cannot.", template=template)
    response = create_completion(client, tools=TOOLS, tool_choice="none", stream=stream)
    assert (response.choices[0].message.content, get_tool_calls(response)) == ("I cannot.", [])
    assert "close_gate" not in engine.prompts[0]


@pytest.mark.parametrize(
    "tool_choice",
    [
        make_tool_choice("close_gate"),
        {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [make_tool_choice("close_gate")]},
        },
    ],
)
def test_only_the_chosen_tool_is_called(tool_choice, stream):
    client, _ = create_scripted_client(OSLO_CALL, call("close_gate"))
    response = create_completion(client, tools=TOOLS, tool_choice=tool_choice, stream=stream)
    assert get_tool_calls(response) == [("close_gate", {})]


@pytest.mark.parametrize(
    "tool_choice", [make_tool_choice("open_gate"), "any", {"type": "custom", "custom": {"name": "x"}}, 1, []]
)
def test_invalid_tool_choice_is_rejected(tool_choice, stream):
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        create_completion(create_scripted_client()[0], tools=TOOLS, tool_choice=tool_choice, stream=stream)


@parametrize_templates
@pytest.mark.parametrize(("parallel", "expected_count"), [(True, 2), (False, 1)])
def test_parallel_tool_calls_can_be_disabled(template, parallel, expected_count, stream):
    client, _ = create_scripted_client([OSLO_CALL, LIMA_CALL], template=template)
    response = create_completion(client, tools=TOOLS, parallel_tool_calls=parallel, stream=stream)
    assert len(get_tool_calls(response)) == expected_count


@parametrize_templates
@pytest.mark.parametrize("parameters", [None, {}, {"type": "object", "properties": {}}])
def test_a_tool_without_arguments_gets_an_empty_object(template, parameters, stream):
    client, _ = create_scripted_client(call("f"), template=template)
    response = create_completion(client, tools=[make_tool_with_schema(parameters)], stream=stream)
    assert response.choices[0].message.tool_calls[0].function.arguments == "{}"


@parametrize_templates
def test_truncated_output_keeps_complete_calls_and_is_not_retried(template, stream):
    client, engine = create_scripted_client(
        [OSLO_CALL, call("get_weather", {"city": "far, " * 200})], template=template
    )
    response = create_completion(client, tools=TOOLS, max_tokens=120, stream=stream)
    assert get_tool_calls(response) == [("get_weather", {"city": "Oslo"})]
    assert (response.choices[0].finish_reason, response.choices[0].message.content) == ("length", None)
    assert len(engine.prompts) == 1


@parametrize_templates
def test_unicode_and_large_integers_are_preserved(template, stream):
    client, _ = create_scripted_client(
        "鱻🦩 é", call("f", {"s": "鱻🦩", "n": 72057594037927937}), template=template
    )
    tools = [make_tool("f", s={"type": "string"}, n={"type": "integer"})]
    assert create_completion(client, tools=tools, stream=stream).choices[0].message.content == "鱻🦩 é"
    response = create_completion(client, tools=tools, stream=stream)
    assert get_tool_calls(response) == [("f", {"s": "鱻🦩", "n": 72057594037927937})]


def test_number_literals_are_preserved(stream):
    arguments = '{"ratio":0.10,"mass":3e25}'
    response = create_completion(
        create_scripted_client(call("f", arguments))[0], tools=[make_tool("f")], stream=stream
    )
    assert response.choices[0].message.tool_calls[0].function.arguments == arguments


@parametrize_templates
def test_response_format_constrains_the_answer_but_not_calls(template, stream):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    fields = {
        "tools": TOOLS,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    client, _ = create_scripted_client(OSLO_CALL, '{"name": 1}', '{"name": "<tool_call>"}', template=template)
    response = create_completion(client, stream=stream, **fields)
    assert get_tool_calls(response) == [("get_weather", {"city": "Oslo"})]
    response = create_completion(client, stream=stream, **fields)
    assert response.choices[0].message.content == '{"name": "<tool_call>"}'


def test_empty_call_list_is_retried_for_a_text_answer(stream):
    client, _ = create_scripted_client(
        "<tool_call>[]</tool_call>", "Good evening!", template="smollm2", max_repairs=0
    )
    response = create_completion(client, tools=TOOLS, stream=stream)
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (
        "Good evening!",
        "stop",
    )


@pytest.mark.parametrize(("template", "think_open"), [("qwen3", "<think>\n"), ("qwen3_thinking_2507", "")])
def test_reasoning_is_separated_and_ignores_stop_strings(template, think_open, stream):
    client, _ = create_scripted_client(
        f"{think_open}I will finish with DONE\n</think>\n\nHello DONE more", template=template
    )
    message = create_completion(client, stop=["DONE"], stream=stream).choices[0].message
    assert (message.reasoning_content, message.content) == ("I will finish with DONE", "Hello ")


def test_repeated_closing_tag_of_the_reasoning_is_dropped(stream):
    client, _ = create_scripted_client("<think>Done.</think>\n</think>\nHello", template="qwen3")
    message = create_completion(client, tools=TOOLS, stream=stream).choices[0].message
    assert (message.reasoning_content, message.content) == ("Done.", "Hello")


def test_call_inside_reasoning_triggers_a_repair(stream):
    reasoning = '<think>\n<tool_call>\n{"name": "close_gate", "arguments": {}}\n</tool_call>\n</think>\n\n'
    client, _ = create_scripted_client(reasoning, [reasoning, OSLO_CALL], template="qwen3")
    response = create_completion(client, tools=TOOLS, stream=stream)
    assert get_tool_calls(response) == [("get_weather", {"city": "Oslo"})]


@pytest.mark.parametrize(
    "fields", [{"max_tokens": 200}, {"reasoning_effort": "low"}, {"reasoning_effort": "none"}]
)
def test_thinking_budget_reserves_tokens_for_the_call(fields, stream):
    client, engine = create_scripted_client("on and " * 2000, OSLO_CALL, template="qwen3_thinking_2507")
    response = create_completion(client, tools=TOOLS, tool_choice="required", stream=stream, **fields)
    assert get_tool_calls(response) == [("get_weather", {"city": "Oslo"})]
    assert engine.prompts[1].endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("template", "effort", "expected_suffix"),
    [
        ("qwen3", "none", "</think>\n\n"),
        ("qwen3", "high", "assistant\n"),
        ("qwen3_5_nothink", "high", "<think>\n"),
    ],
)
def test_reasoning_effort_switches_thinking(template, effort, expected_suffix, stream):
    client, engine = create_scripted_client("a</think>b", template=template)
    create_completion(client, reasoning_effort=effort, stream=stream)
    assert engine.prompts[0].endswith(expected_suffix)


def test_a_json_answer_that_mentions_a_tool_is_not_a_call(stream):
    answer = '{"tool": "get_weather", "args": {"city": "Oslo"}}'
    client, _ = create_scripted_client(answer, template="llama3_1")
    response = create_completion(client, tools=TOOLS, response_format={"type": "json_object"}, stream=stream)
    assert (response.choices[0].message.content, get_tool_calls(response)) == (answer, [])


@parametrize_templates
def test_tool_names_with_punctuation_are_preserved(template, stream):
    names = ["shelf.find-book", "shelf.find", "depot:count"]
    client, _ = create_scripted_client([call(name) for name in names], template=template)
    response = create_completion(client, tools=list(map(make_tool, names)), stream=stream)
    assert get_tool_calls(response) == [(name, {}) for name in names]
