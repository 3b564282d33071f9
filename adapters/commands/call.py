"""`surecall call`: sends one question and prints the tool calls or the answer."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from threading import Event
from typing import Annotated, Literal

import typer
from rich.console import Console

from ..engines.options import Options
from ..errors import InvalidRequest
from ..generation.events import CompletedChoice, collect_events
from ..generation.request import GenerationRequest
from ..messages import Message, ToolDefinition
from ..tools_file import load_tools
from .options import with_model_options
from .terminal import print_withheld_call


@with_model_options
def call_command(
    question: Annotated[str, typer.Argument(help="The user message.")],
    options: Options,
    tools: Annotated[Path | None, typer.Option(help="JSON or YAML file with a list of tools.")] = None,
    tool_choice: Annotated[str, typer.Option(help="auto, required, none, or a tool's name.")] = "auto",
    system: Annotated[str | None, typer.Option(help="System message.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=2, help="Sampling temperature. Defaults to the model's.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Maximum number of output tokens.")] = None,
) -> None:
    """Send one question and print the tool calls or the answer. Prints JSON when piped."""
    definitions = load_tools(tools) if tools else ()
    mode, forced_tool_name = _parse_tool_choice(tool_choice, definitions)
    messages = [Message("system", system)] if system else []
    messages.append(Message("user", question))
    request = GenerationRequest(
        messages=tuple(messages),
        tools=definitions,
        tool_choice=mode,
        allowed_tools=None if forced_tool_name is None else (forced_tool_name,),
        parallel_tool_calls=forced_tool_name is None,
        sampling_overrides={} if temperature is None else {"temperature": temperature},
        max_tokens=max_tokens,
    )
    choice = _generate_choice(request, options)
    for withheld in choice.finished.withheld_calls:
        call = withheld.scored.call
        print_withheld_call(call.name, call.arguments, withheld.missing_arguments)
    print(_format_text(choice) if sys.stdout.isatty() else _format_json(choice))
    if choice.finished.reason == "length":
        raise InvalidRequest("The output was truncated at the token limit. Increase --max-tokens.")


def _parse_tool_choice(
    value: str, tools: Sequence[ToolDefinition]
) -> tuple[Literal["auto", "none", "required"], str | None]:
    """Return the tool choice mode for `--tool-choice`, and the tool's name if `value` is one."""
    if value == "auto":
        return "auto", None
    if value == "none":
        return "none", None
    if value == "required" and tools:
        return "required", None
    if any(tool.name == value for tool in tools):
        return "required", value
    raise InvalidRequest(f"--tool-choice {value} matches no tool given with --tools.")


def _generate_choice(request: GenerationRequest, options: Options) -> CompletedChoice:
    from ..generation.pipeline import start_generation
    from ..registry import ModelRegistry

    model = ModelRegistry(options).get_model()
    with Console(stderr=True).status("Generating"):
        choices, _ = collect_events(start_generation(request, model, Event()))
    return choices[0]


def _format_text(choice: CompletedChoice) -> str:
    lines = [choice.text] if choice.text else []
    lines += [f"{call.name}({call.arguments})" for call in choice.calls]
    return "\n".join(lines)


def _format_json(choice: CompletedChoice) -> str:
    # The arguments are inserted verbatim, because parsing and serializing them could round numbers.
    calls = ", ".join(
        f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}' for call in choice.calls
    )
    content = json.dumps(choice.text or None, ensure_ascii=False)
    return f'{{"tool_calls": [{calls}], "content": {content}, "finish_reason": "{choice.finished.reason}"}}'
