"""Parses a call's arguments strictly, so that the user approves exactly what the tool receives."""

import dataclasses
import json
import math
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from ..strict_json import DuplicateKeyError, parse_strict_json
from .exact_json import parse_exact_json
from .tools import InvalidArgumentsError

_MAX_NESTING_DEPTH = 64


def get_arguments_text(function: dict[str, Any]) -> str:
    """Return the arguments in a tool call's `function` object as JSON text; "{}" if there are none."""
    arguments = function.get("arguments") or "{}"
    if isinstance(arguments, str):
        return arguments.strip() or "{}"
    return json.dumps(arguments)


def parse_arguments(text: str) -> dict[str, Any]:
    """Parse `text` as a JSON object, or raise `InvalidArgumentsError` with a message for the model."""
    try:
        parse_strict_json(text)
        arguments = parse_exact_json(text)
    except DuplicateKeyError:
        raise InvalidArgumentsError("not valid JSON (a key appears twice)") from None
    except ValueError as error:
        raise InvalidArgumentsError(f"not valid JSON ({error})") from None
    if not isinstance(arguments, dict):
        raise InvalidArgumentsError("not a JSON object")
    if _exceeds_depth(arguments, _MAX_NESTING_DEPTH):
        raise InvalidArgumentsError(f"nested more than {_MAX_NESTING_DEPTH} deep")
    return arguments


def apply_conversions(json_value: Any, validated: Any) -> Any:
    """Return `json_value` with each scalar replaced by the value that validation converted it to.

    The result stays JSON data: a date, an enum or a secret keeps its text, and a model stays a dict.
    """
    if isinstance(json_value, dict):
        members = _get_members(validated)
        return {
            key: apply_conversions(member, members[key]) if key in members else member
            for key, member in json_value.items()
        }
    if isinstance(json_value, list):
        is_aligned = isinstance(validated, list | tuple) and len(validated) == len(json_value)
        return list(map(apply_conversions, json_value, validated)) if is_aligned else json_value
    if isinstance(validated, Decimal) and validated.is_finite():
        return parse_exact_json(str(validated))
    if type(validated) is float and not math.isfinite(validated):
        return json_value
    return validated if type(validated) in (bool, int, float, str) else json_value


def _get_members(validated: Any) -> dict[Any, Any]:
    """Return the members of a validated object by their JSON keys."""
    if isinstance(validated, BaseModel):
        model_fields = type(validated).model_fields
        return {field.alias or name: getattr(validated, name) for name, field in model_fields.items()}
    if dataclasses.is_dataclass(validated):
        return {field.name: getattr(validated, field.name, None) for field in dataclasses.fields(validated)}
    return validated if isinstance(validated, dict) else {}


def compute_call_identity(name: str, arguments_text: str) -> str:
    """Return a string that is equal for calls that differ only in whitespace and key order.

    It is hashed into `Call.key`, which paused states store, so its format must not change.
    """
    try:
        arguments = json.loads(arguments_text, parse_float=Decimal)
        return repr((name, _sort_keys(arguments)))
    except (ValueError, ArithmeticError, RecursionError):
        return repr((name, arguments_text))


def _exceeds_depth(value: Any, max_depth: int) -> bool:
    """Return whether objects and arrays are nested more than `max_depth` levels deep."""
    if not isinstance(value, dict | list):
        return False
    if max_depth == 0:
        return True
    children = value.values() if isinstance(value, dict) else value
    return any(_exceeds_depth(child, max_depth - 1) for child in children)


def _sort_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sort_keys(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_sort_keys(item) for item in value]
    return value
