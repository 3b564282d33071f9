"""`surecall chat`: a terminal chat with tools."""

import json
import sys
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..engines.options import Options
from ..errors import InvalidRequest
from .options import with_model_options
from .terminal import print_escaped, print_withheld_call

if TYPE_CHECKING:
    from ..toolbox import Call, Result, Toolbox

_STOP_MESSAGE_BY_STATUS = {
    "max_rounds": "Stopped: reached --max-rounds. Increase it, or send another message to continue.",
    "repeated": "Stopped: the model repeated the same call.",
    "length": "Stopped: the answer reached the token limit.",
}
_MAX_RESULT_PREVIEW_CHARS = 300
_MAX_LISTED_TOOLS = 30
_CHAT_USER = "terminal"  # with a user, cached tool results last beyond one message


def _make_list_flag(help_text: str, metavar: str) -> Any:
    return typer.Option(help=f"{help_text} Repeatable.", metavar=metavar, show_default=False)


@with_model_options
def chat_command(
    options: Options,
    tools: Annotated[list[Path] | None, _make_list_flag("A Python file of functions.", "FILE")] = None,
    mcp: Annotated[list[str] | None, _make_list_flag("An MCP server's command or URL.", "SERVER")] = None,
    openapi: Annotated[list[Path] | None, _make_list_flag("An OpenAPI file.", "FILE")] = None,
    base_url: Annotated[
        list[str] | None, _make_list_flag("The base URL of each --openapi service, in order.", "URL")
    ] = None,
    header: Annotated[
        list[str] | None, _make_list_flag("An HTTP header for the MCP or OpenAPI service.", "'NAME: VALUE'")
    ] = None,
    permission: Annotated[list[str] | None, _make_list_flag("A permission to grant.", "NAME")] = None,
    inject: Annotated[
        list[str] | None, _make_list_flag("A string value for an Injected parameter.", "NAME=VALUE")
    ] = None,
    system: Annotated[str | None, typer.Option(help="System message.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=2, help="Sampling temperature. Defaults to the model's.")
    ] = None,
    max_rounds: Annotated[int, typer.Option(help="Maximum model requests per user message.", min=1)] = 8,
    confirm_below: Annotated[
        float | None, typer.Option(min=0, max=1, help="Prompt before any call with a lower confidence.")
    ] = None,
) -> None:
    """Chat with a model that can call your tools. Prompts before a call that requires confirmation."""
    from ..client import OpenAI
    from ..toolbox import Toolbox, mcp_tools, openapi_tools
    from .tool_loader import load_python_tools

    headers = _parse_name_value_pairs(header, ":", "--header")
    injected_values = _parse_name_value_pairs(inject, "=", "--inject")
    mcp_urls = [server for server in mcp or () if server.startswith(("http://", "https://"))]
    if headers and len(mcp_urls) + len(openapi or ()) != 1:
        raise InvalidRequest(
            "--header requires exactly one HTTP service, so that its credentials are not sent to another."
        )
    if base_url and len(base_url) != len(openapi or ()):
        raise InvalidRequest(
            "Pass one --base-url for each --openapi file, in the same order, or none. "
            f"Got {len(base_url)} for {len(openapi or ())}."
        )
    with ExitStack() as stack:
        tool_sources: list[Any] = []
        for path in tools or ():
            file_tools, file_injected_values = load_python_tools(path)
            tool_sources += file_tools
            injected_values = file_injected_values | injected_values
        for server in mcp or ():
            tool_sources.append(stack.enter_context(mcp_tools(server, headers=headers)))
        for path, service_url in zip_longest(openapi or (), base_url or ()):
            tool_sources.append(
                stack.enter_context(openapi_tools(path, base_url=service_url, headers=headers))
            )
        toolbox = Toolbox(tool_sources, inject=injected_values, prompts=options.prompts)
        _list_and_validate_tools(toolbox, permission or ())

        client = stack.enter_context(OpenAI(**vars(options)))
        print_escaped("Loading the model…", dim=True)
        print_escaped(f"{client.models.list().data[0].id} is ready.", dim=True)
        print_escaped(
            "/clear resets the chat, /stats shows tool statistics, /exit or Ctrl-D exits.", dim=True
        )
        initial_messages = [{"role": "system", "content": system}] if system else []
        run_options = {
            "user": _CHAT_USER,
            "permissions": permission,
            "temperature": temperature,
            "max_rounds": max_rounds,
            "confirm_below": confirm_below,
        }
        _run_repl(toolbox, client, initial_messages, run_options)


def _parse_name_value_pairs(flag_values: list[str] | None, separator: str, flag: str) -> dict[str, Any]:
    pairs = {}
    for flag_value in flag_values or ():
        name, found_separator, value = flag_value.partition(separator)
        if not name or not found_separator:
            raise InvalidRequest(f"{flag} takes NAME{separator}VALUE.")
        pairs[name.strip()] = value.strip()
    return pairs


def _list_and_validate_tools(toolbox: "Toolbox", permissions: Collection[str]) -> None:
    """Print the permitted tools, and raise if one lacks a required injected value."""
    definitions = toolbox.definitions(permissions=permissions)
    permitted_names = [definition["function"]["name"] for definition in definitions]
    listing = ", ".join(permitted_names[:_MAX_LISTED_TOOLS]) or "none"
    if len(permitted_names) > _MAX_LISTED_TOOLS:
        listing += " …"
    print_escaped(f"Tools: {listing}", dim=True)
    for tool in toolbox.tools:
        if tool.name not in permitted_names:
            print_escaped(f"{tool.name} needs --permission {tool.rules.permission}", dim=True)
            continue
        for name, is_required in tool.injected.items():
            if is_required and name not in toolbox.inject:
                raise InvalidRequest(f"Tool {tool.name!r} needs --inject {name}=VALUE.")


def _run_repl(
    toolbox: "Toolbox", client: Any, initial_messages: list[Any], run_options: dict[str, Any]
) -> None:
    from openai import APIError

    with suppress(ImportError):
        import readline  # noqa: F401  (enables line editing and history in input())

    messages = initial_messages
    while True:
        try:
            line = input("\n> ").strip()
        except (EOFError, KeyboardInterrupt):
            print_escaped("")
            return
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            messages = initial_messages
        elif line == "/stats":
            print_escaped(json.dumps(toolbox.stats(), indent=2, ensure_ascii=False))
        elif line:
            user_message = {"role": "user", "content": line}
            try:
                messages = _stream_answer(toolbox, client, [*messages, user_message], run_options).messages
            except (KeyboardInterrupt, APIError) as error:
                body = getattr(error, "body", None)
                reason = body.get("message") if isinstance(body, dict) else str(error)
                print_escaped(f"\n{reason or 'Interrupted.'}", fg="red")
                # Keep the failed turn only if it made calls, which may have had side effects.
                partial_result = getattr(error, "toolbox_result", None)
                if partial_result and partial_result.calls:
                    messages = partial_result.messages


def _stream_answer(
    toolbox: "Toolbox", client: Any, messages: list[Any], run_options: dict[str, Any]
) -> "Result":
    """Run the toolbox on `messages`, printing text, calls and results as they arrive."""
    needs_newline = False
    with closing(toolbox.stream(client, messages, confirm=_confirm_call, **run_options)) as events:
        for event in events:
            try:
                if event.type == "text":
                    print_escaped(event.text, nl=False)
                elif needs_newline:
                    print_escaped("")
                needs_newline = event.type == "text"
                if event.type == "call":
                    print_escaped(f"→ {_format_call(event.call)}", fg="cyan")
                elif event.type == "result":
                    _print_call_result(event.call)
                elif event.type == "finished":
                    result = event.result
            except KeyboardInterrupt as interrupt:
                events.throw(interrupt)  # the agent loop attaches `toolbox_result` and re-raises
    for withheld in result.withheld_calls:
        print_withheld_call(withheld.name, withheld.arguments, withheld.missing_arguments)
    if result.summary:
        print_escaped("The oldest messages were summarized to fit the context.", dim=True)
    if result.status in _STOP_MESSAGE_BY_STATUS:
        print_escaped(_STOP_MESSAGE_BY_STATUS[result.status], fg="yellow")
    return result


def _print_call_result(call: "Call") -> None:
    from ..toolbox.pagination import serialize_result

    text = serialize_result(call.result) if call.error is None else call.error
    preview = " ".join(text[:_MAX_RESULT_PREVIEW_CHARS].split())
    if len(text) > _MAX_RESULT_PREVIEW_CHARS:
        preview += " …"
    print_escaped(f"← {call.name}: {preview}", fg="green" if call.error is None else "red")


def _confirm_call(call: "Call") -> bool:
    _discard_pending_input()
    if call.confidence is not None:
        print_escaped(f"Confidence: {call.confidence:.1%}", fg="yellow")
    print_escaped(f"Run {_format_call(call)}?", fg="yellow", bold=True)
    try:
        return input("[y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _discard_pending_input() -> None:
    """Flush the terminal's input queue, so that text typed before the prompt cannot approve a call."""
    if sys.stdin.isatty() and sys.platform != "win32":
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _format_call(call: "Call") -> str:
    from ..toolbox.exact_json import dump_json

    return f"{call.name}({dump_json(call.arguments)})"
