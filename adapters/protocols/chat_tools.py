"""The tools, tool calls and `tool_choice` of Chat Completions."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from ..errors import InvalidRequest
from ..generation.custom_input import build_custom_call, get_custom_input
from ..grammar.user_grammar import GrammarSyntax
from ..messages import ToolCall, ToolDefinition
from .base_models import ParsedToolChoice, accept_names, serialize_arguments
from .conversion import Conversion
from .http import JsonObject
from .misplaced_fields import (
    ARGUMENTS_KEYS,
    reject_misplaced_schema,
    reject_misplaced_tool_fields,
    reject_sibling_keys,
)
from .tool_set import ClientTool, build_hosted_tool_error, reject_unknown_tool_type


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_schema_key(cls, function: Any) -> Any:
        reject_misplaced_schema(function, "parameters", "args", "arguments", "params")
        return function


class _Grammar(BaseModel):
    syntax: GrammarSyntax
    definition: str


class _InputFormat(BaseModel):
    type: Literal["text", "grammar"]
    grammar: _Grammar | None = None

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if self.type == "grammar" and self.grammar is None:
            raise ValueError('a format of type "grammar" requires `grammar`, with `syntax` and `definition`')
        return self


class _Custom(BaseModel):
    name: str
    description: str | None = None
    format: _InputFormat | None = None


class ChatTool(BaseModel):
    type: str = "function"
    function: Function | None = None
    custom: _Custom | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_shape(cls, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        reject_misplaced_tool_fields(tool)
        tool_type = tool.get("type", "function")
        if tool_type not in ("function", "custom"):
            reject_unknown_tool_type(tool, "function", "custom", "parameters", "input_schema", "tools")
        elif tool.get(tool_type) is None:
            raise ValueError(f"a {tool_type} tool requires `{tool_type}`")
        return tool


def declare_tools(tools: Sequence[ChatTool], conversion: Conversion) -> None:
    client_tools = []
    for tool in tools:
        if tool.type == "function" and (function := tool.function):
            definition = ToolDefinition(function.name, function.description, function.parameters)
            client_tools.append(ClientTool(definition))
        elif tool.type == "custom" and (custom := tool.custom):
            source = custom.format.grammar if custom.format else None
            grammar = (source.syntax, source.definition) if source else None
            definition = conversion.tool_set.build_custom_definition(custom.name, custom.description, grammar)
            client_tools.append(ClientTool(definition, "custom"))
        else:
            conversion.tool_set.omit_tool(tool.type)
    conversion.tool_set.declare_tools(client_tools)


class FunctionCall(BaseModel):
    name: str
    arguments: Any = accept_names(*ARGUMENTS_KEYS)


class _CustomCall(BaseModel):
    name: str
    input: str = ""


class ChatToolCall(BaseModel):
    id: str | None = None
    function: FunctionCall | None = None
    custom: _CustomCall | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_arguments_position(cls, call: Any) -> Any:
        reject_sibling_keys(call, "function", ARGUMENTS_KEYS)
        return call

    @model_validator(mode="after")
    def _check_payload(self) -> Self:
        if self.function is None and self.custom is None:
            raise ValueError("a tool call requires `function` or `custom`")
        return self

    def to_tool_call(self) -> ToolCall:
        if self.custom:
            return build_custom_call(self.custom.name, self.custom.input, self.id or "")
        assert self.function is not None
        return ToolCall(self.function.name, serialize_arguments(self.function.arguments), self.id or "")


def format_tool_call(call: ToolCall, tool: ClientTool) -> JsonObject:
    if tool.type == "custom":
        payload = {"name": call.name, "input": get_custom_input(call)}
    else:
        payload = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": tool.type, tool.type: payload}


def parse_tool_choice(tool_choice: Any) -> ParsedToolChoice:
    """Parse `tool_choice`, or the legacy `function_call`."""
    match tool_choice:
        case None:
            return ParsedToolChoice("auto")
        case "none" | "auto" | "required":
            return ParsedToolChoice(tool_choice)
        case {"type": "function", "function": {"name": str(name)}} | {
            "type": "custom",
            "custom": {"name": str(name)},
        }:
            return ParsedToolChoice("required", (name,), single_call=True)
        case {"name": str(name)} if tool_choice.get("type", "function") == "function":
            return ParsedToolChoice("required", (name,), single_call=True)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)},
        }:
            # Each element of `tools` has the same form as a `tool_choice` that names a function.
            entries = [parse_tool_choice(tool) for tool in tools]
            if all(entry.single_call for entry in entries):
                names = tuple(name for entry in entries for name in entry.allowed_tools or ())
                return ParsedToolChoice(mode, names)
        case {"type": str(tool_type)} if tool_type.startswith("web_search"):
            raise build_hosted_tool_error(tool_type)
    raise InvalidRequest(
        f'Invalid tool_choice {tool_choice!r:.200}. Use "none", "auto", "required", '
        '{"type": "function", "function": {"name": ...}} or {"type": "allowed_tools", ...}.',
        param="tool_choice",
    )
