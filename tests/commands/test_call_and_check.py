"""`surecall call` and `surecall check`."""

import json
import sys
from pathlib import Path

import pytest

from surecall.cli import main
from tests.chat_requests import WEATHER_TOOL, make_tool
from tests.tiny_models import SMOLLM2_MODEL_ID, build_tiny_model

SKY_TOOL = make_tool("record", ["sky"], sky={"enum": ["晴天"]})


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    def invoke_main(*arguments, tools=None):
        if tools is not None:
            path = tmp_path / "tools.json"
            path.write_bytes(tools if isinstance(tools, bytes) else json.dumps(tools).encode())
            arguments += ("--tools", str(path))
        monkeypatch.setattr(sys, "argv", ["surecall", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    return invoke_main


@pytest.mark.parametrize(
    "tools",
    [
        [SKY_TOOL],
        {"tools": [SKY_TOOL["function"]]},
        {"name": "record", "input_schema": SKY_TOOL["function"]["parameters"]},
        json.dumps([SKY_TOOL], indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps([SKY_TOOL], ensure_ascii=False).encode("utf-16"),
    ],
)
def test_call_prints_json_when_piped(run_cli, tools):
    exit_code, stdout = run_cli(
        "call", "Sunny", "--model", build_tiny_model(), "--tool-choice", "record", tools=tools
    )
    assert (exit_code, json.loads(stdout)["tool_calls"]) == (
        0,
        [{"name": "record", "arguments": {"sky": "晴天"}}],
    )


@pytest.mark.parametrize(
    ("tools", "expected_text"),
    [
        (b"[{]", "line 1 column 3"),
        (b"", "must contain one or more tools"),
        ([], "one or more tools"),
        ([{"description": "x"}], '"name" in tool 1'),
        ([{"name": "f", "Parameters": {}}], '"Parameters"'),
        ([{"function": {"name": "f"}, "parameters": {}}], 'inside its "function"'),
        ([{"name": "f", "parameters": True}], "JSON Schema object"),
        ([SKY_TOOL, SKY_TOOL], "2 tools are named 'record'"),
        ([{"name": "get weather"}], "no space"),
        ([SKY_TOOL, make_tool("g", v={"type": "text"})], "#/properties/v/type"),
    ],
)
@pytest.mark.parametrize("command", [("call", "Hi"), ("check",)])
def test_an_invalid_tools_file_exits_with_one_message(run_cli, command, tools, expected_text):
    message, _ = run_cli(*command, tools=tools)
    assert expected_text in message
    assert "tools.json" in message


@pytest.mark.parametrize("command", [("call", "Hi"), ("check",)])
def test_a_missing_model_exits_with_one_message(run_cli, command, tmp_path):
    message, _ = run_cli(*command, "--model", str(tmp_path))
    assert message.startswith(f"surecall: Cannot load the model {str(tmp_path)!r}")
    assert "\n" not in message


def test_check_needs_no_weights(run_cli, tmp_path):
    for file in Path(build_tiny_model("qwen3_coder")).iterdir():
        if file.suffix != ".safetensors":
            (tmp_path / file.name).symlink_to(file)
    exit_code, stdout = run_cli("check", str(tmp_path))
    assert exit_code == 0
    assert "Format: qwen-xml" in stdout
    assert "Round trip: ok" in stdout


def test_check_explains_tools(run_cli):
    tags = {"type": "array", "maxItems": 3, "uniqueItems": True}
    tools = [WEATHER_TOOL, {"name": "getWeather", "parameters": {"properties": {"tags": tags}}}]
    _, stdout = run_cli(
        "check", "--model", SMOLLM2_MODEL_ID, "--show-prompt", "--question", "Rain?", tools=tools
    )
    assert "enforced by the grammar: maxItems, properties, type" in stdout
    assert "re-prompt: uniqueItems (at tags)" in stdout
    assert "getWeather has no description" in stdout
    assert "get_weather and getWeather look alike" in stdout
    assert "prompt tokens" in stdout
    assert "Rain?<|im_end|>\n<|im_start|>assistant\n" in stdout


def test_check_warns_of_misplaced_and_misspelled_parameters(run_cli):
    tools = [
        {"name": "unwrapped", "parameters": {"city": {"type": "string"}}},
        {"name": "capital", "parameters": {"Properties": {}}},
        make_tool("misspelt", ["cty"], city={}),
    ]
    _, stdout = run_cli("check", SMOLLM2_MODEL_ID, tools=tools)
    assert '"city" outside "properties"' in stdout
    assert 'Write "properties"' in stdout
    assert 'requires "cty"' in stdout


def test_an_unknown_tool_choice_is_rejected_before_the_model_loads(run_cli):
    message, _ = run_cli("call", "Hi", "--model", "/no/model", "--tool-choice", "recrod", tools=[SKY_TOOL])
    assert "--tool-choice recrod" in message


def test_a_broken_prompt_override_exits_with_one_message(run_cli, tmp_path):
    (tmp_path / "smollm2_tools.jinja").write_text("{% for")
    message, _ = run_cli("check", SMOLLM2_MODEL_ID, "--prompts", str(tmp_path), tools=[SKY_TOOL])
    assert "smollm2_tools.jinja" in message
