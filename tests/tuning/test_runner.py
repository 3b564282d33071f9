"""`tune_profile` and `surecall tune`, on a scripted model."""

import json
import re

import pytest
from typer.testing import CliRunner

from surecall import OpenAI, registry
from surecall.cli import app
from surecall.errors import InvalidRequest
from surecall.generation.decision.profile import load_default_profile
from surecall.testing import call
from surecall.tuning import load_profile, tune_profile
from tests.chat_requests import get_tool_calls
from tests.generation.decision.scripted_model import WEATHER_TOOL, LogprobEngine, request_completion


def call_for_any_city(prompt):
    """A model that calls for every message which names a city, whatever it asks."""
    if "get_weather" not in prompt:
        return "An answer."
    return call("get_weather", {"city": re.findall(r"City\d+", prompt)[-1]})


def write_cases(directory, has_unrelated_cases=True, count=30):
    path = directory / "cases.jsonl"
    with path.open("w") as file:
        for index in range(count):
            city = f"City{index}"
            case = {"question": f"What is the weather in {city}?", "tools": [WEATHER_TOOL]}
            case["expected"] = [{"name": "get_weather", "arguments": {"city": city}}]
            if has_unrelated_cases and index % 2:
                case |= {"question": f"Who founded {city}?", "expected": []}
            print(json.dumps(case), file=file)
    return path


def test_tuned_profile_withholds_the_calls_that_the_cases_reject(tmp_path):
    engine = LogprobEngine(call_for_any_city)
    result = tune_profile(write_cases(tmp_path), OpenAI(engine=engine), tmp_path / "p.json")
    assert (result.changes, result.baseline.accuracy.value, result.tuned.accuracy.value) == ("policy", 0.5, 1)
    assert 0 < result.gain.low < result.gain.value < result.gain.high
    for question, is_called in (("What is the weather in City77?", True), ("Who founded City78?", False)):
        response = request_completion(engine, question, [WEATHER_TOOL], tmp_path / "p.json")
        assert bool(get_tool_calls(response)) == is_called


def test_decisions_stay_at_the_default_if_no_others_help(tmp_path):
    cases = write_cases(tmp_path, has_unrelated_cases=False)
    result = tune_profile(cases, OpenAI(engine=LogprobEngine(call_for_any_city)), tmp_path / "p.json")
    assert result.changes != "policy"
    assert load_profile(tmp_path / "p.json").thresholds == load_default_profile().thresholds


def test_interrupted_run_resumes_without_repeating_inference(tmp_path):
    def interrupt_after_ten(finished_count, total):
        if finished_count == 10:
            raise KeyboardInterrupt

    engine = LogprobEngine(call_for_any_city)
    arguments = (write_cases(tmp_path), OpenAI(engine=engine), tmp_path / "p.json")
    with pytest.raises(KeyboardInterrupt):
        tune_profile(*arguments, on_progress=interrupt_after_ten)
    (cache_path,) = (tmp_path / "p-cache").iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-9])  # a partly written line
    resumed_result = tune_profile(*arguments)
    assert engine.request_count == 31
    assert tune_profile(*arguments) == resumed_result
    assert engine.request_count == 31


def test_text_answer_is_cached_although_it_is_not_read_to_its_end(tmp_path):
    engine = LogprobEngine(lambda prompt: "A long answer without any call. " * 9)
    for _ in range(2):
        result = tune_profile(write_cases(tmp_path), OpenAI(engine=engine), tmp_path / "p.json")
    assert (result.changes, engine.request_count) == ("nothing", 30)


def test_bad_input_is_refused_before_inference(tmp_path):
    client = OpenAI(engine=LogprobEngine([]))
    with pytest.raises(InvalidRequest, match="at least 20 cases"):
        tune_profile(write_cases(tmp_path, count=3), client, tmp_path / "p.json")
    cases = write_cases(tmp_path)
    with pytest.raises(InvalidRequest, match="is not a profile"):
        tune_profile(cases, client, cases)


def test_command_reports_progress_and_the_gain(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_create_engine", lambda *_: LogprobEngine(call_for_any_city))
    arguments = ["tune", str(write_cases(tmp_path)), "--model", "org/tuned", "-o", str(tmp_path / "p.json")]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert "30 of 30 cases" in output
    assert re.search(r"Gain: \+50.0 points \(95% interval \+\d", output)
    assert load_profile(tmp_path / "p.json").model == "org/model"
