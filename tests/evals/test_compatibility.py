"""Case and results files from the first release must stay usable. Do not regenerate the fixtures.

Both results files are from runs of cases.jsonl that were interrupted before the last case.
"""

import shutil
from pathlib import Path

import openai
import pytest

from surecall import OpenAI
from surecall.evals import Cause, evaluate, fingerprint, load_run, write_report
from surecall.testing import ScriptedEngine, call

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"
CASES_PATH = FIXTURES_DIRECTORY / "cases.jsonl"
# The digest of the code that wrote results_v1.jsonl, which is part of that file's fingerprint.
RELEASED_CODE_DIGEST = "05e87e1f5e2169268dc6129b"


def copy_fixture(name, directory):
    return shutil.copyfile(FIXTURES_DIRECTORY / name, directory / "run.jsonl")


def assert_only_last_case_runs(client, engine, results_path):
    stored_run = load_run(results_path)
    run = evaluate(CASES_PATH, client, out=results_path)
    assert len(engine.prompts) == 1
    assert run.setup == stored_run.setup
    assert run.results[:3] == stored_run.results
    assert (run.results[3].id, run.results[3].right) == ("rome", True)
    assert load_run(results_path) == run


@pytest.fixture
def engine():
    return ScriptedEngine(lambda prompt: call("weather", {"city": "Rome"}))


@pytest.mark.parametrize("name", ["results_v1.jsonl", "remote_results_v1.jsonl"])
def test_released_results_load_and_render(tmp_path, name):
    run = load_run(FIXTURES_DIRECTORY / name)
    assert not run.finished
    assert [(result.id, result.cause) for result in run.results] == [
        ("oslo", None),
        ("beijing", Cause.WRONG_VALUE),
        ("greeting", None),
    ]
    write_report(run, tmp_path / "report.html")
    assert "上海" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_released_remote_results_resume(tmp_path, engine):
    # The SDK's own client counts as remote. Its requests go to the in-process transport, not to a socket.
    http_client = OpenAI(engine=engine).http_client
    client = openai.OpenAI(base_url="http://localhost/v1", api_key="unused", http_client=http_client)
    assert_only_last_case_runs(client, engine, copy_fixture("remote_results_v1.jsonl", tmp_path))


def test_released_in_process_results_resume_if_the_code_digest_matches(tmp_path, engine, monkeypatch):
    monkeypatch.setattr(fingerprint, "_compute_code_digest", lambda: RELEASED_CODE_DIGEST)
    client = OpenAI(engine=engine, max_repairs=1)
    assert_only_last_case_runs(client, engine, copy_fixture("results_v1.jsonl", tmp_path))


def test_released_in_process_results_are_backed_up_after_a_code_change(tmp_path, engine):
    evaluate(CASES_PATH, OpenAI(engine=engine, max_repairs=1), out=copy_fixture("results_v1.jsonl", tmp_path))
    assert len(engine.prompts) == 4
    assert (tmp_path / "run.1.jsonl").read_bytes() == (FIXTURES_DIRECTORY / "results_v1.jsonl").read_bytes()
