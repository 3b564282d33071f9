"""Applies a chat template, after converting the messages to the structure that it expects."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from jinja2 import TemplateError

TemplateMessage = dict[str, Any]  # a message in the format of `apply_chat_template`
# Jinja propagates the errors of the Python operations that a template performs.
RENDER_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_RESTORE_NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for message in messages %}"
    "{% set restored.messages = restored.messages + [dict(message, content=message.get('content'))] %}"
    "{% endfor %}{% set messages = restored.messages %}"
)


@dataclass(frozen=True)
class TemplateDialect:
    """How a template's input departs from the conventions of transformers."""

    content_as_parts: bool = False
    requires_tools: bool = False  # `tools` must be a list, even if it is empty
    tools_location: Literal["variable", "system_message"] = "variable"
    arguments_as_text: bool = False
    requires_object_arguments: bool = False
    null_content: bool = False  # a message with calls and no text must have None as its content
    keeps_null_content: bool = False  # that None must reach the template, although transformers drops it
    requires_reasoning: bool = False  # a message with calls must have the reasoning fields
    reasoning_field: str = REASONING_FIELDS[0]
    ids_contain_names: bool = False  # the template renders a call's id in place of its name
    thinking_variable: str = "enable_thinking"


class ChatTemplate:
    """The template of `hf_tokenizer`, or `source` if it is given."""

    def __init__(self, hf_tokenizer: Any, source: str | None = None) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._override = source
        self.source = source or str(hf_tokenizer.chat_template or "")

    def render(
        self,
        dialect: TemplateDialect,
        messages: list[TemplateMessage],
        tools: list[dict[str, Any]] | None,
        variables: dict[str, Any],
        add_generation_prompt: bool = True,
    ) -> str:
        """Render `messages`. Raises one of RENDER_ERRORS if the template rejects them."""
        if tools and dialect.tools_location == "system_message":
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            messages = [messages[0] | {"tools": functions}, *messages[1:]]
        if "enable_thinking" in variables:
            variables = {dialect.thinking_variable: variables["enable_thinking"]} | variables
        template_tools = tools or ([] if dialect.requires_tools else None)
        source = self._hf_tokenizer.get_chat_template(self._override, template_tools)
        text: str = self._hf_tokenizer.apply_chat_template(
            [_convert_message(message, dialect) for message in messages],
            tools=template_tools,
            chat_template=_RESTORE_NULL_CONTENT + source if dialect.keeps_null_content else source,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **variables,
        )
        return text


def format_call_id(dialect: TemplateDialect, name: str, index: int) -> str:
    """Return the id of the conversation's call number `index`. Some templates require nine characters."""
    return f"functions.{name}:{index}" if dialect.ids_contain_names else f"call{index % 100_000:05}"


def _convert_message(message: TemplateMessage, dialect: TemplateDialect) -> TemplateMessage:
    message = dict(message)
    if "reasoning_content" in message:
        message[dialect.reasoning_field] = message.pop("reasoning_content")
    if calls := message.get("tool_calls"):
        if dialect.arguments_as_text:
            message["tool_calls"] = list(map(_serialize_arguments, calls))
        if dialect.null_content and not message["content"]:
            message["content"] = None
        if dialect.requires_reasoning:
            message = dict.fromkeys(REASONING_FIELDS, "") | message
    if dialect.content_as_parts and message["content"] is not None:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def _serialize_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
