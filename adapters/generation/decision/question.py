"""Names the arguments that a reply asks the user for."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...messages import ToolDefinition
from .grounding import contains_chinese

_NAME_SEPARATOR_PATTERN = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_CLAUSE_END_PATTERN = re.compile(r"[,;:(，。；：（\n]|\.(?:\s|$)| e\.g| such as|例如")
_ARTICLE_PATTERN = re.compile(r"^(?:the|an?) ", re.IGNORECASE)
_MAX_CRYPTIC_KEY_LENGTH = 2
_MAX_LABEL_LENGTH = 60
_MAX_LISTED_OPTIONS = 6


@dataclass(frozen=True)
class MissingArgument:
    """The items of the variable `arguments` in missing_values.jinja."""

    label: str
    options: tuple[str, ...]  # the members of a short enum


def describe_missing_arguments(
    tool: ToolDefinition, keys: Iterable[str], is_chinese: bool
) -> Iterator[MissingArgument]:
    """Label each argument by its key, or by its description where the user would not understand the key."""
    properties = (tool.parameters or {}).get("properties") or {}
    for key in keys:
        schema = properties[key] if isinstance(properties.get(key), dict) else {}
        first_clause = _CLAUSE_END_PATTERN.split(str(schema.get("description") or ""))[0].strip()
        is_cryptic = len(key) <= _MAX_CRYPTIC_KEY_LENGTH or key in ("from", "value", "input")
        needs_description = is_chinese if contains_chinese(first_clause) else is_cryptic
        label = _NAME_SEPARATOR_PATTERN.sub(" ", key).strip().lower() or key
        if needs_description and 0 < len(first_clause) <= _MAX_LABEL_LENGTH:
            label = _ARTICLE_PATTERN.sub("", first_clause[0].lower() + first_clause[1:])
        members = schema.get("enum") or ()
        yield MissingArgument(label, tuple(map(str, members)) if len(members) <= _MAX_LISTED_OPTIONS else ())
