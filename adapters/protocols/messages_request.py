"""The Anthropic Messages request body, and its conversion to a `GenerationRequest`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from ..errors import InvalidRequest
from ..generation.request import GenerationRequest, ResponseFormat
from ..messages import Message
from .base_models import (
    BaseRequest,
    PositiveInt,
    ReasoningEffort,
    TokenLimit,
    build_unsupported_error,
)
from .conversion import Conversion, pop_assistant_prefix
from .messages_content import (
    AnthropicMessage,
    ContentBlock,
    convert_messages,
    hoist_opening_system_messages,
    join_blocks,
)
from .messages_tools import AnthropicTool, declare_tools

# The lowest `thinking.budget_tokens` that selects each reasoning effort.
_MIN_MEDIUM_EFFORT_TOKENS = 4096
_MIN_HIGH_EFFORT_TOKENS = 16384
# Claude Code ends `metadata.user_id` with a session UUID. The sessions of one user are one tenant.
_SESSION_ID_PATTERN = re.compile(r'(?:_session_|"session_id": ?")[0-9a-f-]{36}')


class _AnthropicToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError('type "tool" requires `name`')
        if self.type != "tool" and self.name is not None:
            raise ValueError('`name` requires type "tool"')
        return self

    @property
    def mode(self) -> Literal["none", "auto", "required"]:
        if self.type == "auto" or self.type == "none":
            return self.type
        return "required"


class _OutputFormat(BaseModel):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(BaseModel, extra="forbid"):
    format: _OutputFormat | None = None
    effort: ReasoningEffort | None = None


class _ThinkingConfig(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: PositiveInt | None = None
    display: str | None = None


class MessagesRequest(BaseRequest):
    ignored_fields: ClassVar[frozenset[str]] = frozenset(
        {"service_tier", "cache_control", "inference_geo", "speed", "diagnostics"}
    )

    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: str | list[ContentBlock] | None = None
    max_tokens: TokenLimit = None
    stop_sequences: list[str] | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: _AnthropicToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: _OutputFormat | None = None  # legacy name of `output_config.format`
    context_management: dict[str, list[dict[str, Any]]] | None = None
    metadata: dict[str, Any] | None = None
    mcp_servers: list[dict[str, Any]] | None = None  # hosted tools
    thread: Any = None

    def get_tenant_fields(self) -> list[str | None]:
        user_id = str((self.metadata or {}).get("user_id") or "")
        return [*super().get_tenant_fields(), _SESSION_ID_PATTERN.sub("", user_id)]

    @field_validator("thread")
    @classmethod
    def _reject_thread(cls, thread: Any) -> None:
        """Raise InvalidRequest, which pydantic propagates ahead of the other fields' errors.

        A request that continues a thread may omit required fields, so those errors would mislead.
        """
        if thread is not None:
            # The SDK resends the full conversation only on this error code.
            raise InvalidRequest(
                "surecall does not store threads. Send the full conversation, without `thread`.",
                param="thread",
                code="thread_unsupported_request",
            )

    @property
    def include_thinking(self) -> bool:
        """Whether the response has thinking blocks.

        Clients that did not enable thinking read `content[0].text`, even if the model always reasons.
        """
        if self.thinking and self.thinking.display == "omitted":
            return False
        return self._get_reasoning_effort() != "none"

    def to_generation_request(
        self, raw_body: bytes, conversion: Conversion, caller: str = ""
    ) -> GenerationRequest:
        """Convert the request. `raw_body` is the JSON text that it was parsed from."""
        self._reject_unsupported_fields()
        tool_choice = self.tool_choice or _AnthropicToolChoice()
        single_call = tool_choice.disable_parallel_tool_use or tool_choice.type == "tool"
        tool_set = conversion.tool_set
        declare_tools(self.tools or (), conversion)
        for server in self.mcp_servers or ():
            tool_set.omit_tool(str(server.get("name")))
        system_prompt = join_blocks(self.system, conversion)
        messages = [Message("system", system_prompt)] if system_prompt else []
        messages += convert_messages(self.messages, raw_body, conversion)
        assistant_prefix = pop_assistant_prefix(messages)
        allowed_tools = None if tool_choice.name is None else (tool_set.resolve_name(tool_choice.name),)
        tool_set.reject_hosted_choice(tool_choice.mode, allowed_tools)
        return GenerationRequest(
            messages=conversion.finalize_messages(hoist_opening_system_messages(messages), "messages"),
            assistant_prefix=assistant_prefix,
            tools=tool_set.definitions,
            tool_choice=tool_choice.mode,
            allowed_tools=allowed_tools,
            parallel_tool_calls=not single_call,
            response_format=self._get_response_format(),
            reasoning_effort=self._get_reasoning_effort(),
            template_kwargs=self.chat_template_kwargs or {},
            sampling_overrides=self.get_sampling_overrides(),
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences or ()),
            stream=bool(self.stream),
            cache_salt=self.compute_cache_salt(caller),
        )

    def _get_response_format(self) -> ResponseFormat | None:
        if self.output_config and self.output_config.format:
            return ResponseFormat(self.output_config.format.definition)
        if self.output_format:
            return ResponseFormat(self.output_format.definition)
        return None

    def _get_reasoning_effort(self) -> ReasoningEffort:
        if not self.thinking:
            return "high" if self.template_thinking_switch else "none"
        if self.thinking.type == "disabled":
            return "none"
        budget_tokens = self.thinking.budget_tokens
        if budget_tokens is None:
            configured_effort = self.output_config.effort if self.output_config else None
            return configured_effort or "high"
        if budget_tokens < _MIN_MEDIUM_EFFORT_TOKENS:
            return "low"
        if budget_tokens < _MIN_HIGH_EFFORT_TOKENS:
            return "medium"
        return "high"

    def _reject_unsupported_fields(self) -> None:
        self.reject_unknown_fields()
        # `clear_thinking` edits are no-ops, because chat templates already drop earlier reasoning.
        edits = (self.context_management or {}).get("edits", ())
        if not all(str(edit.get("type")).startswith("clear_thinking") for edit in edits):
            raise build_unsupported_error("context_management", self.context_management)
