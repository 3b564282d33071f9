"""Pausing a run, and resuming it from its saved state."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

from surecall import Toolbox, tool
from surecall.errors import InvalidRequest, SurecallError
from surecall.toolbox import Call, claims
from surecall.toolbox.run_state import compute_digest
from tests.toolbox.mock_model import MockModel, get_outcomes, get_tool_results, make_call

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"
AS_ALICE = {"user": "alice", "permissions": {"orders:write"}}
REFUND_CALL = make_call("refund", order_id="A1", amount=5.0)


def pause_run(toolbox, *calls, **options):
    """Return the paused state after a JSON round trip, and the keys of the pending calls."""
    result = toolbox.run(MockModel(list(calls or [REFUND_CALL])).client, "Refund.", **AS_ALICE | options)
    assert result.status == "paused"
    return json.loads(json.dumps(result.state, sort_keys=True)), [pending.key for pending in result.pending]


def test_paused_run_resumes_from_json_in_another_toolbox(run_toolbox, refund_tool, payments):
    other_call = make_call("refund", order_id="B2", amount=1)
    state, keys = pause_run(
        Toolbox([refund_tool]),
        REFUND_CALL,
        other_call,
        temperature=0,
        extra_headers={"X-Key": "secret-header"},
    )
    assert not payments
    assert "secret-header" not in json.dumps(state)
    model = MockModel(REFUND_CALL)
    result = run_toolbox(
        Toolbox([refund_tool]), model, state, approve={keys[0]: True, keys[1]: False}, **AS_ALICE
    )
    assert (get_outcomes(result), payments) == (["ok", "declined"], [("A1", 5)])
    assert model.requests[0]["temperature"] == 0
    assert result.status == "paused"  # the approval does not cover a repeat of the call
    assert result.pending[0].key not in keys
    assert (
        get_outcomes(run_toolbox(Toolbox([refund_tool]), model, result.state, approve=[], **AS_ALICE))[-1]
        == "declined"
    )


def test_state_saved_by_an_earlier_release_resumes(refund_tool, payments):
    """The fixture pins the state format, its signature and the call keys. Do not regenerate it."""
    saved_state = (FIXTURES_DIRECTORY / "paused_state_v1.json").read_text(encoding="utf-8")
    pending_keys = [pending["key"] for pending in json.loads(saved_state)["pending"]]
    model = MockModel("Refunded A1.")

    result = Toolbox([refund_tool], secret="fixture-secret").resume(
        model.client,
        saved_state,
        approve=pending_keys[:1],
        inject={"account": "alice"},
        **AS_ALICE,
    )

    assert (result.status, result.text, result.rounds) == ("done", "Refunded A1.", 3)
    assert [(call.name, call.outcome) for call in result.calls] == [
        ("get_order", "ok"),
        ("refund", "ok"),
        ("refund", "declined"),
    ]
    assert [call.key for call in result.calls[1:]] == pending_keys
    assert payments == [("A1", Decimal("19.99"))]
    assert json.loads(get_tool_results(result)[0])["item"] == "茶杯"
    assert model.requests[0]["temperature"] == 0


def test_concurrent_resumes_execute_the_call_once(refund_tool, payments):
    state, keys = pause_run(Toolbox([refund_tool]))

    def try_resume(_):
        try:
            return Toolbox([refund_tool]).resume(MockModel().client, state, approve=keys, **AS_ALICE).status
        except InvalidRequest as error:
            return error.code

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(try_resume, range(4))) == ["already_resumed"] * 3 + ["done"]
    assert len(payments) == 1


def test_state_survives_javascript_number_formatting_and_the_call_key_is_stable():
    @tool(confirm=True)
    def refund(order_id: str, amount: float, tool_call: Call):
        return tool_call.key

    state, keys = pause_run(Toolbox([refund]))
    state["pending"][0]["arguments"]["amount"] = 5
    assert (
        get_tool_results(Toolbox([refund]).resume(MockModel().client, state, approve=keys, user="alice"))
        == keys
    )


@pytest.mark.parametrize(
    ("replacement", "options", "secret"),
    [
        (("5.0", "500"), {}, "s"),
        (("Refund.", "Pay."), {}, "s"),
        (('"version": 2', '"version": 3'), {}, "s"),
        (('"version": 2', '"version": 1'), {}, "s"),
        (('"confirm_below": 0', '"confirm_below": 1'), {}, "s"),
        (("seal", "renamed"), {}, "s"),
        (("", ""), {"user": "bob"}, "s"),
        (("", ""), {"user": None}, "s"),
        (("", ""), {"inject": {"account": "bob"}}, "s"),
        (("", ""), {"approve": ["c1_0"]}, "s"),
        (("", ""), {"approve": True}, "s"),
        (("", ""), {"approve": None}, "s"),
        (("", ""), {}, ""),
    ],
)
def test_mismatched_resume_is_rejected_and_the_state_stays_resumable(
    refund_tool, payments, replacement, options, secret
):
    alice_options = {"user": "alice", "inject": {"account": "alice"}}
    state, keys = pause_run(Toolbox([refund_tool], secret="s"), **alice_options)
    valid_options = {**alice_options, **AS_ALICE, "approve": keys}
    with pytest.raises(InvalidRequest):
        Toolbox([refund_tool], secret=secret).resume(
            None, json.loads(json.dumps(state).replace(*replacement)), **valid_options | options
        )
    assert not payments
    assert get_outcomes(
        Toolbox([refund_tool], secret="s").resume(MockModel().client, state, **valid_options)
    ) == ["ok"]


def test_permission_revoked_during_the_pause_is_enforced(refund_tool, payments):
    state, keys = pause_run(Toolbox([refund_tool]))
    assert get_outcomes(
        Toolbox([refund_tool]).resume(MockModel().client, state, approve=keys, user="alice")
    ) == ["forbidden"]
    assert not payments


def test_resume_accepts_json_text_and_pending_calls_and_rejects_other_input(refund_tool, payments):
    toolbox = Toolbox([refund_tool])
    paused = toolbox.run(MockModel(REFUND_CALL).client, "Refund.", **AS_ALICE)
    for invalid_state in (None, "Refund.", paused.messages):
        with pytest.raises(InvalidRequest, match="To resume"):
            toolbox.resume(None, invalid_state, confirm=lambda _: True, **AS_ALICE)
    toolbox.resume(MockModel().client, json.dumps(paused.state), approve=paused.pending, **AS_ALICE)
    assert payments == [("A1", 5)]


@pytest.mark.parametrize(
    "options", [{}, {"user": ""}, {"inject": {"account": object()}}], ids=["none", "empty", "object"]
)
def test_a_run_without_a_user_cannot_pause(run_toolbox, refund_tool, payments, options):
    toolbox = Toolbox([refund_tool], secret="s")
    with pytest.raises(InvalidRequest, match="user=") as error_info:
        run_toolbox(toolbox, MockModel(REFUND_CALL), "Refund.", permissions={"orders:write"}, **options)
    assert (get_outcomes(error_info.value.toolbox_result), payments) == (["not_run"], [])


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"inject": {"account": "alice"}}, None),
        ({"inject": {"account": "alice", "session": object()}, "user": "None"}, None),
        ({"inject": {"account": "alice", "session": object()}}, "paused without `user`"),
        ({"inject": {"account": "bob"}}, "other injected values"),
    ],
)
def test_a_state_that_an_earlier_release_paused_without_a_user(
    refund_tool, payments, options, expected_error
):
    state = json.loads((FIXTURES_DIRECTORY / "paused_state_v1.json").read_text(encoding="utf-8"))
    del state["seal"]
    state["seal"] = compute_digest([state, "None"])

    def resume_state():
        toolbox = Toolbox([refund_tool])
        toolbox.resume(
            MockModel().client, state, confirm=lambda _: True, permissions={"orders:write"}, **options
        )

    if expected_error:
        with pytest.raises(InvalidRequest, match=expected_error):
            resume_state()
    else:
        resume_state()
    assert len(payments) == (0 if expected_error else 2)


def test_a_pause_that_another_process_resumed_is_refused(refund_tool, payments):
    state, keys = pause_run(Toolbox([refund_tool]))
    program = """
