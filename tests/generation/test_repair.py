"""Output validation and repair attempts."""

import copy

import openai
import pytest

from surecall.errors import GrammarError
from surecall.testing import call
from tests.chat_requests import (
    HELLO_MESSAGES,
    TEMPLATE_PER_CALL_SYNTAX,
    WEATHER_TOOL,
    create_completion,
    create_scripted_client,
    get_tool_calls,
    make_tool,
)

INVALID_CALL = call("get_weather", {"city": "Lima", "days": 0})
OSLO_CALL = call("get_weather", {"city": "Oslo"})
LIMA_CALL = call("get_weather", {"city": "Lima"})


@pytest.mark.parametrize("template", TEMPLATE_PER_CALL_SYNTAX)
def test_reprompt_reports_issues_without_mutating_the_request(template):
    client, engine = create_scripted_client(INVALID_CALL, LIMA_CALL, template=template)
    messages = copy.deepcopy(HELLO_MESSAGES)
    tools = [copy.deepcopy(WEATHER_TOOL)]
    response = create_completion(client, messages, tools=tools)
    assert get_tool_calls(response) == [("get_weather", {"city": "Lima"})]
    assert "days: 0 is less than the minimum of 1" in engine.prompts[1]
    assert engine.prompts[1].count("system") == engine.prompts[0].count("system")
    assert (messages, tools) == (HELLO_MESSAGES, [WEATHER_TOOL])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "invalid_output",
    [
        INVALID_CALL,
        call("ring_gong"),
        call("get_weather", '{"city": "a", "city": "b"}'),
        call("get_weather", '{"city": "a", "days": NaN}'),
        call("get_weather", '{"city": "a", "x": 1e999}'),
        call("get_weather", '{"city": "\\ud800"}'),
        call("get_weather", '{"city": '),
        call("get_weather", '{"city": "a", "x": ' + "[" * 5000 + "]" * 5000 + "}"),
        "<tool_call>\nring it\n</tool_call>",
        "<tool_call>",
    ],
)
def test_exhausted_repairs_raise_an_error_with_the_raw_output(invalid_output, stream):
    client, engine = create_scripted_client(invalid_output, invalid_output, invalid_output)
    with pytest.raises(openai.APIError if stream else openai.UnprocessableEntityError) as failure:
        create_completion(client, tools=[WEATHER_TOOL], stream=stream, max_tokens=20_000)
    assert failure.value.body["raw_output"].startswith("<tool_call>")
    assert len(engine.prompts) == 3


def test_usage_counts_every_attempt():
    one_attempt = create_completion(create_scripted_client(LIMA_CALL)[0], tools=[WEATHER_TOOL])
    three_attempts = create_completion(
        create_scripted_client(INVALID_CALL, INVALID_CALL, LIMA_CALL)[0], tools=[WEATHER_TOOL]
    )
    assert three_attempts.usage.completion_tokens > 3 * one_attempt.usage.completion_tokens
    assert three_attempts.usage.prompt_tokens > 3 * one_attempt.usage.prompt_tokens
    assert (one_attempt.surecall["repairs"], three_attempts.surecall["repairs"]) == (0, 2)


@pytest.mark.parametrize("stream", [False, True])
def test_text_generated_during_a_repair_is_dropped(stream):
    client, _ = create_scripted_client(["Looking.\n", INVALID_CALL], ["Sorry about that.\n", LIMA_CALL])
    response = create_completion(client, tools=[WEATHER_TOOL], stream=stream)
    assert response.choices[0].message.content == "Looking."


@pytest.mark.parametrize("repair_output", [[LIMA_CALL], [LIMA_CALL, OSLO_CALL]])
def test_repair_neither_loses_nor_duplicates_a_valid_call(repair_output):
    client, _ = create_scripted_client([INVALID_CALL, OSLO_CALL], repair_output)
    response = create_completion(client, tools=[WEATHER_TOOL])
    assert [arguments["city"] for _, arguments in get_tool_calls(response)] == ["Lima", "Oslo"]


def test_repeating_the_valid_call_does_not_repair_the_invalid_one():
    client, _ = create_scripted_client([OSLO_CALL, INVALID_CALL], OSLO_CALL, LIMA_CALL)
    response = create_completion(client, tools=[WEATHER_TOOL])
    assert [arguments["city"] for _, arguments in get_tool_calls(response)] == ["Oslo", "Lima"]


