"""Parses tool calls that lack the call marker, in the model's own syntax or in a common one."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache

import regex

from ..grammar.delimiters import NAME
from ..grammar.notation import ArgumentStyle
from ..grammar.syntax import CallSyntax
from .call_parser import (
    ARGUMENT_KEYS,
    ENVELOPE_KEYS,
    NAME_KEYS,
    WRAPPER_PATTERN,
    ArgumentTypeLookup,
    ParsedCalls,
    get_unmarked_call_open,
    parse_calls,
)
from .delimiter_patterns import convert_to_pattern
from .profiles import PYTHON_SYNTAX, XML_SYNTAX

CODE_FENCE = "```"
_MAX_LOOKAHEAD_CHARACTERS = 200
_XML_SYNTAX_WITH_JSON_ARGUMENTS = replace(XML_SYNTAX, argument_style=ArgumentStyle())
_CALL_KEYS_PATTERN = "|".join((*NAME_KEYS, *ARGUMENT_KEYS, *ENVELOPE_KEYS, "type"))
_CALL_START_PATTERN = rf'\{{{{1,2}}\s*"(?:{_CALL_KEYS_PATTERN})"|<function[= ]'
# Text that starts with one of these and names a known tool is a call, even if the rest is malformed.
_DEFINITE_CALL_PATTERNS = (
    r'(?:\[\s*)?\{{1,2}\s*"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"(?:arguments|parameters)"',
    r'<function(?:=| name=")(?P<name>[^\s">]+)[\s">]',
)


@lru_cache
def _compile_wrapper_pattern(marker: str) -> regex.Pattern[str]:
    """Match the wrapper text before a call, stopping at `marker`."""
    not_marker = f"(?!{regex.escape(marker)})" if marker else ""
    return regex.compile(f"(?:{not_marker}(?:{WRAPPER_PATTERN}))*+")


@lru_cache
def _compile_call_start_pattern(marker: str) -> regex.Pattern[str]:
    fenced_marker = rf"|{CODE_FENCE}\w{{0,20}}\s*{regex.escape(marker)}" if marker else ""
    return regex.compile(
        f"{_compile_wrapper_pattern(marker).pattern}(?:{_CALL_START_PATTERN}){fenced_marker}"
    )


@lru_cache
def _compile_definite_call_pattern(syntax: CallSyntax) -> regex.Pattern[str]:
    patterns = list(_DEFINITE_CALL_PATTERNS)
    call_open = get_unmarked_call_open(syntax)
    if call_open.startswith(("<", "{")) and NAME in call_open.removesuffix(NAME):
        patterns.append(convert_to_pattern(call_open, syntax.optional_id))
    return regex.compile("|".join(patterns))


@dataclass(frozen=True)
class FallbackParser:
    syntax: CallSyntax
    tool_names: Collection[str]
    get_argument_types: ArgumentTypeLookup
    json_answer: bool  # if set, any JSON is the answer unless it starts with an exact call header

    def could_start_call(self, text: str) -> bool | None:
        """Return whether output that starts with `text` may be calls, or None if more text is needed."""
        text = text[:_MAX_LOOKAHEAD_CHARACTERS]
        if not self.tool_names:
            return False
        outcomes = [_starts_with_any(text, self._format_unmarked_headers())]
        if not self.json_answer:
            body = self._strip_leading_wrapper(text)
            match = _compile_call_start_pattern(self.syntax.marker).match(text, partial=True)
            outcomes += [
                _starts_with_any(body, [f"{name}(" for name in self.tool_names]),
                self.starts_definite_call(text),
                None if match and match.partial else match is not None,
            ]
        if any(outcomes):
            return True
        return None if None in outcomes and len(text) < _MAX_LOOKAHEAD_CHARACTERS else False

    def starts_definite_call(self, text: str, start: int = 0) -> bool | None:
        """Return whether a call to a known tool begins at `start`, or None if more text is needed."""
        text = text[start : start + _MAX_LOOKAHEAD_CHARACTERS]
        match = _compile_definite_call_pattern(self.syntax).match(text, partial=True)
        if match and match.partial:
            return None if len(text) < _MAX_LOOKAHEAD_CHARACTERS else False
        return match is not None and match["name"] in self.tool_names

    def parse_output(self, text: str, truncated: bool) -> ParsedCalls | None:
        """Return the calls in `text`, which is the rest of the output, or None if it is a text answer."""
        body = self._strip_leading_wrapper(text)
        parsed = self._parse_calls(text, body, truncated)
        if parsed and CODE_FENCE in text.removesuffix(body):
            # A call in a code fence may be an example, so the model has to repeat it outside one.
            return None if parsed.trailing_text else ParsedCalls(malformed=True)
        return parsed

    def _parse_calls(self, text: str, body: str, truncated: bool) -> ParsedCalls | None:
        has_native_header = _starts_with_any(text, self._format_unmarked_headers())
        if self.could_start_call(text):
            for syntax in [self.syntax] if has_native_header else self._select_syntaxes(text, body):
                parsed = parse_calls(text, syntax, self.get_argument_types, after_marker=False)
                calls_known_tool = any(call.name in self.tool_names for call in parsed.calls)
                if parsed.calls and not parsed.malformed:
                    is_call = calls_known_tool or self._has_native_call_shape(text)
                    # JSON or Python that is followed by prose is an example, but call tags are not prose.
                    is_example = bool(parsed.trailing_text) and not body.startswith("<")
                    return parsed if is_call and not is_example else None
                if body.startswith(("{", "<")) and calls_known_tool:
                    return parsed
        if (
            has_native_header
            or self.starts_definite_call(body)
            or (truncated and self._is_partial_header(body))
        ):
            return ParsedCalls(malformed=True)
        return None

    def _format_unmarked_headers(self) -> list[str]:
        """Return the start of a call to each tool, if the model's own syntax needs no marker."""
        syntax = self.syntax
        if syntax.marker and not syntax.marker_optional:
            return []
        return [syntax.list_open + syntax.format_call_header(name) for name in self.tool_names]

    def _strip_leading_wrapper(self, text: str) -> str:
        return _compile_wrapper_pattern(self.syntax.marker).sub("", text, count=1)

    def _select_syntaxes(self, text: str, body: str) -> tuple[CallSyntax, ...]:
        """Return the syntaxes to try. Models sometimes use the syntax of another family."""
        if body.startswith("{"):
            return (self.syntax,)
        if text.startswith("```py"):  # a code sample for the user
            return ()
        if body.startswith("<"):
            return (self.syntax, XML_SYNTAX, _XML_SYNTAX_WITH_JSON_ARGUMENTS)
        return (self.syntax, PYTHON_SYNTAX)

    def _has_native_call_shape(self, text: str) -> bool:
        """Where the marker is optional, JSON in the family's call shape is a call even to an unknown tool."""
        syntax = self.syntax
        if not syntax.marker_optional or not text.startswith("{"):
            return False
        return all(key in text for key in regex.findall(r'"\w+"', syntax.call_open))

    def _is_partial_header(self, body: str) -> bool:
        headers = self._format_unmarked_headers()
        for name in self.tool_names:
            headers += [f'{{"name": "{name}", "arguments": ', f"<function={name}>"]
        # The first two characters, `{"`, could also start a JSON answer.
        return len(body) > 2 and any(header.startswith(body) for header in headers)


def _starts_with_any(text: str, prefixes: list[str]) -> bool | None:
    """Return whether `text` starts with one of `prefixes`, or None if a longer text could."""
    if text.startswith(tuple(prefixes)):
        return True
    return None if any(prefix.startswith(text) for prefix in prefixes) else False