import sys
from surecall import Toolbox
from tests.toolbox.mock_model import MockModel
Toolbox().resume(MockModel().client, sys.stdin.read(), approve=[], user="alice")
"""
    repository_root = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-c", program], input=json.dumps(state), text=True, cwd=repository_root, check=True
    )
    with pytest.raises(InvalidRequest, match="already resumed"):
        Toolbox([refund_tool]).resume(None, state, approve=keys, **AS_ALICE)
    assert not payments


def test_an_application_can_supply_the_claim(refund_tool, payments, monkeypatch):
    claimed_ids = set()

    async def claim(pause_id):
        is_first = pause_id not in claimed_ids
        claimed_ids.add(pause_id)
        return is_first

    monkeypatch.delattr(claims, "sqlite3")
    toolbox = Toolbox([refund_tool], claim=claim)
    state, keys = pause_run(toolbox)
    asyncio.run(toolbox.aresume(MockModel().async_client, state, approve=keys, **AS_ALICE))
    with pytest.raises(InvalidRequest, match="already resumed"):
        toolbox.resume(None, state, approve=keys, **AS_ALICE)
    assert len(payments) == 1


def test_nothing_runs_if_the_claim_cannot_be_recorded(refund_tool, payments, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SURECALL_STATE_DIR", str(tmp_path / "file"))
    state, keys = pause_run(Toolbox([refund_tool]))
    with pytest.raises(SurecallError, match="SURECALL_STATE_DIR"):
        Toolbox([refund_tool]).resume(None, state, approve=keys, **AS_ALICE)
    assert not payments
