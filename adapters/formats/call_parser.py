"""Parses the tool calls in complete model output. It never evaluates code or repairs malformed calls."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from ..grammar.delimiters import PLACEHOLDER_PATTERN, fill_placeholders, get_literal_prefix, split_atoms
from ..grammar.syntax import CallSyntax
from ..messages import ToolCall
from .argument_parser import NamedArgumentParser, compile_delimiter
from .delimiter_patterns import convert_closing_forms, convert_to_pattern
from .value_parser import TextCursor

# Maps (tool name, argument name) to the JSON types that the argument may have.
ArgumentTypeLookup = Callable[[str, str], set[str]]

# Text that models put around calls: whitespace, a code fence, a tag or list punctuation.
WRAPPER_PATTERN = r"\s+|```\w{0,20}|</?[\w|-]{1,30}>|\[TOOL_[A-Z]{1,10}\]|[\[\],;]"
# The JSON keys that models use for a call's name, for its arguments, and to nest whole calls.
NAME_KEYS = ("name", "tool", "function", "tool_name", "function_name")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input")
ENVELOPE_KEYS = ("function", "function_call", "tool_call", "tool_calls")
_IGNORED_KEYS = {"id", "type"}


@dataclass(frozen=True)
class ParsedCalls:
    calls: tuple[ToolCall, ...] = ()
    malformed: bool = False  # the output starts a call that cannot be parsed
    trailing_text: str = ""  # text between or after the calls


def parse_calls(
    text: str, syntax: CallSyntax, get_argument_types: ArgumentTypeLookup, after_marker: bool
) -> ParsedCalls:
    """Parse `text`. With `after_marker`, it follows the call marker and so must start with a call."""
    return _CallParser(text, syntax, get_argument_types, after_marker).parse_calls()


def get_unmarked_call_open(syntax: CallSyntax) -> str:
    """Return `call_open` without the marker, if literal text remains before its first placeholder."""
    unmarked = syntax.call_open.removeprefix(syntax.marker).lstrip()
    return unmarked if get_literal_prefix(unmarked).startswith(("<", "{")) else syntax.call_open


@lru_cache(64)
def _split_call_close(syntax: CallSyntax) -> tuple[str, str]:
    """Split `call_close` into the part that proves a call complete, and the rest."""
    atoms = split_atoms(syntax.call_close)
    style = syntax.argument_style
    if style.value_format == "json" and not syntax.call_close.lstrip().startswith(("}", ",")):
        required_count = 0
    else:
        argument_atoms = split_atoms(style.argument_open)
        distinct = [index for index, atom in enumerate(atoms) if atom.strip() and atom not in argument_atoms]
        required_count = distinct[0] + 1 if distinct else len(atoms)
    if PLACEHOLDER_PATTERN.search(syntax.call_close):
        required_count = len(atoms)
    return "".join(atoms[:required_count]), "".join(atoms[required_count:])


@lru_cache(64)
def _compile_patterns(syntax: CallSyntax) -> tuple[list[re.Pattern[str]], re.Pattern[str]]:
    """Return the patterns for a call's header, and the pattern for one piece of the text around calls."""
    headers = dict.fromkeys(
        filter(None, [syntax.call_open, get_unmarked_call_open(syntax), syntax.alternate_call_open])
    )
    delimiters = convert_closing_forms(
        [
            syntax.marker,
            syntax.list_open,
            _split_call_close(syntax)[1],
            syntax.call_separator or "",
            syntax.list_close + syntax.turn_end,
            syntax.list_close,
            syntax.turn_end,
        ]
    )
    header_patterns = [re.compile(convert_to_pattern(header, syntax.optional_id)) for header in headers]
    return header_patterns, re.compile(f"{delimiters}|{WRAPPER_PATTERN}")


