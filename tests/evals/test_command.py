import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from typer.testing import CliRunner

from surecall.cli import app
from surecall.errors import InvalidRequest
from tests.evals.mock_server import make_completion
from tests.evals.sample_cases import make_case, make_city_cases, write_jsonl


@pytest.fixture(autouse=True)
def _enter_directory_with_cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "cases.jsonl", [*make_city_cases("Oslo", "Rome", "Bern"), make_case("Hi")])


def run_eval_command(*arguments):
    return CliRunner().invoke(app, ["eval", *arguments], catch_exceptions=False)


class ParsedReport(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [
            value for name, value in attributes if name in ("href", "src") or name.startswith("on")
        ]

    def handle_data(self, data):
        self.text += data


def test_the_command_prints_metrics_and_writes_results_and_a_report(server):
    result = run_eval_command("cases.jsonl", "--url", server.url.removesuffix("/v1"), "--max-tokens", "9")
    assert result.exit_code == 0
    assert "75.0%" in result.stdout
    assert "Hi: Called weather." in result.stdout
    assert "4/4 cases" in result.stderr
    assert sorted(path.suffix for path in Path("eval-results").glob("cases-remote-model-*")) == [
        ".html",
        ".jsonl",
    ]
    assert server.request_log[-1].startswith("/v1/chat/completions")
    assert [server.request_bodies[0][key] for key in ("model", "temperature", "max_tokens")] == [
        "remote-model",
        0,
        9,
    ]


@pytest.mark.parametrize(
    ("threshold", "exit_code"), [("75%", 0), ("0.75", 0), ("0.76", 1), ("76", 1), ("1", 1), ("1%", 0)]
)
def test_a_threshold_sets_the_exit_code(server, threshold, exit_code):
    assert (
        run_eval_command("cases.jsonl", "--url", server.url, "--fail-under", threshold).exit_code == exit_code
    )


def test_an_interrupted_run_fails_any_threshold(server):
    run_eval_command("cases.jsonl", "--url", server.url, "--out", "run.jsonl")
    Path("run.jsonl").write_text("".join(Path("run.jsonl").read_text().splitlines(keepends=True)[:2]))
    assert run_eval_command("run.jsonl", "--fail-under", "50%").exit_code == 1


def test_two_finished_runs_are_compared_without_a_model(server):
    run_eval_command("cases.jsonl", "--url", server.url, "--out", "old.jsonl")
    server.respond = lambda body: make_completion(text="Hello")
    run_eval_command("cases.jsonl", "--url", server.url, "--out", "new.jsonl")
    summary = json.loads(run_eval_command("new.jsonl", "--compare", "old.jsonl", "--json").stdout)
    assert (summary["comparison"]["fixed"], summary["comparison"]["change"]["value"]) == (["Hi"], -0.5)
    assert "1 fixed and 3 broken" in ParsedReport("new.html").text
    assert len(server.request_bodies) == 8


def test_case_text_is_escaped_in_the_report_and_the_terminal(server):
    text = "</pre><script>1</script><img src=x> {{ 7 * 7 }} [/bold] &amp;"
    write_jsonl(
        Path("cases.jsonl"),
        [make_case(text, {"name": text}, tools=[{"name": text}], tags=[text + "\x1b[2J"])],
    )
    server.model_ids = [text]
    server.respond = lambda body: make_completion((text, {text: text}), text=text + "\ud83d")
    run_eval_command("cases.jsonl", "--url", server.url, "--out", "run.jsonl")
    result = run_eval_command("run.jsonl", "--compare", "run.jsonl")
    report = ParsedReport("run.html")
    assert report.tags.isdisjoint({"script", "img"})
    assert all(link.startswith(("#", "data:")) for link in report.links)
    assert report.text.count(text) > 10
    assert text in result.stdout
    assert "\x1b[2J" not in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantize", "int8"], "--quantize has no effect"),
        (["--fail-under", "nan"], "such as 90%"),
        (["--report", "cases.jsonl"], "must name an .html file"),
        (["--compare", "cases.jsonl"], "not a results file"),
        (["--tag", "zh"], "No case is tagged zh"),
        (["--settings", '{"stream": true}'], "'stream' cannot be"),
    ],
)
def test_an_invalid_flag_is_rejected_before_any_request(server, flags, message):
    with pytest.raises(InvalidRequest, match=message):
        run_eval_command("cases.jsonl", "--url", server.url, *flags)
    assert not server.request_log
