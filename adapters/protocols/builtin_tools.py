"""Schemas of the tools that OpenAI and Anthropic define and the client executes.

A request names such a tool only by its type, because the vendors' own models are trained on the schema.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..messages import ToolDefinition
from ..prompt_loader import PromptLoader

_STRING = {"type": "string"}
_INTEGER = {"type": "integer"}
_NONEMPTY_STRING_LIST = {"type": "array", "items": _STRING, "minItems": 1}
_EDITOR_PROPERTIES = {
    "path": _STRING,
    "view_range": {"type": "array", "items": _INTEGER, "minItems": 2, "maxItems": 2},
    "file_text": _STRING,
    "old_str": _STRING,
    "new_str": _STRING,
    "insert_line": _INTEGER,
    "insert_text": _STRING,
}
_EDITOR_COMMANDS = {
    "view": ["path"],
    "create": ["path", "file_text"],
    "str_replace": ["path", "old_str", "new_str"],
    "insert": ["path", "insert_line", "insert_text"],
}


def _build_object_schema(properties: Mapping[str, Any], required: Sequence[str]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _build_command_schema(
    command_key: str, required_by_command: Mapping[str, Sequence[str]], properties: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the schema of a tool whose argument `command_key` selects the other required arguments."""
    command_property = {command_key: {"type": "string", "enum": list(required_by_command)}}
    conditions = [
        {"if": {"properties": {command_key: {"const": command}}}, "then": {"required": required}}
        for command, required in required_by_command.items()
    ]
    return _build_object_schema({**command_property, **properties}, [command_key]) | {"allOf": conditions}


BUILTIN_SCHEMAS = {
    # OpenAI
    "shell": _build_object_schema({"commands": _NONEMPTY_STRING_LIST, "timeout_ms": _INTEGER}, ["commands"]),
    "local_shell": _build_object_schema(
        {"command": _NONEMPTY_STRING_LIST, "working_directory": _STRING, "timeout_ms": _INTEGER}, ["command"]
    ),
    "apply_patch": _build_command_schema(
        "type",
        {"create_file": ["path", "diff"], "update_file": ["path", "diff"], "delete_file": ["path"]},
        {"path": _STRING, "diff": _STRING},
    ),
    # Anthropic
    "bash": _build_object_schema({"command": _STRING, "restart": {"type": "boolean"}}, [])
    | {"minProperties": 1},
    "text_editor": _build_command_schema("command", _EDITOR_COMMANDS, _EDITOR_PROPERTIES),
    # Before version 20250429, `insert` takes its text from `new_str`.
    "legacy_text_editor": _build_command_schema(
        "command",
        _EDITOR_COMMANDS | {"insert": ["path", "insert_line", "new_str"], "undo_edit": ["path"]},
        {key: schema for key, schema in _EDITOR_PROPERTIES.items() if key != "insert_text"},
    ),
    "memory": _build_command_schema(
        "command",
        _EDITOR_COMMANDS | {"delete": ["path"], "rename": ["old_path", "new_path"]},
        _EDITOR_PROPERTIES | {"old_path": _STRING, "new_path": _STRING},
    ),
}


def build_builtin_definition(builtin: str, name: str, prompts: PromptLoader) -> ToolDefinition:
    """Return the tool definition for `builtin`, which is a key of `BUILTIN_SCHEMAS`."""
    return ToolDefinition(name, prompts.render("builtin_tool", tool=builtin), BUILTIN_SCHEMAS[builtin])
