"""The messages and content blocks of Anthropic Messages, and their conversion to `Message`."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from ..messages import Message, ToolCall
from ..strict_json import dump_lossless_json, parse_lossless_json
from .conversion import Conversion
from .messages_tools import AnthropicTool, convert_tools
from .misplaced_fields import reject_chat_calls, reject_misplaced_arguments, reject_misplaced_content

_REQUIRED_FIELDS_BY_BLOCK_TYPE = {
    "text": ("text",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
    "tool_addition": ("tool",),
    "tool_removal": ("tool",),
}
_REQUIRED_ROLE_BY_BLOCK_TYPE = {"tool_use": "assistant", "tool_result": "user"}
_NON_TEXT_BLOCK_TYPES = ("thinking", "redacted_thinking", "tool_use", "tool_result")


class _Source(BaseModel):
    type: str
    media_type: str | None = None
    data: str | None = None
    content: "str | list[ContentBlock] | None" = None


class _ToolChange(BaseModel):
    """The subject of a `tool_addition` or `tool_removal`: a declared tool's name, or a new definition."""

    name: str = ""
    definition: AnthropicTool | None = None


class ContentBlock(BaseModel):
    """One element of a `content` list. Unknown keys, such as `cache_control`, are ignored."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    tool_name: str | None = None
    tool: _ToolChange | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_hosted_result(cls, block: Any) -> Any:
        if isinstance(block, dict) and str(block.get("type")).endswith("_tool_result"):
            return {"type": block["type"]}  # each hosted tool has its own shape of `content`
        return block

    @model_validator(mode="before")
    @classmethod
    def _check_field_positions(cls, block: Any) -> Any:
        match block:
            case {"type": "tool_use"}:
                reject_misplaced_arguments(block, "input")
            case {"type": "tool_result"}:
                reject_misplaced_content(block)
        return block

    @model_validator(mode="after")
    def _check_required_fields(self) -> Self:
        for name in _REQUIRED_FIELDS_BY_BLOCK_TYPE.get(self.type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"a {self.type} block requires `{name}`")
        return self

    def to_text(self, conversion: Conversion) -> str | None:
        """Return what the model reads for this block, or None if the block adds no text."""
        match self.type:
            case "text":
                return self.text
            case "compaction":
                return join_blocks(self.content, conversion)
            case "document":
                return self._read_document(conversion)
            case "search_result":
                text = join_blocks(self.content, conversion)
                return conversion.format_document(text, self.title, str(self.source or ""))
            case "tool_reference":
                return _reveal_tool(_ToolChange(name=self.tool_name or ""), conversion)
            case "tool_addition" if self.tool:
                return _reveal_tool(self.tool, conversion)
            case "tool_removal" if self.tool:
                conversion.tool_set.remove_tool(self.tool.name)
                return None
        # The outcome of a hosted call is in the assistant's text.
        is_hosted_call = self.type.endswith(("_tool_use", "_tool_result"))
        if is_hosted_call or self.type in _NON_TEXT_BLOCK_TYPES:
            return None
        return conversion.omit_content(self.type)

    def _read_document(self, conversion: Conversion) -> str:
        match self.source:
            case _Source(type="text", data=str(text)):
                return conversion.format_document(text, self.title, self.context)
            case _Source(type="content", content=content):
                return conversion.format_document(join_blocks(content, conversion), self.title, self.context)
            case _Source(type="base64", data=data, media_type=media_type):
                return conversion.read_file(data, self.title, media_type or "")
        return conversion.omit_content("file", self.title)


class AnthropicMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]

    @model_validator(mode="before")
    @classmethod
    def _check_field_positions(cls, message: Any) -> Any:
        reject_misplaced_content(message)
        reject_chat_calls(message, "send `tool_use` and `tool_result` blocks")
        return message

    @model_validator(mode="after")
    def _check_block_roles(self) -> Self:
        for block_type, required_role in _REQUIRED_ROLE_BY_BLOCK_TYPE.items():
            if self.role != required_role and self.get_blocks(block_type):
                raise ValueError(f"a {block_type} block belongs in a message whose role is {required_role}")
        return self

    def get_blocks(self, block_type: str) -> dict[int, ContentBlock]:
        """Return the blocks of `block_type`, keyed by their index in `content`."""
        if isinstance(self.content, str):
            return {}
        return {index: block for index, block in enumerate(self.content) if block.type == block_type}


def join_blocks(content: str | Sequence[ContentBlock] | None, conversion: Conversion) -> str:
    """Return the text of `content`, with a newline between blocks."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = [block.to_text(conversion) for block in content]
    return "\n".join(text for text in texts if text is not None)


def convert_messages(
    messages: Sequence[AnthropicMessage], raw_body: bytes, conversion: Conversion
) -> Iterator[Message]:
    """Convert `messages`. `raw_body` is the JSON text of the request that holds them."""
    # Tool inputs come from a second, lossless parse, because a float can change a number's digits.
    has_tool_use = any(message.get_blocks("tool_use") for message in messages)
    raw_messages = parse_lossless_json(raw_body)["messages"] if has_tool_use else []

    for message_index, message in enumerate(messages):
        tool_results = message.get_blocks("tool_result")
        for tool_result in tool_results.values():
            yield _convert_tool_result(tool_result, conversion)

        calls = []
        for block_index, tool_use in message.get_blocks("tool_use").items():
            raw_block = raw_messages[message_index]["content"][block_index]
            name = conversion.tool_set.resolve_name(tool_use.name or "")
            calls.append(ToolCall(name, dump_lossless_json(raw_block.get("input") or {}), tool_use.id or ""))

        text = join_blocks(message.content, conversion)
        is_redundant = not text and (bool(tool_results) or message.role == "system")
        if not is_redundant:
            thinking_blocks = message.get_blocks("thinking").values()
            reasoning = "\n".join(block.thinking or "" for block in thinking_blocks)
            yield Message(message.role, text, tuple(calls), reasoning=reasoning)


def hoist_opening_system_messages(messages: Sequence[Message]) -> list[Message]:
    """Move the system messages that precede the first assistant turn to the start.

    Claude Code sends its environment after the user's task. Placed first, it stays in the cached prefix.
    """
    opening = list(takewhile(lambda message: message.role in ("system", "user"), messages))
    return [*sorted(opening, key=lambda message: message.role != "system"), *messages[len(opening) :]]


def _convert_tool_result(block: ContentBlock, conversion: Conversion) -> Message:
    text = join_blocks(block.content, conversion)
    if block.is_error:
        text = conversion.prompts.render("failed_result", result=text)
    return Message("tool", text, call_id=block.tool_use_id or "")


def _reveal_tool(change: _ToolChange, conversion: Conversion) -> str:
    if change.definition:
        return conversion.tool_set.reveal_tools(convert_tools([change.definition], conversion))
    tool = conversion.tool_set.find_tool(change.name)
    return conversion.tool_set.reveal_tools([tool] if tool else [])
