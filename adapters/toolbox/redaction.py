"""Removes secrets from logged arguments and from error text that is sent to the model."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from urllib.parse import quote
from uuid import UUID

from ..errors import InvalidRequest
from .tools import Tool, iter_property_names

REDACTED = "[redacted]"

_MIN_SECRET_CHARS = 3  # shorter values would match too much ordinary text
_MIN_SUBSTRING_SECRET_CHARS = 8  # shorter secrets are matched only as whole words
_MAX_LOGGED_STRING_CHARS = 1000
_TYPO_SIMILARITY_CUTOFF = 0.75

_SECRET_KEYWORDS = (
    r"passw(?:or)?d|pass(?:phrase|code)|pwd|secret|token(?!s)|(?:api|access|auth)[_ -]?tokens"
    r"|(?:api|access|private)[_ -]?key|authorization|cookie"
    r"|credential|(?:card|cc)[_ -]?(?:number|num|no)|credit[_ -]?card|密码|密钥"
    r"|(?<![a-z])(?:cvv|cvc|ssn|pin|otp|auth)(?![a-z])"
    r"|(?-i:(?<=[a-z])(?:Cvv|Cvc|Ssn|Pin|Otp|Auth|CVV|CVC|SSN|PIN|OTP)(?![a-z]))"  # in camelCase
)
_SECRET_NAME_PATTERN = re.compile(_SECRET_KEYWORDS, re.IGNORECASE)
# The capture groups hold the text before a credential, which is kept.
_CREDENTIAL_PATTERN = re.compile(
    rf"""
      # The value in `name=value`, `"name": value`, or `name: value` if the value contains a digit.
        ((?:{_SECRET_KEYWORDS}|[?&]key)\w{{0,20}}["']?\ ?(?:=\ ?|(?<=["']):\ ?|:\ ?(?=\S{{0,40}}\d))["']?
           (?:bearer\ |basic\ )?)[^\s"'&,;]+
      # A bearer token.
      | (\bbearer\ )[\w.~+/=-]{{8,}}
      # Basic credentials. Unlike a word, Base64 text has a digit, a symbol or an inner capital.
      | (\bbasic\ )(?-i:(?=\w{{1,300}}[A-Z\d+/=]))[\w+/=]{{8,}}
      # A PEM private key, whose end may have been truncated.
      | -----BEGIN[A-Z ]*\ PRIVATE\ KEY(?s:.*?)(?:-----END[A-Z ]*-----|\Z)
      # The user name and password in a URL.
      | (://)[^\s/@]{{1,300}}(?=@)
      # API keys with a known prefix, AWS access key ids and JWTs.
      | \b(?:sk|pk|rk|ghp|gho|hf|xox[abp]|github_pat)[_-][\w-]{{8,}} | \bAKIA\w{{16}} | \beyJ[\w.-]{{20,}}""",
    re.IGNORECASE | re.VERBOSE,
)
_NUMBER_PATTERN = re.compile(r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,4})?", re.ASCII)


def redact_text(text: str, secrets: Iterable[Any] = ()) -> str:
    """Redact the values in `secrets`, and anything that has the form of a credential."""
    text = redact_values(text, secrets)
    return _CREDENTIAL_PATTERN.sub(lambda match: "".join(match.groups(default="")) + REDACTED, text)


def redact_values(text: str, secrets: Iterable[Any]) -> str:
    """Redact each scalar in `secrets`, in its literal, `repr`-escaped and URL-encoded forms."""
    scalars = [scalar for scalar in _iter_scalars(list(secrets)) if len(str(scalar)) >= _MIN_SECRET_CHARS]
    values = set(map(str, scalars))
    # Longest first, because one secret can contain another.
    for value in sorted(values, key=len, reverse=True):
        encodings = (value, repr(value)[1:-1], quote(value, safe="", errors="replace"))
        pattern = "|".join(map(re.escape, encodings))
        if len(value) < _MIN_SUBSTRING_SECRET_CHARS:
            pattern = rf"(?<![^\W_])(?:{pattern})(?![^\W_])"  # not adjacent to a letter or digit
        text = re.sub(pattern, REDACTED, text, flags=re.ASCII)
    # Numbers are also matched by value, because a tool can format 1234.5 as 1,234.50.
    numbers = {
        Decimal(str(scalar)).copy_abs() for scalar in scalars if isinstance(scalar, int | float | Decimal)
    }
    return _NUMBER_PATTERN.sub(
        lambda match: REDACTED if Decimal(match[0].replace(",", "")) in numbers else match[0], text
    )


def _iter_scalars(value: Any) -> Iterator[Any]:
    if hasattr(value, "get_secret_value"):  # pydantic's SecretStr
        value = value.get_secret_value()
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iter_scalars(item)
    elif isinstance(value, str | int | float | Decimal | UUID | PurePath) and not isinstance(value, bool):
        yield value


def iter_injected_secrets(injected_values: Iterable[Any]) -> Iterator[Any]:
    """Yield each injected value and its secret-named fields, except containers.

    Containers and other fields are skipped, because they can be as large as a whole database.
    """
    for value in injected_values:
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        secret_fields = [field for name, field in list(fields.items()) if _is_secret_name(str(name))]
        for candidate in (value, *secret_fields):
            if not isinstance(candidate, dict | list | tuple):
                yield candidate


def _is_secret_name(name: str) -> bool:
    return _SECRET_NAME_PATTERN.search(name) is not None


def find_secret_fields(tool: Tool) -> set[str]:
    """Return the casefolded names in the tool's `redact`, and of its password and write-only properties.

    A `SecretStr` parameter has such a schema. Raises `InvalidRequest` if `redact` has a misspelled name.
    """
    secret_fields = {name.casefold() for name in tool.rules.redact}
    has_free_form_object = False
    for property_name, schema in _iter_subschemas(tool.parameters):
        if schema.get("format") == "password" or schema.get("writeOnly") is True:
            secret_fields.add(property_name.casefold())
        is_bare_object = schema.get("type") == "object" and "properties" not in schema
        if schema.get("additionalProperties", is_bare_object):
            has_free_form_object = True
    # A free-form object can have any key, so no name in `redact` can be identified as a typo.
    if not has_free_form_object:
        _check_redact_spelling(tool, secret_fields)
    return secret_fields


def _iter_subschemas(node: Any, property_name: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each subschema of `node` with the name of the nearest enclosing property."""
    if isinstance(node, list):
        for item in node:
            yield from _iter_subschemas(item, property_name)
    elif isinstance(node, Mapping):
        yield property_name, node
        for keyword, child in node.items():
            if keyword == "properties" and isinstance(child, Mapping):
                for name, property_schema in child.items():
                    yield from _iter_subschemas(property_schema, name)
            else:
                yield from _iter_subschemas(child, property_name)


def _check_redact_spelling(tool: Tool, secret_fields: set[str]) -> None:
    """Reject an unknown name in `redact` only if it resembles a parameter: tools can share one list."""
    parameter_names = {
        name.casefold(): name for name in (*iter_property_names(tool.parameters), *tool.injected)
    }
    unredacted_names = parameter_names.keys() - secret_fields
    for name in sorted(name.casefold() for name in tool.rules.redact):
        if name in parameter_names:
            continue
        matches = difflib.get_close_matches(name, unredacted_names, n=1, cutoff=_TYPO_SIMILARITY_CUTOFF)
        if matches:
            raise InvalidRequest(
                f"Tool {tool.name!r} lists {name!r} in `redact`, but has no such parameter. "
                f"Did you mean {parameter_names[matches[0]]!r}?"
            )


def redact_arguments(arguments: dict[str, Any], secret_fields: Collection[str]) -> tuple[Any, list[Any]]:
    """Return a copy of `arguments` with secret fields redacted at any depth, and the removed values."""
    removed_values: list[Any] = []

    def redact_node(node: Any) -> Any:
        if isinstance(node, str):
            return redact_text(node[:_MAX_LOGGED_STRING_CHARS])
        if isinstance(node, list):
            return [redact_node(item) for item in node]
        if not isinstance(node, dict):
            return node
        redacted_node = {}
        for name, value in node.items():
            if name.casefold() in secret_fields or _is_secret_name(name):
                removed_values.append(value)
                redacted_node[name] = REDACTED
            else:
                redacted_node[name] = redact_node(value)
        return redacted_node

    return redact_node(arguments), removed_values