def test_grammar_error_is_logged_and_retried_with_a_simplified_grammar(caplog):
    client, _ = create_scripted_client(
        GrammarError("The grammar failed: too complex"), INVALID_CALL, LIMA_CALL
    )
    response = create_completion(client, tools=[WEATHER_TOOL])
    assert get_tool_calls(response) == [("get_weather", {"city": "Lima"})]
    assert "too complex" in caplog.text


def test_reprompt_exceeding_the_context_fails_the_repair():
    client, engine = create_scripted_client(call("get_weather", {"city": "x" * 500, "days": 0}))
    object.__setattr__(engine.model_config, "context_length", 1400)
    with pytest.raises(openai.UnprocessableEntityError, match="minimum"):
        create_completion(client, tools=[WEATHER_TOOL])


@pytest.mark.parametrize(
    ("constraint", "expected_feedback"),
    [
        ({"uniqueItems": True}, 'must be unique: ["a", "b"]'),
        ({"contains": {"const": "c"}}, '{"const": "c"} (rule'),
    ],
)
def test_reprompt_shows_the_expected_value(constraint, expected_feedback):
    client, engine = create_scripted_client(
        call("tag", {"tags": ["a", "b", "a"]}), call("tag", {"tags": ["c"]})
    )
    create_completion(client, tools=[make_tool("tag", tags={"type": "array", **constraint})])
    assert expected_feedback in engine.prompts[1]


BOOK_TOOL = make_tool("book", seats={"type": "integer", "minimum": 1})
BOOK_CALL = call("book", {"seats": 2})


@pytest.mark.parametrize(
    "repair_output",
    [[BOOK_CALL, BOOK_CALL], [BOOK_CALL, LIMA_CALL], [BOOK_CALL, OSLO_CALL, call("book", {"seats": 3})]],
)
def test_longer_repair_replaces_only_the_invalid_call(repair_output):
    client, _ = create_scripted_client([OSLO_CALL, call("book", {"seats": 0})], repair_output)
    response = create_completion(client, tools=[WEATHER_TOOL, BOOK_TOOL])
    assert get_tool_calls(response) == [("get_weather", {"city": "Oslo"}), ("book", {"seats": 2})]


def test_duplicate_key_in_a_json_answer_is_repaired():
    client, engine = create_scripted_client('{"n": 99, "n": 1}', '{"n": 2}')
    response = create_completion(client, response_format={"type": "json_object"})
    assert response.choices[0].message.content == '{"n": 2}'
    assert "appears more than once" in engine.prompts[1]


@pytest.mark.parametrize(("call_count", "finish_reason"), [(32, "tool_calls"), (40, "length")])
def test_calls_beyond_the_limit_end_the_choice_with_length(call_count, finish_reason):
    client, _ = create_scripted_client([call("book", {"seats": index + 1}) for index in range(call_count)])
    response = create_completion(client, tools=[BOOK_TOOL])
    assert (len(get_tool_calls(response)), response.choices[0].finish_reason) == (32, finish_reason)


@pytest.mark.parametrize(
    ("ending", "fields"), [("", {"response_format": {"type": "json_object"}}), ("</think>Done.", {})]
)
def test_call_in_unclosed_reasoning_is_prompted_again(ending, fields):
    """The second `ending` is what the grammar forces when the model tries to stop after the call."""
    markup = '<tool_call>\n{"name": "book", "arguments": {"seats": 2}}\n</tool_call>'
    client, engine = create_scripted_client(f"<think>I should book.\n{markup}{ending}", BOOK_CALL)
    object.__setattr__(engine.model_config, "enforces_grammar", True)
    assert get_tool_calls(create_completion(client, tools=[BOOK_TOOL], **fields)) == [("book", {"seats": 2})]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("repair_output", "expected"),
    [("Sure. It is cold.", "Sure. It is cold."), ("It is cold.", "Sure.\nIt is cold."), ("Sure.", "Sure.")],
)
def test_text_is_not_repeated_after_a_repair(repair_output, expected, stream):
    client, _ = create_scripted_client(["Sure.", OSLO_CALL], repair_output)
    response = create_completion(client, tools=[WEATHER_TOOL], tool_choice="none", stream=stream)
    assert response.choices[0].message.content == expected
