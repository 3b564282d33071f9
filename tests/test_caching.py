"""Caches that are keyed by request data have a size limit in bytes."""

import gc
import weakref

from surecall.caching import cache_by_size
from surecall.schema.ecma_regex import compile_pattern
from surecall.schema.validation import get_cached_schema
from surecall.testing import call
from tests.chat_requests import create_completion, create_scripted_client, make_tool


def test_entries_are_evicted_by_size_and_an_oversized_result_is_not_cached():
    computed_sizes = []

    @cache_by_size(10_000, lambda result, size: len(result))
    def allocate_bytes(size):
        computed_sizes.append(size)
        return bytes(size)

    for size in (4000, 4001, 4000, 4002, 4000, 4001, 20_000, 20_000):
        assert allocate_bytes(size) == bytes(size)
    assert computed_sizes == [4000, 4001, 4002, 4001, 20_000, 20_000]


def test_large_compiled_patterns_are_released():
    references = [weakref.ref(compile_pattern(f"({letter}x){{20000}}")) for letter in "abcd"]
    assert [reference() is None for reference in references] == [True, True, False, False]


def test_large_schemas_are_released_by_every_cache():
    client, _ = create_scripted_client(*[call("save", {"text": "a"})] * 3)

    def send_large_tool(index):
        tool = make_tool("save", text={"type": "string", "description": str(index) * 600_000})
        create_completion(client, tools=[tool])
        return weakref.ref(get_cached_schema(tool["function"]["parameters"], "the tool 'save'"))

    first_reference, *_, last_reference = [send_large_tool(index) for index in range(3)]
    gc.collect()
    assert first_reference() is None
    assert last_reference() is not None
