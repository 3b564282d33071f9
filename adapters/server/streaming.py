"""Runs a blocking handler on a worker thread, and writes its response to the ASGI connection."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from threading import Event

from starlette.types import Message, Receive, Send

from ..protocols.http import Response
from .limits import CLIENT_TIMEOUT_SECONDS


async def run_handler(
    handler: Callable[[], Response], cancel_event: Event, executor: Executor, receive: Receive, send: Send
) -> None:
    """Run `handler` on `executor` and send its response, streaming chunks as they are produced.

    Sets `cancel_event` if the client disconnects, or reads nothing for `CLIENT_TIMEOUT_SECONDS`. Even
    then it waits for the worker thread, so that the thread counts as in flight until it is free.
    """

    async def send_or_cancel(message: Message) -> None:
        if cancel_event.is_set():
            return
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                await send(message)
        except (TimeoutError, OSError):
            cancel_event.set()

    buffer = _ChunkBuffer()
    worker = asyncio.get_running_loop().run_in_executor(executor, buffer.fill_from, handler, cancel_event)
    worker.add_done_callback(lambda _: buffer.updated.set())
    disconnect_listener = asyncio.create_task(_cancel_on_disconnect(receive, cancel_event))
    try:
        headers_sent = False
        while not worker.done():
            await buffer.updated.wait()
            chunks = buffer.drain_chunks()
            if buffer.streaming_response and not headers_sent:
                headers_sent = True
                await send_or_cancel(build_start_message(buffer.streaming_response))
            if chunks:
                await send_or_cancel(build_body_message(chunks, more_body=True))
        # End the response only after the worker is done, so that the client's next request is not
        # rejected because this one still counts towards `max_requests`.
        disconnect_listener.cancel()
        response = await worker
        if not headers_sent:
            await send_or_cancel(build_start_message(response))
        remaining_body = buffer.drain_chunks() if buffer.streaming_response else response.body
        await send_or_cancel(build_body_message(remaining_body, more_body=False))
    except BaseException:
        cancel_event.set()
        raise
    finally:
        disconnect_listener.cancel()


class _ChunkBuffer:
    """Passes stream chunks from the worker thread to the event loop, which sends all pending ones at once.

    The buffer is unbounded, so that a slow client never blocks the engine. `max_tokens` limits its size.
    """

    def __init__(self) -> None:
        self.updated = asyncio.Event()
        self.streaming_response: Response | None = None
        self._loop = asyncio.get_running_loop()
        self._chunks: deque[bytes] = deque()
        self._notification_pending = False

    def fill_from(self, handler: Callable[[], Response], cancel_event: Event) -> Response:
        """Call `handler` and, if its response streams, buffer every chunk. Runs on the worker thread."""
        response = handler()
        if isinstance(response.body, bytes):
            return response
        self.streaming_response = response
        self._notify_loop()
        with closing(response.body) as chunks:
            for chunk in chunks:
                if cancel_event.is_set():
                    break
                self._chunks.append(chunk)
                self._notify_loop()
        return response

    def drain_chunks(self) -> bytes:
        """Remove and concatenate the buffered chunks. Runs on the event loop."""
        self.updated.clear()
        # Reset before reading, so that a chunk appended during the read triggers a new notification.
        self._notification_pending = False
        return b"".join(self._chunks.popleft() for _ in range(len(self._chunks)))

    def _notify_loop(self) -> None:
        if not self._notification_pending:
            self._notification_pending = True
            self._loop.call_soon_threadsafe(self.updated.set)


def build_start_message(response: Response) -> Message:
    headers = [(b"content-type", response.content_type.encode())]
    if isinstance(response.body, bytes):
        headers.append((b"content-length", b"%d" % len(response.body)))
    else:
        headers += [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
    if response.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    if response.status == 429:
        headers.append((b"retry-after", b"1"))
    return {"type": "http.response.start", "status": response.status, "headers": headers}


def build_body_message(body: object, *, more_body: bool) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more_body}


async def _cancel_on_disconnect(receive: Receive, cancel_event: Event) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            cancel_event.set()
            return
