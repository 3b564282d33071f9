"""Runs a model with tools from Python functions, MCP servers and OpenAPI documents."""

from ..confidence_report import WithheldCall
from .external.mcp_client import mcp_tools
from .external.openapi import openapi_tools
from .functions import Injected
from .toolbox import Toolbox
from .tools import Tool, ToolError, schema_tool, tool
from .types import Call, CallFinished, CallStarted, Event, Finished, Result, TextDelta

__all__ = [
    "Call",
    "CallFinished",
    "CallStarted",
    "Event",
    "Finished",
    "Injected",
    "Result",
    "TextDelta",
    "Tool",
    "ToolError",
    "Toolbox",
    "WithheldCall",
    "mcp_tools",
    "openapi_tools",
    "schema_tool",
    "tool",
]
