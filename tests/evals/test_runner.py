import os
import shutil

import pytest

from surecall import OpenAI
from surecall.errors import EngineError, InvalidRequest
from surecall.evals import Cause, Watcher, connect, evaluate, load_run, read_cases, select, summarize
from surecall.testing import ScriptedEngine, call
from tests.evals.mock_server import echo_city, make_completion, make_error
from tests.evals.sample_cases import make_case, make_city_cases, make_weather_call, write_jsonl
from tests.tiny_models import build_tiny_model


class RecordingWatcher(Watcher):
    """Records the id of each requested case, and simulates Ctrl-C after `interrupt_after` cases."""

    def __init__(self, interrupt_after=None):
        self.interrupt_after = interrupt_after
        self.requested_ids = []

    def scored(self, result):
        self.requested_ids.append(result.id)
        if len(self.requested_ids) == self.interrupt_after:
            raise KeyboardInterrupt


def collect_requested_ids(cases, client, **options):
    """Evaluate `cases` and return the ids of those that were requested rather than resumed."""
    watcher = RecordingWatcher()
    evaluate(cases, client, watcher=watcher, **options)
    return watcher.requested_ids


@pytest.fixture
def cases(tmp_path):
    return write_jsonl(tmp_path / "cases.jsonl", make_city_cases("Oslo", "Rome", "Bern"))


@pytest.fixture
def interrupted_results(tmp_path, cases, server):
    """The results file of a run that was interrupted after Oslo and Rome."""
    with pytest.raises(KeyboardInterrupt):
        evaluate(
            cases,
            connect(server.url),
            out=tmp_path / "run.jsonl",
            watcher=RecordingWatcher(interrupt_after=2),
        )
    return tmp_path / "run.jsonl"


def test_the_in_process_client_reports_successful_and_failed_repairs(cases):
    invalid_call = call("weather", {"city": 1})
    engine = ScriptedEngine(
        [
            call("weather", {"city": "Oslo"}),
            invalid_call,
            call("weather", {"city": "Rome"}),
            invalid_call,
            invalid_call,
        ]
    )
    run = evaluate(cases, OpenAI(engine=engine, max_repairs=1))
    assert [(result.cause, result.reply.repairs) for result in run.results] == [
        (None, 0),
        (None, 1),
        (Cause.NO_REPLY, None),
    ]
    assert summarize(run)["repairs"].value == 0.5


def test_invalid_calls_from_a_remote_server_are_counted(tmp_path, server):
    replies = {
        "valid": make_completion(("weather", {"city": "Oslo"})),
        "truncated": make_completion(("weather", '{"city": "Os')),
        "nan": make_completion(("weather", '{"city": NaN}')),
        "unknown": make_completion(("wether", {"city": "Oslo"})),
        "enum": make_completion(("weather", {"city": "Oslo", "unit": "c"})),
    }
    server.respond = lambda body: replies[body["messages"][0]["content"]]
    path = write_jsonl(
        tmp_path / "cases.jsonl", [make_case(name, make_weather_call("Oslo", unit="C")) for name in replies]
    )
    run = evaluate(path, connect(server.url))
    assert [result.id for result in run.results if result.right] == ["valid"]
    assert summarize(run)["invalid_calls"].value == 0.8


@pytest.mark.parametrize("reply", [make_error(500, "oops"), make_completion(finish_reason="length")])
def test_a_missing_reply_is_incorrect_even_if_no_call_is_expected(tmp_path, server, reply):
    server.respond = lambda body: reply if len(server.request_bodies) == 1 else make_completion(text="Hello")
    run = evaluate(
        write_jsonl(tmp_path / "cases.jsonl", [make_case("a"), make_case("b")]), connect(server.url)
    )
    assert [result.cause for result in run.results] == [Cause.NO_REPLY, None]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (make_error(401, "Bad key"), "returned 401: Bad key. Check the API key"),
        (make_error(400, "Tools are off"), "Every request failed.*Tools are off"),
        ((200, "<html>"), "did not return a chat completion"),
    ],
)
def test_an_unusable_server_raises_instead_of_scoring(cases, server, reply, message):
    server.respond = lambda body: reply
    with pytest.raises(EngineError, match=message):
        evaluate(cases, connect(server.url))


def test_dotted_names_are_renamed_only_if_the_server_rejects_them(tmp_path, server):
    path = write_jsonl(
        tmp_path / "cases.jsonl", [make_case("?", {"name": "a.b"}, tools=[{"name": "a.b"}, {"name": "a_b"}])]
    )

    def get_first_tool_name(body):
        return body["tools"][0]["function"]["name"]

    server.respond = lambda body: make_completion((get_first_tool_name(body), {}))
    assert evaluate(path, connect(server.url)).accuracy == 1
    assert list(map(get_first_tool_name, server.request_bodies)) == ["a.b"]

    def reject_dotted_names(body):
        if "." in get_first_tool_name(body):
            return make_error(400, "name")
        return make_completion((get_first_tool_name(body), {}))

    server.respond = reject_dotted_names
    assert evaluate(path, connect(server.url)).accuracy == 1


