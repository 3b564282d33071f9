"""Validates the text of a call or a JSON answer against its schema."""

from typing import Any

from ..grammar.builder import OutputConstraints
from ..messages import ToolCall
from ..schema.validation import Schema, ValidationIssue
from ..schema.variants import get_variants
from ..strict_json import parse_strict_json


def find_call_issues(call: ToolCall, constraints: OutputConstraints) -> list[ValidationIssue]:
    """Validate the name of `call` against the callable tools, and its arguments against the tool's schema."""
    schemas = dict(constraints.tools)
    if call.name not in schemas:
        return [ValidationIssue("", "name", f"{call.name!r} is not one of {list(schemas)}")]
    schema = schemas[call.name]
    issues = find_json_issues(call.arguments, schema)
    # A schema without `type` accepts any value, but clients expect the arguments to be an object.
    if not issues and not call.arguments.startswith("{") and _accepts_object(schema):
        return [ValidationIssue("", "type", "the arguments are not an object")]
    return issues


def find_json_issues(text: str, schema: Schema) -> list[ValidationIssue]:
    try:
        value = parse_strict_json(text)
    except ValueError as error:
        return [ValidationIssue("", "json", f"not valid JSON: {error}")]
    return schema.find_issues(value)


def parse_document(text: str) -> Any:
    """Return the value of the JSON `text`, or None if it is invalid."""
    try:
        return parse_strict_json(text)
    except ValueError:
        return None


def _accepts_object(schema: Schema) -> bool:
    return any("object" in variant.types for variant in get_variants(schema, [schema.root]))
