"""Parses the named arguments of a call, and returns them as JSON text."""

import json
import re
from collections.abc import Callable
from functools import lru_cache

from ..grammar.delimiters import get_leading_whitespace, get_literal_prefix, split_atoms
from ..grammar.notation import ArgumentStyle
from .delimiter_patterns import convert_to_pattern
from .value_parser import TextCursor, convert_bare_value

_ANY_CLOSING_TAG = r"</[^<>\n]{0,40}>?\s{0,40}"
_UNDECLARED_KEY = "\0"


@lru_cache(256)
def compile_delimiter(delimiter: str, optional_id: str = "") -> re.Pattern[str]:
    """Compile a pattern for `delimiter` and the whitespace before it."""
    return re.compile(r"\s*+" + convert_to_pattern(delimiter, optional_id))


class NamedArgumentParser:
    """Parses one argument list. `get_types` returns the JSON types that a key accepts."""

    def __init__(
        self,
        cursor: TextCursor,
        style: ArgumentStyle,
        call_close: re.Pattern[str],
        get_types: Callable[[str], set[str]],
    ) -> None:
        self._cursor = cursor
        self._style = style
        self._call_close = call_close
        self._get_types = get_types
        self._argument_open = compile_delimiter(style.argument_open)
        self._before_key = get_literal_prefix(style.argument_open).strip()

    def parse_arguments(self) -> str:
        """Consume the arguments and `call_close`. Raises ValueError if they are malformed."""
        cursor, style = self._cursor, self._style
        members = []
        while not cursor.match_pattern(self._call_close):
            opening = cursor.consume_pattern(self._argument_open)
            key = opening["key"]
            if style.value_format == "bare":
                types = self._narrow_types(self._get_types(key), opening.groupdict().get("type"))
                value = convert_bare_value(self._consume_bare_value(key), types, style.containers)
            else:
                value = self._consume_literal_value()
                cursor.consume_pattern(compile_delimiter(style.format_argument_close(key)))
            members.append(f"{json.dumps(key, ensure_ascii=False)}: {value}")
            cursor.match_literal(style.separator.strip())
        return "{" + ", ".join(members) + "}"

    def _narrow_types(self, types: set[str], label: str | None) -> set[str]:
        """Return the types that the model's own `label` names, if it names any."""
        return {json_type for json_type, text in self._style.type_labels if text == label} or types

    def _consume_literal_value(self) -> str:
        cursor, style = self._cursor, self._style
        cursor.skip_whitespace()
        is_container = cursor.text.startswith(("{", "["), cursor.position)
        return cursor.consume_value(style.containers if is_container else style.scalars)

    def _consume_bare_value(self, key: str) -> str:
        cursor, style = self._cursor, self._style
        # The template's own padding is not part of the value, and the model may omit it.
        padding = style.argument_open.removeprefix(style.argument_open.rstrip())
        if cursor.text.startswith(padding, cursor.position):
            cursor.position += len(padding)
        closing = style.format_argument_close(key)
        terminator = closing.strip() or closing
        if style.verbatim_open and cursor.text.startswith(style.verbatim_open, cursor.position):
            cursor.position += len(style.verbatim_open)
            return cursor.consume_through(style.verbatim_close + closing.rstrip())
        start = cursor.position
        cursor.consume_through(terminator)
        while not self._is_at_argument_boundary():
            cursor.consume_through(terminator)
        value = cursor.text[start : cursor.position - len(terminator)]
        if self._contains_misplaced_delimiter(value):
            raise ValueError(f"the value of {key!r} contains a delimiter of another argument")
        return value.removesuffix(get_leading_whitespace(closing))

    def _is_at_argument_boundary(self) -> bool:
        """Return whether another argument or the end of the call comes next."""
        text, position = self._cursor.text, self._cursor.position
        next_argument = compile_delimiter(self._style.separator + self._style.argument_open)
        return bool(next_argument.match(text, position) or self._call_close.match(text, position))

    def _contains_misplaced_delimiter(self, value: str) -> bool:
        """Return whether `value` ran past its end, because a delimiter was misspelled or omitted."""
        if not self._before_key:
            return False
        undeclared_types = self._get_types(_UNDECLARED_KEY)
        openings = re.finditer(convert_to_pattern(self._style.argument_open), value)
        if any(self._get_types(opening["key"]) != undeclared_types for opening in openings):
            return True
        # A closing tag directly before another argument or the end of the call was meant as the delimiter.
        opening_tag = re.escape("".join(split_atoms(self._before_key)[:2]))
        return bool(re.search(f"{_ANY_CLOSING_TAG}(?:{opening_tag}|{self._call_close.pattern})", value))
