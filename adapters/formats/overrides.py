"""Reads the `chat_template` and `tool_format` options, and writes a format as `tool_format` expects it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ..engines.options import Options
from ..errors import InvalidRequest
from ..grammar.delimiters import KEY, NAME
from ..grammar.syntax import CallSyntax
from .profiles import GENERIC_PROFILE, NAMED_PROFILES, SMOLLM2_PROFILE, ModelProfile

_MAX_FILE_BYTES = 1_000_000
_PROFILES_BY_NAME = {profile.name: profile for profile in (*NAMED_PROFILES, SMOLLM2_PROFILE, GENERIC_PROFILE)}


@dataclass(frozen=True)
class FormatOverrides:
    chat_template: str | None = None  # Jinja source
    profile: ModelProfile | None = None


def load_format_overrides(options: Options) -> FormatOverrides:
    """Read the files that `options` names. Raises InvalidRequest if one is missing or invalid."""
    return FormatOverrides(_load_chat_template(options.chat_template), _load_tool_format(options.tool_format))


def serialize_format_overrides(options: Options) -> str:
    """Return text that changes with the contents of the overrides, or "" if there are none."""
    overrides = load_format_overrides(options)
    profile = overrides.profile
    tool_format = profile.name + dump_tool_format(profile.syntax) if profile else ""
    return (overrides.chat_template or "") + tool_format


def _load_chat_template(option: str | Path | None) -> str | None:
    """Return the source of the template that `option` is, or that is in the file which it names."""
    if option is None or (isinstance(option, str) and ("{%" in option or "{{" in option)):
        return option
    source = _read_text_file(option, "chat_template", "a Jinja template or the path of one")
    if not source.strip():
        raise InvalidRequest(f"The chat_template file {option} is empty.", param="chat_template")
    return source


def _load_tool_format(option: str | Path | None) -> ModelProfile | None:
    """Return the named format `option`, or the format in the JSON file which it names."""
    if option is None:
        return None
    if option in _PROFILES_BY_NAME:
        return _PROFILES_BY_NAME[str(option)]
    text = _read_text_file(option, "tool_format", f"a JSON file or one of {', '.join(_PROFILES_BY_NAME)}")
    try:
        syntax = TypeAdapter(CallSyntax).validate_json(text, extra="forbid")
    except ValidationError as error:
        issue = error.errors()[0]
        problem: str | None = f"{'.'.join(map(str, issue['loc'])) or 'the file'}: {issue['msg']}"
    else:
        problem = _find_syntax_problem(syntax)
    if problem:
        raise InvalidRequest(f"Invalid tool_format in {option}: {problem}.", param="tool_format")
    return ModelProfile("custom", syntax)


def dump_tool_format(syntax: CallSyntax) -> str:
    """Return `syntax` as JSON, without the fields that have their default values."""
    fields = TypeAdapter(CallSyntax).dump_python(syntax, mode="json", exclude_defaults=True)
    return json.dumps(fields, indent=2, ensure_ascii=False)


def _find_syntax_problem(syntax: CallSyntax) -> str | None:
    style = syntax.argument_style
    is_named = style.value_format != "json"
    notations = (style.scalars, style.containers)
    requirements = {
        f"call_open must contain {NAME}": NAME in syntax.call_open + ("" if is_named else syntax.call_close),
        "list_open + call_open must start with marker": syntax.marker_optional
        or syntax.calls_prefix.startswith(syntax.marker),
        "an empty marker requires marker_optional or text_open": bool(
            syntax.marker or syntax.marker_optional or syntax.text_open
        ),
        "think_open and think_close must not be blank": bool(
            syntax.think_open.strip() and syntax.think_close.strip()
        ),
        f"argument_style.argument_open must contain {KEY}": not is_named or KEY in style.argument_open,
        "named arguments require call_close": not is_named or bool(syntax.call_close.strip()),
        "bare values require argument_close": style.value_format != "bare" or bool(style.argument_close),
        "a notation's quote, separators and constants must not be empty": all(
            all((notation.quote, notation.item_separator, notation.key_separator, *notation.constants))
            for notation in notations
        ),
    }
    return next((problem for problem, is_met in requirements.items() if not is_met), None)


def _read_text_file(path: str | Path, option_name: str, expected: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        message = f"{option_name} must be {expected}, but {str(path)!r:.200} cannot be read: {error}."
        raise InvalidRequest(message, param=option_name) from error
    if len(text) > _MAX_FILE_BYTES:
        raise InvalidRequest(f"The {option_name} file {path} exceeds 1 MB.", param=option_name)
    return text
