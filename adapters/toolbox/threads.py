"""A pool of daemon threads for tools.

`ThreadPoolExecutor` joins its threads at exit, so a hung tool would keep the process alive.
"""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")
_TaskQueue = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]

_MAX_IDLE_WORKERS = 32
# The task queue of each idle worker. Reusing a thread is much cheaper than starting one.
_idle_workers: list[_TaskQueue] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_workers.clear)


def run_in_thread(function: Callable[[], _T]) -> Future[_T]:
    """Run `function` with the current context variables on an idle worker, or on a new one."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()
    try:
        task_queue = _idle_workers.pop()
    except IndexError:
        task_queue = SimpleQueue()
        threading.Thread(target=_run_worker, args=[task_queue], name="surecall-tool", daemon=True).start()
    task_queue.put((partial(contextvars.copy_context().run, function), future))
    return future


def _run_worker(task_queue: _TaskQueue) -> None:
    while True:
        _run_task(*task_queue.get())
        if len(_idle_workers) >= _MAX_IDLE_WORKERS:
            return
        _idle_workers.append(task_queue)


def _run_task(function: Callable[[], _T], future: Future[_T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


class _DaemonExecutor(ThreadPoolExecutor):
    """Makes `asyncio.to_thread` inside an async tool use daemon threads."""

    def submit(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        return run_in_thread(partial(function, *args, **kwargs))


def start_background_loop() -> asyncio.AbstractEventLoop:
    """Start an event loop on a new daemon thread."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())
    threading.Thread(target=loop.run_forever, name="surecall-loop", daemon=True).start()
    return loop
