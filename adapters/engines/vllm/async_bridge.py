"""Runs an async engine on an event loop thread, and exposes its outputs to synchronous callers."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Coroutine, Generator
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any, TypeVar

from ..base import EngineOutput

T = TypeVar("T")
_OutputQueue = SimpleQueue[EngineOutput | Exception | None]  # None marks the end of the stream
_CANCEL_POLL_SECONDS = 0.25


class AsyncBridge:
    """An event loop on a daemon thread. The loop stops when this object is garbage-collected."""

    def __init__(self) -> None:
        self.active_request_count = 0
        self._loop = asyncio.new_event_loop()
        Thread(target=_run_event_loop, args=(self._loop,), name="surecall-engine", daemon=True).start()
        finalizer = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        finalizer.atexit = False

    def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on the event loop, and block until it returns."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def iterate_outputs(
        self, outputs: AsyncIterator[EngineOutput], cancel_event: Event
    ) -> Generator[EngineOutput, None, None]:
        """Yield the items of `outputs`. Setting `cancel_event` or closing this generator cancels its task.

        After the first item, which signals admission, each idle poll interval yields an empty output.
        """
        queue = _OutputQueue()
        task = asyncio.run_coroutine_threadsafe(self._enqueue_outputs(outputs, queue), self._loop)
        is_admitted = False
        try:
            while not cancel_event.is_set():
                try:
                    item = queue.get(timeout=_CANCEL_POLL_SECONDS)
                except Empty:
                    if is_admitted:
                        yield EngineOutput()
                    continue
                if item is None:
                    return
                if isinstance(item, Exception):
                    raise item
                is_admitted = True
                yield item
        finally:
            task.cancel()

    async def _enqueue_outputs(self, outputs: AsyncIterator[EngineOutput], queue: _OutputQueue) -> None:
        self.active_request_count += 1
        try:
            async for output in outputs:
                queue.put(output)
        except Exception as error:
            queue.put(error)
        else:
            queue.put(None)
        finally:
            self.active_request_count -= 1


def _run_event_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
