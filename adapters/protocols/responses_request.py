"""The Responses request body, and its conversion to a `GenerationRequest`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, TypeAdapter, model_validator

from ..errors import InvalidRequest
from ..generation.request import GenerationRequest
from ..messages import Message
from .base_models import (
    BaseRequest,
    ReasoningEffort,
    TokenLimit,
    build_unsupported_error,
)
from .chat_extensions import resolve_reasoning_effort
from .conversion import Conversion
from .misplaced_fields import reject_misplaced_schema
from .response_format import ResponseFormatConfig
from .responses_items import InputItem, convert_items
from .responses_store import ResponseStore
from .responses_tools import ResponsesTool, convert_tools, parse_tool_choice

# Bounds the memory of a request that repeats an `item_reference` to a large item.
_MAX_REFERENCED_BYTES = 32 * 2**20
ITEM_LIST_ADAPTER = TypeAdapter(list[InputItem])
# Request fields that the response object repeats unchanged.
_ECHOED_FIELDS = {"instructions", "temperature", "top_p", "max_output_tokens", "top_logprobs", "reasoning"}


class _TextFormat(ResponseFormatConfig):
    name: str | None = None
    strict: bool | None = None


class _TextConfig(BaseModel):
    # `verbosity` is ignored: it is only a hint, and the Agents SDK sends it by default.
    format: _TextFormat | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_format_key(cls, text: Any) -> Any:
        reject_misplaced_schema(text, "format", "type", "schema", "json_schema", "response_format")
        return text


class _ReasoningConfig(BaseModel):
    effort: ReasoningEffort | None = None
    mode: Literal["standard"] | None = None


class ResponsesRequest(BaseRequest):
    ignored_fields: ClassVar[frozenset[str]] = frozenset(
        {
            "client_metadata",
            "max_tool_calls",  # applies only to hosted tools
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "service_tier",
            "storage_routing",
            "stream_options",
            "truncation",  # applies only to a prompt over the context length, which is always rejected
        }
    )
    no_op_values: ClassVar[Mapping[str, object]] = {"background": False, "context_management": []}

    input: str | list[InputItem] | None = None
    instructions: str | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: _TextConfig | None = None
    reasoning: _ReasoningConfig | None = None
    max_output_tokens: TokenLimit = None
    include: list[str] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    conversation: Any = None
    prompt: Any = None

    def resolve_input(self, store: ResponseStore, caller: str) -> list[InputItem]:
        """Return the whole conversation: the previous response's, then `input` with references resolved."""
        items = []
        if self.previous_response_id:
            previous = store.get_response(caller, self.previous_response_id, "previous_response_id")
            items += ITEM_LIST_ADAPTER.validate_json(previous.input_items)
            items += map(InputItem.model_validate_json, previous.output_items.values())
        if isinstance(self.input, str):
            return [*items, InputItem(role="user", content=self.input)]
        referenced_byte_count = 0
        for item in self.input or ():
            if item.type == "item_reference":
                item_json = store.get_item(caller, item.id or "")
                referenced_byte_count += len(item_json)
                if referenced_byte_count > _MAX_REFERENCED_BYTES:
                    message = f"The items that `input` references exceed {_MAX_REFERENCED_BYTES:,} bytes."
                    raise InvalidRequest(message, param="input")
                item = InputItem.model_validate_json(item_json)
            items.append(item)
        return items

    def to_generation_request(
        self, items: Sequence[InputItem], conversion: Conversion, caller: str
    ) -> GenerationRequest:
        """Convert the request. `items` is the result of `resolve_input`."""
        self._reject_unsupported_fields()
        if not items and not self.instructions:
            raise InvalidRequest("The request has no `input`.", param="input")
        self._declare_tools(items, conversion)
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += convert_items(items, conversion)
        tool_choice = parse_tool_choice(self.tool_choice, conversion.tool_set)
        single_call = self.parallel_tool_calls is False or tool_choice.single_call
        top_logprob_count = self.top_logprobs or 0
        include_logprobs = top_logprob_count > 0 or "message.output_text.logprobs" in (self.include or ())
        text_format = self.text.format if self.text else None
        reasoning_effort = self.reasoning.effort if self.reasoning else None
        return GenerationRequest(
            messages=conversion.finalize_messages(messages, "input"),
            tools=conversion.tool_set.definitions,
            tool_choice=tool_choice.mode,
            allowed_tools=tool_choice.allowed_tools,
            parallel_tool_calls=not single_call,
            response_format=text_format.to_response_format() if text_format else None,
            reasoning_effort=resolve_reasoning_effort([reasoning_effort, self.template_thinking_switch]),
            template_kwargs=self.chat_template_kwargs or {},
            sampling_overrides=self.get_sampling_overrides(top_logprob_count if include_logprobs else None),
            max_tokens=self.max_output_tokens,
            stream=bool(self.stream),
            cache_salt=self.compute_cache_salt(caller),
        )

    def get_echoed_fields(self) -> dict[str, Any]:
        """Return the request settings that the response object repeats, with defaults filled in."""
        text_config = self.text.model_dump(by_alias=True, exclude_none=True) if self.text else None
        return self.model_dump(include=_ECHOED_FIELDS) | {
            "tools": [tool.format_echo() for tool in self.tools or ()],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": text_config or {"format": {"type": "text"}},
            "metadata": self.metadata or {},
            "previous_response_id": self.previous_response_id,
            "store": self.store is not False,
            "truncation": "disabled",
        }

    def _reject_unsupported_fields(self) -> None:
        if self.conversation:
            raise InvalidRequest(
                "surecall stores no conversations. Replace `conversation` with `previous_response_id`.",
                param="conversation",
                code="unsupported_parameter",
            )
        if self.prompt:
            raise build_unsupported_error("prompt", self.prompt)
        self.reject_unknown_fields()

    def _declare_tools(self, items: Sequence[InputItem], conversion: Conversion) -> None:
        tool_lists = [
            self.tools or [],
            *(item.tools or [] for item in items if item.type == "additional_tools"),
        ]
        # A hosted search is omitted, so only a search that the client runs can load a deferred tool.
        can_defer = any(tool.is_client_search for tools in tool_lists for tool in tools)
        for tools in tool_lists:
            conversion.tool_set.declare_tools(convert_tools(tools, conversion), can_defer)
