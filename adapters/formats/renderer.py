"""Renders normalized messages and tools into prompt token ids."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import InvalidRequest
from ..grammar.syntax import ThinkingMode
from ..grammar.tokenizer import Tokenizer
from ..messages import Message, ToolDefinition
from ..prompt_loader import PromptLoader
from .chat_template import RENDER_ERRORS, ChatTemplate, TemplateMessage
from .detection import detect_format
from .escaping import encode_escaped_text, escape_special_tokens, unescape_special_tokens
from .message_conversion import MessageConverter
from .message_transforms import adapt_messages
from .overrides import FormatOverrides
from .template_kwargs import prepare_template_kwargs

_EXAMPLE_CALL = ("tool_name", '{"parameter": "value"}')
_PREFIX_END_MARK = "\ufdd2"  # a Unicode noncharacter, which marks where `assistant_prefix` ends


@dataclass(frozen=True)
class PromptInput:
    """The content of one prompt."""

    messages: tuple[Message, ...]
    tools: tuple[ToolDefinition, ...] = ()
    must_call: bool = False
    answer_schema: Mapping[str, Any] | None = None
    answer_description: str | None = None
    enable_thinking: bool | None = None  # None uses the chat template's default
    # "turn": a first attempt. "repair": a retry after invalid output. "declined": a retry for a text
    # answer. "withheld": the same, where the answer must not claim an action.
    purpose: Literal["turn", "repair", "declined", "withheld"] = "turn"
    assistant_prefix: str | None = None  # if set, the prompt ends inside an assistant message with this text
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # the request's own template variables
    cache_salt: str = ""  # the tenant whose cache of tokenized messages to use


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    token_ids: tuple[int, ...]
    thinking: ThinkingMode


class PromptRenderer:
    """Applies a model's chat template, and adds surecall's prompts for the features that it lacks.

    `validate_text` receives each prompt before it is tokenized, and raises to reject it.
    """

    def __init__(
        self,
        model_name: str,
        tokenizer: Tokenizer,
        prompts: PromptLoader,
        validate_text: Callable[[str], None] = lambda text: None,
        overrides: FormatOverrides | None = None,
    ) -> None:
        overrides = overrides or FormatOverrides()
        self._template = ChatTemplate(tokenizer.hf_tokenizer, overrides.chat_template)
        if not self._template.source:
            raise InvalidRequest(
                f"The model {model_name!r} has no chat template. "
                "Choose its instruction-tuned version, or set `chat_template`.",
                param="model",
            )
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._validate_text = validate_text
        self.detected = detect_format(self._template, tokenizer, overrides.profile)
        self.profile = self.detected.profile
        self.supports_thinking = self.detected.thinking.is_supported
        self._converter = MessageConverter(self.detected, tokenizer, prompts)

    def render(self, prompt_input: PromptInput) -> RenderedPrompt:
        messages = self._converter.convert_messages(
            prompt_input.messages,
            can_call=bool(prompt_input.tools),
            is_repair=prompt_input.purpose == "repair",
        )
        has_prefix = prompt_input.assistant_prefix is not None
        if has_prefix:
            prefix = escape_special_tokens(prompt_input.assistant_prefix, self._tokenizer)
            messages.append({"role": "assistant", "content": prefix + _PREFIX_END_MARK})
        # Without any listed tool, the prompt would not describe the call syntax.
        listed_tools = [tool for tool in prompt_input.tools if tool.is_listed] or prompt_input.tools
        tools = escape_special_tokens([_convert_tool(tool) for tool in listed_tools], self._tokenizer)
        template_tools = tools if self.profile.template_lists_tools else None
        messages = self._add_system_instructions(messages, tools, prompt_input)
        messages = adapt_messages(messages, self.detected.capabilities)
        template_kwargs = prepare_template_kwargs(prompt_input.template_kwargs, self._tokenizer)
        if prompt_input.enable_thinking is not None:
            template_kwargs["enable_thinking"] = prompt_input.enable_thinking
        try:
            text = self._template.render(self.detected.dialect, messages, template_tools, template_kwargs)
        except RENDER_ERRORS as error:
            raise InvalidRequest(
                f"The model's chat template rejected `messages`: {error}", param="messages"
            ) from error
        if has_prefix:
            text = text.rsplit(_PREFIX_END_MARK, 1)[0]
        plain_text = unescape_special_tokens(text)
        self._validate_text(plain_text)
        return RenderedPrompt(
            text=plain_text,
            token_ids=tuple(encode_escaped_text(text, self._tokenizer, prompt_input.cache_salt)),
            thinking="closed" if has_prefix else self._detect_thinking_mode(text),
        )

    def _detect_thinking_mode(self, prompt_text: str) -> ThinkingMode:
        suffix = prompt_text[-256:].rstrip()
        closed_suffix = self.detected.thinking.closed_suffix
        if suffix.endswith(self.profile.syntax.think_open.strip()):
            return "open"
        if self.supports_thinking and not (closed_suffix and suffix.endswith(closed_suffix)):
            return "optional"
        return "closed"

    def _add_system_instructions(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], prompt_input: PromptInput
    ) -> list[TemplateMessage]:
        """Add instructions around the leading system message. Static text goes first, for prefix caching."""
        render_prompt = self._prompts.render
        profile = self.profile
        system_content = []
        if messages and messages[0]["role"] == "system":
            system_content.append(messages[0]["content"])
            messages = messages[1:]
        before_system, after_system = [], []
        if tools and profile.calls_prompt:
            example = profile.syntax.format_calls([_EXAMPLE_CALL])
            before_system.append(render_prompt(profile.calls_prompt, example=example))
        if tools and not profile.template_lists_tools:
            # A small model ignores the tools if system text separates them from the user message.
            functions = [tool["function"] for tool in tools]
            after_system.append(render_prompt(f"{profile.prompt_prefix}_tools", tools=functions))
        if tools and profile.template_demands_calls and not prompt_input.must_call:
            after_system.append(render_prompt("words_are_allowed"))
        if prompt_input.answer_schema is not None:
            schema = escape_special_tokens(prompt_input.answer_schema, self._tokenizer)
            description = escape_special_tokens(prompt_input.answer_description, self._tokenizer)
            after_system.append(
                render_prompt("answer_format", schema=schema, description=description, has_tools=bool(tools))
            )
        elif prompt_input.purpose in ("declined", "withheld"):
            before_system.append(render_prompt(prompt_input.purpose))
        sections = [*before_system, *system_content, *after_system]
        if not sections:
            return messages
        return [{"role": "system", "content": "\n\n".join(filter(None, sections))}, *messages]


def _convert_tool(tool: ToolDefinition) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }
