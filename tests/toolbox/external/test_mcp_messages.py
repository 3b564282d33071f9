"""The content of MCP messages, against a server that controls their exact text."""

import json
import logging
import sys
import threading
from decimal import Decimal
from http.server import ThreadingHTTPServer

import pytest

from surecall import Toolbox
from surecall.toolbox import mcp_tools
from surecall.toolbox.external.mcp_client import split_command
from tests.toolbox.external import raw_mcp_server
from tests.toolbox.mock_model import MockModel, get_tool_results, make_call

LONG_NUMBER = "1.123456789012345678"
STDIO_COMMAND = [sys.executable, raw_mcp_server.__file__]


@pytest.fixture(scope="module")
def server_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), raw_mcp_server.RawMcpHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def toolbox():
    with Toolbox(mcp_tools(STDIO_COMMAND)) as toolbox:
        yield toolbox


@pytest.mark.parametrize("transport", ["stdio", "json", "sse"])
def test_numbers_are_exact_in_both_directions(transport, server_url):
    result_text = f'{{"content": [], "structuredContent": {{"金额": [{LONG_NUMBER}, 0.5]}}}}'
    calls = [make_call("echo", f'{{"amount":[{LONG_NUMBER}]}}'), make_call("reply", result=result_text)]
    with Toolbox(
        mcp_tools(STDIO_COMMAND if transport == "stdio" else f"{server_url}/{transport}")
    ) as toolbox:
        result = toolbox.run(MockModel(calls).client, "Go.")
    request_text, content = get_tool_results(result)
    assert f"[{LONG_NUMBER}]" in request_text
    assert content == f'{{"金额": [{LONG_NUMBER}, 0.5]}}'
    assert result.calls[1].result == {"金额": [Decimal(LONG_NUMBER), 0.5]}


@pytest.mark.parametrize(
    ("texts", "structured_content", "is_error", "expected"),
    [
        ([], {"code": "no_stock"}, True, {"error": '{"code": "no_stock"}'}),
        (["Failed."], {"code": 7}, True, {"error": 'Failed.\n{"code": 7}'}),
        (["Stale data."], {"n": 1}, False, {"content": "Stale data.", "structuredContent": {"n": 1}}),
        (['{\n "b": 2, "a": 1}'], {"a": 1, "b": 2}, False, {"a": 1, "b": 2}),
        (["x", '{"n":1}'], {"result": ["x", {"n": 1}]}, False, ["x", {"n": 1}]),
    ],
)
def test_text_and_structured_content_are_both_kept_unless_equal(
    toolbox, texts, structured_content, is_error, expected
):
    content = [{"type": "text", "text": text} for text in texts]
    result_text = json.dumps(
        {"content": content, "structuredContent": structured_content, "isError": is_error}
    )
    result = toolbox.run(MockModel(make_call("reply", result=result_text)).client, "Go.")
    assert json.loads(get_tool_results(result)[0]) == expected


@pytest.mark.parametrize(
    ("second_page", "expected_names"),
    [(("reply", None), ["echo", "reply"]), (("reply", ""), ["echo", "reply"]), (("echo", ""), ["echo"])],
)
def test_an_empty_cursor_continues_the_listing(server_url, monkeypatch, second_page, expected_names):
    monkeypatch.setitem(raw_mcp_server.PAGES, "", second_page)
    with mcp_tools(server_url) as tools:
        assert [tool.name for tool in tools] == expected_names


def test_a_key_in_the_server_url_is_not_logged(server_url, caplog):
    with caplog.at_level(logging.INFO), Toolbox(mcp_tools(f"{server_url}/?key=canary")) as toolbox:
        toolbox.run(MockModel(make_call("echo")).client, "Go.")
    assert "echo ok" in caplog.text
    assert "canary" not in caplog.text


@pytest.mark.parametrize(
    ("platform", "command", "expected"),
    [
        ("win32", r'.venv\Scripts\python "my tools\a.py"', [r".venv\Scripts\python", r"my tools\a.py"]),
        ("linux", r"python.exe C:\tools\a.py", ["python.exe", r"C:\tools\a.py"]),
        ("linux", r"python my\ tools/a#1.py", ["python", "my tools/a#1.py"]),
    ],
)
def test_backslashes_in_a_windows_command_are_literal(monkeypatch, platform, command, expected):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        arguments = split_command(command)
    assert arguments == expected
