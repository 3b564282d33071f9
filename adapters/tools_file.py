"""Parses tool definitions in OpenAI's, Anthropic's or MCP's format, for the commands and the evals."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from .errors import InvalidRequest
from .messages import ToolDefinition
from .strict_json import parse_finite_float, reject_conflicting_keys

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI, Anthropic, MCP
_COPIED_KEYS = ("name", "description", "strict")
_IGNORED_KEYS = ("type", "title", "annotations", "outputSchema", "cache_control")
_MAX_YAML_JSON_TOKENS = 1_000_000
_NON_WHITESPACE = re.compile(r"\S")


def parse_tool_definition(entry: Any, location: str) -> dict[str, Any]:
    """Convert one decoded tool entry to OpenAI's format. Its schema is not validated.

    `location`, such as "tool 2 of tools.json", names the entry in errors.
    """
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRequest(
            f'There is no "name" in {location}. A tool has the form '
            '{"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}.'
        )
    misplaced_keys = entry.keys() & {*_SCHEMA_KEYS, "description"}
    if "function" in entry and misplaced_keys:
        raise InvalidRequest(f'The "{min(misplaced_keys)}" in {location} must go inside its "function".')
    schema_key = next((key for key in _SCHEMA_KEYS if key in function), None)
    has_schema = function.get(schema_key) is not None
    # Other keys are ignored, unless they may be a typo that would silently drop the schema or description.
    for key in function:
        is_known = key in (*_SCHEMA_KEYS, *_COPIED_KEYS, *_IGNORED_KEYS)
        if not is_known and (not has_schema or key.lower().strip() == "description"):
            raise InvalidRequest(
                f'Unknown key "{key}" in {location}. Use "name", "description" and "parameters".'
            )
    converted = {}
    for key, value in function.items():
        if key == schema_key:
            converted["parameters"] = value
        elif key in _COPIED_KEYS:
            converted[key] = value
    return {"type": "function", "function": converted}


def read_tool_definitions(path: Path) -> list[dict[str, Any]]:
    """Return the tools in a JSON, JSON Lines or YAML file, in OpenAI's format, without validation."""
    return [parse_tool_definition(entry, location) for location, entry in _read_entries(path)]


def load_tools(path: Path) -> tuple[ToolDefinition, ...]:
    """Read a tools file and validate it as a request would, so that errors precede loading the model."""
    from .generation.limits import validate_request_limits
    from .generation.request import GenerationRequest

    tools = tuple(_parse_validated_tool(entry, location) for location, entry in _read_entries(path))
    if not tools:
        raise InvalidRequest(f"The tools file {path} must contain one or more tools.")
    try:
        validate_request_limits(GenerationRequest((), tools))
    except InvalidRequest as error:
        raise InvalidRequest(f"Cannot use the tools file {path}. {error.message}") from None
    return tools


def _parse_validated_tool(entry: Any, location: str) -> ToolDefinition:
    from .schema.validation import get_cached_schema

    function = parse_tool_definition(entry, location)["function"]
    name = function["name"]
    description = function.get("description")
    schema = function.get("parameters")
    if not isinstance(description, str | None):
        raise InvalidRequest(f'The "description" in {location} must be a string.')
    if not isinstance(schema, dict | None):
        raise InvalidRequest(
            f"The parameters in {location} must be a JSON Schema object, not {schema!r:.60}."
        )
    get_cached_schema(schema or {}, f"{name!r} ({location})")  # raises if the schema is invalid
    return ToolDefinition(name, description, schema)


def _read_entries(path: Path) -> list[tuple[str, Any]]:
    """Return the (location, entry) of each tool in the file."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    try:
        content = path.read_bytes()
        documents = _parse_yaml(content) if is_yaml else list(_iter_json_documents(content))
    except OSError as error:
        raise InvalidRequest(f"Cannot read the tools file {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"The tools file {path} is not valid {'YAML' if is_yaml else 'JSON'}: {error}."
        ) from None
    entries = []
    for document in documents:
        if isinstance(document, list):
            entries += document
        elif isinstance(document, dict) and isinstance(document.get("tools"), list):
            entries += document["tools"]
        else:
            entries.append(document)
    return [(f"tool {number} of {path}", entry) for number, entry in enumerate(entries, 1)]


def _parse_yaml(content: bytes) -> list[Any]:
    """Parse `content`, and verify that it expands to JSON of a bounded size, which aliases may not."""
    from .yaml_loader import parse_yaml_documents

    documents = parse_yaml_documents(content)
    try:
        chunks = json.JSONEncoder().iterencode(documents)
        if next(islice(chunks, _MAX_YAML_JSON_TOKENS, None), None) is not None:
            raise ValueError(f"it expands to more than {_MAX_YAML_JSON_TOKENS:,} JSON tokens")
    except TypeError as error:  # an explicit tag, such as !!binary
        raise ValueError(str(error)) from None
    return documents


def _iter_json_documents(content: bytes) -> Iterator[Any]:
    """Yield each of the whitespace-separated JSON documents in `content`."""
    text = content.decode(json.detect_encoding(content))
    decoder = json.JSONDecoder(object_pairs_hook=reject_conflicting_keys, parse_constant=parse_finite_float)
    offset = 0
    while match := _NON_WHITESPACE.search(text, offset):
        document, offset = decoder.raw_decode(text, match.start())
        yield document
