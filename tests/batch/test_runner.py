import itertools
import json
import shutil
import subprocess
import sys
import threading
import time

import pytest
from typer.testing import CliRunner

from surecall import run_batch
from surecall.batch import input_file
from surecall.batch.fingerprint import compute_model_fingerprint
from surecall.cli import app
from surecall.engines.options import Options
from surecall.errors import Busy, EngineDown, EngineError, InvalidRequest, NotFound
from surecall.testing import ScriptedEngine
from tests.engines.vllm.mock_server import MockVllmServer
from tests.tiny_models import SMOLLM2_MODEL_ID


def make_line(custom_id, question=None, **body):
    messages = [{"role": "user", "content": f"[[{question or custom_id}]]"}]
    body = {"model": "gpt-4o", "messages": messages, **body}
    row = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(row, ensure_ascii=False)


def extract_question(prompt):
    return prompt.partition("[[")[2].partition("]]")[0]


class BatchHarness:
    """An input and an output file, and an engine that echoes each question or raises its `queued_errors`."""

    def __init__(self, directory):
        self.input = directory / "in.jsonl"
        self.output = directory / "out.jsonl"
        self.received_questions = []
        self.queued_errors = {}
        self.engine = ScriptedEngine(self._echo_question)

    def _echo_question(self, prompt):
        question = extract_question(prompt)
        self.received_questions.append(question)
        errors = self.queued_errors.get(question)
        return errors.pop() if errors else question

    def write_input(self, lines):
        self.input.write_text("".join(f"{text}\n" for text in lines), encoding="utf-8")

    def run(self, lines=None, **options):
        if lines is not None:
            self.write_input(lines)
        self.received_questions.clear()
        return run_batch(self.input, self.output, **{"engine": self.engine} | options)

    def read_rows(self):
        return [json.loads(row) for row in self.output.read_bytes().splitlines()]

    def read_answers(self):
        bodies = [(row["custom_id"], (row["response"] or {}).get("body", {})) for row in self.read_rows()]
        return [
            (name, body["choices"][0]["message"]["content"]) for name, body in bodies if "choices" in body
        ]

    def assert_rejected(self, expected_message, lines=None, **options):
        before = self.output.read_bytes()
        with pytest.raises(InvalidRequest, match=expected_message):
            self.run(lines, **options)
        assert (self.output.read_bytes(), self.received_questions) == (before, [])


@pytest.fixture
def batch(tmp_path):
    return BatchHarness(tmp_path)


@pytest.fixture
def server():
    mock_server = MockVllmServer()
    yield mock_server
    mock_server.stop()


LINES = [make_line(name) for name in "abc"]
EXPECTED_ANSWERS = [(name, name) for name in "abc"]


def test_rows_use_the_openai_format_and_the_input_order(batch):
    names = [f"größer {index}" for index in range(40)]
    summaries = []
    summary = batch.run(map(make_line, names), concurrency=8, progress=summaries.append)
    assert batch.read_answers() == [(name, name) for name in names]
    rows = batch.read_rows()
    assert (list(rows[0]), rows[0]["error"]) == (["id", "custom_id", "response", "error"], None)
    assert list(rows[0]["response"]) == ["status_code", "request_id", "body"]
    assert len({row["id"] for row in rows}) == 40
    assert summary.prompt_tokens == sum(row["response"]["body"]["usage"]["prompt_tokens"] for row in rows)
    assert [summary.done for summary in summaries] == list(range(41))


def test_every_endpoint_is_supported_and_stream_is_ignored(batch):
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "[[hello]]"}]},
        "/v1/messages": {"messages": [{"role": "user", "content": "[[hello]]"}], "max_tokens": 50},
        "/v1/responses": {"input": "[[hello]]"},
        "/v1/completions": {"prompt": "[[hello]]"},
        "/v1/embeddings": {"input": "[[hello]]"},
    }
    rows = [
        {"custom_id": url, "url": url, "body": {"model": "m", "stream": True, **bodies[url]}}
        for url in bodies
    ]
    batch.run(map(json.dumps, rows))
    responses = [row["response"] for row in batch.read_rows()]
    assert [response["status_code"] for response in responses] == [200, 200, 200, 200, 404]
    assert all('"hello"' in json.dumps(response) for response in responses[:4])


