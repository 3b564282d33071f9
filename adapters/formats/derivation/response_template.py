"""Reads delimiters from a checkpoint's `response_template`, transformers' description of its output."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...grammar.delimiters import KEY, NAME, get_literal_prefix
from ...grammar.notation import ArgumentStyle
from ...grammar.syntax import CallSyntax
from ..chat_template import REASONING_FIELDS
from ..profiles import JSON_CALL_OPEN
from .comparison import take_through_first_tag

_VALUE = "\0"
_NAMED_GROUP = re.compile(r"\(\?P<(name|key|value)>(?:\\.|\[(?:\\.|[^\]])*\]|[^()])*\)")
_OPTIONAL_WHITESPACE = re.compile(r"\\[sn][*?]")
_OPERATOR = re.compile(r"(?<!\\)[()\[\]|*+?^]|\\[dwSWDb]")


def read_reasoning_tags(response_template: Mapping[str, Any]) -> tuple[str, str] | None:
    fields = response_template.get("fields", {})
    field: Mapping[str, Any] = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
    think_open, think_close = _read_delimiter(field, "open"), _read_delimiter(field, "close")
    return (think_open, think_close) if think_open and think_close else None


def read_call_syntax(response_template: Mapping[str, Any]) -> CallSyntax | None:
    """Return the syntax of the `tool_calls` field, or None if its patterns are more than delimiters."""
    field = response_template.get("fields", {}).get("tool_calls", {})
    opening, closing = _read_delimiter(field, "open"), _read_delimiter(field, "close")
    if not opening or closing is None:
        return None
    marker = take_through_first_tag(get_literal_prefix(opening)).strip()
    syntax = CallSyntax(marker, opening, closing, call_separator="\n" if field.get("repeats") else None)
    if not marker or marker.startswith("{"):
        syntax = replace(syntax, marker="", marker_optional=True)
    if field.get("content") == "json":
        if NAME in opening:
            return syntax
        if field.get("transform_each") or not field.get("repeats"):
            return CallSyntax(marker, JSON_CALL_OPEN, "}", f"{opening}[", ", ", f"]{closing}")
        return replace(syntax, call_open=opening + JSON_CALL_OPEN, call_close="}" + closing)
    argument = _convert_pattern(field.get("content_args", {}).get("tag_pattern", "")) or ""
    argument_open, found_value, argument_close = argument.partition(_VALUE)
    if NAME not in opening or KEY not in argument_open or not found_value or not argument_close:
        return None
    return replace(syntax, argument_style=ArgumentStyle("bare", argument_open, argument_close))


def _read_delimiter(field: Mapping[str, Any], side: str) -> str | None:
    literal = field.get(side)
    if literal is None:
        return _convert_pattern(field.get(f"{side}_pattern", ""))
    return str(literal[0] if isinstance(literal, list) else literal)


def _convert_pattern(pattern: str) -> str | None:
    """Return the shortest text that `pattern` matches, with placeholders, if it has no other operator."""
    pattern = _NAMED_GROUP.sub(lambda match: _VALUE if match[1] == "value" else f"${{{match[1]}}}", pattern)
    pattern = _OPTIONAL_WHITESPACE.sub("", pattern).replace(r"\s+", " ").replace(r"\n", "\n")
    return None if _OPERATOR.search(pattern) else re.sub(r"\\(.)", r"\1", pattern)
