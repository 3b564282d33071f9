"""Sync and async implementations of waiting, so that the agent loop is written once, as coroutines.

`SyncRuntime` blocks instead of suspending, so its coroutines run to completion without an event loop.
"""

import asyncio
import inspect
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from .threads import run_in_thread, start_background_loop

_T = TypeVar("_T")
Job = Coroutine[Any, Any, None]

_LOOP_PROBE_TIMEOUT_SECONDS = 0.2


class Runtime(ABC):
    """The blocking and concurrency primitives of a run."""

    @abstractmethod
    def get_event_loop(self) -> asyncio.AbstractEventLoop:
        """Return the event loop that runs async tools."""

    @abstractmethod
    async def wait_for(self, future: Future[Any], timeout: float | None = None) -> bool:
        """Wait for `future`, and return whether it completed within `timeout` seconds."""

    @abstractmethod
    async def run_concurrently(self, jobs: Sequence[Job]) -> None:
        """Run all `jobs`. The last runs on the calling thread, where `KeyboardInterrupt` can reach it."""

    @abstractmethod
    async def call_function(self, function: Callable[[], Any]) -> Any:
        """Call a blocking or async function, and return its result."""

    async def sleep(self, seconds: float) -> None:
        await self.wait_for(Future(), seconds)  # this future never completes

    def cancel_tool(self, future: Future[Any]) -> None:
        """Cancel an async tool. A sync tool cannot be cancelled, and keeps running on its thread."""
        future.cancel()

    def start_tool(
        self, function: Callable[..., Any], kwargs: dict[str, Any], postprocess: Callable[[Any], Any]
    ) -> Future[Any]:
        """Start a tool, and return a future of `postprocess(return value)`.

        `postprocess` runs on the tool's thread or event loop, because consuming a lazy value can hang too.
        """
        loop = self.get_event_loop()

        async def run_async_tool(create_awaitable: Callable[[], Awaitable[Any]]) -> Any:
            try:
                return postprocess(await create_awaitable())
            except SystemExit as error:  # it would stop the event loop
                raise RuntimeError(f"the tool called exit({error.code!r})") from error

        def run_sync_tool() -> Any:
            value = function(**kwargs)
            if inspect.isasyncgen(value):
                value = _collect_items(value)
            if inspect.isawaitable(value):
                return asyncio.run_coroutine_threadsafe(run_async_tool(lambda: value), loop).result()
            return postprocess(value)

        if inspect.iscoroutinefunction(function):
            return asyncio.run_coroutine_threadsafe(run_async_tool(partial(function, **kwargs)), loop)
        return run_in_thread(run_sync_tool)


class SyncRuntime(Runtime):
    """The runtime of `run` and `stream`, which blocks the calling thread."""

    # All async tools share one event loop, because their connection pools outlive a call.
    _loop: asyncio.AbstractEventLoop | None = None
    _loop_is_responsive = threading.Event()
    _lock = threading.Lock()

    def get_event_loop(self) -> asyncio.AbstractEventLoop:
        """Return the shared background loop, replacing it if a cancelled tool still blocks it."""
        with self._lock:
            if SyncRuntime._loop is None or not self._loop_is_responsive.wait(_LOOP_PROBE_TIMEOUT_SECONDS):
                SyncRuntime._loop = start_background_loop()
                SyncRuntime._loop_is_responsive = threading.Event()
                SyncRuntime._loop_is_responsive.set()
            return SyncRuntime._loop

    def cancel_tool(self, future: Future[Any]) -> None:
        future.cancel()
        with self._lock:
            if SyncRuntime._loop:
                # Probe the loop: if an async tool is blocking it, the event stays cleared.
                SyncRuntime._loop_is_responsive.clear()
                SyncRuntime._loop.call_soon_threadsafe(SyncRuntime._loop_is_responsive.set)

    async def wait_for(self, future: Future[Any], timeout: float | None = None) -> bool:
        completed = threading.Event()
        future.add_done_callback(lambda _: completed.set())
        if timeout is not None:
            timeout = min(timeout, threading.TIMEOUT_MAX)
        return completed.wait(timeout)

    async def run_concurrently(self, jobs: Sequence[Job]) -> None:
        if not jobs:
            return
        futures = [run_in_thread(partial(run_sync, job)) for job in jobs[:-1]]
        await jobs[-1]
        for future in futures:
            future.result()

    async def call_function(self, function: Callable[[], Any]) -> Any:
        value = function()
        if inspect.isawaitable(value):
            return asyncio.run_coroutine_threadsafe(_await_value(value), self.get_event_loop()).result()
        return value


if hasattr(os, "register_at_fork"):  # a forked worker inherits the loop, but not its thread
    os.register_at_fork(after_in_child=lambda: setattr(SyncRuntime, "_loop", None))


class AsyncRuntime(Runtime):
    """The runtime of `arun` and `astream`, which uses the running event loop."""

    def get_event_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def wait_for(self, future: Future[Any], timeout: float | None = None) -> bool:
        completed = asyncio.Event()
        loop = self.get_event_loop()

        def notify_loop(_: object) -> None:
            with suppress(RuntimeError):  # a timed-out tool can finish after the loop has closed
                loop.call_soon_threadsafe(completed.set)

        future.add_done_callback(notify_loop)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await completed.wait()
        return future.done()

    async def run_concurrently(self, jobs: Sequence[Job]) -> None:
        await asyncio.gather(*jobs)

    async def call_function(self, function: Callable[[], Any]) -> Any:
        target = inspect.unwrap(function.func if isinstance(function, partial) else function)
        if target is anext or inspect.iscoroutinefunction(target):
            return await function()
        future = run_in_thread(function)
        await self.wait_for(future)
        value = future.result()
        return await value if inspect.isawaitable(value) else value


async def _await_value(awaitable: Awaitable[_T]) -> _T:
    """Wrap any awaitable in a coroutine, which `run_coroutine_threadsafe` requires."""
    return await awaitable


async def _collect_items(generator: AsyncGenerator[_T, Any]) -> list[_T]:
    return [item async for item in generator]


def run_sync(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine that never suspends, without an event loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: _T = stop.value
        return value
    raise RuntimeError("A coroutine suspended under SyncRuntime, which has no event loop to resume it.")


def iterate_sync(generator: AsyncGenerator[_T, None]) -> Generator[_T, None, None]:
    """Iterate an async generator that never suspends, without an event loop."""
    try:
        while True:
            yield run_sync(generator.asend(None))
    except StopAsyncIteration:
        return
    finally:
        run_sync(generator.aclose())
