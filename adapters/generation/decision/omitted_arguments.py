"""Generates the optional arguments that the request names and that the model left out."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from threading import Event

from ...messages import ToolCall, ToolDefinition
from ...schema.validation import get_cached_schema
from ..attempt import Attempt, AttemptResult
from ..events import KeepAlive
from ..model import Model
from ..output_validation import parse_document
from ..preprocessing import PreparedRequest
from .grounding import extract_text_terms

# Keywords that cannot forbid a declared property, unlike `oneOf` or `maxProperties`.
_SIMPLE_KEYWORDS = {"type", "properties", "required", "additionalProperties", "title", "description", "$defs"}


def find_omitted_keys(
    tool: ToolDefinition, calls: Sequence[ToolCall], request_terms: frozenset[str]
) -> list[str]:
    """Return the parameters of `tool` whose names occur in the request, and that none of its `calls` sets."""
    parameters = tool.parameters or {}
    if not parameters.keys() <= _SIMPLE_KEYWORDS:
        return []
    arguments = [call.arguments for call in calls if call.name == tool.name]
    used_keys = {key for text in arguments for key in parse_document(text)}
    unused_terms = request_terms - extract_text_terms(" ".join([*arguments, tool.name]))
    return [
        key
        for key, schema in (parameters.get("properties") or {}).items()
        if schema and key not in used_keys and extract_text_terms(key) & unused_terms
    ]


def generate_with_arguments(
    request: PreparedRequest,
    keys_by_tool: Mapping[str, Sequence[str]],
    draft: str,
    model: Model,
    choice_index: int,
    cancel_event: Event,
) -> Generator[KeepAlive, None, AttemptResult]:
    """Run `request` again, with the tools of `keys_by_tool` only, and with those keys required.

    Only the grammar changes, so the prompt is cached, and `draft` predicts most of the output.
    """
    tools = []
    for tool in request.prompt_input.tools:
        if tool.name in keys_by_tool:
            schema = request.tool_schemas[tool.name]
            if keys := keys_by_tool[tool.name]:
                parameters = dict(tool.parameters or {})
                parameters["required"] = [*(parameters.get("required") or ()), *keys]
                schema = get_cached_schema(parameters, f"the tool {tool.name!r}")
            tools.append((tool.name, schema))
    request = replace(request.with_constraints(tools=tuple(tools), must_call=True), predicted_output=draft)
    with closing(Attempt(request, model, choice_index, cancel_event).generate_output()) as events:
        try:
            while True:
                next(events)
                yield KeepAlive(choice_index)
        except StopIteration as stop:
            result: AttemptResult = stop.value
            return result
