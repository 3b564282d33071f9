"""Equivalent message histories are normalized to the same prompt."""

import openai
import pytest

from surecall.testing import call
from tests.chat_requests import HELLO_MESSAGES, WEATHER_TOOL, create_completion, create_scripted_client

PARALLEL_CALLS = [call("get_weather", {"city": "Oslo"}), call("get_weather", {"city": "Lima"})]


def render_follow_up_prompt(build_history):
    """Return the prompt for the history that `build_history(message, oslo_result, lima_result)` builds."""
    client, engine = create_scripted_client(PARALLEL_CALLS, "Done", template="qwen2_5")
    message = create_completion(client, tools=[WEATHER_TOOL]).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": tool_call.id, "content": text}
        for tool_call, text in zip(message.tool_calls, ["chilly", "warm"], strict=True)
    ]
    create_completion(client, [*HELLO_MESSAGES, *build_history(message, *results)], tools=[WEATHER_TOOL])
    return engine.prompts[1]


@pytest.mark.parametrize(
    "build_history",
    [
        lambda message, first, second: [message.model_dump(), first, second],
        lambda message, first, second: [message.model_dump(exclude_none=True), second, first],
        lambda message, first, second: [message, first, message, second],
        lambda message, first, second: [message, message, first, message, second],
        lambda message, first, second: [message, first | {"tool_call_id": "made-up"}, second],
        lambda message, first, second: [message, second, message.to_dict(), first],
        lambda message, first, second: [
            message,
            first | {"content": [{"type": "text", "text": "chilly"}]},
            second,
        ],
        lambda message, first, second: [
            message,
            *({"role": "function", "name": "get_weather", "content": text} for text in ("chilly", "warm")),
        ],
    ],
)
def test_equivalent_histories_render_the_same_prompt(build_history):
    assert render_follow_up_prompt(build_history) == render_follow_up_prompt(lambda *messages: messages)


def test_a_missing_result_does_not_shift_the_others():
    prompt = render_follow_up_prompt(lambda message, first, second: [message, second])
    assert prompt.index("no result") < prompt.index("warm")


def test_late_result_is_moved_next_to_its_call():
    prompt = render_follow_up_prompt(
        lambda message, first, second: [message, second, {"role": "user", "content": "Well?"}, first]
    )
    assert prompt.index("chilly") < prompt.index("warm") < prompt.index("Well?")


def test_the_same_call_in_a_later_round_is_kept():
    prompt = render_follow_up_prompt(
        lambda message, first, second: [message, first, second, message, first, second]
    )
    assert prompt.count("Oslo") == 2


def test_legacy_functions_interface_is_supported():
    client, engine = create_scripted_client(PARALLEL_CALLS, "Chilly.")
    fields = {"functions": [WEATHER_TOOL["function"]]}
    choice = create_completion(client, function_call={"name": "get_weather"}, stream=True, **fields).choices[
        0
    ]
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.arguments == '{"city": "Oslo"}'
    result = {"role": "function", "name": "get_weather", "content": "-3"}
    response = create_completion(client, [*HELLO_MESSAGES, choice.message, result], **fields)
    assert response.choices[0].message.content == "Chilly."
    assert engine.prompts[1].index("Oslo") < engine.prompts[1].index("-3")


def test_calls_in_consecutive_messages_each_get_their_result():
    def split_calls(message, first, second):
        return [
            *({"role": "assistant", "tool_calls": [tool_call]} for tool_call in message.tool_calls),
            first,
            second,
        ]

    prompt = render_follow_up_prompt(split_calls)
    assert prompt.index("Oslo") < prompt.index("chilly") < prompt.index("Lima") < prompt.index("warm")
    assert "no result" not in prompt


def test_calls_with_the_same_id_are_matched_in_order():
    def use_same_id(message, *results):
        calls = [tool_call.to_dict() | {"id": "0"} for tool_call in message.tool_calls]
        return [
            {"role": "assistant", "tool_calls": calls},
            *(result | {"tool_call_id": "0"} for result in results),
        ]

    assert render_follow_up_prompt(use_same_id) == render_follow_up_prompt(lambda *messages: messages)


@pytest.mark.parametrize("call_ids", [["made-up"], ["made-up", "also-made-up"], [None]])
def test_result_that_could_answer_several_calls_is_rejected(call_ids):
    def build_history(message, *results):
        return [
            message,
            *(result | {"tool_call_id": call_id} for result, call_id in zip(results, call_ids, strict=False)),
        ]

    with pytest.raises(openai.BadRequestError, match="could answer any of 2 calls"):
        render_follow_up_prompt(build_history)


def test_results_with_unknown_ids_are_matched_by_tool_name():
    def build_history(message, first, second):
        message = message.to_dict()
        message["tool_calls"][1]["function"]["name"] = "get_forecast"
        return [
            message,
            first | {"tool_call_id": "x"},
            second | {"tool_call_id": "y", "name": "get_forecast"},
        ]

    prompt = render_follow_up_prompt(build_history)
    assert prompt.index("chilly") < prompt.index("warm")
    assert "no result" not in prompt


def test_lone_surrogates_become_replacement_characters_in_process():
    def build_history(message, first, second):
        message = message.to_dict()
        message["tool_calls"][0]["function"]["arguments"] = r'{"city": "Oslo\ud83c"}'
        return [message, first | {"content": "chilly \ud83c"}, second]

    prompt = render_follow_up_prompt(build_history)
    assert "chilly \ufffd" in prompt
    assert '{"city": "Oslo\ufffd"}' in prompt