@pytest.mark.parametrize(
    "text", ["\ufeff{}\n{}\n{}", "{}\r\n{}\r\n{}\r\n", "\n {} \n\n \t\n{}\n\ufeff{}\n\n", "{}\r{}\r{}"]
)
def test_byte_order_marks_and_line_endings_are_ignored(batch, text):
    batch.input.write_bytes(text.format(*LINES).encode())
    assert (batch.run().total, batch.read_answers()) == (3, EXPECTED_ANSWERS)
    assert batch.run(LINES).resumed == 3


def test_a_unicode_line_separator_does_not_split_a_line(batch):
    batch.run([make_line("a\u2028b\x85c")])
    assert batch.read_answers() == [("a\u2028b\x85c",) * 2]


@pytest.mark.parametrize(
    ("invalid_line", "custom_id", "expected_message"),
    [
        (b'{"custom_id": "x", "bo', None, "is not JSON"),
        (b'{"custom_id": "caf\xe9"}', None, "not UTF-8"),
        (b"[1]", None, "JSON object"),
        (b"[" * 2000, None, "nested too deeply"),
        (b" " * 9000 + b"1", None, "longer than"),
        (b'{"body": {}}', None, "custom_id"),
        (b'{"custom_id": "\\ud800"}', "\ud800", "body"),
        (b'{"custom_id": 7, "method": "GET", "body": {}}', 7, "POST"),
        (b'{"custom_id": "x", "url": 1, "body": {}}', "x", "url"),
        (make_line("a", "again").encode(), None, 'repeats the custom_id "a" of line 1'),
    ],
    ids=range(10),
)
def test_an_invalid_line_produces_one_error_row_with_its_line_number(
    batch, monkeypatch, invalid_line, custom_id, expected_message
):
    monkeypatch.setattr(input_file, "MAX_LINE_CHARACTERS", 4000)
    batch.input.write_bytes(
        b"\n".join([LINES[0].encode(), b"", invalid_line, LINES[1].encode(), LINES[2].encode()])
    )
    for _ in range(2):
        summary = batch.run()
        assert (summary.total, summary.failed, summary.engine_failures) == (4, 1, 0)
        assert (batch.read_answers(), len(batch.read_rows())) == (EXPECTED_ANSWERS, 4)
        row = batch.read_rows()[1]
        assert (row["custom_id"], row["response"], row["error"]["line"]) == (custom_id, None, 3)
        assert row["error"]["message"].startswith("Line 3 ")
        assert expected_message in row["error"]["message"]


@pytest.mark.parametrize("url", ["/v1/chat/completions", "/v1/messages", "/v1/embeddings"])
def test_a_rejected_request_has_an_error_with_its_line_number(batch, url):
    batch.run([LINES[0], "", json.dumps({"custom_id": "b", "url": url, "body": {"messages": 1}})])
    row = batch.read_rows()[1]
    code = "unknown_url" if "embeddings" in url else "invalid_request"
    message = f"Line 3: {row['response']['body']['error']['message']}"
    assert row["error"] == {"code": code, "message": message, "line": 3}


@pytest.mark.parametrize(
    "url", ["/chat/completions", "v1/chat/completions", "https://api.test/v1/chat/completions"]
)
def test_equivalent_urls_have_the_same_digest(batch, url):
    batch.run(text.replace("/v1/chat/completions", url) for text in LINES)
    assert (batch.read_answers(), batch.run(LINES).resumed) == (EXPECTED_ANSWERS, 3)


