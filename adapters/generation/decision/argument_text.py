"""Adds and removes arguments. The others keep their source text, so that numbers stay exact."""

import json
import re
from collections.abc import Collection
from dataclasses import replace

from ...messages import ToolCall

_SEPARATOR_PATTERN = re.compile(r"[\s,:]*")


def remove_arguments(call: ToolCall, keys: Collection[str]) -> ToolCall:
    if not keys:
        return call
    return _join_members(call, [text for key, text in _split_members(call).items() if key not in keys])


def copy_arguments(source: ToolCall, target: ToolCall, keys: Collection[str]) -> ToolCall:
    """Return `target` with those of the arguments `keys` that `source` has."""
    added_members = [text for key, text in _split_members(source).items() if key in keys]
    return (
        _join_members(target, [*_split_members(target).values(), *added_members]) if added_members else target
    )


def _split_members(call: ToolCall) -> dict[str, str]:
    """Return the text of each key with its value. The arguments must be a valid JSON object."""
    text = call.arguments
    decoder = json.JSONDecoder()
    members = {}
    start = _skip_separators(text, text.index("{") + 1)
    while text[start] != "}":
        key, key_end = decoder.raw_decode(text, start)
        _, end = decoder.raw_decode(text, _skip_separators(text, key_end))
        members[key] = text[start:end]
        start = _skip_separators(text, end)
    return members


def _join_members(call: ToolCall, members: list[str]) -> ToolCall:
    return replace(call, arguments="{" + ", ".join(members) + "}")


def _skip_separators(text: str, index: int) -> int:
    match = _SEPARATOR_PATTERN.match(text, index)
    return match.end() if match else index
