"""Request, response and error body types shared by the in-process transport, the server and batch."""

import json
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from threading import Event
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..errors import InvalidRequest, SurecallError
from ..generation.events import GenerationEvent, Usage
from .responses_store import ResponseStore

if TYPE_CHECKING:
    from ..generation.model import Model

JsonObject = dict[str, Any]
# Returns the model for a request's `model` field, or raises NotFound.
ModelResolver = Callable[[str | None], "Model"]
FinishCallback = Callable[[Usage | None, SurecallError | None], None]
BodyT = TypeVar("BodyT", bound=BaseModel)

SSE_DONE = b"data: [DONE]\n\n"
SSE_KEEP_ALIVE = b": keep-alive\n\n"

_logger = logging.getLogger("surecall")


@dataclass(frozen=True)
class Request:
    """An HTTP request, independent of the transport that delivered it.

    `on_finish(usage, error)` reports the outcome, so that no caller has to parse the response body. It
    receives `(usage, None)` on success and `(None, error)` on failure; `usage` is None for an endpoint
    that generates nothing. It is called before `handle_request` returns or, for a stream, before the
    final chunks. A stream that is closed early does not call it.
    """

    method: str
    path: str  # such as /v1/chat/completions
    body: bytes = b""
    cancel: Event = field(default_factory=Event)  # set when the client disconnects or times out
    on_finish: FinishCallback = lambda usage, error: None
    caller: str = ""  # an opaque id of the API key that authenticated the request; empty without a key
    response_store: ResponseStore = field(default_factory=lambda: ResponseStore(max_bytes=0))


@dataclass(frozen=True)
class Response:
    """A JSON body, or a lazy generator of server-sent events, which the caller must exhaust or close."""

    status: int
    body: bytes | Generator[bytes, None, None]
    usage: Usage | None = None  # of a non-streaming generation

    @property
    def content_type(self) -> str:
        return "application/json" if isinstance(self.body, bytes) else "text/event-stream; charset=utf-8"


def parse_body(body_type: type[BodyT], body: bytes) -> BodyT:
    """Parse the JSON `body` as `body_type`, or raise InvalidRequest with the path of the invalid field."""
    try:
        return body_type.model_validate_json(body)
    except ValidationError as error:
        # Every branch of a union reports an error. The deepest one is from the branch the client intended.
        deepest_error = max(error.errors(include_input=False), key=lambda details: len(details["loc"]))
        # Drop the union branch names that pydantic puts in the path, such as `str` and `list[ContentPart]`.
        segments = [str(segment) for segment in deepest_error["loc"]]
        field_path = ".".join(segment for segment in segments if "[" not in segment and segment != "str")
        if deepest_error["type"] == "extra_forbidden":
            reason = "surecall does not support this field"
        else:
            reason = deepest_error["msg"].removeprefix("Value error, ")
        raise InvalidRequest(
            f"Invalid {field_path or 'request body'}: {reason}.", param=field_path or None
        ) from None


def encode_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def encode_sse_event(data: Any, event_name: str | None = None) -> bytes:
    event_line = b"event: %s\n" % event_name.encode() if event_name else b""
    # ASCII only: some clients assume Latin-1, decode each network chunk alone, or split lines at U+2028.
    return event_line + b"data: %s\n\n" % json.dumps(data, separators=(",", ":")).encode()


def report_stream_usage(events: Iterable[GenerationEvent], request: Request) -> Iterator[GenerationEvent]:
    """Yield `events` unchanged, and pass the final `Usage` to `request.on_finish` before yielding it."""
    for event in events:
        if isinstance(event, Usage):
            request.on_finish(event, None)
        yield event


def report_error(exception: Exception, request: Request) -> SurecallError:
    """Convert `exception` to an error that the client may see, pass it to `request.on_finish`, return it."""
    error = to_surecall_error(exception)
    request.on_finish(None, error)
    return error


def to_surecall_error(exception: Exception) -> SurecallError:
    """Return a SurecallError unchanged. Log any other exception, and return an error without its text."""
    if isinstance(exception, SurecallError):
        return exception
    _logger.error("Unexpected failure", exc_info=exception)
    return SurecallError(
        f"surecall failed unexpectedly with {type(exception).__name__}; the log has the details."
    )


def format_openai_error(error: SurecallError) -> JsonObject:
    if error.status >= 500:
        error_type = "server_error"
    elif error.status == 429:
        error_type = "rate_limit_error"
    else:
        error_type = "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": error_type,
            "param": error.param,
            "code": error.code,
            **error.details,
        }
    }
