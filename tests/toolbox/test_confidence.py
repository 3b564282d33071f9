"""`confirm_below`, and the confidences and withheld calls that a run exposes."""

import json
from types import SimpleNamespace

import httpx2
import pytest

from surecall import AsyncOpenAI, Injected, OpenAI, Toolbox
from surecall.errors import InvalidRequest
from surecall.messages import ToolCall
from surecall.testing import ScriptedEngine, call
from tests.scored_events import patch_confidences
from tests.toolbox.mock_model import MockModel, get_outcomes, make_call

OSLO_CALL = call("get_weather", {"city": "Oslo"})


def get_weather(city: str, account: Injected[str] = "") -> str:
    return "sunny"


def create_model(*replies):
    engine = ScriptedEngine(replies)
    return SimpleNamespace(client=OpenAI(engine=engine), async_client=AsyncOpenAI(engine=engine))


def make_scored_reply(*confidences):
    """Return a completion with one call for each of `confidences`."""
    function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    tool_calls = [{"id": f"c{index}", "function": function} for index in range(len(confidences))]
    entries = [
        {
            "choice": 0,
            "id": f"c{index}",
            "name": "get_weather",
            "confidence": value,
            "argument_confidence": {},
        }
        for index, value in enumerate(confidences)
    ]
    choice = {"index": 0, "message": {"tool_calls": tool_calls}, "finish_reason": "tool_calls"}
    return httpx2.Response(200, json={"choices": [choice], "surecall": {"calls": entries[::-1]}})


@pytest.mark.parametrize(("confidence", "outcome"), [(0.79, "declined"), (0.8, "ok")])
def test_only_a_call_below_the_threshold_needs_approval(run_toolbox, monkeypatch, confidence, outcome):
    patch_confidences(monkeypatch, confidence)
    prompted_calls = []

    def confirm(tool_call):
        prompted_calls.append((tool_call.confidence, tool_call.argument_confidence))
        return False

    toolbox = Toolbox([get_weather], confirm_below=0.8)
    result = run_toolbox(toolbox, create_model(OSLO_CALL, "Done."), "Weather?", confirm=confirm)
    assert (get_outcomes(result), result.calls[0].confidence) == ([outcome], confidence)
    assert prompted_calls == ([(confidence, {"city": 1.0})] if outcome == "declined" else [])


def test_a_client_without_confidences_pauses_unless_the_threshold_is_zero(run_toolbox):
    toolbox = Toolbox([get_weather], confirm_below=0.01)
    weather_call = make_call("get_weather", city="Oslo")
    paused = run_toolbox(toolbox, MockModel(weather_call), "Weather?", user="u1")
    assert [tool_call.confidence for tool_call in paused.pending] == [None]
    assert get_outcomes(run_toolbox(toolbox, MockModel(weather_call), "Weather?", confirm_below=0)) == ["ok"]


@pytest.mark.parametrize("confidence", [None, "0.99", 99, True])
def test_a_malformed_confidence_needs_approval(confidence):
    model = MockModel(make_scored_reply(confidence))
    assert (
        Toolbox([get_weather]).run(model.client, "Weather?", user="u1", confirm_below=0.5).status == "paused"
    )


@pytest.mark.parametrize("options", [{}, {"confirm_below": 0}, {"inject": {"account": "other"}}], ids=str)
def test_a_paused_call_still_needs_approval_after_resuming(options):
    model = MockModel(make_scored_reply(0.95, 0.4), make_scored_reply(0.5))
    paused = Toolbox([get_weather]).run(model.client, "Weather?", user="u1", confirm_below=0.8)
    assert [(tool_call.id, tool_call.confidence) for tool_call in paused.pending] == [("c1", 0.4)]
    toolbox = Toolbox([get_weather])
    resumed = toolbox.resume(model.client, json.dumps(paused.state), approve=[], user="u1", **options)
    assert (get_outcomes(resumed), resumed.status) == (["ok", "declined"], "paused")
    result = toolbox.resume(model.client, resumed.state, approve=resumed.pending, user="u1", **options)
    assert [(tool_call.outcome, tool_call.confidence) for tool_call in result.calls] == [
        ("ok", 0.95),
        ("declined", 0.4),
        ("ok", 0.5),
    ]


def test_reading_a_further_page_needs_no_approval():
    model = MockModel(make_call("read_more", result_id="unknown", offset=0))
    assert get_outcomes(Toolbox([get_weather], confirm_below=1).run(model.client, "More.")) == ["tool_error"]


def test_the_result_has_the_withheld_calls_of_every_round(run_toolbox, monkeypatch):
    patch_confidences(monkeypatch, 0.5, withheld_call=ToolCall("get_weather", '{"city": "Rome"}'))
    toolbox = Toolbox([get_weather], confirm_below=0.8)
    model = create_model(OSLO_CALL, "Which other city?")
    paused = run_toolbox(toolbox, model, "Weather?", user="u1")
    result = run_toolbox(toolbox, model, paused.state, approve=paused.pending, user="u1")
    withheld_calls = [(item.arguments, item.reason, item.missing_arguments) for item in result.withheld_calls]
    assert withheld_calls == [('{"city": "Rome"}', "missing_value", ("city",))] * 2


@pytest.mark.parametrize("threshold", [80, -0.1, float("nan"), "0.8", True])
def test_an_invalid_threshold_is_rejected(threshold):
    with pytest.raises(InvalidRequest, match="confirm_below must be a number from 0 to 1"):
        Toolbox([get_weather], confirm_below=threshold)
    with pytest.raises(InvalidRequest, match="confirm_below must be a number from 0 to 1"):
        Toolbox([get_weather]).run(MockModel().client, "Weather?", confirm_below=threshold)
