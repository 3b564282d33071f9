"""Rewrites message sequences that a chat template would reject or drop into ones that it supports."""

from collections.abc import Iterator

from .chat_template import TemplateMessage
from .detection import TemplateCapabilities

_PLACEHOLDER_CONTENT = "…"  # some templates reject an empty message


def adapt_messages(
    messages: list[TemplateMessage], capabilities: TemplateCapabilities
) -> list[TemplateMessage]:
    if not capabilities.supports_parallel_calls:
        messages = list(_split_parallel_calls(messages))
    if not capabilities.supports_text_with_calls:
        messages = list(_separate_text_from_calls(messages))
    if not capabilities.supports_orphan_results:
        messages = list(_convert_orphan_results(messages))
    if not capabilities.supports_empty_assistant:
        messages = [message for message in messages if not _is_empty_assistant_message(message)]
    if not any(message["role"] == "user" for message in messages):
        messages = [*messages, {"role": "user", "content": ""}]
    messages = _convert_system_and_merge_roles(messages, capabilities)
    first_index = 1 if messages[0]["role"] == "system" else 0
    if not capabilities.supports_leading_assistant and messages[first_index]["role"] != "user":
        messages.insert(first_index, {"role": "user", "content": _PLACEHOLDER_CONTENT})
    if not capabilities.supports_repeated_roles:
        messages = list(_enforce_alternating_roles(messages))
    return messages


def _is_empty_assistant_message(message: TemplateMessage) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _split_parallel_calls(messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    """Give each call its own assistant message, directly before its result."""
    deferred_by_call_id: dict[str, TemplateMessage] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            yield {**message, "tool_calls": calls[:1]}
            for call in calls[1:]:
                deferred_by_call_id[call["id"]] = {"role": "assistant", "content": "", "tool_calls": [call]}
        else:
            if message.get("tool_call_id") in deferred_by_call_id:
                yield deferred_by_call_id.pop(message["tool_call_id"])
            yield message


def _separate_text_from_calls(messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            yield {"role": "assistant", "content": message["content"]}
            yield {**message, "content": ""}
        else:
            yield message


def _convert_orphan_results(messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    """Convert each tool message without a pending call to a user message."""
    pending_call_count = 0
    for message in messages:
        if message["role"] != "tool":
            pending_call_count = len(message.get("tool_calls", ()))
            yield message
        elif pending_call_count > 0:
            pending_call_count -= 1
            yield message
        else:
            yield {"role": "user", "content": message["content"]}


def _convert_system_and_merge_roles(
    messages: list[TemplateMessage], capabilities: TemplateCapabilities
) -> list[TemplateMessage]:
    """Convert unsupported system messages to user messages, and merge consecutive messages of one role.

    Messages are merged only if one of them was converted, or if the template requires it.
    """
    merged: list[TemplateMessage] = []
    previous_was_converted = False
    for index, message in enumerate(messages):
        supports_system = (
            capabilities.supports_leading_system if index == 0 else capabilities.supports_later_system
        )
        is_converted = message["role"] == "system" and not supports_system
        if is_converted:
            message = {**message, "role": "user"}
        should_merge = is_converted or previous_was_converted or not capabilities.supports_repeated_roles
        if should_merge and merged and _can_merge(merged[-1], message):
            content = "\n\n".join(filter(None, [merged[-1]["content"], message["content"]]))
            merged[-1] = {**message, "content": content}
        else:
            merged.append(message)
        previous_was_converted = is_converted
    return merged


def _can_merge(first: TemplateMessage, second: TemplateMessage) -> bool:
    if first["role"] != second["role"] or first["role"] == "tool":
        return False
    return "tool_calls" not in first and "tool_calls" not in second


def _enforce_alternating_roles(messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    """Insert placeholders so that user and assistant messages alternate, ignoring calls and results."""
    previous_role = "assistant"
    for message in messages:
        role = message["role"]
        if role in ("user", "assistant") and "tool_calls" not in message:
            if role == previous_role:
                other_role = "user" if role == "assistant" else "assistant"
                yield {"role": other_role, "content": _PLACEHOLDER_CONTENT}
            previous_role = role
        yield message
