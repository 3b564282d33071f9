"""Serializes confirmed calls across all runs, threads and event loops of one toolbox."""

import threading
import time
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from .runtime import Runtime

_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class _AbandonedCall:
    """A call that timed out or was cancelled, but whose thread cannot be stopped."""

    future: Future[Any]
    conflict_keys: frozenset[Hashable]
    grace_deadline: float


class SerialQueue:
    """A FIFO lock for sync and async runs: each entry waits for the future of the previous entry."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tail: Future[None] = Future()
        self._tail.set_result(None)
        self._abandoned_calls: list[_AbandonedCall] = []  # accessed only by the holder of the slot

    @asynccontextmanager
    async def acquire_slot(self, conflict_keys: frozenset[Hashable], runtime: Runtime) -> AsyncIterator[bool]:
        """Wait for all earlier entries, then yield whether the call can be executed.

        Yields False while an abandoned call that shares one of `conflict_keys` is still running. Other
        abandoned calls are awaited only for `_GRACE_SECONDS`, so that a hung call cannot block all users.
        """
        released: Future[None] = Future()
        with self._lock:
            previous = self._tail
            self._tail = released
        try:
            await runtime.wait_for(previous)
            for call in self._abandoned_calls:
                remaining_seconds = call.grace_deadline - time.monotonic()
                if remaining_seconds > 0:
                    await runtime.wait_for(call.future, remaining_seconds)
            self._abandoned_calls = [call for call in self._abandoned_calls if not call.future.done()]
            yield not any(call.conflict_keys & conflict_keys for call in self._abandoned_calls)
        finally:
            # An entry that is cancelled while waiting must not release its successor early.
            previous.add_done_callback(lambda _: released.set_result(None))

    def add_abandoned_call(self, future: Future[Any], conflict_keys: frozenset[Hashable]) -> None:
        grace_deadline = time.monotonic() + _GRACE_SECONDS
        self._abandoned_calls.append(_AbandonedCall(future, conflict_keys, grace_deadline))
