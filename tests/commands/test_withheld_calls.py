"""`surecall call` and `surecall chat` report withheld calls and confidences."""

import json

import pytest
from typer.testing import CliRunner

from surecall import registry
from surecall.cli import app
from surecall.messages import ToolCall
from surecall.testing import ScriptedEngine, call
from tests.chat_requests import WEATHER_TOOL
from tests.scored_events import patch_confidences


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER_TOOL]))
    (tmp_path / "weather_tools.py").write_text("def get_weather(city: str): return 'sunny'")

    def invoke_command(arguments, replies, stdin_text):
        engine = ScriptedEngine(replies)
        monkeypatch.setattr(registry, "_get_engine", lambda *_: engine)
        result = CliRunner().invoke(app, arguments.split(), input=stdin_text)
        assert result.exit_code == 0, result.exception
        return result

    return invoke_command


@pytest.mark.parametrize("arguments", ["call Weather? --tools tools.json", "chat --tools weather_tools.py"])
def test_a_withheld_call_is_printed_escaped_on_stderr(run_command, monkeypatch, arguments):
    patch_confidences(monkeypatch, withheld_call=ToolCall("get_weather", '{"city": "\u202eRome"}'))
    result = run_command(arguments, ["Which city?"], "Weather?\n")
    assert 'Withheld get_weather({"city": "\\u202eRome"}): no value was given for city.' in result.stderr
    assert "Rome" not in result.stdout


def test_chat_prompts_for_a_call_below_the_confidence(run_command, monkeypatch):
    patch_confidences(monkeypatch, confidence=0.62)
    replies = [call("get_weather", {"city": "Oslo"}), "Not run."]
    result = run_command("chat --tools weather_tools.py --confirm-below 0.8", replies, "Weather?\nn\n")
    assert 'Confidence: 62.0%\nRun get_weather({"city": "Oslo"})?' in result.stdout
    assert "sunny" not in result.stdout
