"""What is known about a model's tool calls, and the formats that have a name."""

from dataclasses import dataclass, replace

from ..grammar.notation import PYTHON_CONSTANTS, ArgumentStyle, ValueNotation
from ..grammar.syntax import CallSyntax


@dataclass(frozen=True)
class ModelProfile:
    name: str
    syntax: CallSyntax
    reason: str = ""  # why this format was chosen, for `surecall check`
    # Selects the prompts `<prefix>_tools` and `<prefix>_results`, for what the chat template omits.
    prompt_prefix: str = "generic"
    calls_prompt: str | None = None  # the prompt that describes the call syntax, unless the template does
    template_lists_tools: bool = True
    template_renders_calls: bool = True  # if not, past calls are written into the message content
    template_renders_results: bool = True  # if not, results become user messages
    # The chat template instructs the model to call a tool, so with `tool_choice="auto"` the prompt
    # must add that a text answer is allowed.
    template_demands_calls: bool = False
    # Under the tool prompt, the model's text is a stock refusal, so an answer needs a prompt without tools.
    answers_without_tools: bool = False


JSON_CALL_OPEN = '{"name": "${name}", "arguments": '
HERMES_SYNTAX = CallSyntax(
    "<tool_call>", f"<tool_call>\n{JSON_CALL_OPEN}", "}\n</tool_call>", call_separator="\n"
)
XML_SYNTAX = replace(
    HERMES_SYNTAX,
    call_open="<tool_call>\n<function=${name}>\n",
    call_close="</function>\n</tool_call>",
    argument_style=ArgumentStyle("bare", "<parameter=${key}>\n", "\n</parameter>\n"),
)
PYTHON_SYNTAX = CallSyntax(
    "<|tool_call_start|>",
    call_open="${name}(",
    call_close=")",
    list_open="<|tool_call_start|>[",
    call_separator=", ",
    list_close="]<|tool_call_end|>",
    argument_style=ArgumentStyle(
        "literal", "${key}=", separator=", ", scalars=ValueNotation(constants=PYTHON_CONSTANTS)
    ),
)


def build_json_list_syntax(marker: str, closing_tag: str = "") -> CallSyntax:
    """Return the syntax of a JSON list of calls after `marker`."""
    return CallSyntax(marker, JSON_CALL_OPEN, "}", f"{marker}[", ", ", f"]{closing_tag}")


# A derived format takes the name of the one here that writes the same call. No model needs an entry.
NAMED_PROFILES = (
    ModelProfile("hermes", HERMES_SYNTAX),
    ModelProfile("qwen-xml", XML_SYNTAX),
    ModelProfile(
        "llama3",
        # The template renders neither the optional marker nor a second call.
        CallSyntax(
            "<|python_tag|>",
            '{"name": "${name}", "parameters": ',
            "}",
            call_separator="; ",
            marker_optional=True,
        ),
        template_demands_calls=True,
    ),
    ModelProfile("mistral-list", build_json_list_syntax("[TOOL_CALLS]")),
    ModelProfile("mistral", CallSyntax("[TOOL_CALLS]", "[TOOL_CALLS]${name}[ARGS]", "", call_separator="")),
    ModelProfile("python-list", PYTHON_SYNTAX),
)
GENERIC_PROFILE = ModelProfile(
    "generic",
    HERMES_SYNTAX,
    calls_prompt="generic_calls",
    template_lists_tools=False,
    template_renders_calls=False,
    template_renders_results=False,
)
SMOLLM2_PROFILE = replace(
    GENERIC_PROFILE,
    name="smollm2",
    syntax=replace(build_json_list_syntax("<tool_call>", "</tool_call>"), allows_empty_list=True),
    prompt_prefix="smollm2",
    calls_prompt="smollm2_calls",
    answers_without_tools=True,
)
# For models that were trained on a tool prompt which their chat template lacks. The key is a phrase of
# the template's default system prompt.
PROFILES_BY_SYSTEM_PHRASE = {"named SmolLM,": SMOLLM2_PROFILE}
