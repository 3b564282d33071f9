"""The tool types of Anthropic Messages."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, model_validator

from ..messages import ToolDefinition
from ..prompt_loader import PromptLoader
from .builtin_tools import build_builtin_definition
from .conversion import Conversion
from .misplaced_fields import reject_misplaced_schema
from .tool_set import ClientTool, reject_unknown_tool_type

# The first prefix that matches a tool's versioned type selects its key in `BUILTIN_SCHEMAS`.
_BUILTINS_BY_TYPE_PREFIX = {
    "bash_2": "bash",
    "text_editor_20241022": "legacy_text_editor",
    "text_editor_20250124": "legacy_text_editor",
    "text_editor_2": "text_editor",
    "memory_2": "memory",
}


class AnthropicTool(BaseModel):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    defer_loading: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_shape(cls, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        if tool.get("type") in (None, "custom"):
            reject_misplaced_schema(tool, "input_schema", "parameters", "inputSchema", "function")
            if not tool.get("name"):
                raise ValueError("a tool requires `name`")
        else:
            reject_unknown_tool_type(tool, "input_schema", "parameters", "function")
        return tool

    def build_definition(self, prompts: PromptLoader) -> ToolDefinition | None:
        """Return the function that represents this tool, or None if the tool is hosted."""
        if self.type is None or self.type == "custom":
            description = self.description
            if self.input_examples:
                description = prompts.render(
                    "input_examples", description=description, examples=self.input_examples
                )
            return ToolDefinition(self.name, description, self.input_schema)
        for prefix, builtin in _BUILTINS_BY_TYPE_PREFIX.items():
            if self.type.startswith(prefix):
                return build_builtin_definition(builtin, self.name or builtin, prompts)
        return None


def convert_tools(tools: Sequence[AnthropicTool], conversion: Conversion) -> list[ClientTool]:
    """Return the tools that the client executes. Record the others as omitted."""
    client_tools = []
    for tool in tools:
        if definition := tool.build_definition(conversion.prompts):
            client_tools.append(ClientTool(definition, is_deferred=bool(tool.defer_loading)))
        else:
            conversion.tool_set.omit_tool(tool.name or tool.type or "")
    return client_tools


def declare_tools(tools: Sequence[AnthropicTool], conversion: Conversion) -> None:
    """Add a request's `tools`. Deferred tools stay hidden only if a client tool can reference them."""
    client_tools = convert_tools(tools, conversion)
    has_hosted_search = any((tool.type or "").startswith("tool_search_tool") for tool in tools)
    has_loaded_tool = not all(tool.is_deferred for tool in client_tools)
    conversion.tool_set.declare_tools(client_tools, can_defer=has_loaded_tool and not has_hosted_search)
