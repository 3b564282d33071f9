"""Requests to surecall and to other OpenAI-compatible servers."""

import asyncio
import json

import httpx2
import openai
import pytest

from surecall import AsyncOpenAI, OpenAI, Toolbox, testing, tool
from tests.toolbox.mock_model import MockModel, get_outcomes, get_tool_results, make_call


def add(a: int, b: int = 0):
    return a + b


def build_response(finish_reason, *functions):
    tool_calls = [{"id": "a", "type": "function", "function": function} for function in functions]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "tool_calls": tool_calls},
        "finish_reason": finish_reason,
    }
    return httpx2.Response(200, json={"choices": [choice]})


def test_surecall_client_needs_no_model_name():
    engine = testing.ScriptedEngine([testing.call("add", {"a": 1, "b": 2}), "三"] * 2)
    toolbox = Toolbox([add])
    assert toolbox.run(OpenAI(engine=engine), "Go.").text == "三"
    assert asyncio.run(toolbox.arun(AsyncOpenAI(engine=engine), "Go.")).calls[0].result == 3


def test_call_truncated_after_its_name_is_not_run_with_default_arguments():
    def delete_records(record_id: str | None = None): ...

    result = Toolbox([delete_records]).run(
        MockModel(build_response("length", {"name": "delete_records", "arguments": ""})).client, "Go."
    )
    assert (result.status, result.calls) == ("length", [])


def test_stream_may_omit_a_delta_and_give_all_calls_the_same_index():
    tool_calls = [
        {"index": 0, "id": f"c{n}", "function": {"name": "add", "arguments": f'{{"a": {n}}}'}} for n in (1, 2)
    ]
    choices = [
        {"index": 0},
        *({"index": 0, "delta": {"tool_calls": [tool_call]}} for tool_call in tool_calls),
    ]
    text = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    *_, last_event = Toolbox([add]).stream(MockModel(httpx2.Response(200, text=text)).client, "Go.")
    assert get_tool_results(last_event.result) == ["1", "2"]


def test_model_name_is_optional_if_the_server_has_one_model(run_toolbox):
    model = MockModel(httpx2.Response(404), make_call("add", a=1), model_names=["llama"])
    assert get_tool_results(run_toolbox(Toolbox([add]), model, "Go.")) == ["1"]
    assert [request["model"] for request in model.requests] == ["default", "llama", "llama"]
    with pytest.raises(openai.NotFoundError, match="model="):
        run_toolbox(Toolbox([add]), MockModel(httpx2.Response(404), model_names=["a", "b"]), "Go.")


def test_resumed_run_queries_the_context_length_of_its_saved_model(monkeypatch):
    client = OpenAI(engine=testing.ScriptedEngine([testing.call("get_long_text"), "Done."]))
    toolbox = Toolbox([tool(lambda: "x" * 999, name="get_long_text", confirm=True)])
    retrieved_models = []
    paused = toolbox.run(client, "Go.", model="mine", user="alice")
    monkeypatch.setattr(client.models, "retrieve", retrieved_models.append)
    toolbox.resume(client, paused.state, approve=paused.pending, user="alice")
    assert retrieved_models == ["mine"]


def test_no_call_of_a_truncated_reply_is_executed():
    functions = [{"name": "add", "arguments": text} for text in ('{"a": 1}', '{"a": 2}', '{"a"')]
    model = MockModel(build_response("length", *functions))
    result = Toolbox([tool(add, confirm=True)]).run(model.client, "Go.")
    assert (result.status, get_outcomes(result), len(model.requests)) == ("length", ["not_run"] * 3, 1)
    assert all("token limit" in content for content in get_tool_results(result))


def test_a_stream_that_surecall_truncates_between_calls_ends_as_length():
    calls = [testing.call("add", {"a": n, "b": 123456789}) for n in range(30)]
    client = OpenAI(engine=testing.ScriptedEngine([calls]))
    result = list(Toolbox([add]).stream(client, "Go.", max_tokens=300))[-1].result
    assert (result.status, set(get_outcomes(result))) == ("length", {"not_run"})
