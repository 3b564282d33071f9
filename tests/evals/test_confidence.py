"""The confidences of a run, in its results and reports."""

import json

import pytest
from typer.testing import CliRunner

from surecall.cli import app
from surecall.evals import connect, evaluate, load_run, summarize_confidence
from tests.evals.mock_server import make_completion
from tests.evals.sample_cases import make_case, make_city_cases, make_weather_call, write_jsonl

# The (city, confidence) of each call, by question.
CALLS_BY_QUESTION = {
    "Oslo": [("Oslo", 0.9)],
    "Rome": [("Paris", 0.7)],
    "Both": [("Oslo", 0.99), ("Rome", 0.55)],
    "Lima": [],
}
ENTRY = {"choice": 0, "name": "weather", "argument_confidence": {}}
WITHHELD_ENTRY = ENTRY | {"arguments": '{"city": "<i>"}', "confidence": 0.1, "reason": "not_requested"}


def make_scored_completion(body):
    calls = CALLS_BY_QUESTION[body["messages"][-1]["content"]]
    status, completion = make_completion(*[("weather", {"city": city}) for city, _ in calls])
    entries = {"calls": [ENTRY | {"confidence": confidence} for _, confidence in calls]}
    return status, completion | {"surecall": entries if calls else {"withheld_calls": [WITHHELD_ENTRY]}}


@pytest.fixture
def run(tmp_path, server):
    server.respond = make_scored_completion
    both = make_case("Both", make_weather_call("Oslo"), make_weather_call("Rome"))
    path = write_jsonl(tmp_path / "cases.jsonl", [*make_city_cases("Oslo", "Rome", "Lima"), both])
    return evaluate(path, connect(server.url), out=tmp_path / "run.jsonl")


def test_a_reply_has_the_confidence_of_its_lowest_call(run):
    assert load_run(run.path) == run
    summary = summarize_confidence(run)
    assert (summary.reply_count, summary.auroc) == (3, 0.5)
    assert summary.calibration_error == pytest.approx((0.1 + 0.7 + 0.45) / 3)
    assert [(point.threshold, point.count, point.accuracy) for point in summary.threshold_points[2:]] == [
        (0.5, 3, 2 / 3),
        (0.6, 2, 0.5),
        (0.7, 2, 0.5),
        (0.8, 1, 1),
        (0.9, 1, 1),
    ]


def test_every_report_shows_accuracy_against_coverage(run):
    stdout = CliRunner().invoke(app, ["eval", str(run.path)]).stdout
    html = run.path.with_suffix(".html").read_text()
    for report in (stdout, html):
        assert "AUROC 0.500, calibration error 0.417. Replies that withheld a call: 1, of which 1" in report
    assert "0.60 66.7% 50.0% 2 replies" in " ".join(stdout.split())
    assert 'points="100.0,0.0 200.0,100.0 300.0,66.7 "' in html
    assert "&lt;i&gt;&#34;} <small>confidence 10.0%" in html
    summary = json.loads(CliRunner().invoke(app, ["eval", str(run.path), "--json"]).stdout)
    assert [point["threshold"] for point in summary["confidence"]["curve"]] == [0.9, 0.7, 0.55]


def test_a_server_without_confidences_has_no_summary(tmp_path, server):
    path = write_jsonl(tmp_path / "cases.jsonl", make_city_cases("Oslo"))
    assert summarize_confidence(evaluate(path, connect(server.url))) is None
