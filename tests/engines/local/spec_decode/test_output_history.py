import threading
from dataclasses import replace

import pytest

from surecall.engines.base import CacheScope
from surecall.engines.local.spec_decode import output_history
from tests.engines.local.tiny_engines import MergedOutput, create_engine, make_request


def run_as_tenant(engine, cache_salt):
    request = replace(make_request("Once upon", "/[a-z]{64}/"), cache_scope=CacheScope(cache_salt))
    return MergedOutput(engine.generate(request, threading.Event()))


@pytest.mark.parametrize(
    ("cache_salt", "prefix_cache", "is_drafted"), [("a", True, True), ("b", True, False), ("a", False, False)]
)
def test_an_earlier_output_is_drafted_only_for_its_tenant(cache_salt, prefix_cache, is_drafted):
    engine = create_engine(prefix_cache=prefix_cache)
    first, second = run_as_tenant(engine, "a"), run_as_tenant(engine, cache_salt)
    assert second.token_ids == first.token_ids
    if is_drafted:
        assert second.forward_passes < first.forward_passes / 2
    else:
        assert second.forward_passes == first.forward_passes


def test_the_history_keeps_the_newest_bytes_of_the_most_recent_tenants(monkeypatch):
    monkeypatch.setattr(output_history, "_MAX_TENANT_BYTES", 8)
    monkeypatch.setattr(output_history, "_MAX_TENANTS", 2)
    history = output_history.OutputHistory()
    for cache_salt, output in [("a", b"evicted"), ("b", b"first"), ("b", b"last"), ("c", b"")]:
        history.add_output(cache_salt, output)
    assert [history.get_text(cache_salt) for cache_salt in "ab"] == [b"", b"st\0last\0"]