def test_numbers_in_an_earlier_call_reach_the_prompt_unchanged(batch):
    numbers = '{"größe": [0.10, 0.12345678901234567890123, 3e25]}'
    messages = [
        {"role": "user", "content": "[[a]]"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": "NUMBERS"}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
    ]
    row = {"custom_id": "a", "url": "/v1/messages", "body": {"messages": messages, "temperature": 0.5}}
    assert batch.run([json.dumps(row).replace('"NUMBERS"', numbers)]).answered == 1
    assert numbers in batch.engine.prompts[0]


def test_lines_with_the_same_tools_or_system_prompt_run_consecutively(batch):
    def make_line_with_prefix(index):
        tools = [{"type": "function", "function": {"name": f"tool_{index % 2}"}}]
        system = {"role": "system", "content": f"Be number {index % 3}."}
        return make_line(
            str(index), tools=tools, messages=[system, {"role": "user", "content": f"[[{index}]]"}]
        )

    batch.run(map(make_line_with_prefix, range(24)))
    for group_count in (2, 6):
        order = [int(index) % group_count for index in batch.received_questions]
        assert sum(previous != current for previous, current in itertools.pairwise(order)) == group_count - 1


def test_an_output_truncated_at_any_byte_resumes(batch):
    batch.run(LINES)
    full_output = batch.output.read_bytes()
    first_row_end = full_output.index(b"\n")
    for size in (
        0,
        1,
        9,
        30,
        first_row_end - 1,
        first_row_end,
        first_row_end + 1,
        first_row_end + 5,
        len(full_output) - 2,
        len(full_output),
    ):
        batch.output.write_bytes(full_output[:size])
        batch.run()
        assert batch.read_answers() == EXPECTED_ANSWERS
        # A row that lacks only its newline is complete.
        complete_row_count = full_output[: size + 1].count(b"\n")
        assert batch.received_questions == list("abc"[complete_row_count:])


def test_an_output_saved_again_by_an_editor_still_resumes(batch):
    batch.run(LINES[:2])
    batch.output.write_bytes(b"\xef\xbb\xbf" + batch.output.read_bytes().replace(b"\n", b"\r\n\r\n"))
    batch.run(LINES)
    assert (batch.received_questions, batch.read_answers()) == (["c"], EXPECTED_ANSWERS)


def test_only_corrected_and_added_lines_are_executed(batch):
    batch.run([make_line("a", temperature="hot"), "invalid", LINES[2]])
    assert batch.read_rows()[0]["response"]["status_code"] == 400
    batch.run(LINES)
    assert batch.received_questions == ["a", "b"]
    assert batch.read_answers() == EXPECTED_ANSWERS
    assert len(batch.read_rows()) == 3


@pytest.mark.parametrize("changed_lines", [[make_line("b", "new")], [make_line("b", temperature=0)], []])
def test_resuming_is_rejected_if_a_completed_line_changed(batch, changed_lines):
    batch.run(LINES)
    batch.assert_rejected("input has changed.*'b'", [LINES[0], *changed_lines, LINES[2]])


def test_another_model_is_rejected_before_it_loads(batch):
    batch.run(LINES[:1])
    batch.assert_rejected("another model", LINES, engine="local", model="other/model")


def test_a_profile_is_identified_by_its_content(batch, tmp_path):
    path = tmp_path / "profile.json"
    path.write_text('{"format_version": 1}')
    batch.run(LINES[:1], profile=path)
    moved_path = path.rename(tmp_path / "moved.json")
    assert batch.run(LINES[:2], profile=moved_path).resumed == 1
    moved_path.write_text('{"format_version": 1, "thresholds": {"min_requested": 0.5}}')
    for profile in (moved_path, "off", None):
        batch.assert_rejected("another model.*tool_format or profile", LINES, profile=profile)


def test_a_hub_model_whose_weights_changed_is_rejected(batch, tmp_path, monkeypatch):
    weights_path = tmp_path / "model.safetensors"
    monkeypatch.setattr("surecall.registry._get_engine", lambda *_: batch.engine)
    monkeypatch.setattr(
        "huggingface_hub.try_to_load_from_cache", lambda *_, **__: str(tmp_path / "config.json")
    )
    options = {"engine": "local", "model": "some/model"}
    batch.run(LINES[:1], **options)  # like release 0.1.0, this row has no digest of the weights
    weights_path.write_bytes(b"old")
    assert batch.run(LINES[:2], **options).resumed == 1
    weights_path.write_bytes(b"new")
    batch.assert_rejected("another model", LINES, **options)


def test_another_adapter_on_the_same_base_is_another_model(batch, server):
    server.cards += [
        {"id": name, "root": f"/adapters/{name}", "parent": SMOLLM2_MODEL_ID} for name in ("law", "tax")
    ]
    batch.run(LINES[:1], engine=server.url, model="law")
    batch.assert_rejected("another model", LINES, engine=server.url, model="tax")
    assert batch.run(LINES, engine=server.url, model="law").resumed == 1


@pytest.mark.parametrize("file", ["model.safetensors", "chat_template.jinja", "generation_config.json"])
def test_the_fingerprint_depends_on_directory_contents_not_path(tmp_path, file):
    first = tmp_path / "first"
    first.mkdir()
    (first / file).write_bytes(b"1" * 10**6)
    second = shutil.copytree(first, tmp_path / "second")
    assert compute_model_fingerprint(str(first), Options()) == compute_model_fingerprint(
        str(second), Options()
    )
    (second / file).write_bytes(b"1" * 500_000 + b"2" * 500_000)
    assert compute_model_fingerprint(str(first), Options()) != compute_model_fingerprint(
        str(second), Options()
    )


@pytest.mark.parametrize(
    "content",
    [
        "my notes",
        "\x00\x01",
        '{"a": 1}',
        LINES[0] + "\n",
        '{"id":"batch_req_abc","custom_id":"a","response":null}\n',
    ],
    ids=range(5),
)
def test_an_unrecognized_output_file_is_not_modified(batch, content):
    batch.output.write_text(content)
    batch.assert_rejected("not a row that surecall batch wrote", LINES)


def test_an_output_with_a_later_format_version_is_not_modified(batch):
    batch.run(LINES)
    batch.output.write_bytes(batch.output.read_bytes().replace(b"_surecall1_", b"_surecall2_"))
    batch.assert_rejected("later surecall")


@pytest.mark.parametrize("link_method", ["symlink_to", "hardlink_to"])
def test_the_input_cannot_be_the_output(batch, link_method):
    batch.write_input(LINES)
    getattr(batch.output, link_method)(batch.input)
    batch.assert_rejected("both the input and the output")


def test_the_output_file_mode_is_preserved(batch):
    batch.output.touch(0o600)
    batch.run(LINES)
    assert batch.output.stat().st_mode & 0o777 == 0o600


def test_a_concurrent_run_on_the_same_output_is_rejected(batch):
    def start_second_run(summary):
        with pytest.raises(InvalidRequest, match="Another run is writing"):
            run_batch(batch.input, batch.output, engine=batch.engine)

    batch.run(LINES, progress=start_second_run)
    assert batch.read_answers() == EXPECTED_ANSWERS


def test_an_engine_error_is_recorded_and_retried_by_the_next_run(batch):
    batch.queued_errors["b"] = [EngineError("Out of memory.")]
    summary = batch.run(LINES)
    assert (summary.engine_failures, summary.first_failure) == (1, "Line 2: Out of memory.")
    assert batch.read_rows()[1]["response"]["status_code"] == 503
    batch.run()
    assert batch.received_questions == ["b"]
    assert batch.read_answers() == EXPECTED_ANSWERS
    assert len(batch.read_rows()) == 3


def test_a_line_is_retried_while_the_engine_is_busy_or_down(batch):
    batch.queued_errors["b"] = [Busy("Full."), EngineDown("Gone.")]
    assert (batch.run(LINES).failed, batch.read_answers()) == (0, EXPECTED_ANSWERS)


@pytest.mark.parametrize("url", ["/v1/chat/completions", "/v1/messages"])
def test_an_engine_that_stays_down_aborts_the_run_and_keeps_completed_rows(batch, url):
    batch.queued_errors["b"] = [EngineDown("Gone.")]
    lines = [make_line(name, max_tokens=9).replace("/v1/chat/completions", url) for name in "abc"]
    with pytest.raises(EngineDown, match=r"Stopped at 1 of 3 lines\. Line 2: Gone"):
        batch.run(lines, wait=0)
    assert len(batch.read_rows()) == 1
    assert (batch.run().answered, batch.received_questions) == (2, ["b", "c"])


def test_a_model_load_error_is_raised_once(batch, tmp_path):
    with pytest.raises(NotFound):
        batch.run(LINES, engine="local", model=tmp_path)
    assert not batch.output.exists()


def test_the_command_sends_concurrent_requests_to_vllm_and_prints_a_summary(batch, server):
    barrier = threading.Barrier(64, timeout=30)

    def generate_reply(body):
        barrier.wait()
        return "Hello."

    server.reply = generate_reply
    batch.write_input([*map(make_line, range(1, 65)), "invalid"])
    result = CliRunner().invoke(
        app, ["batch", str(batch.input), "-o", str(batch.output), "--engine", server.url]
    )
    assert (result.exit_code, len(batch.read_answers())) == (0, 64)
    assert "64 answered, 1 failed" in result.output
    assert "Line 65 is not JSON" in result.output


def test_after_kill_9_each_custom_id_appears_once(batch, server):
    killed = threading.Event()

    def generate_reply(body):
        if len(server.bodies) > 20:
            killed.wait(60)
        return "Hello."

    server.reply = generate_reply
    batch.write_input(map(make_line, range(1, 61)))
    command = [sys.executable, "-m", "surecall", "batch", batch.input, "-o", batch.output]
    with subprocess.Popen([*command, "--engine", server.url, "--concurrency", "4"]) as process:
        while len(server.bodies) < 22 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    killed.set()
    before = batch.output.read_bytes().splitlines()
    summary = batch.run(engine=server.url)
    assert 0 < summary.resumed == len(before) < 60
    assert batch.read_answers() == [(index, "Hello.") for index in range(1, 61)]
    assert set(before) < set(batch.output.read_bytes().splitlines())


@pytest.mark.parametrize(
    ("url", "limit_name", "body"),
    [
        (
            "/v1/chat/completions",
            "max_tokens",
            {"messages": [{"role": "user", "content": "[[a long reply]]"}]},
        ),
        ("/v1/messages", "max_tokens", {"messages": [{"role": "user", "content": "[[a long reply]]"}]}),
        ("/v1/completions", "max_tokens", {"prompt": "[[a long reply]]"}),
        ("/v1/responses", "max_output_tokens", {"input": "[[a long reply]]"}),
    ],
)
def test_a_cut_off_reply_is_counted_separately_and_reruns_with_a_higher_limit(
    tmp_path, url, limit_name, body
):
    def build_lines(limit):
        line = {"custom_id": "long", "url": url, "body": {"model": "gpt-4o", limit_name: limit, **body}}
        return [make_line("short"), json.dumps(line)]

    batch = BatchHarness(tmp_path)
    summary = batch.run(build_lines(2))
    assert (summary.answered, summary.cut_off, summary.done) == (1, 1, 2)
    summary = batch.run(build_lines(99))
    assert (summary.resumed, summary.answered, summary.cut_off, len(batch.read_rows())) == (1, 1, 0, 2)
