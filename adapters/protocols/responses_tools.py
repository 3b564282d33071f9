"""The tool types and `tool_choice` of Responses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from ..errors import InvalidRequest
from ..generation.limits import MAX_TOOLS
from ..grammar.user_grammar import GrammarSyntax
from ..messages import ToolDefinition
from .base_models import ParsedToolChoice
from .builtin_tools import build_builtin_definition
from .conversion import Conversion
from .misplaced_fields import reject_misplaced_schema
from .tool_set import (
    ClientTool,
    ToolSet,
    build_hosted_tool_error,
    reject_unknown_tool_type,
)

_NAMED_TYPES = ("function", "custom", "namespace")
_BUILTIN_TYPES = ("shell", "local_shell", "apply_patch")


class _InputFormat(BaseModel):
    type: Literal["text", "grammar"]
    syntax: GrammarSyntax | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _check_grammar(self) -> Self:
        if self.type == "grammar" and self.grammar is None:
            raise ValueError('a format of type "grammar" requires `syntax` and `definition`')
        return self

    @property
    def grammar(self) -> tuple[GrammarSyntax, str] | None:
        if self.type == "text" or self.syntax is None or self.definition is None:
            return None
        return self.syntax, self.definition


class ResponsesTool(BaseModel, extra="allow"):
    """One element of `tools`. Unknown keys are kept, because the response repeats the tool."""

    type: str = "function"
    name: Annotated[str, Field(max_length=128)] = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: _InputFormat | None = None  # of a custom tool
    tools: list["ResponsesTool"] = []  # of a namespace
    execution: str | None = None  # of tool_search
    environment: Any = None  # of shell

    @model_validator(mode="before")
    @classmethod
    def _check_shape(cls, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        tool_type = tool.get("type", "function")
        if tool_type in _NAMED_TYPES:
            reject_misplaced_schema(tool, "parameters", "input_schema", "inputSchema", "function")
            if not tool.get("name"):
                raise ValueError(f"a {tool_type} tool requires `name`")
        elif tool_type != "tool_search":
            reject_unknown_tool_type(tool, "parameters", "function")
        return tool

    @property
    def is_client_search(self) -> bool:
        return self.type == "tool_search" and self.execution == "client"

    def format_echo(self) -> dict[str, Any]:
        """Return the tool as the response repeats it, without the credentials of a hosted MCP server."""
        echo = self.model_dump(exclude_unset=True, exclude={"authorization", "headers"}) | {"type": self.type}
        if self.type == "function":
            return {"description": None, "parameters": None, "strict": None} | echo
        return echo

    def build_definition(self, conversion: Conversion) -> ToolDefinition | None:
        """Return the function that represents this tool, or None if the tool is hosted."""
        if self.type == "function":
            return ToolDefinition(self.name, self.description, self.parameters)
        if self.type == "custom":
            grammar = self.format.grammar if self.format else None
            return conversion.tool_set.build_custom_definition(self.name, self.description, grammar)
        if self.is_client_search:
            return ToolDefinition(self.type, self.description, self.parameters)
        runs_in_container = isinstance(self.environment, dict) and self.environment.get("type") != "local"
        if self.type in _BUILTIN_TYPES and not runs_in_container:
            return build_builtin_definition(self.type, self.type, conversion.prompts)
        return None


def convert_tools(tools: Sequence[ResponsesTool], conversion: Conversion) -> list[ClientTool]:
    """Return the tools that the client executes, with namespaces flattened. Record the others as omitted."""
    client_tools: list[ClientTool] = []
    for tool in tools:
        if tool.type == "namespace":
            client_tools += _convert_namespace(tool, conversion)
        elif definition := tool.build_definition(conversion):
            client_tools.append(ClientTool(definition, tool.type, is_deferred=bool(tool.defer_loading)))
        else:
            conversion.tool_set.omit_tool(tool.type)
    return client_tools


def _convert_namespace(namespace: ResponsesTool, conversion: Conversion) -> Iterator[ClientTool]:
    if any(tool.type == "namespace" for tool in namespace.tools):
        raise InvalidRequest(f"The namespace {namespace.name!r:.80} contains a namespace.", param="tools")
    for index, tool in enumerate(convert_tools(namespace.tools, conversion)):
        description = conversion.prompts.render(
            "namespace_tool",
            namespace=namespace.name,
            namespace_description=namespace.description if index == 0 else None,  # it can be long
            description=tool.definition.description,
        )
        yield replace(
            tool,
            definition=replace(tool.definition, description=description),
            namespace=namespace.name,
            is_deferred=tool.is_deferred or bool(namespace.defer_loading),
        )


def parse_tool_choice(tool_choice: Any, tool_set: ToolSet) -> ParsedToolChoice:
    match tool_choice:
        case None:
            return ParsedToolChoice("auto")
        case "none" | "auto" | "required":
            tool_set.reject_hosted_choice(tool_choice, None)
            return ParsedToolChoice(tool_choice)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(selectors)}:
            if len(selectors) > MAX_TOOLS:
                raise InvalidRequest(f"tool_choice has more than {MAX_TOOLS} tools.", param="tool_choice")
            names = [name for selector in selectors for name in _resolve_selector(selector, tool_set)]
            if mode == "required" and selectors and not names:
                raise build_hosted_tool_error(selectors[0]["type"])
            return ParsedToolChoice(mode, tuple(dict.fromkeys(names)))
    if names := _resolve_selector(tool_choice, tool_set):
        return ParsedToolChoice("required", tuple(names), single_call=True)
    raise build_hosted_tool_error(tool_choice["type"])


def _resolve_selector(selector: Any, tool_set: ToolSet) -> list[str]:
    """Return the function names that a tool choice selects. A hosted tool has none."""
    match selector:
        case {"type": "namespace", "name": str(namespace)}:
            members = tool_set.get_namespace_members(namespace) or [namespace]
            return [tool_set.resolve_name(name, namespace) for name in members]
        case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
            return [tool_set.resolve_name(name, namespace)]
        case {"name": str(name)} if selector.get("type", "function") in _NAMED_TYPES:
            return [tool_set.resolve_name(name)]
        case {"type": str(tool_type)} if tool_type not in (*_NAMED_TYPES, "allowed_tools"):
            tool = tool_set.find_tool(tool_type)
            return [tool_type] if tool and tool.type == tool_type else []
    raise InvalidRequest(
        f'Invalid tool_choice {selector!r:.200}. Use "none", "auto", "required", '
        '{"type": "function", "name": ...} or {"type": "allowed_tools", "mode": ..., "tools": [...]}.',
        param="tool_choice",
    )
