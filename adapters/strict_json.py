"""JSON parsing that is stricter than the `json` module, or that preserves the text of numbers."""

import json
import math
import re
from collections import Counter
from typing import Any

_HIGH_SURROGATE = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW_SURROGATE = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_LONE_SURROGATE_ESCAPE = re.compile(
    b"%s(?!%s)|(?<!%s)%s" % (_HIGH_SURROGATE, _LOW_SURROGATE, _HIGH_SURROGATE, _LOW_SURROGATE)
)


class DuplicateKeyError(ValueError):
    """A JSON object contains `key` more than once."""

    def __init__(self, key: str) -> None:
        super().__init__(f"the key {key!r} appears more than once")
        self.key = key


class _NumberLiteral(str):
    """The source text of a non-integer JSON number."""

    __slots__ = ()


def parse_strict_json(text: str, *, allow_duplicate_keys: bool = False) -> Any:
    """Parse `text`, rejecting input that JSON parsers interpret differently.

    Raises ValueError for invalid syntax, excessive nesting, a non-finite number, a lone surrogate
    or a duplicate key.
    """
    try:
        value = json.loads(
            text,
            parse_float=parse_finite_float,
            parse_constant=parse_finite_float,
            object_pairs_hook=None if allow_duplicate_keys else _reject_duplicate_keys,
        )
        validate_json_value(value)
    except RecursionError as error:
        raise ValueError(str(error)) from None
    return value


def validate_json_value(value: Any) -> None:
    """Raise ValueError if `value` contains a non-finite number or a lone surrogate."""
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()


def replace_lone_surrogates(text: str) -> str:
    """Replace each half of a surrogate pair that lacks its other half with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def replace_escaped_lone_surrogates(document: bytes) -> bytes:
    """Replace each `\\uXXXX` escape of a lone surrogate in the JSON `document` with that of U+FFFD."""
    if not _SURROGATE_ESCAPE.search(document):
        return document
    # Respell escaped backslashes first, so that every remaining backslash starts an escape.
    return _LONE_SURROGATE_ESCAPE.sub(rb"\\ufffd", document.replace(rb"\\", rb"\u005c"))


def reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object in which a key may repeat only with an equal value (an `object_pairs_hook`)."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise DuplicateKeyError(key)
        members.setdefault(key, value)
    return members


def parse_lossless_json(text: str | bytes) -> Any:
    """Parse `text`, keeping each non-integer number as its source text for `dump_lossless_json`."""
    return json.loads(text, parse_float=_NumberLiteral)


def dump_lossless_json(value: Any, *, ensure_ascii: bool = False) -> str:
    """Serialize a value from `parse_lossless_json`, writing its numbers unchanged."""

    def dump_value(value: Any) -> str:
        if isinstance(value, dict):
            members = (f"{dump_value(key)}: {dump_value(member)}" for key, member in value.items())
            return "{" + ", ".join(members) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(dump_value, value)) + "]"
        if isinstance(value, _NumberLiteral):
            return value
        return json.dumps(value, ensure_ascii=ensure_ascii)

    return dump_value(value)


def parse_finite_float(literal: str) -> float:
    number = float(literal)
    if not math.isfinite(number):
        raise ValueError(f"{literal:.40} is not a finite number")
    return number


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Parsers disagree on which of two values to keep, so one of the values would escape validation.
    members = dict(pairs)
    if len(members) < len(pairs):
        most_frequent_key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise DuplicateKeyError(most_frequent_key)
    return members
