"""The Chat Completions request body, and its conversion to a `GenerationRequest`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, model_validator

from ..errors import InvalidRequest
from ..generation.request import GenerationRequest, ResponseFormat
from ..messages import Message, ToolCall
from ..prompt_loader import PromptLoader
from .base_models import (
    PositiveInt,
    ReasoningEffort,
    TokenLimit,
    accept_names,
    normalize_stop_strings,
)
from .chat_extensions import (
    ReasoningConfig,
    StructuredOutputsRequest,
    ThinkingSwitch,
    resolve_reasoning_effort,
)
from .chat_tools import ChatTool, ChatToolCall, Function, FunctionCall, declare_tools, parse_tool_choice
from .content_parts import ContentPart, join_content_parts
from .conversion import Conversion, pop_assistant_prefix
from .misplaced_fields import (
    reject_misplaced_content,
)
from .response_format import ResponseFormatConfig


class _ChatMessage(BaseModel):
    """One element of `messages`. Unknown keys are ignored, because clients send response fields back."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    name: str | None = accept_names("name", "tool_name")
    tool_calls: list[ChatToolCall] | None = None
    function_call: FunctionCall | None = None
    tool_call_id: str | None = accept_names("tool_call_id", "call_id", "tool_use_id", "toolCallId")
    reasoning_content: str | None = None
    reasoning: Any = accept_names("reasoning", "thinking")  # vLLM's and Ollama's `reasoning_content`

    @model_validator(mode="before")
    @classmethod
    def _check_field_positions(cls, message: Any) -> Any:
        reject_misplaced_content(message)
        has_calls = isinstance(message, dict) and (message.get("tool_calls") or message.get("function_call"))
        if has_calls and message.get("role") != "assistant":
            raise ValueError("only an assistant message can have `tool_calls`")
        return message

    def to_message(self, conversion: Conversion) -> Message:
        role = self.role
        if role == "developer":
            role = "system"
        elif role == "function":
            role = "tool"
        return Message(
            role,
            join_content_parts(self.content or self.refusal, conversion),
            self._get_tool_calls() if role == "assistant" else (),
            call_id=self.tool_call_id or "",
            name=self.name or "",
            reasoning=self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else ""),
        )

    def _get_tool_calls(self) -> tuple[ToolCall, ...]:
        if self.tool_calls:
            return tuple(call.to_tool_call() for call in self.tool_calls)
        if self.function_call:
            return (ChatToolCall(function=self.function_call).to_tool_call(),)
        return ()


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _SurecallOptions(BaseModel, extra="forbid"):
    trace: bool = False  # return each attempt's prompt, output and problems


class ChatRequest(StructuredOutputsRequest):
    ignored_fields: ClassVar[frozenset[str]] = frozenset(
        {
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "service_tier",
            "store",
            "verbosity",  # only a hint, and the Agents SDK sends it by default
        }
    )
    no_op_values: ClassVar[Mapping[str, object]] = {"modalities": ["text"]}

    messages: Annotated[list[_ChatMessage], Field(min_length=1)]
    tools: list[ChatTool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    functions: list[Function] | None = None
    function_call: Any = None
    web_search_options: Any = None  # enables a hosted tool
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    response_format: ResponseFormatConfig | None = None
    reasoning_effort: ReasoningEffort | None = None
    stream_options: _StreamOptions | None = None
    n: PositiveInt | None = None
    stop: str | list[str] | None = None
    max_tokens: TokenLimit = accept_names("max_tokens", "n_predict", "num_predict")
    max_completion_tokens: TokenLimit = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    surecall: _SurecallOptions | None = None
    # Fields of other servers.
    reasoning: ReasoningConfig | None = None
    think: bool | ReasoningEffort | None = accept_names("think", "enable_thinking")
    thinking: ThinkingSwitch | None = None

    @property
    def include_reasoning(self) -> bool:
        return not (self.reasoning and self.reasoning.exclude)

    @property
    def include_trace(self) -> bool:
        return self.surecall is not None and self.surecall.trace

    @property
    def uses_legacy_functions(self) -> bool:
        """Whether the request has `functions`, so the response has `function_call`, not `tool_calls`."""
        return bool(self.functions) and not self.tools

    def to_generation_request(
        self, caller: str = "", conversion: Conversion | None = None
    ) -> GenerationRequest:
        self._reject_unsupported_fields()
        conversion = conversion or Conversion(PromptLoader())
        legacy_tools = [ChatTool(function=function) for function in self.functions or ()]
        declare_tools(self.tools or legacy_tools, conversion)
        if self.web_search_options is not None:
            conversion.tool_set.omit_tool("web_search")
        tool_choice = parse_tool_choice(self.function_call if self.tool_choice is None else self.tool_choice)
        conversion.tool_set.reject_hosted_choice(tool_choice.mode, tool_choice.allowed_tools)
        messages = [message.to_message(conversion) for message in self.messages]
        assistant_prefix = pop_assistant_prefix(messages) if self.continue_final_message else None
        single_call = (
            self.parallel_tool_calls is False or tool_choice.single_call or self.uses_legacy_functions
        )
        top_logprob_count = self.top_logprobs or 0
        token_limits = [limit for limit in (self.max_completion_tokens, self.max_tokens) if limit is not None]
        return GenerationRequest(
            messages=conversion.finalize_messages(messages, "messages"),
            assistant_prefix=assistant_prefix,
            tools=conversion.tool_set.definitions,
            tool_choice=tool_choice.mode,
            allowed_tools=tool_choice.allowed_tools,
            parallel_tool_calls=not single_call,
            response_format=self._get_response_format(),
            answer_grammar=self.structured_outputs.to_answer_grammar() if self.structured_outputs else None,
            reasoning_effort=self._get_reasoning_effort(),
            template_kwargs=self.chat_template_kwargs or {},
            sampling_overrides=self.get_sampling_overrides(top_logprob_count if self.logprobs else None),
            max_tokens=min(token_limits, default=None),
            stop=normalize_stop_strings(self.stop),
            n=self.n or 1,
            stream=bool(self.stream),
            cache_salt=self.compute_cache_salt(caller),
        )

    def _get_response_format(self) -> ResponseFormat | None:
        response_format = self.response_format.to_response_format() if self.response_format else None
        if self.structured_outputs is None:
            return response_format
        if response_format:
            raise InvalidRequest(
                "Send `response_format` or `structured_outputs`, not both.", param="structured_outputs"
            )
        return self.structured_outputs.to_response_format()

    def _get_reasoning_effort(self) -> ReasoningEffort | None:
        reasoning = self.reasoning or ReasoningConfig()
        return resolve_reasoning_effort(
            [
                self.reasoning_effort,
                reasoning.effort,
                reasoning.enabled,
                self.think,
                self.thinking.type == "enabled" if self.thinking else None,
                self.template_thinking_switch,
            ]
        )

    def _reject_unsupported_fields(self) -> None:
        self.reject_unknown_fields()
        if self.include_trace and (self.stream or (self.n or 1) > 1):
            raise InvalidRequest("surecall.trace requires stream=false and n=1.", param="surecall.trace")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs requires logprobs=true.", param="top_logprobs")
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise InvalidRequest(
                "add_generation_prompt=false requires continue_final_message=true.",
                param="add_generation_prompt",
            )
        if self.tools and self.functions:
            raise InvalidRequest("Send `tools` or the legacy `functions`, not both.", param="functions")