class _CallParser:
    """A recursive descent parser. Its private methods advance the cursor, and raise ValueError on errors."""

    def __init__(
        self, text: str, syntax: CallSyntax, get_argument_types: ArgumentTypeLookup, after_marker: bool
    ) -> None:
        self._cursor = TextCursor(syntax.marker + text if after_marker else text)
        self._syntax = syntax
        self._get_argument_types = get_argument_types
        self._after_marker = after_marker
        self._header_patterns, self._wrapper_pattern = _compile_patterns(syntax)

    def parse_calls(self) -> ParsedCalls:
        cursor = self._cursor
        calls: list[ToolCall] = []
        trailing_text = ""
        wrapper_start = 0
        while True:
            try:
                new_calls = self._parse_next_calls()
            except (ValueError, RecursionError):
                return ParsedCalls(tuple(calls), malformed=True)
            if new_calls:
                calls += new_calls
            elif cursor.match_pattern(self._wrapper_pattern):
                continue
            elif self._expects_call(cursor.text[wrapper_start : cursor.position], is_first=not calls):
                return ParsedCalls(tuple(calls), malformed=True)
            else:
                trailing_text += self._consume_until_marker()
                if cursor.is_at_end:
                    return ParsedCalls(tuple(calls), trailing_text=trailing_text)
            wrapper_start = cursor.position

    def _expects_call(self, wrapper: str, is_first: bool) -> bool:
        """Return whether a call must be at the cursor, given the `wrapper` text before it."""
        cursor, syntax = self._cursor, self._syntax
        if "".join(wrapper.removeprefix(syntax.marker).split()).startswith("[]"):
            return False
        before_name = syntax.before_name.strip()
        if before_name and cursor.text.startswith(before_name, cursor.position):
            return True
        if is_first and (self._after_marker or cursor.is_at_end):
            return True
        return bool(syntax.marker) and syntax.marker in wrapper

    def _consume_until_marker(self) -> str:
        cursor = self._cursor
        start = cursor.position
        marker_index = cursor.text.find(self._syntax.marker, start + 1) if self._syntax.marker else -1
        cursor.position = len(cursor.text) if marker_index < 0 else marker_index
        return cursor.text[start : cursor.position]

    def _parse_next_calls(self) -> list[ToolCall]:
        """Parse the calls that start at the cursor, if any."""
        cursor, style = self._cursor, self._syntax.argument_style
        start = cursor.position
        if not self._syntax.before_name and self._wrapper_pattern.match(cursor.text, start):
            return []  # a separator is not part of the name after it
        for pattern in self._header_patterns:
            if header := cursor.match_pattern(pattern):
                try:
                    return [self._parse_native_call(header.groupdict().get("name"))]
                except ValueError:
                    if (
                        not self._syntax.call_close.lstrip().startswith(("}", ","))
                        or style.value_format != "json"
                    ):
                        raise
                    cursor.position = start  # the model may have used other JSON keys
                    break
        return self._parse_json_calls() if cursor.text.startswith("{", start) else []

    def _parse_native_call(self, name: str | None) -> ToolCall:
        """Parse the rest of a call after its header. `name` is None if it follows the arguments."""
        cursor, syntax, style = self._cursor, self._syntax, self._syntax.argument_style
        required_close = _split_call_close(syntax)[0]
        if name is not None:
            required_close = fill_placeholders(required_close, name=name)
        close_pattern = compile_delimiter(required_close, syntax.optional_id)
        if style.value_format != "json":
            get_types = partial(self._get_argument_types, name or "")
            parser = NamedArgumentParser(cursor, style, close_pattern, get_types)
            return ToolCall(name or "", parser.parse_arguments())
        arguments = (
            cursor.consume_json() if style.containers.is_json else cursor.consume_value(style.containers)
        )
        closing = cursor.consume_pattern(close_pattern)
        return ToolCall(name or closing["name"], _normalize_arguments(arguments))

    def _consume_json_object(self) -> dict[str, str]:
        """Return the source text of each value in the next JSON object."""
        cursor = self._cursor
        members = {}
        cursor.match_literal("{")
        while True:
            key = json.loads(cursor.consume_json())
            if not isinstance(key, str) or not cursor.match_literal(":"):
                raise ValueError("expected a string key and ':'")
            members[key] = cursor.consume_json()
            if cursor.match_literal("}"):
                return members
            if not cursor.match_literal(","):
                raise ValueError("expected ',' or '}'")

    def _parse_json_calls(self) -> list[ToolCall]:
        """Parse a JSON object that is either one call or an envelope around calls."""
        members = self._consume_json_object()
        for key in members.keys() & ENVELOPE_KEYS:
            if members[key].startswith(("{", "[")) and members.keys() <= {key, *_IGNORED_KEYS}:
                nested = parse_calls(members[key], self._syntax, self._get_argument_types, self._after_marker)
                if nested.malformed or nested.trailing_text or not nested.calls:
                    raise ValueError(f"expected only calls in {key!r}")
                return list(nested.calls)
        name = json.loads(_pop_first_key(members, NAME_KEYS) or "null")
        arguments = _pop_first_key(members, ARGUMENT_KEYS)
        if not isinstance(name, str) or members.keys() - _IGNORED_KEYS:
            raise ValueError("expected a tool name and no unknown keys")
        if arguments is None and not self._after_marker:
            raise ValueError("a call without the marker must have arguments")
        return [ToolCall(name, _normalize_arguments(arguments or "null"))]


def _normalize_arguments(json_text: str) -> str:
    if json_text in ("null", '""'):
        return "{}"
    if json_text.startswith('"{'):  # a JSON-encoded string, as in OpenAI's wire format
        return str(json.loads(json_text))
    return json_text


def _pop_first_key(members: dict[str, str], keys: Sequence[str]) -> str | None:
    """Remove the first of `keys` that is in `members`, and return its value."""
    return next((members.pop(key) for key in keys if key in members), None)