def test_openai_environment_variables_are_not_sent(cases, server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private\nX-Key: private")
    evaluate(cases, connect(server.url))
    evaluate(cases, connect(server.url, "given"))
    assert "private" not in "".join(server.request_log)
    assert "Bearer given" in server.request_log[-1]


def test_results_keep_the_case_order_and_round_trip_through_the_file(tmp_path, server):
    names = [f"城\u2028{number}" for number in range(20)]
    run = evaluate(
        write_jsonl(tmp_path / "c.jsonl", make_city_cases(*names)),
        connect(server.url),
        concurrency=4,
        out=tmp_path / "o",
    )
    assert [result.id for result in run.results if result.right] == names
    assert load_run(run.path) == run


def test_an_interrupted_run_resumes_after_a_partial_line(cases, server, interrupted_results):
    with interrupted_results.open("ab") as file:
        file.write('{"result": {"id": "城'.encode()[:-1])
    assert collect_requested_ids(cases, connect(server.url), out=interrupted_results) == ["Bern"]
    assert [result.id for result in load_run(interrupted_results).results if result.right] == [
        "Oslo",
        "Rome",
        "Bern",
    ]


def test_a_changed_question_is_resent_and_a_changed_expectation_is_rescored(
    cases, server, interrupted_results
):
    write_jsonl(
        cases,
        [
            make_case("Oslo", make_weather_call("Paris")),
            make_case("Roma", make_weather_call("Roma"), id="Rome"),
        ],
    )
    assert collect_requested_ids(cases, connect(server.url), out=interrupted_results) == ["Rome"]
    assert [result.right for result in load_run(interrupted_results).results] == [False, True]


@pytest.mark.parametrize("change", [{"model": "other"}, {"settings": {"seed": 1}}, {"resume": False}, {}])
def test_a_different_setup_restarts_and_backs_up_the_old_results(cases, server, interrupted_results, change):
    if not change:  # the options are the same, but the server has a different model
        server.model_ids = ["swapped"]
    assert collect_requested_ids(cases, connect(server.url), out=interrupted_results, **change) == [
        "Oslo",
        "Rome",
        "Bern",
    ]
    assert len(load_run(interrupted_results.with_name("run.1.jsonl")).results) == 2


def test_a_finished_run_on_a_url_is_never_reused(cases, server, tmp_path):
    assert evaluate(cases, connect(server.url), out=tmp_path / "run.jsonl").accuracy == 1
    server.respond = lambda body: make_completion(text="Other weights under the same name")
    assert evaluate(cases, connect(server.url), out=tmp_path / "run.jsonl").accuracy == 0


def test_an_outage_aborts_the_run_and_failed_requests_are_retried_on_resume(cases, server, tmp_path):
    errors_by_request_number = {2: make_error(500, "oops"), 3: make_error(503, "down")}
    server.respond = lambda body: errors_by_request_number.get(len(server.request_bodies)) or echo_city(body)
    with pytest.raises(EngineError, match="down"):
        evaluate(cases, connect(server.url), out=tmp_path / "run.jsonl")
    assert collect_requested_ids(cases, connect(server.url), out=tmp_path / "run.jsonl") == ["Rome", "Bern"]


def test_local_replies_are_reused_until_the_weights_or_prompts_change(tmp_path, cases):
    model = shutil.copytree(build_tiny_model(), tmp_path / "model")
    prompts = tmp_path / "prompts"
    prompts.mkdir()
    oslo, rome, _ = read_cases(cases)

    def run_cases(*selected_cases, **options):
        client = OpenAI(model=model, prompts=prompts, **options)
        return collect_requested_ids(
            selected_cases, client, out=tmp_path / "run.jsonl", settings={"max_tokens": 1}
        )

    assert [run_cases(oslo), run_cases(rome), run_cases(oslo, rome)] == [["Oslo"], ["Rome"], []]
    os.utime(model / "model.safetensors")
    assert run_cases(oslo) == ["Oslo"]
    (prompts / "declined.jinja").write_text("Be brief.")
    assert run_cases(oslo) == ["Oslo"]
    assert run_cases(oslo, max_repairs=0) == ["Oslo"]


def test_a_file_that_is_not_results_is_never_overwritten(cases, server):
    original_content = cases.read_bytes()
    with pytest.raises(InvalidRequest, match="not a results file"):
        evaluate(cases, connect(server.url), out=cases)
    assert cases.read_bytes() == original_content


def test_an_invalid_schema_is_rejected_before_the_first_request(tmp_path, server):
    invalid_case = make_case("b", tools=[{"name": "f", "parameters": {"type": "text"}}])
    with pytest.raises(InvalidRequest, match="Case b: "):
        evaluate(write_jsonl(tmp_path / "cases.jsonl", [make_case("a"), invalid_case]), connect(server.url))
    assert not server.request_bodies


def test_a_sample_spans_the_file_and_is_a_subset_of_a_larger_sample(tmp_path):
    cases = read_cases(
        write_jsonl(
            tmp_path / "c.jsonl", [make_case(str(index), tags=[f"half{index // 50}"]) for index in range(100)]
        )
    )
    assert {case.tags for case in select(cases, limit=10)} == {("half0",), ("half1",)}
    assert all(case in select(cases, limit=20) for case in select(cases, limit=10))
    assert select(cases, ["half1"]) == cases[50:]


def test_a_second_run_on_the_same_results_file_is_refused(tmp_path, cases, server):
    class CompetingWatcher(Watcher):
        def scored(self, result):
            with pytest.raises(InvalidRequest, match="Another run is writing"):
                evaluate(cases, connect(server.url), out=tmp_path / "new" / "run.jsonl")

    run = evaluate(cases, connect(server.url), out=tmp_path / "new" / "run.jsonl", watcher=CompetingWatcher())
    assert len(load_run(run.path).results) == 3
