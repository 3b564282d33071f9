"""JSON without rounding: a number that a float cannot hold is parsed as a `Decimal`, and written unquoted.

Neither `json` nor pydantic can write such a number. It passes through them as a string with a random
prefix (`quote_numbers`), which is then removed from the output together with the quotes (`unquote_numbers`).
"""

import json
import re
import secrets
from decimal import Decimal
from typing import Any

_QUOTE_PREFIX = secrets.token_hex(12)
_QUOTED_NUMBER_PATTERN = re.compile(rf'"{_QUOTE_PREFIX}([-+.\dE]+)"')
# Exact arithmetic on a number such as 1e-999999999 would take unbounded time and memory.
_MAX_EXPONENT_DIGITS = 4


class ExactNumber(Decimal):
    """A JSON number that a float would round."""

    def __repr__(self) -> str:
        return str(self)


def parse_number(literal: str) -> float | ExactNumber:
    """Return a float if its `repr` has the value of `literal`, else an `ExactNumber`."""
    value = float(literal)
    if repr(value) == literal:
        return value
    exponent = literal.lower().partition("e")[2].lstrip("+-0")
    if len(exponent) > _MAX_EXPONENT_DIGITS:
        raise ValueError(f"the exponent of {literal:.40} is out of range")
    return value if Decimal(repr(value)) == Decimal(literal) else ExactNumber(literal)


def parse_exact_json(text: str | bytes, **options: Any) -> Any:
    return json.loads(text, parse_float=parse_number, **options)


def dump_json(value: Any) -> str:
    """Serialize JSON types and `ExactNumber`, without escaping non-ASCII text."""
    return unquote_numbers(json.dumps(value, ensure_ascii=False, default=_quote_number))


def quote_numbers(value: Any) -> Any:
    """Return `value` with each `ExactNumber` in nested dicts and lists replaced by a prefixed string."""
    if type(value) is dict:
        return {key: quote_numbers(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return [quote_numbers(item) for item in value]
    return _quote_number(value) if isinstance(value, ExactNumber) else value


def unquote_numbers(json_text: str) -> str:
    """Replace the strings from `quote_numbers` in `json_text` with their number literals."""
    return _QUOTED_NUMBER_PATTERN.sub(r"\1", json_text)


def _quote_number(value: Any) -> str:
    if not isinstance(value, ExactNumber):
        raise TypeError(f"a {type(value).__name__} is not JSON serializable")
    return f"{_QUOTE_PREFIX}{value}"
