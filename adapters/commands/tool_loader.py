"""Loads tools from a Python file, for `surecall chat --tools`."""

import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import InvalidRequest
from ..toolbox import Toolbox
from ..toolbox.tools import CONFIG_ATTRIBUTE, Tool, ToolSet, get_wrapper_chain


def load_python_tools(path: Path) -> tuple[list[Any], dict[str, Any]]:
    """Execute a Python file and return its tools and their injected values.

    The tools come from the first of these that exists: the file's only `Toolbox`, its `TOOLS` variable,
    or its public functions. Only a `Toolbox` has injected values.
    """
    module = _import_file(path)
    toolboxes = {value for value in vars(module).values() if isinstance(value, Toolbox)}
    if len(toolboxes) > 1 and not hasattr(module, "TOOLS"):
        raise InvalidRequest(f"{path} has several toolboxes. Choose one with `TOOLS = its_name`.")
    # A toolbox takes precedence, because it may have added `confirm` or `permission` to functions in TOOLS.
    tool_source: Any = toolboxes.pop() if len(toolboxes) == 1 else getattr(module, "TOOLS", None)
    if isinstance(tool_source, Toolbox):
        return tool_source.tools, tool_source.inject
    tools = _find_public_tools(module) if tool_source is None else list(tool_source)
    if not tools:
        raise InvalidRequest(f"{path} has no tools. Define functions in it, or list them in TOOLS.")
    return tools, {}


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_surecall_tools_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InvalidRequest(f"--tools takes a Python file, and {path} is not one.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE` does, for sibling imports
    spec.loader.exec_module(module)
    return module


def _find_public_tools(module: ModuleType) -> list[Any]:
    """Return the tools in `__all__`, or else the module's own functions and any imported `@tool` function."""
    exported_names = getattr(module, "__all__", None)
    tools_by_id: dict[int, Any] = {}
    for name, value in vars(module).items():
        if name.startswith("_") or name == "main":
            continue
        if exported_names is not None and name not in exported_names:
            continue
        if isinstance(value, Tool | ToolSet):
            tools_by_id[id(value)] = value
        elif inspect.isroutine(value):
            is_defined_here = getattr(value, "__module__", None) == module.__name__
            if exported_names or is_defined_here or hasattr(value, CONFIG_ATTRIBUTE):
                tools_by_id[id(value)] = value
    # After `safe = tool(pay, confirm=True)`, the unwrapped `pay` must not be offered too.
    wrapped_ids = {
        id(wrapped)
        for tool in tools_by_id.values()
        if callable(tool)
        for wrapped in get_wrapper_chain(tool)[1:]
    }
    return [tool for tool_id, tool in tools_by_id.items() if tool_id not in wrapped_ids]
