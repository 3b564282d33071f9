"""`surecall chat`."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from examples import order_support
from surecall import registry
from surecall.cli import app
from surecall.testing import ScriptedEngine, call
from tests.toolbox.external.mock_service import SHOP_DOCUMENT_PATH, run_mock_service
from tests.toolbox.external.test_mcp_client import MCP_SERVER_COMMAND

service = pytest.fixture(run_mock_service, name="service")

TOOLS_FILE_SOURCE = """
from os.path import join
from surecall import Injected, tool

def get_sky(city: str):
    return {"sky": "晴\\x1b[2J", "city": _upper(city)}

@tool(confirm=True, permission="pay")
def pay(amount: int, user: Injected[str]):
    return f"{user} paid {amount}"

def _upper(text): return text.upper()
def main(): ...
"""


@pytest.fixture
def run_chat(tmp_path, monkeypatch):
    def invoke_chat(stdin_text, replies, *flags, extra_source=""):
        engine = ScriptedEngine(replies)
        monkeypatch.setattr(registry, "_get_engine", lambda *_: engine)
        monkeypatch.syspath_prepend(tmp_path)
        tools_path = tmp_path / "user_tools.py"
        tools_path.write_text(TOOLS_FILE_SOURCE + extra_source, encoding="utf-8-sig", newline="\r\n")
        result = CliRunner().invoke(app, ["chat", "--tools", str(tools_path), *flags], input=stdin_text)
        assert result.exit_code == 0, result.exception
        return result.output, engine.prompts

    return invoke_chat


def test_chat_shows_each_call_and_result_and_keeps_history_until_cleared(run_chat):
    replies = [call("get_sky", {"city": "Oslo"}), "Clear\x1b[1A.", "Yes.", "Hello."]
    output, prompts = run_chat("Weather?\nSure?\n/clear\nHi\n", replies)
    assert "Tools: get_sky\npay needs --permission pay" in output
    assert (
        '→ get_sky({"city": "Oslo"})\n← get_sky: {"sky": "晴\\u001b[2J", "city": "OSLO"}\nClear\\x1b[1A.\n'
        in output
    )
    assert ["Weather?" in prompt for prompt in prompts] == [True, True, True, False]


@pytest.mark.parametrize(
    ("answer", "paid"), [("y\n", True), ("yeah no\n", False), ("\n", False), ("", False)]
)
def test_chat_runs_a_confirmed_tool_only_after_approval(run_chat, answer, paid):
    replies = [call("pay", {"amount": 5}), "Fine."]
    output, _ = run_chat(f"Pay.\n{answer}", replies, "--permission", "pay", "--inject", "user=ada")
    assert 'Run pay({"amount": 5})?' in output
    assert ("ada paid 5" in output) == paid


def test_an_error_ends_one_answer_and_keeps_the_calls_that_ran(run_chat):
    replies = [call("get_sky", {"city": "Oslo"}), RuntimeError("out of memory"), "Back."]
    output, prompts = run_chat("Weather?\nAgain?\n", replies)
    assert "out of memory" in output
    assert "OSLO" in prompts[-1]


def test_a_toolbox_in_the_file_determines_the_tools_and_their_config(run_chat):
    extra_source = "from surecall import Toolbox\ntoolbox = Toolbox([tool(get_sky, confirm=True)])"
    output, _ = run_chat(
        "Weather?\nn\n", [call("get_sky", {"city": "Oslo"}), "Fine."], extra_source=extra_source
    )
    assert "did not approve" in output
    assert "pay" not in output


@pytest.mark.parametrize(
    ("extra_source", "expected_output"),
    [
        ("__all__ = ['join']", "Tools: join\n"),
        ("safe = tool(get_sky, name='safe', confirm=True)", "Tools: safe\n"),
        ("from examples.ticket_classification import file_ticket", "Tools: get_sky, file_ticket\n"),
        (
            "from surecall import Toolbox\na, b = Toolbox([pay]), Toolbox([get_sky])\nTOOLS = b",
            "Tools: get_sky\n",
        ),
    ],
)
def test_tool_discovery_in_a_python_file(run_chat, extra_source, expected_output):
    assert expected_output in run_chat("", [], extra_source=extra_source)[0]


def test_a_missing_injected_value_is_named_before_the_model_loads_and_no_helper_is_a_tool():
    flags = ["chat", "--tools", order_support.__file__]
    result = CliRunner().invoke(app, flags)
    assert "Tools: list_orders, get_order\n" in result.output
    assert "needs --inject user_id=VALUE" in str(result.exception)


def test_chat_takes_an_mcp_server_and_an_openapi_file_and_confirms_their_writes(run_chat, service):
    calls = [call("add_note", {"text": "hi", "author": "ada"}), call("refund", {"id": "1"})]
    flags = [
        "--mcp",
        shlex.join(map(str, MCP_SERVER_COMMAND)),
        "--openapi",
        str(SHOP_DOCUMENT_PATH),
        "--base-url",
        service.url,
    ]
    output, _ = run_chat("Go.\ny\nn\n", [calls, "Fine."], *flags)
    assert '← add_note: {"count": 1}\n← refund: The user did not approve' in output
    assert not service.requests


def test_each_openapi_file_has_its_own_base_url(run_chat, service, tmp_path):
    flags = []
    for name in ("a", "b"):
        document = {"openapi": "3.1.0", "paths": {f"/{name}": {"get": {}}}}
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
        flags += ["--openapi", str(tmp_path / f"{name}.json"), "--base-url", f"{service.url}/for-{name}"]
    run_chat("Go.\n", [call("get_a"), call("get_b"), "Done."], *flags)
    assert [request.path for request in service.requests] == ["/for-a/a", "/for-b/b"]
    assert "one --base-url for each" in str(CliRunner().invoke(app, ["chat", *flags[:-2]]).exception)
