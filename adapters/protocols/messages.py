"""Handler for Anthropic's Messages: converts generation events to a message or to stream events."""

import secrets
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing

from ..errors import SurecallError
from ..generation.events import (
    ChoiceFinished,
    CompletedChoice,
    ContentDelta,
    GenerationEvent,
    KeepAlive,
    ReasoningDelta,
    ToolCalls,
    Usage,
    collect_events,
)
from ..generation.pipeline import start_generation
from ..generation.preprocessing import prepare_request
from ..messages import ToolCall
from .confidence import format_confidence
from .conversion import Conversion, format_surecall_field
from .http import (
    JsonObject,
    ModelResolver,
    Request,
    Response,
    encode_json,
    encode_sse_event,
    parse_body,
    report_error,
    report_stream_usage,
)
from .messages_request import MessagesRequest

PATH = "/v1/messages"
# Clients send a thinking block back only if it has a signature. The signature is never verified.
_THINKING_SIGNATURE = "unsigned"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def create_message(request: Request, resolve_model: ModelResolver) -> Response:
    body = parse_body(MessagesRequest, request.body)
    model = resolve_model(body.model)
    conversion = Conversion(model.prompts)
    generation_request = body.to_generation_request(request.body, conversion, request.caller)
    events = start_generation(generation_request, model, request.cancel)
    envelope: JsonObject = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": model.name,
    }
    if body.stream:
        return Response(200, _stream_message(events, envelope, body.include_thinking, conversion, request))
    (choice,), usage = collect_events(events)
    message = envelope | _format_stop_fields(choice.finished) | _format_usage(usage, conversion)
    message["surecall"] |= format_confidence([choice.finished], conversion.tool_set)
    content = _encode_content_blocks(choice, body.include_thinking)
    return Response(200, _encode_with_raw_field(message, b"content", content), usage)


def count_tokens(request: Request, resolve_model: ModelResolver) -> Response:
    body = parse_body(MessagesRequest, request.body)
    model = resolve_model(body.model)
    prepared_request = prepare_request(
        body.to_generation_request(request.body, Conversion(model.prompts), request.caller), model
    )
    prompt = model.renderer.render(prepared_request.prompt_input)
    return Response(200, encode_json({"input_tokens": len(prompt.token_ids)}))


def format_anthropic_error(error: SurecallError) -> JsonObject:
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    error_type = _ERROR_TYPES_BY_STATUS.get(error.status, default_type)
    details = {"error_code": error.code, **error.details}
    message = error.message
    if error.code == "context_length_exceeded":
        # Clients compact their history when an error has this exact wording, and parse its token counts.
        message = "prompt is too long: {prompt_tokens} tokens > {context_length} maximum".format(**details)
    return {"type": "error", "error": {"type": error_type, "message": message, "details": details}}


def _encode_content_blocks(choice: CompletedChoice, include_thinking: bool) -> bytes:
    blocks = []
    if choice.reasoning and include_thinking:
        thinking = {"type": "thinking", "thinking": choice.reasoning, "signature": _THINKING_SIGNATURE}
        blocks.append(encode_json(thinking))
    if choice.text:
        blocks.append(encode_json({"type": "text", "text": choice.text}))
    for call in choice.calls:
        blocks.append(_encode_with_raw_field(_format_tool_use(call), b"input", call.arguments.encode()))
    return b"[%s]" % b",".join(blocks)


def _stream_message(
    events: Generator[GenerationEvent, None, None],
    envelope: JsonObject,
    include_thinking: bool,
    conversion: Conversion,
    request: Request,
) -> Generator[bytes, None, None]:
    empty_message: JsonObject = envelope | {
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _format_usage(Usage(), conversion)["usage"],
    }
    with closing(events):
        try:
            yield encode_sse_event({"type": "message_start", "message": empty_message}, "message_start")
            reported_events = report_stream_usage(events, request)
            for stream_event in _convert_events(reported_events, include_thinking, conversion):
                yield encode_sse_event(stream_event, stream_event["type"])
        except Exception as exception:
            yield encode_sse_event(format_anthropic_error(report_error(exception, request)), "error")


def _convert_events(
    events: Iterable[GenerationEvent], include_thinking: bool, conversion: Conversion
) -> Iterator[JsonObject]:
    """Yield the stream events that follow `message_start`."""
    blocks = _ContentBlockTracker()
    stop_fields: JsonObject = {}
    confidence_entries: JsonObject = {}
    for event in events:
        match event:
            case ReasoningDelta() if include_thinking:
                yield from blocks.open_block({"type": "thinking", "thinking": "", "signature": ""})
                yield blocks.build_delta(type="thinking_delta", thinking=event.text)
            case KeepAlive() | ReasoningDelta():
                yield {"type": "ping"}
            case ContentDelta():
                yield from blocks.open_block({"type": "text", "text": ""})
                yield blocks.build_delta(type="text_delta", text=event.text)
            case ToolCalls():
                for call in event.calls:
                    yield from blocks.open_block(_format_tool_use(call) | {"input": {}})
                    yield blocks.build_delta(type="input_json_delta", partial_json=call.arguments)
            case ChoiceFinished():
                yield from blocks.close_block()
                stop_fields = _format_stop_fields(event)
                confidence_entries = format_confidence([event], conversion.tool_set)
            case Usage():
                usage_fields = _format_usage(event, conversion)
                usage_fields["surecall"] |= confidence_entries
                yield {"type": "message_delta", "delta": stop_fields} | usage_fields
                yield {"type": "message_stop"}


class _ContentBlockTracker:
    """Tracks the open content block of a stream, and builds its start, delta and stop events."""

    def __init__(self) -> None:
        self._block_index = -1
        self._current_block: JsonObject | None = None

    def open_block(self, block: JsonObject) -> Iterator[JsonObject]:
        """Close the current block and start `block`, unless an equal block is already open."""
        if block == self._current_block:
            return
        yield from self.close_block()
        self._current_block = block
        self._block_index += 1
        yield {"type": "content_block_start", "index": self._block_index, "content_block": block}

    def close_block(self) -> Iterator[JsonObject]:
        if self._current_block is None:
            return
        if self._current_block["type"] == "thinking":
            yield self.build_delta(type="signature_delta", signature=_THINKING_SIGNATURE)
        yield {"type": "content_block_stop", "index": self._block_index}
        self._current_block = None

    def build_delta(self, **delta: str) -> JsonObject:
        return {"type": "content_block_delta", "index": self._block_index, "delta": delta}


def _format_tool_use(call: ToolCall) -> JsonObject:
    return {"type": "tool_use", "id": call.id, "name": call.name}


def _encode_with_raw_field(fields: JsonObject, key: bytes, raw_json: bytes) -> bytes:
    """Encode `fields`, and append `key` with `raw_json` verbatim, so that its numbers keep their digits."""
    return b'%s,"%s":%s}' % (encode_json(fields).removesuffix(b"}"), key, raw_json)


def _format_stop_fields(finished: ChoiceFinished) -> JsonObject:
    stop_reason = "stop_sequence" if finished.stop_string else _STOP_REASONS[finished.reason]
    return {"stop_reason": stop_reason, "stop_sequence": finished.stop_string}


def _format_usage(usage: Usage, conversion: Conversion) -> JsonObject:
    return {
        "usage": {
            # Unlike OpenAI's protocols, Messages excludes cached tokens from the input count.
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        },
        **format_surecall_field(usage, conversion),
    }
