"""Exposes the tools of an MCP server, over stdio or HTTP, through the official SDK."""

import asyncio
import atexit
import codecs
import re
import shlex
import sys
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Unpack

import httpx2

from ...errors import InvalidRequest
from ..exact_json import quote_numbers
from ..redaction import redact_text
from ..threads import start_background_loop
from ..tools import ToolSet, UnknownOutcomeError
from .mcp_results import convert_result
from .mcp_wire import STDIO_ENCODING, ExactNumberClient
from .options import ExternalOperation, ExternalToolOptions, build_external_tools

if TYPE_CHECKING:
    from mcp import Client, StdioServerParameters, types

_STARTUP_TIMEOUT_SECONDS = 60
_SHUTDOWN_TIMEOUT_SECONDS = 10
_MAX_TOOL_LIST_PAGES = 1000
_DRIVE_PATH_PATTERN = re.compile(r"\b[A-Za-z]:\\")


def mcp_tools(
    server: "str | PathLike[str] | Sequence[str | PathLike[str]] | StdioServerParameters",
    *,
    headers: Mapping[str, str] | None = None,
    env: Mapping[str, str] | None = None,
    **options: Unpack[ExternalToolOptions],
) -> ToolSet:
    """Connect to an MCP server and return its tools. A tool not marked read-only requires confirmation.

    Args:
        server: A URL, or the command that starts the server, as a list or a string. No shell is used.
        headers: Sent with each HTTP request.
        env: Environment variables for the command. It inherits only a few from this process, such as PATH.
    """
    if isinstance(server, PathLike):
        server = [server]
    secrets = [*(headers or {}).values(), *(env or {}).values()]
    connection = _McpConnection(lambda: _connect_client(server, headers, env))
    try:
        server_tools = connection.open()
    except Exception as error:
        root_cause = error
        while isinstance(root_cause, ExceptionGroup):
            root_cause = root_cause.exceptions[0]
        reason = str(root_cause) or type(root_cause).__name__
        message = f"The MCP server {_format_server_label(server)!r} did not start or respond: {reason}"
        raise InvalidRequest(redact_text(message, secrets)) from None
    operations = [
        ExternalOperation(
            server_tool.name,
            server_tool.description or server_tool.title or "",
            partial(connection.build_schema_and_function, server_tool),
            read_only=server_tool.annotations is not None and server_tool.annotations.read_only_hint is True,
        )
        for server_tool in server_tools
    ]
    return build_external_tools("The MCP server", operations, secrets, connection.close, **options)


def split_command(command: str) -> list[str]:
    """Split `command` as a POSIX shell does, except that a backslash in a Windows command is literal."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if sys.platform == "win32" or _DRIVE_PATH_PATTERN.search(command):
        lexer.escape = ""
    return list(lexer)


def _format_server_label(server: Any) -> str:
    """Return the command and its first argument, or the URL without its query: the rest may be secret."""
    if hasattr(server, "command"):
        server = [server.command, *server.args]
    argv = server.split() if isinstance(server, str) else [*map(str, server)]
    return " ".join(argv[:2]).partition("?")[0]


@asynccontextmanager
async def _connect_client(
    server: Any, headers: Mapping[str, str] | None, env: Mapping[str, str] | None
) -> AsyncIterator["Client"]:
    from mcp import Client, StdioServerParameters
    from mcp.client.stdio import stdio_client
    from mcp.client.streamable_http import streamable_http_client

    if isinstance(server, str) and server.startswith(("http://", "https://")):
        async with ExactNumberClient(headers=headers, timeout=httpx2.Timeout(30, read=None)) as http_client:
            transport = streamable_http_client(
                server, http_client=http_client, keep_open_on_network_error=True
            )
            async with Client(transport) as client:
                yield client
        return
    if not isinstance(server, StdioServerParameters):
        command, *args = split_command(server) if isinstance(server, str) else map(str, server)
        server = StdioServerParameters(command=command, args=args, env=dict(env or {}))
    if codecs.lookup(server.encoding).name == "utf-8":
        server = server.model_copy(update={"encoding": STDIO_ENCODING})
    # In a notebook, sys.stderr has no file descriptor for the child process to inherit.
    async with Client(stdio_client(server, errlog=sys.__stderr__ or sys.stderr)) as client:
        yield client


class _McpConnection:
    """An MCP session on a dedicated event loop, callable from any thread or event loop."""

    def __init__(self, connect_client: Callable[[], AbstractAsyncContextManager["Client"]]) -> None:
        self._connect_client = connect_client
        self._event_loop = start_background_loop()
        self._client: Client | None = None
        self._tools_future: Future[list[types.Tool]] = Future()
        self._session_closed = threading.Event()

    def open(self) -> list["types.Tool"]:
        """Start the session and return the server's tools."""
        self._session_future = asyncio.run_coroutine_threadsafe(self._run_session(), self._event_loop)
        atexit.register(self.close)
        try:
            return self._tools_future.result(_STARTUP_TIMEOUT_SECONDS)
        except BaseException:
            self.close()
            raise

    async def _run_session(self) -> None:
        try:
            async with self._connect_client() as client:
                server_tools = await _list_all_tools(client)
                self._client = client
                self._tools_future.set_result(server_tools)
                await asyncio.Event().wait()  # blocks until `close` cancels this task
        except Exception as error:
            if not self._tools_future.done():
                self._tools_future.set_exception(error)
        finally:
            self._client = None
            self._session_closed.set()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._session_future.cancel()
        self._session_closed.wait(_SHUTDOWN_TIMEOUT_SECONDS)
        self._event_loop.call_soon_threadsafe(self._event_loop.stop)

    def build_schema_and_function(
        self, server_tool: "types.Tool"
    ) -> tuple[dict[str, Any], Callable[..., Any]]:
        async def call_tool(**arguments: Any) -> Any:
            from mcp.shared.exceptions import MCPError
            from mcp.types import CONNECTION_CLOSED

            if self._client is None:
                raise ConnectionError("the MCP server is not connected")
            result_future = asyncio.run_coroutine_threadsafe(
                self._client.call_tool(server_tool.name, quote_numbers(arguments)), self._event_loop
            )
            try:
                return convert_result(await asyncio.wrap_future(result_future))
            except MCPError as error:
                if error.code == CONNECTION_CLOSED:
                    raise UnknownOutcomeError from error
                raise

        return server_tool.input_schema, call_tool


async def _list_all_tools(client: "Client") -> list["types.Tool"]:
    """Read every page. A cursor is opaque, so an empty one also continues the listing."""
    from mcp.shared.exceptions import MCPError

    tools_by_name: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(_MAX_TOOL_LIST_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError:
            if cursor != "":
                raise
            break  # some servers send an empty cursor for "no more pages", and then reject it
        has_new_tools = any(server_tool.name not in tools_by_name for server_tool in page.tools)
        tools_by_name |= {server_tool.name: server_tool for server_tool in page.tools}
        # Other servers answer their empty cursor with the first page again.
        is_repeated_page = bool(page.tools) or page.next_cursor == cursor
        if page.next_cursor is None or (cursor == "" and is_repeated_page and not has_new_tools):
            break
        cursor = page.next_cursor
    else:
        raise ValueError(f"its tool list has more than {_MAX_TOOL_LIST_PAGES} pages")
    return list(tools_by_name.values())
