"""Runs tools on the calling thread if they are injected with a thread-bound SQLite connection.

By default (`check_same_thread=True`), a connection works only on the thread that opened it.
"""

import inspect
import sqlite3
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from .threads import run_in_thread
from .tools import Tool, get_wrapper_chain

_T = TypeVar("_T")


def find_thread_bound_connections(tool: Tool, injected_values: Iterable[Any]) -> list[sqlite3.Connection]:
    """Return the injected connections that fail on a worker thread. An async tool has none."""
    connections = [value for value in injected_values if isinstance(value, sqlite3.Connection)]
    if connections and any(map(inspect.iscoroutinefunction, get_wrapper_chain(tool.function))):
        return []
    # sqlite3 does not expose `check_same_thread`, so try to open a cursor on another thread.
    return [connection for connection in connections if run_in_thread(connection.cursor).exception()]


def run_on_current_thread(
    function: Callable[[], _T], connections: Sequence[sqlite3.Connection], timeout: float | None
) -> _T | BaseException:
    """Return the result or the exception of `function`. `timeout` can interrupt only a running query."""
    timed_out = threading.Event()

    def interrupt_queries() -> None:
        timed_out.set()
        for connection in connections:
            connection.interrupt()

    timer = threading.Timer(min(timeout or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX), interrupt_queries)
    timer.start()
    try:
        return function()
    except (Exception, SystemExit) as error:
        return TimeoutError() if timed_out.is_set() else error
    finally:
        timer.cancel()
