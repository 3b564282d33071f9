"""Handlers for OpenAI's Responses: create, retrieve and delete a response."""

import time
from collections.abc import Generator
from contextlib import closing
from functools import partial
from itertools import count

from ..errors import InvalidRequest
from ..generation.events import (
    GenerationEvent,
    KeepAlive,
)
from ..generation.pipeline import start_generation
from .conversion import Conversion
from .http import (
    SSE_KEEP_ALIVE,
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
from .responses_builder import ResponseBuilder
from .responses_items import InputItem
from .responses_request import ITEM_LIST_ADAPTER, ResponsesRequest
from .responses_store import StoredResponse

PATH = "/v1/responses"
ITEM_PATH = f"{PATH}/{{id}}"
# An SSE comment does not reset a client's idle timeout, so an idle stream also sends `response.in_progress`.
# That event repeats every tool definition, so it is sent at most once per interval.
_PROGRESS_INTERVAL_SECONDS = 15


def create_response(request: Request, resolve_model: ModelResolver) -> Response:
    body = parse_body(ResponsesRequest, request.body)
    items = body.resolve_input(request.response_store, request.caller)
    model = resolve_model(body.model)
    conversion = Conversion(model.prompts)
    generation_request = body.to_generation_request(items, conversion, request.caller)
    try:
        events = start_generation(generation_request, model, request.cancel)
    except InvalidRequest as error:
        if error.code == "context_length_exceeded":  # clients compact their history on this wording
            error.message = f"Your input exceeds the context window of this model. {error.message}"
            error.param = "input"
        raise
    builder = ResponseBuilder(body, model.name, conversion, partial(_save_response, request, items))
    if body.stream:
        return Response(200, _stream_response(events, builder, request))
    for _ in builder.process_events(events):
        pass  # only the final `builder.response` is needed
    return Response(200, encode_json(builder.response), builder.usage)


def retrieve_response(request: Request, resolve_model: ModelResolver) -> Response:
    return Response(200, request.response_store.get_response(request.caller, _get_path_id(request)).body)


def delete_response(request: Request, resolve_model: ModelResolver) -> Response:
    response_id = _get_path_id(request)
    request.response_store.delete_response(request.caller, response_id)
    return Response(200, encode_json({"id": response_id, "object": "response", "deleted": True}))


def _get_path_id(request: Request) -> str:
    return request.path.removeprefix(PATH).strip("/")


def _save_response(request: Request, items: list[InputItem], response: JsonObject) -> bool:
    stored_response = StoredResponse(
        id=response["id"],
        body=encode_json(response),
        input_items=ITEM_LIST_ADAPTER.dump_json(items, exclude_unset=True),
        output_items={item["id"]: encode_json(item) for item in response["output"]},
    )
    return request.response_store.save_response(request.caller, stored_response)


def _stream_response(
    events: Generator[GenerationEvent, None, None], builder: ResponseBuilder, request: Request
) -> Generator[bytes, None, None]:
    sequence_numbers = count()

    def encode_event(event: JsonObject) -> bytes:
        return encode_sse_event(event | {"sequence_number": next(sequence_numbers)}, event["type"])

    last_event_time = time.monotonic()
    with closing(events):
        try:
            for stream_event in builder.process_events(report_stream_usage(events, request)):
                if isinstance(stream_event, KeepAlive):
                    if time.monotonic() - last_event_time < _PROGRESS_INTERVAL_SECONDS:
                        yield SSE_KEEP_ALIVE
                        continue
                    stream_event = builder.build_status_event("in_progress")
                last_event_time = time.monotonic()
                yield encode_event(stream_event)
        except Exception as exception:
            error = report_error(exception, request)
            error_fields = {"code": error.code, "message": error.message, "param": error.param}
            # The protocol specifies flat error fields, but the SDK raises only on a nested `error`.
            yield encode_event({"type": "error"} | error_fields | format_openai_error(error))
            builder.response |= {"status": "failed", "error": error_fields | {"code": "server_error"}}
            yield encode_event(builder.build_status_event("failed"))
