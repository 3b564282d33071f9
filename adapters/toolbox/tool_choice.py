"""Interprets the `tool_choice` of a run."""

from typing import Any


def get_tool_choice_names(tool_choice: Any) -> list[str]:
    """Return the tool names in a named-function or `allowed_tools` choice."""
    if not isinstance(tool_choice, dict):
        return []
    entries = tool_choice.get("allowed_tools", {}).get("tools", [tool_choice])
    return [entry["function"]["name"] for entry in entries if "function" in entry]


def allows_tool(tool_choice: Any, tool_name: str) -> bool:
    if _is_allowed_tools_choice(tool_choice):
        return tool_name in get_tool_choice_names(tool_choice)
    return bool(tool_choice != "none")


def relax_tool_choice(tool_choice: Any) -> Any:
    """Return the `tool_choice` for requests after the first call: it can restrict tools, but forces none."""
    if _is_allowed_tools_choice(tool_choice):
        return {**tool_choice, "allowed_tools": {**tool_choice["allowed_tools"], "mode": "auto"}}
    return tool_choice if tool_choice in ("none", "auto") else None


def _is_allowed_tools_choice(tool_choice: Any) -> bool:
    return isinstance(tool_choice, dict) and "allowed_tools" in tool_choice
