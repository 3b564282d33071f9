"""Executes input lines concurrently, retrying while the engine is busy or down."""

import time
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Event
from typing import Any

from ..errors import Busy, EngineDown, InvalidRequest, SurecallError
from ..generation.events import Usage
from ..protocols.http import ModelResolver, Request
from ..protocols.routes import handle_request
from .input_file import InputLine

_RETRYABLE_ERROR_CODES = (Busy.code, EngineDown.code)
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0


@dataclass(frozen=True)
class RowError:
    """The `error` object of an output row. The field names are stored keys."""

    code: str
    message: str
    line: int


@dataclass(frozen=True)
class LineResult:
    line: InputLine
    status: int
    body: bytes | None  # the response body; None for an invalid line, which is never sent
    error: RowError | None = None
    usage: Usage = field(default_factory=Usage)


def is_truncated(response_body: dict[str, Any]) -> bool:
    """Return whether a successful response of any protocol stopped at the token limit."""
    if "choices" in response_body:
        return any(choice.get("finish_reason") == "length" for choice in response_body["choices"])
    return response_body.get("status") == "incomplete" or response_body.get("stop_reason") == "max_tokens"


def execute_lines(
    lines: Iterable[InputLine], resolve_model: ModelResolver, concurrency: int, retry_timeout: float
) -> Generator[LineResult, None, None]:
    """Yield the results in order of completion. Closing the generator cancels the running requests."""
    cancel_event = Event()
    completed_futures: SimpleQueue[Future[LineResult]] = SimpleQueue()
    running_count = 0
    with ThreadPoolExecutor(concurrency, "surecall-batch") as pool:
        try:
            for line in lines:
                if running_count == concurrency:
                    yield completed_futures.get().result()
                    running_count -= 1
                future = pool.submit(_execute_line, line, resolve_model, cancel_event, retry_timeout)
                future.add_done_callback(completed_futures.put)
                running_count += 1
            for _ in range(running_count):
                yield completed_futures.get().result()
        finally:
            cancel_event.set()


def _execute_line(
    line: InputLine, resolve_model: ModelResolver, cancel_event: Event, retry_timeout: float
) -> LineResult:
    if line.error:
        error = RowError("invalid_line", f"Line {line.number} {line.error}.", line.number)
        return LineResult(line, InvalidRequest.status, None, error)
    result = _send_request(line, resolve_model, cancel_event)
    deadline = time.monotonic() + retry_timeout
    backoff_seconds = _INITIAL_BACKOFF_SECONDS
    while result.error and result.error.code in _RETRYABLE_ERROR_CODES:
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds <= 0:
            break
        is_cancelled = cancel_event.wait(min(backoff_seconds, remaining_seconds))
        if is_cancelled:
            break
        result = _send_request(line, resolve_model, cancel_event)
        backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
    return result


def _send_request(line: InputLine, resolve_model: ModelResolver, cancel_event: Event) -> LineResult:
    request_usage = Usage()
    row_error: RowError | None = None

    def record_outcome(usage: Usage | None, error: SurecallError | None) -> None:
        nonlocal request_usage, row_error
        if usage is not None:
            request_usage = usage
        if error is not None:
            row_error = RowError(error.code, f"Line {line.number}: {error.message}", line.number)

    request = Request("POST", line.url, line.body, cancel_event, on_finish=record_outcome)
    response = handle_request(request, resolve_model)
    assert isinstance(response.body, bytes), "`stream` is removed from every input line"
    return LineResult(line, response.status, response.body, row_error, request_usage)
