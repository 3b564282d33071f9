"""The items of Responses: converts input items to messages, and tool calls to output items."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from ..generation.custom_input import build_custom_call, get_custom_input
from ..messages import Message, ToolCall
from .base_models import serialize_arguments
from .content_parts import ContentPart, join_content_parts
from .conversion import Conversion
from .http import JsonObject
from .misplaced_fields import reject_chat_calls, reject_misplaced_arguments, reject_misplaced_content
from .responses_tools import ResponsesTool, convert_tools
from .tool_set import ClientTool

_REQUIRED_FIELDS_BY_ITEM_TYPE = {
    "message": ("role",),
    "item_reference": ("id",),
    "function_call": ("name", "call_id"),
    "function_call_output": ("output",),
    "custom_tool_call": ("name", "call_id", "input"),
    "custom_tool_call_output": ("call_id", "output"),
}


class _ShellOutput(BaseModel):
    stdout: str
    stderr: str
    outcome: dict[str, Any]


class InputItem(BaseModel):
    """One element of `input`. Unknown keys are ignored, because clients send output items back."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    name: str | None = None
    namespace: str | None = None
    call_id: str | None = None
    arguments: Any = None
    input: str | None = None
    action: dict[str, Any] | None = None
    operation: dict[str, Any] | None = None
    output: str | list[ContentPart] | list[_ShellOutput] | ContentPart | None = None
    status: str | None = None
    tools: list[ResponsesTool] | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_hosted_tool_list(cls, item: Any) -> Any:
        if isinstance(item, dict) and item.get("type") == "mcp_list_tools":  # its `tools` have another shape
            return {"type": item["type"]}
        return item

    @model_validator(mode="before")
    @classmethod
    def _check_field_positions(cls, item: Any) -> Any:
        match item:
            case {"type": "function_call"}:
                reject_misplaced_arguments(item, "arguments")
            case {"role": _} if item.get("type") in (None, "message"):
                reject_misplaced_content(item)
                reject_chat_calls(item, "send `function_call` and `function_call_output` items")
        return item

    @model_validator(mode="after")
    def _check_required_fields(self) -> Self:
        if self.type is None:
            self.type = "message" if self.role or self.content else "item_reference"
        for name in _REQUIRED_FIELDS_BY_ITEM_TYPE.get(self.type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"a {self.type} item requires `{name}`")
        # Codex sends a tool's later notifications as outputs that have only the tool's name.
        if self.type == "function_call_output" and self.call_id is None and self.name is None:
            raise ValueError("a function_call_output item requires `call_id` or `name`")
        return self

    def to_messages(self, conversion: Conversion) -> list[Message]:
        item_type = self.type or ""
        call_id = self.call_id or ""
        if item_type == "local_shell_call_output":  # the protocol puts its call id in `id`
            call_id = call_id or self.id or ""
        if call := self._convert_call(call_id, conversion):
            return [Message("assistant", calls=(call,))]
        if item_type == "reasoning":
            reasoning = join_content_parts(self.content or self.summary, conversion)
            return [Message("assistant", reasoning=reasoning)]
        if item_type.endswith("_output"):
            return [Message("tool", self._convert_output(conversion), call_id=call_id, name=self.name or "")]
        if item_type.endswith("_call") or item_type in ("additional_tools", "mcp_list_tools"):
            return []  # a hosted call, whose outcome is in the assistant's next message, or a tool list
        if item_type != "message" and self.content is None:
            return [Message("user", conversion.omit_content(item_type))]
        content = join_content_parts(self.content, conversion)
        role = self.role or "user"
        return [Message("system" if role == "developer" else role, content)]

    def _convert_call(self, call_id: str, conversion: Conversion) -> ToolCall | None:
        """Return the call if this item is a call to a tool that the client executes."""
        tool_set = conversion.tool_set
        match self.type:
            case "function_call":
                name = tool_set.resolve_name(self.name or "", self.namespace)
                return ToolCall(name, serialize_arguments(self.arguments), call_id)
            case "custom_tool_call":
                name = tool_set.resolve_name(self.name or "", self.namespace)
                return build_custom_call(name, self.input or "", call_id)
            case "tool_search_call":
                return ToolCall("tool_search", serialize_arguments(self.arguments), call_id)
            case "apply_patch_call":
                return ToolCall("apply_patch", serialize_arguments(self.operation), call_id)
            case "shell_call" | "local_shell_call":
                action = {key: value for key, value in (self.action or {}).items() if value and key != "type"}
                return ToolCall(self.type.removesuffix("_call"), serialize_arguments(action), call_id)
        return None

    def _convert_output(self, conversion: Conversion) -> str:
        if self.type == "tool_search_output":
            return conversion.tool_set.reveal_tools(convert_tools(self.tools or (), conversion))
        if self.output is None or isinstance(self.output, str):
            text = self.output or self.status or ""
        else:
            parts = self.output if isinstance(self.output, list) else [self.output]
            text = "\n".join(
                part.to_text(conversion) if isinstance(part, ContentPart) else part.model_dump_json()
                for part in parts
            )
        return conversion.prompts.render("failed_result", result=text) if self.status == "failed" else text


def convert_items(items: Sequence[InputItem], conversion: Conversion) -> Iterator[Message]:
    messages = [message for item in items for message in item.to_messages(conversion)]
    for role, consecutive_messages in groupby(messages, key=lambda message: message.role):
        if role == "assistant":
            yield _merge_assistant_messages(list(consecutive_messages))
        else:
            yield from consecutive_messages


def _merge_assistant_messages(messages: Sequence[Message]) -> Message:
    """Merge the items of one assistant turn: Responses has one each for reasoning, text and every call."""
    return Message(
        "assistant",
        "\n".join(message.content for message in messages if message.content),
        tuple(call for message in messages for call in message.calls),
        reasoning="\n".join(message.reasoning for message in messages if message.reasoning),
    )


def format_call_item(call: ToolCall, tool: ClientTool) -> JsonObject:
    """Return the output item for `call`, without its `id` and `status`."""
    name_fields = {"name": tool.definition.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    item: JsonObject = {"type": f"{tool.type}_call", "call_id": call.id}
    match tool.type:
        case "function":
            return item | name_fields | {"arguments": call.arguments}
        case "custom":
            return item | name_fields | {"type": "custom_tool_call", "input": get_custom_input(call)}
        case "tool_search":
            return item | {"execution": "client", "arguments": json.loads(call.arguments)}
        case "apply_patch":
            return item | {"operation": json.loads(call.arguments)}
        case "local_shell":
            return item | {"action": {"type": "exec", "env": {}} | json.loads(call.arguments)}
    return item | {"action": json.loads(call.arguments), "environment": {"type": "local"}}
