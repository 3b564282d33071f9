"""`surecall check`: reports a model's call format and lints tools, without loading weights."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..engines.options import DEFAULT_MODEL, Options
from ..errors import SurecallError
from ..messages import Message, ToolDefinition
from ..tools_file import load_tools
from .options import with_model_options

if TYPE_CHECKING:
    from ..engines.base import ModelConfig
    from ..formats.derivation.verification import RoundTripResult
    from ..formats.renderer import PromptRenderer, RenderedPrompt

_THINKING_MODE_LABELS = {"open": "on from the start", "optional": "when the model chooses", "closed": "off"}


@with_model_options
def check_command(
    options: Options,
    model_name: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    tools: Annotated[Path | None, typer.Option(help="JSON file with a list of tools.")] = None,
    show_prompt: Annotated[bool, typer.Option("--show-prompt", help="Print the rendered prompt.")] = False,
    show_format: Annotated[
        bool, typer.Option("--show-format", help="Print only the format, as JSON for --tool-format.")
    ] = False,
    question: Annotated[str, typer.Option(help="The user message in the rendered prompt.")] = "Hello",
) -> None:
    """Show a model's call format and check tool definitions, without loading weights."""
    definitions = load_tools(tools) if tools else ()

    # These imports are slow, so an invalid tools file is reported first.
    from ..engines.model_config import load_model_config
    from ..formats.overrides import dump_tool_format, load_format_overrides
    from ..formats.renderer import PromptRenderer
    from ..prompt_loader import PromptLoader

    overrides = load_format_overrides(options)
    model_config = load_model_config(model_name or options.configured_model or DEFAULT_MODEL, options)
    renderer = PromptRenderer(
        model_config.name, model_config.tokenizer, PromptLoader(options.prompts), overrides=overrides
    )
    if show_format:
        print(dump_tool_format(renderer.profile.syntax))
        return
    prompt = _render_prompt(renderer, question, definitions)

    _print_model_report(model_config, renderer, prompt)
    _print_round_trips(renderer.detected.round_trips)
    if definitions:
        _print_tools_report(definitions, question, model_config, renderer)
        _print_warnings(definitions, overflows_context=len(prompt.token_ids) >= model_config.context_length)
    if show_prompt:
        print(f"\nPrompt ({len(prompt.token_ids):,} tokens):\n{prompt.text}")
    if error := renderer.detected.error:
        raise SurecallError(f"{error} Correct the output of --show-format, and pass it as --tool-format.")


def _render_prompt(
    renderer: "PromptRenderer", question: str, tools: tuple[ToolDefinition, ...]
) -> "RenderedPrompt":
    from ..formats.renderer import PromptInput

    return renderer.render(PromptInput((Message("user", question),), tools))


def _print_model_report(
    model_config: "ModelConfig", renderer: "PromptRenderer", prompt: "RenderedPrompt"
) -> None:
    profile = renderer.profile
    if not profile.template_lists_tools:
        tools_template = f"prompts/{profile.prompt_prefix}_tools.jinja"
    else:
        tools_template = "the model's chat template"
    print(f"Model: {model_config.name}")
    print(f"Format: {profile.name}, with tools shown by {tools_template}")
    print(f"Reason: {profile.reason}")
    print(f"Thinking: {_THINKING_MODE_LABELS[prompt.thinking]}")
    print(f"Context: {model_config.context_length:,} tokens")


def _print_round_trips(results: "tuple[RoundTripResult, ...]") -> None:
    for result in results:
        status = "ok" if result.passed else "FAILED"
        grammar_status = "accepts" if result.grammar_accepts else "refuses"
        parser_status = "reads it back" if result.parser_matches else "misreads it"
        origin = (
            "as the chat template renders it"
            if result.is_rendered_by_template
            else "not from the chat template"
        )
        print(f"{result.label}, {origin}: {result.output!r}")
        print(f"Round trip: {status} (the grammar {grammar_status} it, the parser {parser_status})")


def _print_tools_report(
    tools: tuple[ToolDefinition, ...], question: str, model_config: "ModelConfig", renderer: "PromptRenderer"
) -> None:
    """Print each tool's prompt tokens, and whether the grammar or the validator enforces each keyword."""
    from ..diagnostics.tool_lint import analyze_enforcement

    def count_prompt_tokens(*offered_tools: ToolDefinition) -> int:
        return len(_render_prompt(renderer, question, offered_tools).token_ids)

    total_tokens = count_prompt_tokens(*tools) - count_prompt_tokens()
    print(f"\nTools: {len(tools)}, costing {total_tokens:,} prompt tokens with their instructions")
    for tool in tools:
        # A second copy of the tool adds its own tokens, but not the instructions that all tools share.
        tool_tokens = count_prompt_tokens(tool, tool) - count_prompt_tokens(tool)
        print(f"\n{tool.name}: {tool_tokens:,} tokens")
        enforcement = analyze_enforcement(
            tool, renderer.profile.syntax.argument_style, model_config.tokenizer
        )
        by_validator = [f"{keyword} (at {path or 'the top'})" for path, keyword in enforcement.by_validator]
        print(f"  enforced by the grammar: {', '.join(enforcement.by_grammar) or 'nothing to enforce'}")
        print(f"  left to the validator and a re-prompt: {', '.join(by_validator) or 'nothing'}")


def _print_warnings(tools: tuple[ToolDefinition, ...], overflows_context: bool) -> None:
    from ..diagnostics.tool_lint import lint_tools

    warnings = list(lint_tools(tools))
    if overflows_context:
        warnings.append("The tools alone overflow the model's context.")
    print("".join(f"\nWarning: {warning}" for warning in warnings))
