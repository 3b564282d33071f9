"""`mcp_tools`, against a real MCP server over stdio and HTTP."""

import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import uvicorn

from surecall import Toolbox, tool
from surecall.errors import InvalidRequest
from surecall.toolbox import mcp_tools
from tests.toolbox.external import mcp_server
from tests.toolbox.mock_model import RUN_METHODS, MockModel, get_outcomes, get_tool_results, make_call

MCP_SERVER_COMMAND = [sys.executable, Path(mcp_server.__file__)]


@pytest.fixture
def server_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(mcp_server.server.streamable_http_app(), log_config=None))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server.should_exit = server.force_exit = True
        thread.join()
    mcp_server.notes.clear()


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_mcp_tools_are_validated_confirmed_and_called(transport, request):
    initial_children = set(psutil.Process().children())
    server = MCP_SERVER_COMMAND if transport == "stdio" else request.getfixturevalue("server_url")
    with mcp_tools(server, injected=["author"]) as tools:
        toolbox = Toolbox([*tools[:2], tool(tools[2], timeout=1)], inject={"author": "ada"})
        assert {mcp_tool.name: mcp_tool.rules.confirm for mcp_tool in tools} == {
            "notes_list": False,
            "add_note": True,
            "simulate": False,
        }
        assert (
            toolbox.run(MockModel(make_call("add_note", text="no")).client, "Go.", user="ada").status
            == "paused"
        )
        failing_calls = [
            make_call("add_note", text="x", author="bob"),
            make_call("notes_list", limit="x"),
            make_call("simulate", behavior="fail"),
            make_call("simulate", behavior="hang"),
        ]
        model = MockModel([make_call("add_note", text="你好"), *failing_calls], make_call("notes_list"))
        run_toolbox = RUN_METHODS["arun" if transport == "http" else "run"]
        result = run_toolbox(toolbox, model, "Go.", confirm=lambda _: True)
    assert get_outcomes(result) == ["ok", "bad_arguments", "bad_arguments", "tool_error", "timeout", "ok"]
    assert (get_tool_results(result)[0], get_tool_results(result)[-1]) == ('{"count": 1}', '["ada: 你好"]')
    assert "The shelf is empty." in get_tool_results(result)[3]
    assert set(psutil.Process().children()) <= initial_children


def test_headers_and_options_apply_to_an_http_server(server_url):
    options = {"only": ["simulate"], "prefix": "n_", "confirm": {"simulate": True}, "permission": "notes"}
    with Toolbox([mcp_tools(server_url, headers={"X-Team": "blue"}, **options)]) as toolbox:
        assert [(tool.name, tool.rules.confirm) for tool in toolbox.tools] == [("n_simulate", True)]
        model = MockModel(make_call("n_simulate", behavior="echo_header"))
        result = toolbox.run(model.client, "Go.", confirm=lambda _: True, permissions={"notes"})
        assert get_tool_results(result) == ["blue"]
    with pytest.raises(InvalidRequest, match="no tool 'simulates'"):
        mcp_tools(server_url, permission={"simulates": "notes"})


def test_a_server_that_exits_during_a_call_leaves_the_outcome_unknown():
    with Toolbox(mcp_tools(MCP_SERVER_COMMAND)) as toolbox:
        result = toolbox.run(
            MockModel(make_call("simulate", behavior="exit"), make_call("notes_list")).client, "Go."
        )
    assert get_outcomes(result)[0] == "interrupted"
    assert all("error" in text for text in get_tool_results(result))


@pytest.mark.parametrize("command", ["no-such-server --flag", [sys.executable, "-c", "pass"], ""])
def test_a_server_that_does_not_start_raises_invalid_request(command):
    with pytest.raises(InvalidRequest, match="did not start"):
        mcp_tools(command)
