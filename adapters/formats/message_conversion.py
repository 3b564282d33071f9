"""Converts messages to a chat template's format, writing as text what the template cannot render."""

import json
import re
from collections.abc import Sequence
from itertools import count, groupby
from typing import Any

from ..grammar.delimiters import is_tag
from ..grammar.tokenizer import Tokenizer
from ..messages import Message, ToolCall
from ..prompt_loader import PromptLoader
from .chat_template import TemplateMessage, format_call_id
from .detection import DetectedFormat
from .escaping import escape_special_tokens, parse_history_arguments


class MessageConverter:
    def __init__(self, detected: DetectedFormat, tokenizer: Tokenizer, prompts: PromptLoader) -> None:
        self._detected = detected
        self._profile = detected.profile
        self._tokenizer = tokenizer
        self._prompts = prompts

    def convert_messages(
        self, messages: Sequence[Message], can_call: bool, is_repair: bool
    ) -> list[TemplateMessage]:
        """Return `messages` in the chat template's format, with special tokens escaped."""
        converted = self._escape_messages(messages)
        if not self._profile.template_renders_calls:
            converted = list(map(self._inline_calls, converted))
        if not self._profile.template_renders_results:
            converted = self._convert_results_to_text(converted, can_call, is_repair)
        return converted

    def _escape_messages(self, messages: Sequence[Message]) -> list[TemplateMessage]:
        # Call ids are renumbered, because a client's ids may not have the form that the template requires.
        call_counter = count()
        renumbered_ids: dict[str, str] = {}
        template_messages = []
        for message in messages:
            converted: TemplateMessage = {"role": message.role, "content": message.content}
            if message.name:
                converted["name"] = message.name
            if message.reasoning:
                converted["reasoning_content"] = message.reasoning
            if message.role == "tool":
                converted["tool_call_id"] = renumbered_ids.get(message.call_id, "call00000")
            for call in message.calls:
                renumbered_ids[call.id] = format_call_id(
                    self._detected.dialect, call.name, next(call_counter)
                )
                converted.setdefault("tool_calls", []).append(
                    self._convert_call(call, renumbered_ids[call.id])
                )
            converted = escape_special_tokens(converted, self._tokenizer)
            if message.role == "assistant":
                converted["content"] = self._restore_reasoning_tags(message.content) or converted["content"]
            template_messages.append(converted)
        return template_messages

    def _restore_reasoning_tags(self, content: str) -> str | None:
        """Escape `content` except for the tags of a leading reasoning block, which templates look for."""
        thinking, syntax = self._detected.thinking, self._profile.syntax
        think_open, think_close = syntax.think_open.strip(), syntax.think_close.strip()
        if not thinking.is_supported or not is_tag(think_close) or think_close not in content:
            return None
        opening = re.match(rf"\s*{re.escape(think_open)}", content)
        if not opening and not thinking.is_open_by_default:
            return None
        start = opening.end() if opening else 0
        reasoning, _, answer = escape_special_tokens(content[start:].partition(think_close), self._tokenizer)
        return f"{content[:start]}{reasoning}{think_close}{answer}"

    def _convert_call(self, call: ToolCall, call_id: str) -> dict[str, Any]:
        style = self._profile.syntax.argument_style
        # Exact digits pass through a template as a string, which these styles would mark as one.
        keeps_digits = not (style.type_labels or style.scalars.has_raw_strings)
        arguments = parse_history_arguments(call.arguments, keeps_digits)
        needs_object = style.value_format != "json" or self._detected.dialect.requires_object_arguments
        if needs_object and not isinstance(arguments, dict):
            arguments = {"arguments": arguments}
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _inline_calls(self, message: TemplateMessage) -> TemplateMessage:
        """Append the calls of `message` to its content, in the model's syntax."""
        calls = [
            (call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False))
            for call in message.get("tool_calls", ())
        ]
        if message["role"] == "tool":
            return message
        calls_text = self._profile.syntax.format_calls(calls) if calls else ""
        return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], calls_text]))}

    def _convert_results_to_text(
        self, messages: list[TemplateMessage], can_call: bool, is_repair: bool
    ) -> list[TemplateMessage]:
        """Turn each run of tool messages into one user message."""
        groups = [
            (is_result, list(group))
            for is_result, group in groupby(messages, lambda message: message["role"] == "tool")
        ]
        converted: list[TemplateMessage] = []
        for index, (is_result, group) in enumerate(groups):
            if not is_result:
                converted += group
                continue
            text = self._prompts.render(
                f"{self._profile.prompt_prefix}_results",
                results=[{"name": result.get("name", ""), "content": result["content"]} for result in group],
                can_call=can_call,
                repair=is_repair and index == len(groups) - 1,
            )
            converted.append({"role": "user", "content": text})
        return converted
