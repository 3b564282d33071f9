"""The cache of tool results, enabled by `cache_ttl`."""

from contextvars import ContextVar
from types import SimpleNamespace

import pytest

from surecall import Injected, Toolbox, tool
from tests.toolbox.mock_model import MockModel, get_tool_results, make_call


def get_cached_flags(toolbox, *runs):
    """Run each (call, options) pair, and return whether each call was a cache hit."""
    results = (toolbox.run(MockModel(call).client, "Go.", **options) for call, options in runs)
    return [result.calls[0].cached for result in results]


def test_caching_is_opt_in_ignores_key_order_and_expires():
    def invert(a: int, b: int):
        return 1 / a

    original = (make_call("invert", a=1, b=2), {"user": "alice"})
    reordered = (make_call("invert", b=2, a=1), {"user": "alice"})
    failing = (make_call("invert", a=0, b=0), {"user": "alice"})
    assert get_cached_flags(Toolbox([invert]), original, original) == [False, False]
    toolbox = Toolbox([tool(invert, cache_ttl=60)])
    assert get_cached_flags(toolbox, original, reordered, failing, failing) == [False, True, False, False]
    assert get_cached_flags(Toolbox([tool(invert, cache_ttl=1e-6)]), original, original) == [False, False]


@pytest.mark.parametrize(
    "build_options",
    [
        lambda name: {"user": name},
        lambda name: {"inject": {"owner": name}},
        lambda name: {"inject": {"unused_id": name}},
        lambda name: {"permissions": {name}},
    ],
)
def test_cache_entries_are_not_shared_between_users(build_options):
    @tool(cache_ttl=60)
    def get_balance(owner: Injected[str] = ""): ...

    runs = [
        (make_call("get_balance"), {"user": "team"} | build_options(name))
        for name in ("alice", "bob", "alice")
    ]
    assert get_cached_flags(Toolbox([get_balance]), *runs) == [False, False, True]


def test_result_is_not_reused_after_an_injected_object_changes_its_user():
    @tool(cache_ttl=60)
    def get_user(session: Injected[object]):
        return session.user

    session = SimpleNamespace()
    toolbox = Toolbox([get_user], inject={"session": session})
    for session.user in ("alice", "bob"):
        assert get_tool_results(toolbox.run(MockModel(make_call("get_user")).client, "Go.")) == [session.user]
    assert get_cached_flags(toolbox, *[(make_call("get_user"), {"user": "bob"})] * 2) == [False, True]


def test_cache_separates_users_by_an_injected_object_that_the_tool_does_not_take():
    alice, bob = ({"user": "team", "inject": {"session": SimpleNamespace()}} for _ in range(2))
    runs = [(make_call("get_order"), options) for options in (alice, bob, alice)]
    assert get_cached_flags(Toolbox([tool(lambda: 1, name="get_order", cache_ttl=60)]), *runs) == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("options", [{}, {"user": ""}, {"inject": {"locale": "en"}}], ids=str)
def test_without_a_user_an_entry_lasts_for_one_run(options):
    current_user = ContextVar("current_user")
    toolbox = Toolbox([tool(lambda: current_user.get(), name="get_user", cache_ttl=60)])
    for name in ("alice", "bob"):
        current_user.set(name)
        result = toolbox.run(MockModel(*[make_call("get_user")] * 2).client, "Go.", **options)
        assert [(call.result, call.cached) for call in result.calls] == [(name, False), (name, True)]


def test_a_shared_cache_serves_every_user_with_the_same_injected_values():
    @tool(cache_ttl=60, cache_shared=True)
    def get_rate(currency: Injected[str] = "EUR"): ...

    run_options = [{}, {"user": "bob"}, {"inject": {"currency": "CHF"}}]
    runs = [(make_call("get_rate"), options) for options in run_options]
    assert get_cached_flags(Toolbox([get_rate]), *runs) == [False, True, False]


def test_every_approved_call_is_executed(refund_tool, payments):
    options = {"user": "alice", "permissions": {"orders:write"}, "confirm": lambda _: True}
    run = (make_call("refund", order_id="A1", amount=5), options)
    assert get_cached_flags(Toolbox([tool(refund_tool, cache_ttl=60)]), run, run) == [False, False]
    assert len(payments) == 2
