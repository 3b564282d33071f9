"""Sends chat completion requests through any OpenAI client, summarizing history beyond the context length."""

import sys
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import openai

from ..confidence_report import ConfidenceReport, parse_confidence_report
from .history import add_summary, estimate_tokens, split_history
from .runtime import Runtime
from .summary import HistorySummarizer, get_summary_budget
from .types import Message, TextDelta

if TYPE_CHECKING:
    from ..registry import ModelRegistry

_CONTEXT_OVERFLOW_MARKERS = ("context_length_exceeded", "maximum context length", "exceed_context_size")
# The SDK requires a model name. surecall resolves this one to its configured model.
_DEFAULT_MODEL_NAME = "default"
# A prompt of at most this many tokens is assumed to fit any model, which saves the context length lookup.
_MIN_CONTEXT_LENGTH = 500
_MIN_PROMPT_TOKENS = 128
# The request options that shape the answer, and therefore do not apply to a summary.
_ANSWER_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "prediction",
    "logit_bias",
    "stop",
    "n",
    "max_tokens",
    "max_completion_tokens",
    "stream",
    "stream_options",
)


@runtime_checkable
class _InProcessClient(Protocol):
    """`surecall.OpenAI` or `surecall.AsyncOpenAI`, matched without importing the inference stack."""

    model_registry: "ModelRegistry"


@dataclass(frozen=True)
class AssistantReply:
    message: Message
    finish_reason: str | None
    confidence_report: ConfidenceReport


