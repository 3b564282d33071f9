"""Rejects messages and tools that hold their data where another server or protocol expects it.

Unknown keys inside messages and tools are otherwise ignored, because clients send response fields back.
Each function takes the raw JSON value, and raises ValueError, which pydantic reports with the path.
"""

from collections.abc import Collection

ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_KEYS = {"parameters", "input_schema", "inputSchema", "schema", "json_schema", "properties"}
_RESULT_SCHEMA_KEYS = {"output_schema", "outputSchema", "response", "returns"}
_CONTENT_KEYS = {"contents", "input", "message", "output", "parts", "prompt", "result", "text", "value"}
# Keys of a message that surecall would have to honour, each with what to send instead.
_UNSUPPORTED_MESSAGE_KEYS = {
    **dict.fromkeys(("attachments", "audio", "files", "image_data", "images"), "send text only"),
    **dict.fromkeys(("functionCall", "toolCalls", "tool_call"), "calls go in `tool_calls`"),
    **dict.fromkeys(("toolResponse", "tool_responses"), "each result is a message with the role `tool`"),
    "tools": "tools go in the request's own `tools`",
}


def reject_misplaced_schema(data: object, expected_key: str, *wrong_keys: str) -> None:
    """Raise if `data` has nothing under `expected_key`, but a schema elsewhere or one of `wrong_keys`."""
    if not isinstance(data, dict) or data.get(expected_key):
        return
    for key, value in data.items():
        is_schema = isinstance(value, dict) and "properties" in value and key not in _RESULT_SCHEMA_KEYS
        if value and (is_schema or key in _SCHEMA_KEYS or key in wrong_keys):
            raise ValueError(f"this protocol has no `{key:.80}` here; the schema goes in `{expected_key}`")


def reject_sibling_keys(data: object, container_key: str, keys: Collection[str]) -> None:
    """Raise if one of `keys` is beside the object under `container_key`, unless that has the same value."""
    if not isinstance(data, dict) or not isinstance(container := data.get(container_key), dict):
        return
    for key in keys:
        if data.get(key) and data[key] not in container.values():
            raise ValueError(f"`{key}` must be inside `{container_key}`, not beside it")


def reject_misplaced_tool_fields(tool: object) -> None:
    """Raise if a Chat Completions tool has its schema or description beside its `function`."""
    reject_sibling_keys(tool, "function", ("description", *sorted(_SCHEMA_KEYS)))


def reject_misplaced_content(message: object, content_key: str = "content") -> None:
    """Raise if `message` has its text under a key other than `content_key`, or has media or tools."""
    if not isinstance(message, dict):
        return
    for key, value in message.items():
        if value and key in _UNSUPPORTED_MESSAGE_KEYS:
            raise ValueError(f"`{key}` is not supported in a message; {_UNSUPPORTED_MESSAGE_KEYS[key]}")
        is_content_key = key.lower() in (*_CONTENT_KEYS, "content") and key != content_key
        if value and is_content_key and not message.get(content_key):
            raise ValueError(f"this protocol has no `{key}` here; the text goes in `{content_key}`")


def reject_chat_calls(message: object, advice: str) -> None:
    """Raise if a message of Responses or Messages has calls or a result as Chat Completions writes them."""
    for key in ("tool_calls", "function_call", "tool_call_id"):
        if isinstance(message, dict) and message.get(key):
            raise ValueError(f"this protocol has no `{key}`; {advice}")


def reject_misplaced_arguments(call: dict[str, object], arguments_key: str) -> None:
    """Raise if `call` has its arguments under another protocol's key instead of `arguments_key`."""
    for key in ARGUMENTS_KEYS:
        if call.get(key) and not call.get(arguments_key):
            raise ValueError(f"this protocol has no `{key}` here; the arguments go in `{arguments_key}`")
