"""Inspects the transcript, and builds the messages of a request from it without modifying it."""

import datetime
import json
import math
import string
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from ..errors import InvalidRequest
from ..prompt_loader import PromptLoader
from .arguments import compute_call_identity, get_arguments_text
from .exact_json import dump_json
from .pagination import TRUNCATED_RESULT_PREFIX
from .types import Message

_SYSTEM_ROLES = ("system", "developer")
_LETTER_BYTES = (string.ascii_letters + " ").encode()
_TOKENS_PER_LETTER = 0.25
_TOKENS_PER_OTHER_BYTE = 0.8


def copy_messages(messages: str | Iterable[Any]) -> list[Message]:
    """Deep-copy `messages`, which may be SDK objects, to dicts. A string becomes one user message."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    copies: list[Message] = to_jsonable_python(list(messages), exclude_none=True)
    if not copies or not all(isinstance(message, dict) and "role" in message for message in copies):
        raise InvalidRequest("messages must be a list of one or more messages, each with a role.")
    return copies


def get_message_text(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)


def estimate_tokens(value: Any) -> int:
    """Return a high estimate of the token count of `value` as JSON, without a tokenizer.

    Digits, punctuation and non-ASCII text take many more tokens per byte than English letters.
    """
    encoded = to_json(value)
    other_byte_count = len(encoded.translate(None, delete=_LETTER_BYTES))
    letter_count = len(encoded) - other_byte_count
    return math.ceil(_TOKENS_PER_OTHER_BYTE * other_byte_count + _TOKENS_PER_LETTER * letter_count)


def has_truncated_result(messages: Sequence[Message]) -> bool:
    results = (get_message_text(message) for message in messages if message["role"] == "tool")
    return any(result.startswith(TRUNCATED_RESULT_PREFIX) for result in results)


def has_repeated_call(messages: Sequence[Message]) -> bool:
    """Return whether one call, with the same arguments, is in each of the last three assistant messages."""
    replies = [message for message in messages if message["role"] == "assistant"][-3:]
    return bool(set.intersection(*map(_get_call_identities, replies)))


def _get_call_identities(message: Message) -> set[str]:
    functions = [tool_call.get("function") or {} for tool_call in message["tool_calls"]]
    return {
        compute_call_identity(function.get("name") or "", get_arguments_text(function))
        for function in functions
    }


def build_request_messages(
    messages: Sequence[Message], prompts: PromptLoader, today: datetime.date
) -> list[Message]:
    """Return `messages` in a form that any server accepts, with the toolbox's system instructions."""
    instructions = prompts.render(
        "toolbox_system",
        today=today.isoformat(),
        weekday=today.strftime("%A"),
        tomorrow=(today + datetime.timedelta(days=1)).isoformat(),
    )
    placeholder_result = dump_json({"error": prompts.render("toolbox_error", kind="interrupted")})
    valid_messages = [replace_invalid_arguments(message) for message in messages]
    return add_system_instructions(fill_missing_results(valid_messages, placeholder_result), instructions)


def fill_missing_results(messages: Sequence[Message], placeholder: str) -> list[Message]:
    """Add a `placeholder` result for each call that has none, as after a pause that was never resumed."""

    def build_placeholders(call_ids: list[str]) -> list[Message]:
        return [{"role": "tool", "tool_call_id": call_id, "content": placeholder} for call_id in call_ids]

    filled_messages: list[Message] = []
    unanswered_ids: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            unanswered_ids = [call_id for call_id in unanswered_ids if call_id != message.get("tool_call_id")]
        else:
            filled_messages += build_placeholders(unanswered_ids)
            unanswered_ids = [tool_call["id"] for tool_call in message.get("tool_calls") or ()]
        filled_messages.append(message)
    return filled_messages + build_placeholders(unanswered_ids)


def replace_invalid_arguments(message: Message) -> Message:
    """Make each call's arguments the text of a JSON object. vLLM rejects a history that has any other."""
    tool_calls = [_normalize_call(tool_call) for tool_call in message.get("tool_calls") or ()]
    return {**message, "tool_calls": tool_calls} if tool_calls else message


def _normalize_call(tool_call: dict[str, Any]) -> dict[str, Any]:
    if "function" not in tool_call:
        return tool_call
    function = tool_call["function"] or {}
    arguments_text = get_arguments_text(function)
    try:
        # Not strict JSON: the question is whether the server can parse it, not whether a tool accepts it.
        is_object = isinstance(json.loads(arguments_text), dict)
    except (ValueError, RecursionError):
        is_object = False
    return {**tool_call, "function": {**function, "arguments": arguments_text if is_object else "{}"}}


def add_summary(messages: Sequence[Message], summary: str) -> list[Message]:
    """Prepend `summary` to the first user message. Many templates reject two consecutive user messages."""
    index = next(index for index, message in enumerate(messages) if message["role"] not in _SYSTEM_ROLES)
    message = messages[index]
    if message["role"] != "user":
        return [*messages[:index], {"role": "user", "content": summary}, *messages[index:]]
    content = message.get("content") or ""
    if isinstance(content, str):
        content = f"{summary}\n\n{content}"
    else:
        content = [{"type": "text", "text": summary}, *content]
    return [*messages[:index], {**message, "content": content}, *messages[index + 1 :]]


def add_system_instructions(messages: Sequence[Message], instructions: str) -> list[Message]:
    """Append `instructions` to the system message, so that the prompt keeps its prefix, or add one."""
    if not instructions:
        return list(messages)
    first_message = messages[0]
    if first_message["role"] not in _SYSTEM_ROLES:
        return [{"role": "system", "content": instructions}, *messages]
    content = f"{get_message_text(first_message)}\n\n{instructions}"
    return [{**first_message, "content": content}, *messages[1:]]


def split_history(messages: Sequence[Message], max_tokens: int) -> tuple[list[Message], list[Message]]:
    """Return (kept, dropped), dropping the oldest user turns, then rounds, until kept fits `max_tokens`.

    System messages, the last user message and the last round are always kept. A call and its results
    are kept or dropped together.
    """
    excess_tokens = estimate_tokens(messages) - max_tokens
    if excess_tokens <= 0:
        return list(messages), []
    # Round up to a large step, so that the prompt prefix stays cacheable for several turns.
    step_tokens = max(max_tokens // 4, 1)
    excess_tokens = math.ceil(excess_tokens / step_tokens) * step_tokens

    last_user_index = _find_last_index(messages, "user")
    last_group_index = max(last_user_index, _find_last_index(messages, "assistant"))
    kept_messages = []
    dropped_messages = []
    is_dropping = last_group_index >= 0
    for index, message in enumerate(messages):
        role = message["role"]
        # Messages are dropped in groups: whole turns up to the last user message, and rounds after it.
        group_start_role = "user" if index <= last_user_index else "assistant"
        if role == group_start_role:
            is_dropping = excess_tokens > 0 and index < last_group_index
        if is_dropping and index != last_user_index and role not in _SYSTEM_ROLES:
            excess_tokens -= estimate_tokens(message)
            dropped_messages.append(message)
        else:
            kept_messages.append(message)
    return kept_messages, dropped_messages


def _find_last_index(messages: Sequence[Message], role: str) -> int:
    """Return the index of the last message with `role`, or -1."""
    return max((index for index, message in enumerate(messages) if message["role"] == role), default=-1)
