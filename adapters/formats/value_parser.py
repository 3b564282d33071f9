"""Converts values from a model's notation to JSON text. Numbers keep their digits."""

import json
import re

from ..grammar.notation import JSON_CONSTANTS, PYTHON_CONSTANTS, UNQUOTED_KEY_PATTERN, ValueNotation
from ..schema.variants import get_json_type

_WHITESPACE = re.compile(r"\s*")
_PYTHON_STRING = re.compile(r"'(?:[^'\\]|\\.)*+'", re.DOTALL)
_UNQUOTED_KEY = re.compile(UNQUOTED_KEY_PATTERN)
# Used only to find where a value ends. `float` has no digit limit, unlike `int`.
_JSON_DECODER = json.JSONDecoder(parse_int=float)


class TextCursor:
    """A position in `text`. The `consume_*` methods advance it, and raise ValueError on a mismatch."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0

    @property
    def is_at_end(self) -> bool:
        return self.position == len(self.text)

    def match_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume `pattern` if it comes next."""
        match = pattern.match(self.text, self.position)
        if match:
            self.position = match.end()
        return match

    def consume_pattern(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if match := self.match_pattern(pattern):
            return match
        raise ValueError(f"expected {pattern.pattern!r}")

    def skip_whitespace(self) -> None:
        self.match_pattern(_WHITESPACE)

    def match_literal(self, literal: str) -> bool:
        """Skip whitespace, then consume `literal` if it comes next. Return whether it did."""
        self.skip_whitespace()
        if not self.text.startswith(literal, self.position):
            return False
        self.position += len(literal)
        return True

    def consume_through(self, terminator: str) -> str:
        """Return the text before the next `terminator`, and consume both."""
        start, end = self.position, self.text.index(terminator, self.position)
        self.position = end + len(terminator)
        return self.text[start:end]

    def consume_json(self) -> str:
        """Return the source text of the next JSON value."""
        self.skip_whitespace()
        start = self.position
        _, self.position = _JSON_DECODER.raw_decode(self.text, start)
        return self.text[start : self.position]

    def consume_value(self, notation: ValueNotation) -> str:
        """Return the next value in `notation` as JSON text. Python's constants and JSON are accepted too."""
        if notation.has_raw_strings and self.match_literal(notation.quote):
            return json.dumps(self.consume_through(notation.quote), ensure_ascii=False)
        if self.match_literal("{"):
            return "{" + self._consume_items(notation, "}") + "}"
        if self.match_literal("["):
            return "[" + self._consume_items(notation, "]") + "]"
        if match := self.match_pattern(_PYTHON_STRING):
            # `unicode_escape` decodes bytes as Latin-1, so other characters must be escaped first.
            text = match[0][1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
            return json.dumps(text, ensure_ascii=False)
        for constants in (notation.constants, PYTHON_CONSTANTS):
            for constant, json_text in zip(constants, JSON_CONSTANTS, strict=True):
                if self.match_literal(constant):
                    return json_text
        return self.consume_json()

    def _consume_items(self, notation: ValueNotation, closing_bracket: str) -> str:
        items: list[str] = []
        while not self.match_literal(closing_bracket):
            if items and not self.match_literal(notation.item_separator.strip()):
                raise ValueError(f"expected {notation.item_separator!r} or {closing_bracket!r}")
            label = self._consume_key(notation) + ": " if closing_bracket == "}" else ""
            items.append(label + self.consume_value(notation))
        return ", ".join(items)

    def _consume_key(self, notation: ValueNotation) -> str:
        self.skip_whitespace()
        match = None if notation.quotes_keys else self.match_pattern(_UNQUOTED_KEY)
        key = json.dumps(match[0], ensure_ascii=False) if match else self.consume_value(notation)
        if not key.startswith('"') or not self.match_literal(notation.key_separator.strip()):
            raise ValueError(f"expected a string key and {notation.key_separator!r}")
        return key


def convert_bare_value(raw_text: str, allowed_types: set[str], notation: ValueNotation) -> str:
    """Convert an unquoted value to JSON text, using `allowed_types` to decide whether it is a string."""
    string_json = json.dumps(raw_text, ensure_ascii=False)
    if allowed_types == {"string"}:
        return string_json
    stripped = raw_text.strip()
    cursor = TextCursor(stripped)
    try:
        json_text = cursor.consume_value(notation)
        # `int` raises ValueError for NaN and Infinity, so those are strings.
        json_type = get_json_type(json.loads(json_text, parse_constant=int))
    except (ValueError, RecursionError):
        return string_json
    if json_type == "string" or not cursor.is_at_end:
        return string_json
    type_is_allowed = json_type in allowed_types or (json_type == "integer" and "number" in allowed_types)
    if "string" not in allowed_types or (type_is_allowed and raw_text == stripped):
        return json_text
    return string_json
