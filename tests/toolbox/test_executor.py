"""Concurrency, failures, timeouts and retries of tool calls."""

import asyncio
import contextvars
import json
import subprocess
import sys
import threading
import time

import pytest

from surecall import Toolbox, tool
from surecall.toolbox import ToolError
from tests.toolbox.mock_model import MockModel, get_outcomes, get_tool_results, make_call


def add(a: int, b: int = 0):
    return a + b


def test_calls_run_concurrently_and_results_keep_their_order(run_toolbox):
    barrier = threading.Barrier(3, timeout=5)

    def wait_at_barrier(n: int):
        barrier.wait()
        time.sleep(0.02 / n)
        return n

    async def wait_at_barrier_async(n: int):
        await asyncio.to_thread(barrier.wait)
        return n

    model = MockModel(
        [
            make_call("wait_at_barrier", n=1),
            make_call("wait_at_barrier_async", n=2),
            make_call("wait_at_barrier", n=3),
        ]
    )
    assert get_tool_results(run_toolbox(Toolbox([wait_at_barrier, wait_at_barrier_async]), model, "Go.")) == [
        "1",
        "2",
        "3",
    ]


def test_each_failure_becomes_an_error_result_without_affecting_other_calls(run_toolbox):
    release = threading.Event()

    def raise_key_error():
        raise KeyError("shelf")

    async def exit_process():
        sys.exit(1)

    def raise_tool_error():
        raise ToolError("No such order.")

    @tool(timeout=0.02)
    def hang():
        release.wait()

    @tool(timeout=0.02)
    async def hang_async():
        await asyncio.sleep(60)

    tool_names = [
        "raise_key_error",
        "exit_process",
        "raise_tool_error",
        "hang",
        "hang_async",
        "unknown",
        "add",
    ]
    model = MockModel([*map(make_call, tool_names), make_call("add", a=1)])
    result = run_toolbox(
        Toolbox([add, raise_key_error, exit_process, raise_tool_error, hang, hang_async]), model, "Go."
    )
    release.set()
    assert get_outcomes(result) == [
        "exception",
        "exception",
        "tool_error",
        "timeout",
        "timeout",
        "unknown_tool",
        "bad_arguments",
        "ok",
    ]
    errors = [json.loads(content)["error"] for content in get_tool_results(result)[:-1]]
    assert (errors[0], errors[2]) == ("KeyError: 'shelf'", "No such order.")
    assert "outcome is unknown" in errors[3]
    assert result.status == "done"


@pytest.mark.parametrize(
    ("config", "expected_attempts"), [({}, 1), ({"retries": 1}, 2), ({"retries": 1, "confirm": True}, 1)]
)
def test_only_a_tool_with_retries_and_without_confirm_is_retried(config, expected_attempts):
    attempts = []

    @tool(**config)
    def fail_once():
        attempts.append(1)
        return 1 / (len(attempts) - 1)

    result = Toolbox([fail_once]).run(MockModel(make_call("fail_once")).client, "Go.", confirm=lambda _: True)
    assert (len(attempts), get_outcomes(result)) == (
        expected_attempts,
        ["ok" if expected_attempts == 2 else "exception"],
    )


def test_tools_inherit_context_variables(run_toolbox):
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")

    async def get_tenant_async():
        return tenant.get()

    toolbox = Toolbox([tool(lambda: tenant.get(), name="get_tenant"), get_tenant_async])
    assert get_tool_results(
        run_toolbox(toolbox, MockModel([make_call("get_tenant"), make_call("get_tenant_async")]), "Go.")
    ) == ["acme", "acme"]


HUNG_TOOLS_SCRIPT = """
import asyncio, time
from surecall import Toolbox
from tests.toolbox.mock_model import MockModel, get_outcomes, make_call

def hang(): time.sleep(600)
async def hang_in_thread(): await asyncio.to_thread(time.sleep, 600)
async def block_event_loop(): time.sleep(600)
async def return_immediately(): return 1

tools = [hang, hang_in_thread, block_event_loop, return_immediately]
toolbox = Toolbox(tools, timeout=0.3)
model = MockModel(*(make_call(function.__name__) for function in tools))
print(*get_outcomes(toolbox.run(model.client, "Go.")))
print(*get_outcomes(asyncio.run(toolbox.arun(MockModel(make_call("hang")).async_client, "Go."))))
"""


def test_hung_tool_blocks_neither_the_run_nor_process_exit(pytestconfig):
    process = subprocess.run(
        [sys.executable, "-c", HUNG_TOOLS_SCRIPT],
        capture_output=True,
        text=True,
        timeout=60,
        cwd=pytestconfig.rootpath,
    )
    assert (process.stdout, process.stderr) == ("timeout timeout timeout ok\ntimeout\n", "")
