"""The rounds, events and stop conditions of a run."""

import asyncio
import copy
import datetime

import httpx2
import openai
import pytest

from surecall import Toolbox
from tests.toolbox.mock_model import MockModel, get_outcomes, get_tool_results, make_call


def add(a: int, b: int = 0):
    return a + b


def test_call_is_executed_and_its_result_is_sent_to_the_model(run_toolbox):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+2?"}]
    original_messages = copy.deepcopy(messages)
    model = MockModel(make_call("add", a=1, b=2), "It is 3.")
    result = run_toolbox(
        Toolbox([add]), model, messages, temperature=0, model="m", today=datetime.date(2027, 2, 28)
    )
    assert (result.status, result.text, result.rounds, messages) == ("done", "It is 3.", 2, original_messages)
    assert result.messages[:2] == original_messages
    assert result.messages[3] == {"role": "tool", "tool_call_id": "c1_0", "content": "3"}
    assert [(tool_call.name, tool_call.arguments, tool_call.result) for tool_call in result.calls] == [
        ("add", {"a": 1, "b": 2}, 3)
    ]
    first_request, second_request = model.requests
    assert (second_request["temperature"], second_request["model"]) == (0, "m")
    assert second_request["messages"][:2] == first_request["messages"]
    system_text = first_request["messages"][0]["content"]
    assert system_text.startswith("Be brief.")
    assert all(text in system_text for text in ("Sunday, 2027-02-28", "2027-03-01", "ask"))


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_forced_tool_choice_applies_to_the_first_round_only(tool_choice):
    model = MockModel(make_call("add", a=1))
    Toolbox([add]).run(model.client, "Go.", tool_choice=tool_choice)
    assert [request.get("tool_choice") for request in model.requests] == [tool_choice, None]


def test_reaching_max_rounds_keeps_a_complete_transcript(run_toolbox):
    model = MockModel(*(make_call("add", a=n) for n in range(9)))
    result = run_toolbox(Toolbox([add]), model, "Go.", max_rounds=3)
    assert (result.status, len(model.requests), get_tool_results(result)) == (
        "max_rounds",
        3,
        ["0", "1", "2"],
    )


def test_third_consecutive_identical_call_ends_the_run(run_toolbox):
    same = make_call("add", a=1, b=2)
    reordered = make_call("add", b=2, a=1)
    other = make_call("add", a=5)
    result = run_toolbox(Toolbox([add]), MockModel(same, same, other, same, reordered, same), "Go.")
    assert (result.status, get_outcomes(result)) == ("repeated", ["ok"] * 5 + ["not_run"])
    assert result.messages[-1]["role"] == "tool"


def test_stream_yields_calls_results_and_text_in_order():
    events = list(Toolbox([add]).stream(MockModel(make_call("add", a=1), "Hi").client, "Go."))
    assert [event.type for event in events] == ["call", "result", "text", "text", "finished"]
    assert (events[0].call.outcome, events[1].call.result, events[2].text) == ("pending", 1, "H")


def test_request_error_carries_the_partial_result(run_toolbox):
    with pytest.raises(openai.InternalServerError) as error_info:
        run_toolbox(Toolbox([add]), MockModel(make_call("add", a=1), httpx2.Response(500)), "Go.")
    assert (error_info.value.toolbox_result.status, get_tool_results(error_info.value.toolbox_result)) == (
        "failed",
        ["1"],
    )


def test_run_methods_accept_either_client_and_run_works_inside_an_event_loop():
    async def run_with_each_method():
        model = MockModel(*[make_call("add", a=1), "Hi"] * 3)
        toolbox = Toolbox([add])
        streamed_result = [event async for event in toolbox.astream(model.client, "Go.")][-1].result
        return (
            streamed_result,
            toolbox.run(model.client, "Go."),
            list(toolbox.stream(model.async_client, "Go."))[-1].result,
        )

    assert [result.text for result in asyncio.run(run_with_each_method())] == ["Hi"] * 3


def test_transcript_with_sdk_objects_and_unanswered_calls_can_be_continued():
    model = MockModel(make_call("add", a=1))
    sdk_message = model.client.chat.completions.create(model="m", messages=[]).choices[0].message
    Toolbox([add]).run(
        model.client, [{"role": "user", "content": "Go."}, sdk_message, {"role": "user", "content": "No."}]
    )
    assert [message["role"] for message in model.requests[-1]["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "user",
    ]


def test_invalid_arguments_stay_in_the_transcript_but_are_not_sent_back():
    model = MockModel(make_call("add", '{"a": 1'))
    result = Toolbox([add]).run(model.client, "Go.")
    assert result.messages[1]["tool_calls"][0]["function"]["arguments"] == '{"a": 1'
    assert model.requests[1]["messages"][2]["tool_calls"][0]["function"]["arguments"] == "{}"
