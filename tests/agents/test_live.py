"""The real Codex CLI, Claude Code and Vercel AI SDK against the server. Run with `make test-agents`."""

import base64
import json
from contextlib import ExitStack

import pytest

from surecall.testing import ScriptedEngine, call
from tests.agents.clients import AGENTS_DIRECTORY, API_KEY, AgentRunner
from tests.server.live_server import run_test_server

pytestmark = pytest.mark.skipif(not AGENTS_DIRECTORY, reason="needs the agents from npm: make test-agents")

PNG_BYTES = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
PATCH = '*** Begin Patch\n*** Add File: greeting.txt\n+héllo "world"\n*** End Patch\n'
OMITTED_NOTE = "You can read only text"


@pytest.fixture
def start_agent(tmp_path):
    """Return a function that serves `replies`, and returns an `AgentRunner` and the engine."""
    with ExitStack() as stack:

        def start_server(replies, **engine_options):
            engine = ScriptedEngine(replies, **engine_options)
            client = stack.enter_context(run_test_server(engine, api_key=API_KEY))
            runner = AgentRunner(client.base_url, tmp_path)
            (runner.project_directory / "logo.png").write_bytes(PNG_BYTES)
            (runner.project_directory / "notes.txt").write_text("The code is 4711.\n")
            return runner, engine

        yield start_server


def assert_finished(process, expected_text="All done."):
    assert (process.returncode, process.stdout.strip()) == (0, expected_text), process.stderr


def test_codex_runs_commands_and_namespace_tools(start_agent):
    runner, engine = start_agent(
        [
            call("exec_command", {"cmd": "cat notes.txt"}),
            call("view_image", {"path": "logo.png"}),
            call("create_goal", {"objective": "Count the penguins"}),
            call("update_goal", {"status": "complete"}),
            "All done.",
        ]
    )
    assert_finished(runner.run_codex("local", "Read the notes."))
    assert "The code is 4711." in engine.prompts[-1]
    assert OMITTED_NOTE in engine.prompts[-1]
    assert engine.prompts[-1].count("Count the penguins") > 1  # in the call, and in its result


def test_codex_applies_a_regenerated_patch_and_loads_deferred_tools(start_agent):
    runner, engine = start_agent(
        [
            call("apply_patch", {"input": PATCH.replace("+", "")}),
            PATCH,
            call("tool_search", {"query": "create goal"}),
            call("get_goal"),
            "All done.",
        ]
    )
    assert_finished(runner.run_codex("gpt-5.5", "Write a greeting."))
    assert (runner.project_directory / "greeting.txt").read_text() == 'héllo "world"\n'
    assert [('"name": "get_goal"' in prompt) for prompt in engine.prompts] == [False] * 3 + [True] * 2


def test_codex_runs_code_through_a_custom_tool_in_a_namespace(start_agent):
    code = 'text(await tools.exec_command({cmd: "cat notes.txt"}))'
    runner, engine = start_agent([call("exec", {"input": code}), "All done."])
    assert_finished(runner.run_codex("gpt-5.6-sol", "Read the notes."))
    assert "The code is 4711." in engine.prompts[-1]


def test_claude_code_reads_an_image_edits_a_file_and_loads_deferred_tools(start_agent, tmp_path):
    notes_path = str(tmp_path / "project" / "notes.txt")
    runner, engine = start_agent(
        [
            call("Read", {"file_path": str(tmp_path / "project" / "logo.png")}),
            ["Now the notes.", call("Read", {"file_path": notes_path})],
            call("Edit", {"file_path": notes_path, "old_string": "4711", "new_string": "0815"}),
            call("ToolSearch", {"query": "select:CronList"}),
            call("CronList"),
            call("Bash", {"command": "cat notes.txt"}),
            "All done.",
        ]
    )
    assert_finished(runner.run_claude_code("Change the code."))
    assert "The code is 0815." in engine.prompts[-1]
    assert OMITTED_NOTE in engine.prompts[-1]
    assert [('"name": "CronList"' in prompt) for prompt in engine.prompts] == [False] * 4 + [True] * 3
    for prompt, next_prompt in zip(engine.prompts, engine.prompts[1:], strict=False):
        assert next_prompt.startswith(prompt)


@pytest.mark.parametrize("agent", ["codex", "claude_code"])
def test_history_is_compacted_when_the_context_is_full(start_agent, agent):
    name, key = ("exec_command", "cmd") if agent == "codex" else ("Bash", "command")
    read_calls = [call(name, {key: f"cat {index}.txt"}) for index in range(3)]
    runner, engine = start_agent([*read_calls, *["All done."] * 3], context_length=72_000)
    for index in range(3):
        (runner.project_directory / f"{index}.txt").write_text(f"Text of file {index}.\n" * 560)
    if agent == "codex":  # compacts by its own token count; Claude Code compacts on the error
        assert_finished(runner.run_codex("local", "Read all.", "--config", "model_context_window=66000"))
    else:
        assert_finished(runner.run_claude_code("Read all."))
    assert "Text of file 0." in engine.prompts[2]
    assert "Text of file 0." not in engine.prompts[-1]


@pytest.mark.parametrize("agent", ["codex", "claude_code"])
def test_second_run_repeats_the_opening_prompt(start_agent, agent):
    runner, engine = start_agent(["All done."] * 2)
    for task in ("List the files.", "What does this project do?"):
        assert_finished(runner.run_codex("local", task) if agent == "codex" else runner.run_claude_code(task))
    first_prompt, second_prompt = engine.prompts
    assert first_prompt.startswith(second_prompt[: int(0.95 * len(second_prompt))])


@pytest.mark.parametrize("mode", ["generate", "stream"])
@pytest.mark.parametrize("provider", ["responses", "chat", "messages"])
def test_ai_sdk_finishes_three_steps(start_agent, provider, mode):
    runner, engine = start_agent(
        [
            ["First Oslo.", call("get_weather", {"city": "Oslo"})],
            call("get_weather", {"city": "Lima"}),
            "Yes.",
        ]
    )
    assert runner.run_ai_sdk(provider, mode) == {"text": "Yes.", "cities": ["Oslo", "Lima"]}
    expected_texts = ["First Oslo.", json.dumps({"city": "Oslo"}), "Oslo: -3", "Lima: 24"]
    offsets = [engine.prompts[-1].index(text) for text in expected_texts]
    assert offsets == sorted(offsets)
