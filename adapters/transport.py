"""An httpx transport that passes the SDK's requests to the protocol handlers, without a socket."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

import httpx2

from .protocols import routes
from .protocols.http import Request, Response
from .protocols.responses_store import ResponseStore
from .registry import ModelRegistry

T = TypeVar("T")
# Each item is a function and the future for its result. None stops the worker thread.
_TaskQueue = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
# Shared within the process, so that a program may create one client per request.
_response_store = ResponseStore()


class InProcessTransport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Serves synchronous and asynchronous requests with the models of `model_registry`."""

    def __init__(self, model_registry: ModelRegistry) -> None:
        self.model_registry = model_registry

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        worker = _RequestWorker(request, request.read(), self.model_registry)
        with worker.close_on_error():
            response = worker.response_future.result(worker.timeout)
            return worker.build_httpx_response(response)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        worker = _RequestWorker(request, await request.aread(), self.model_registry)
        with worker.close_on_error():
            response = await asyncio.wait_for(asyncio.wrap_future(worker.response_future), worker.timeout)
            return worker.build_httpx_response(response)


class _RequestWorker(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Runs one request on its own thread, so that the calling thread can time out or be interrupted.

    For a streaming response, this object is also the body stream.
    """

    def __init__(self, httpx_request: httpx2.Request, body: bytes, model_registry: ModelRegistry) -> None:
        # httpx leaves it to the transport to enforce the timeout.
        self.timeout: float | None = httpx_request.extensions.get("timeout", {}).get("read")
        self._httpx_request = httpx_request
        self._task_queue = _TaskQueue()
        request = Request(httpx_request.method, httpx_request.url.path, body, response_store=_response_store)
        self.response_future = self._submit_task(
            lambda: routes.handle_request(request, model_registry.get_model)
        )
        # A finalizer also cancels a stream that is garbage-collected without being closed.
        self._finalizer = weakref.finalize(self, _cancel_request, request, self._task_queue)
        Thread(
            target=_run_tasks,
            args=(self._task_queue, self.response_future),
            name="surecall-request",
            daemon=True,
        ).start()

    def build_httpx_response(self, response: Response) -> httpx2.Response:
        # Disable the SDK's retries, which would only repeat the same generation.
        headers = {"content-type": response.content_type, "x-should-retry": "false"}
        if isinstance(response.body, bytes):
            self.close()
            return httpx2.Response(response.status, headers=headers, content=response.body)
        self._chunks = response.body
        return httpx2.Response(response.status, headers=headers, stream=self)

    @contextmanager
    def close_on_error(self) -> Iterator[None]:
        """Cancel the request on any exception, and convert `TimeoutError` to `httpx2.ReadTimeout`."""
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                message = f"The model did not respond within the timeout of {self.timeout} seconds."
                raise httpx2.ReadTimeout(message, request=self._httpx_request) from None
            raise

    def __iter__(self) -> Iterator[bytes]:
        with self.close_on_error():
            while chunk := self._request_next_chunk().result(self.timeout):
                yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self.close_on_error():
            while chunk := await asyncio.wait_for(
                asyncio.wrap_future(self._request_next_chunk()), self.timeout
            ):
                yield chunk

    def close(self) -> None:
        self._finalizer()

    async def aclose(self) -> None:
        self.close()

    def _request_next_chunk(self) -> Future[bytes]:
        """Return a future for the next chunk of the body. An empty chunk ends the stream."""
        if not self._finalizer.alive:
            raise httpx2.StreamClosed
        chunks = self._chunks  # the task must not reference `self`, or the finalizer would never run
        return self._submit_task(lambda: next(chunks, b""))

    def _submit_task(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        # A running future cannot be cancelled, so cancellation goes through the request's event only.
        future.set_running_or_notify_cancel()
        self._task_queue.put((future, task))
        return future


def _cancel_request(request: Request, task_queue: _TaskQueue) -> None:
    request.cancel.set()
    task_queue.put(None)


def _run_tasks(task_queue: _TaskQueue, response_future: Future[Response]) -> None:
    """Run tasks until None arrives, then close the response's body generator on this same thread."""
    for future, task in iter(task_queue.get, None):
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)
    body = response_future.result().body
    if not isinstance(body, bytes):
        body.close()
