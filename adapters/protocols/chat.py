"""Handler for OpenAI's Chat Completions: converts generation events to a completion or to chunks."""

import secrets
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from ..errors import SurecallError
from ..generation.completion import start_constrained_answer
from ..generation.events import (
    ChoiceFinished,
    CompletedChoice,
    ContentDelta,
    GenerationEvent,
    KeepAlive,
    ReasoningDelta,
    TokenLogprob,
    ToolCalls,
    Usage,
    collect_events,
)
from ..generation.pipeline import start_generation
from ..generation.request import AttemptTrace
from ..messages import ToolCall
from .chat_request import ChatRequest
from .chat_tools import format_tool_call
from .confidence import format_confidence
from .conversion import Conversion, format_surecall_field
from .http import (
    SSE_DONE,
    JsonObject,
    ModelResolver,
    Request,
    Response,
    encode_json,
    encode_sse_event,
    format_openai_error,
    parse_body,
    report_error,
    report_stream_usage,
)

_MIN_LOGPROB = -9999.0  # OpenAI's substitute for -inf, which JSON cannot represent


def create_chat_completion(request: Request, resolve_model: ModelResolver) -> Response:
    body = parse_body(ChatRequest, request.body)
    model = resolve_model(body.model)
    conversion = Conversion(model.prompts)
    generation_request = body.to_generation_request(request.caller, conversion)
    attempts: list[AttemptTrace] = []
    if body.include_trace:
        generation_request = replace(generation_request, on_attempt=attempts.append)
    start_events = start_constrained_answer if generation_request.answer_grammar else start_generation
    events = start_events(generation_request, model, request.cancel)
    envelope = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.name}
    if body.stream:
        chunk_envelope = envelope | {"object": "chat.completion.chunk"}
        if omissions := conversion.format_omissions():  # the usage chunk is optional, so it cannot hold them
            chunk_envelope["surecall"] = omissions
        return Response(200, _stream_chunks(events, body, conversion, chunk_envelope, request))
    try:
        choices, usage = collect_events(events)
    except SurecallError as error:
        error.details |= _format_attempts(attempts)
        raise
    completion: JsonObject = {
        **envelope,
        "object": "chat.completion",
        "choices": [_format_choice(choice, body, conversion) for choice in choices],
        **format_usage(usage, conversion),
    }
    completion["surecall"] |= _format_confidence([choice.finished for choice in choices], body, conversion)
    completion["surecall"] |= _format_attempts(attempts)
    return Response(200, encode_json(completion), usage)


def _format_attempts(attempts: list[AttemptTrace]) -> JsonObject:
    return {"attempts": [asdict(attempt) for attempt in attempts]} if attempts else {}


def _format_confidence(
    choices: Iterable[ChoiceFinished], body: ChatRequest, conversion: Conversion
) -> JsonObject:
    return format_confidence(choices, conversion.tool_set, include_ids=not body.uses_legacy_functions)


def _format_choice(choice: CompletedChoice, body: ChatRequest, conversion: Conversion) -> JsonObject:
    content = None if choice.calls and not choice.text else choice.text
    message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
    if choice.reasoning and body.include_reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.calls:
        message |= _format_tool_calls(choice.calls, body, conversion)
    return {
        "index": choice.finished.choice_index,
        "message": message,
        "logprobs": format_logprobs(choice.logprobs) if body.logprobs else None,
        "finish_reason": _get_finish_reason(choice.finished, body),
    }


def _stream_chunks(
    events: Generator[GenerationEvent, None, None],
    body: ChatRequest,
    conversion: Conversion,
    envelope: JsonObject,
    request: Request,
) -> Generator[bytes, None, None]:
    def build_chunk(choice_index: int, delta: JsonObject, **choice_fields: Any) -> JsonObject:
        choice = {"index": choice_index, "delta": delta, "logprobs": None, "finish_reason": None}
        return envelope | {"choices": [choice | choice_fields]}

    def encode_chunk(choice_index: int, delta: JsonObject, **choice_fields: Any) -> bytes:
        return encode_sse_event(build_chunk(choice_index, delta, **choice_fields))

    def encode_finish_chunk(finished: ChoiceFinished) -> bytes:
        chunk = build_chunk(finished.choice_index, {}, finish_reason=_get_finish_reason(finished, body))
        if confidence_entries := _format_confidence([finished], body, conversion):
            chunk["surecall"] = conversion.format_omissions() | confidence_entries
        return encode_sse_event(chunk)

    choice_index = 0
    with closing(events):
        try:
            yield encode_chunk(choice_index, {"role": "assistant"})
            for event in report_stream_usage(events, request):
                if isinstance(event, Usage):
                    if body.stream_options and body.stream_options.include_usage:
                        yield encode_sse_event(envelope | {"choices": []} | format_usage(event, conversion))
                    continue
                if event.choice_index > choice_index:  # choices are generated in order
                    choice_index = event.choice_index
                    yield encode_chunk(choice_index, {"role": "assistant"})
                match event:
                    case ReasoningDelta() if body.include_reasoning:
                        yield encode_chunk(choice_index, {"reasoning_content": event.text})
                    case KeepAlive() | ReasoningDelta():
                        yield encode_chunk(choice_index, {})
                    case ContentDelta():
                        logprobs = format_logprobs(event.logprobs) if event.logprobs else None
                        yield encode_chunk(choice_index, {"content": event.text}, logprobs=logprobs)
                    case ToolCalls():
                        for call_index, call in enumerate(event.calls):
                            delta = _format_tool_calls([call], body, conversion, call_index)
                            yield encode_chunk(choice_index, delta)
                    case ChoiceFinished():
                        yield encode_finish_chunk(event)
        except Exception as exception:
            yield encode_sse_event(format_openai_error(report_error(exception, request)))
    yield SSE_DONE


def _format_tool_calls(
    calls: Iterable[ToolCall], body: ChatRequest, conversion: Conversion, call_index: int | None = None
) -> JsonObject:
    """Return the message field that holds `calls`. Only a streamed call has a `call_index`."""
    index_field = {} if call_index is None else {"index": call_index}
    tool_calls = [
        index_field | format_tool_call(call, conversion.tool_set.get_tool(call.name)) for call in calls
    ]
    if body.uses_legacy_functions:
        return {"function_call": tool_calls[0]["function"]}
    return {"tool_calls": tool_calls}


def _get_finish_reason(finished: ChoiceFinished, body: ChatRequest) -> str:
    if body.uses_legacy_functions and finished.reason == "tool_calls":
        return "function_call"
    return finished.reason


def format_logprobs(logprobs: Iterable[TokenLogprob]) -> JsonObject:
    content = []
    for sampled in logprobs:
        top_logprobs = [_format_token_logprob(token, logprob) for token, logprob in sampled.top]
        content.append(_format_token_logprob(sampled.token, sampled.logprob) | {"top_logprobs": top_logprobs})
    return {"content": content, "refusal": None}


def _format_token_logprob(token: bytes, logprob: float) -> JsonObject:
    return {
        "token": token.decode(errors="replace"),
        "bytes": list(token),
        "logprob": max(logprob, _MIN_LOGPROB),
    }


def format_usage(usage: Usage, conversion: Conversion | None = None) -> JsonObject:
    return {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        },
        **format_surecall_field(usage, conversion),
    }