class ModelClient:
    """Wraps a sync or async OpenAI client for the duration of one run."""

    def __init__(
        self,
        client: Any,
        runtime: Runtime,
        summarizer: HistorySummarizer,
        model_name: str | None,
        context_length: int | None,
        streaming: bool,
    ) -> None:
        self._client = client
        self._runtime = runtime
        self._summarizer = summarizer
        self._model_name = model_name or _DEFAULT_MODEL_NAME
        self._context_length = context_length
        self._streaming = streaming
        # Only surecall is queried for its context length, so that other services get no extra requests.
        self._can_query_context_length = isinstance(client, _InProcessClient)
        # Set once the server has rejected a prompt as too long.
        self._max_prompt_tokens: int | None = None
        self.summary: str | None = None  # of the messages that the last request omitted

    async def get_context_length(self) -> int | None:
        """Return the configured context length, else the one that surecall reports, else None."""
        if self._context_length is None and self._can_query_context_length:
            self._can_query_context_length = False
            with suppress(openai.APIError):
                retrieve_model = partial(self._client.models.retrieve, self._model_name)
                model_info = await self._runtime.call_function(retrieve_model)
                self._context_length = getattr(model_info, "max_model_len", None)
        return self._context_length

    async def generate_reply(
        self, messages: list[Message], request_options: dict[str, Any]
    ) -> AsyncGenerator[TextDelta | AssistantReply, None]:
        """Yield the text deltas if streaming, then exactly one `AssistantReply`."""
        response = await self._send_request(messages, request_options)
        if not self._streaming:
            self._detect_surecall_server(response)
            choice = response.choices[0]
            message = choice.message.model_dump(exclude_none=True, warnings=False)
            yield _build_reply(message, choice.finish_reason, getattr(response, "surecall", None))
            return

        message = {}
        tool_calls: list[dict[str, Any]] = []
        finish_reason = None
        surecall_field = None
        async with aclosing(self._iter_chunks(response)) as chunks:
            async for chunk in chunks:
                self._detect_surecall_server(chunk)
                for choice in chunk.choices or ():
                    if choice.index:  # with n > 1, only the first choice is used
                        continue
                    if choice.finish_reason:
                        finish_reason = choice.finish_reason
                        surecall_field = getattr(chunk, "surecall", None)
                    _merge_text_delta(choice.delta, message)
                    for call_delta in getattr(choice.delta, "tool_calls", None) or ():
                        _merge_call_delta(call_delta, tool_calls)
                    if getattr(choice.delta, "content", None):
                        yield TextDelta(choice.delta.content)
        yield _build_reply({**message, "tool_calls": tool_calls}, finish_reason, surecall_field)

    def _detect_surecall_server(self, response: Any) -> None:
        """Recognize a surecall server behind the SDK's own client by the response's `surecall` field."""
        if not self._can_query_context_length:
            self._can_query_context_length = hasattr(response, "surecall")

    async def _send_request(self, messages: list[Message], request_options: dict[str, Any]) -> Any:
        """Create a completion. If the server rejects the prompt as too long, summarize more and retry."""
        if self._streaming:
            request_options = {"stream_options": {"include_usage": True}, **request_options, "stream": True}
        message_tokens = estimate_tokens(messages)
        while True:
            max_tokens = await self._get_prompt_limit(message_tokens, request_options)
            kept_messages, dropped_messages = list(messages), list[Message]()
            if message_tokens > max_tokens:
                history_budget = max_tokens - get_summary_budget(max_tokens)
                kept_messages, dropped_messages = split_history(messages, history_budget)
            self.summary = None
            try:
                if not dropped_messages:
                    return await self._create_completion(kept_messages, request_options)
                self.summary = await self._summarizer.summarize_messages(
                    dropped_messages,
                    budget=get_summary_budget(max_tokens),
                    chunk_tokens=await self._get_prompt_limit(message_tokens, {}) // 2,
                    generate_text=partial(self._generate_text, request_options),
                    scope=(self._model_name, request_options.get("user")),
                )
                return await self._create_completion(
                    add_summary(kept_messages, self.summary), request_options
                )
            except openai.BadRequestError as error:
                is_summary_rejected = bool(dropped_messages) and self.summary is None
                _, droppable_messages = split_history(kept_messages, 0)
                can_shrink = (is_summary_rejected or droppable_messages) and max_tokens > _MIN_PROMPT_TOKENS
                if not (can_shrink and _is_context_overflow(error)):
                    raise
                self._max_prompt_tokens = max_tokens * 2 // 3 if dropped_messages else message_tokens * 2 // 3

    async def _get_prompt_limit(self, message_tokens: int, request_options: dict[str, Any]) -> int:
        """Return how many tokens of messages fit the context together with the tools and the output."""
        max_tokens = self._max_prompt_tokens or sys.maxsize
        tool_tokens = estimate_tokens(request_options.get("tools"))
        if self._context_length or tool_tokens + message_tokens > _MIN_CONTEXT_LENGTH:
            context_length = await self.get_context_length()
            if context_length:
                limit = request_options.get("max_completion_tokens") or request_options.get("max_tokens")
                output_tokens = min(limit or context_length // 8, context_length // 2)
                max_tokens = min(max_tokens, context_length - tool_tokens - output_tokens)
        return max(max_tokens, _MIN_PROMPT_TOKENS)

    async def _generate_text(self, request_options: dict[str, Any], prompt: str, max_tokens: int) -> str:
        options = {name: value for name, value in request_options.items() if name not in _ANSWER_OPTIONS}
        options["max_completion_tokens"] = max_tokens
        response = await self._create_completion([{"role": "user", "content": prompt}], options)
        return response.choices[0].message.content or ""

    async def _create_completion(self, messages: list[Message], request_options: dict[str, Any]) -> Any:
        """Send one request. If the default model name is unknown, retry with the server's only model."""
        parameters = {**request_options, "model": self._model_name}
        create_completion = partial(self._client.chat.completions.create, messages=messages, **parameters)
        try:
            return await self._runtime.call_function(create_completion)
        except openai.NotFoundError as error:
            if self._model_name != _DEFAULT_MODEL_NAME:
                raise
            model_name = await self._find_single_model_name()
            if not model_name:
                error.add_note("If this server has several models, pass model=... to the run.")
                raise
            self._model_name = model_name
        return await self._create_completion(messages, request_options)

    async def _find_single_model_name(self) -> str | None:
        """Return the name of the server's model if it has exactly one. vLLM and Ollama require the name."""
        with suppress(openai.APIError):
            models = await self._runtime.call_function(self._client.models.list)
            model_names = [model.id for model in models.data]
            if len(model_names) == 1 and model_names[0] != _DEFAULT_MODEL_NAME:
                return str(model_names[0])
        return None

    async def _iter_chunks(self, stream: Any) -> AsyncGenerator[Any, None]:
        """Yield the chunks of a sync or async stream, then close it."""
        read_chunk = partial(anext if hasattr(stream, "__anext__") else next, stream, None)
        try:
            while (chunk := await self._runtime.call_function(read_chunk)) is not None:
                yield chunk
        finally:
            await self._runtime.call_function(stream.close)


def _is_context_overflow(error: openai.BadRequestError) -> bool:
    return any(marker in str(error.body) for marker in _CONTEXT_OVERFLOW_MARKERS)


def _merge_text_delta(delta: Any, message: Message) -> None:
    for field_name in ("content", "refusal", "reasoning_content"):
        if text := getattr(delta, field_name, None):
            message[field_name] = message.get(field_name, "") + text


def _merge_call_delta(call_delta: Any, tool_calls: list[dict[str, Any]]) -> None:
    """Merge `call_delta` into the call that it continues, or append a new call to `tool_calls`."""
    tool_call = next((call for call in reversed(tool_calls) if call["index"] == call_delta.index), None)
    if tool_call is None or _starts_new_call(call_delta, tool_call):
        tool_call = {"index": call_delta.index, "function": {"name": "", "arguments": ""}}
        tool_calls.append(tool_call)
    tool_call["id"] = call_delta.id or tool_call.get("id")
    if call_delta.function:
        function = tool_call["function"]
        function["name"] = call_delta.function.name or function["name"]
        function["arguments"] += call_delta.function.arguments or ""


def _starts_new_call(call_delta: Any, previous_call: dict[str, Any]) -> bool:
    """Detect a new call by its name and id, because some servers give every call the same index."""
    if not (call_delta.id and call_delta.function and call_delta.function.name):
        return False
    return previous_call["id"] not in (None, call_delta.id)


def _build_reply(raw_message: Message, finish_reason: str | None, surecall_field: object) -> AssistantReply:
    """Normalize the server's message, so that it is valid in the history of the next request."""
    if finish_reason == "length":
        # A call truncated directly after its name would be parsed as a call with no arguments.
        tool_calls = raw_message.get("tool_calls") or ()
        calls_with_arguments = [call for call in tool_calls if call.get("function", {}).get("arguments")]
        raw_message = {**raw_message, "tool_calls": calls_with_arguments}

    message: Message = {"role": "assistant", "content": None}
    message |= {name: value for name, value in raw_message.items() if value}
    call_ids: set[str] = set()
    for tool_call in message.get("tool_calls", ()):
        # Some servers omit or repeat call ids.
        if not tool_call.get("id") or tool_call["id"] in call_ids:
            tool_call["id"] = f"call_{uuid.uuid4().hex[:24]}"
        call_ids.add(tool_call["id"])
        tool_call["type"] = "function"
        tool_call.pop("index", None)
    if not call_ids:
        message["content"] = message["content"] or ""
    return AssistantReply(message, finish_reason, parse_confidence_report(surecall_field))
