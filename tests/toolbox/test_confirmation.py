"""Approvals, permissions and the serial execution of confirmed calls."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from surecall import Toolbox, tool
from tests.toolbox.mock_model import MockModel, get_outcomes, make_call

WITH_PERMISSION = {"permissions": {"orders:write"}}
REFUND_CALL = make_call("refund", order_id="A1", amount=5.0)


async def approve_async(_):
    return True


@pytest.mark.parametrize(
    "confirm", [lambda _: True, approve_async, lambda tool_call: approve_async(tool_call)]
)
def test_approved_call_is_executed(run_toolbox, refund_tool, payments, confirm):
    run_toolbox(Toolbox([refund_tool]), MockModel(REFUND_CALL), "Refund.", confirm=confirm, **WITH_PERMISSION)
    assert payments == [("A1", Decimal(5))]


@pytest.mark.parametrize("decision", [False, None, "no", "yes", 1, [True], ZeroDivisionError()], ids=repr)
def test_any_value_but_true_declines_the_call(run_toolbox, refund_tool, payments, decision):
    def confirm(_):
        if isinstance(decision, Exception):
            raise decision
        return decision

    assert get_outcomes(
        run_toolbox(
            Toolbox([refund_tool]), MockModel(REFUND_CALL), "Refund.", confirm=confirm, **WITH_PERMISSION
        )
    ) == ["declined"]
    assert not payments


def test_each_call_needs_its_own_approval_and_the_callback_cannot_modify_it(refund_tool, payments):
    decisions = [True, False, False]

    def confirm(tool_call):
        tool_call.arguments["amount"] = 999
        return decisions.pop(0)

    result = Toolbox([refund_tool]).run(
        MockModel([REFUND_CALL, REFUND_CALL], REFUND_CALL).client,
        "Refund.",
        confirm=confirm,
        **WITH_PERMISSION,
    )
    assert (get_outcomes(result), payments) == (["ok", "declined", "declined"], [("A1", 5)])
    assert result.calls[0].arguments["amount"] == 5


@pytest.mark.parametrize("permissions", [None, set(), "not-orders:write", {"orders:write": False}])
def test_without_permission_a_tool_is_neither_offered_nor_run(refund_tool, payments, permissions):
    model = MockModel(REFUND_CALL)
    result = Toolbox([refund_tool]).run(
        model.client, "Refund.", confirm=lambda _: True, permissions=permissions
    )
    assert (model.get_offered_tools(0), get_outcomes(result), payments) == ([], ["forbidden"], [])


@pytest.mark.parametrize(
    "tool_choice",
    [
        "none",
        {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "get_order"}}]},
        },
    ],
)
def test_tool_excluded_by_tool_choice_is_not_run(refund_tool, payments, tool_choice):
    toolbox = Toolbox([refund_tool, tool(lambda: 1, name="get_order")])
    model = MockModel(REFUND_CALL, REFUND_CALL)
    result = toolbox.run(
        model.client, "Go.", tool_choice=tool_choice, confirm=lambda _: True, **WITH_PERMISSION
    )
    assert (get_outcomes(result), payments) == (["forbidden"] * 2, [])


def test_confirmed_calls_run_serially_across_runs(run_toolbox):
    running_calls = []
    concurrency_samples = []

    @tool(confirm=True)
    def transfer(n: int):
        running_calls.append(n)
        time.sleep(0.01)
        concurrency_samples.append(len(running_calls))
        running_calls.remove(n)

    toolbox = Toolbox([transfer])
    models = [MockModel([make_call("transfer", n=1), make_call("transfer", n=2)]) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: run_toolbox(toolbox, model, "Go.", confirm=lambda _: True), models))
    assert concurrency_samples == [1] * 6


def test_confirmed_call_needs_a_new_approval_after_a_timeout():
    release = threading.Event()
    started = []
    decisions = [True, False]

    @tool(confirm=True, timeout=0.05)
    def pay():
        started.append(1)
        release.wait()

    result = Toolbox([pay]).run(
        MockModel(make_call("pay"), make_call("pay")).client, "Pay.", confirm=lambda _: decisions.pop(0)
    )
    release.set()
    assert (get_outcomes(result), started) == (["timeout", "declined"], [1])


def test_cancellation_starts_no_further_confirmed_call_and_releases_the_queue():
    started = []

    @tool(confirm=True)
    async def pay(seconds: int):
        started.append(seconds)
        await asyncio.sleep(seconds)

    async def cancel_then_run_again():
        toolbox = Toolbox([pay])
        model = MockModel(
            [make_call("pay", seconds=60), make_call("pay", seconds=61)], make_call("pay", seconds=0)
        )
        task = asyncio.create_task(toolbox.arun(model.async_client, "Pay.", confirm=approve_async))
        while not started:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as error_info:
            await task
        assert get_outcomes(error_info.value.toolbox_result) == ["interrupted", "not_run"]
        await toolbox.arun(model.async_client, "Pay.", confirm=approve_async)

    asyncio.run(cancel_then_run_again())
    assert started == [60, 0]


def test_timed_out_call_blocks_confirmed_calls_of_its_run_and_identical_calls(run_toolbox, monkeypatch):
    monkeypatch.setattr("surecall.toolbox.serial_queue._GRACE_SECONDS", 0)
    release = threading.Event()
    started = []

    @tool(confirm=True, timeout=0.2)
    def pay(n: int):
        started.append(n)
        if n == 1:
            release.wait()

    def run_approved_calls(*calls):
        return get_outcomes(run_toolbox(toolbox, MockModel(list(calls)), "Pay.", confirm=lambda _: True))

    toolbox = Toolbox([pay])
    assert run_approved_calls(make_call("pay", n=1), make_call("pay", n=2)) == ["timeout", "not_run"]
    assert run_approved_calls(make_call("pay", n=1), make_call("pay", n=3)) == ["not_run", "ok"]
    release.set()
    assert started == [1, 3]


def test_confirmed_call_waits_for_a_timed_out_call_during_the_grace_period(monkeypatch):
    monkeypatch.setattr("surecall.toolbox.serial_queue._GRACE_SECONDS", 60)
    finished_tools = []

    def finish_slowly():
        time.sleep(0.3)
        finished_tools.append("finish_slowly")

    tools = [
        tool(finish_slowly, confirm=True, timeout=0.01),
        tool(lambda: list(finished_tools), name="list_finished", confirm=True),
    ]
    result = Toolbox(tools).run(
        MockModel([make_call("finish_slowly"), make_call("list_finished")]).client,
        "Go.",
        confirm=lambda _: True,
    )
    assert result.calls[1].result == ["finish_slowly"]
