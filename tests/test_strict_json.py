"""Strict and lossless JSON parsing."""

import json

import pytest

from surecall.strict_json import (
    DuplicateKeyError,
    dump_lossless_json,
    parse_lossless_json,
    parse_strict_json,
    reject_conflicting_keys,
)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("[NaN]", "NaN is not a finite number"),
        ("[1e999]", "1e999 is not a finite number"),
        ('"\\ud800"', "surrogates not allowed"),
        ('{"a": 1, "a": 1}', "'a' appears more than once"),
        pytest.param("[" * 100_000, "recursion|Stack overflow", id="deep_nesting"),
    ],
)
def test_strict_parsing_raises_value_error(text, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        parse_strict_json(text)


def test_duplicate_keys_can_be_allowed():
    assert parse_strict_json('{"a": 1, "a": 2}', allow_duplicate_keys=True) == {"a": 2}


def test_conflicting_keys_hook_allows_only_equal_values():
    assert json.loads('{"a": 1, "a": 1}', object_pairs_hook=reject_conflicting_keys) == {"a": 1}
    with pytest.raises(DuplicateKeyError, match="'a'"):
        json.loads('{"a": 1, "a": 2}', object_pairs_hook=reject_conflicting_keys)


def test_lossless_round_trip_preserves_number_literals():
    text = '{"a": [0.10, 1e400, 72057594037927937], "b": "0.10"}'
    assert dump_lossless_json(parse_lossless_json(text)) == text
