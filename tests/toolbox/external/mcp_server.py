"""A real MCP server. It serves HTTP if given a port, and stdio otherwise."""

import os
import sys

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("notes", log_level="CRITICAL")
notes = []
READ_ONLY = ToolAnnotations(read_only_hint=True)


@server.tool(name="notes.list", annotations=READ_ONLY)
def list_notes(limit: int = 10) -> list[str]:
    """Lists the notes."""
    return notes[:limit]


@server.tool()
def add_note(text: str, author: str) -> dict[str, int]:
    notes.append(f"{author}: {text}")
    return {"count": len(notes)}


@server.tool(annotations=READ_ONLY)
async def simulate(behavior: str, context: Context):
    if behavior == "hang":
        await anyio.sleep(600)
    if behavior == "exit":
        os._exit(1)
    if behavior == "echo_header":
        return context.request_context.request.headers["x-team"]
    raise ToolError("The shelf is empty.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", port=int(sys.argv[1]))
    else:
        server.run()
