"""Executes validated tool calls, concurrently or serially, with timeouts, retries and a result cache."""

import sqlite3
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, replace
from typing import Any

from cachetools import TLRUCache

from ..prompt_loader import PromptLoader
from .call_log import CallLog
from .exact_json import dump_json
from .pagination import serialize_result, unescape_non_ascii
from .redaction import iter_injected_secrets, redact_text
from .run_context import RunContext
from .runtime import Job, Runtime
from .serial_queue import SerialQueue
from .sqlite_affinity import find_thread_bound_connections, run_on_current_thread
from .tools import InvalidArgumentsError, Tool, ToolError, UnknownOutcomeError
from .types import Call, Outcome

_MAX_CACHE_CHARS = 64_000_000
_CACHE_ENTRY_OVERHEAD_CHARS = 2000
_MAX_ERROR_CHARS = 2000
_BASE_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0


@dataclass
class PendingCall:
    """The mutable state of one call, from parsing until its result is appended to the transcript."""

    call: Call
    identity: str = ""  # equal for calls with the same name and arguments, in any key order
    tool: Tool | None = None
    kwargs: dict[str, Any] | None = None  # the validated arguments
    validation_error: Exception | None = None
    approved: bool = False
    started: bool = False
    conflict_keys: frozenset[Hashable] = frozenset()  # confirmed calls that share a key never overlap
    thread_bound_connections: Sequence[sqlite3.Connection] = ()
    result_text: str | None = None  # the content for the model; set when the call finishes

    @property
    def is_finished(self) -> bool:
        return self.result_text is not None


@dataclass(frozen=True)
class _ToolOutput:
    value: Any
    text: str  # `value`, serialized for the model


@dataclass(frozen=True)
class _CacheEntry:
    output: _ToolOutput
    ttl_seconds: float
    injected_values: object  # kept alive, so that the object ids in the cache key are not reused

    @property
    def size(self) -> int:
        return min(len(self.output.text) + _CACHE_ENTRY_OVERHEAD_CHARS, _MAX_CACHE_CHARS)


class ToolExecutor:
    """Executes the calls of all runs of one toolbox, and records each outcome once."""

    def __init__(self, prompts: PromptLoader, call_log: CallLog, default_timeout: float | None) -> None:
        self._prompts = prompts
        self._call_log = call_log
        self._default_timeout = default_timeout
        self._lock = threading.Lock()
        self._cache: TLRUCache[Hashable, _CacheEntry] = TLRUCache(
            maxsize=_MAX_CACHE_CHARS,
            ttu=lambda _, entry, now: now + entry.ttl_seconds,
            getsizeof=lambda entry: entry.size,
        )
        self._serial_queue = SerialQueue()

    async def execute_calls(
        self, pending_calls: Sequence[PendingCall], context: RunContext, run_id: str, runtime: Runtime
    ) -> None:
        """Execute the unfinished calls of one round.

        Calls run concurrently, except those that require confirmation or use a thread-bound SQLite
        connection, which run in order.
        """
        jobs: list[Job] = []
        serial_calls: list[tuple[PendingCall, Tool]] = []
        for pending in pending_calls:
            tool = pending.tool
            if tool is None or pending.is_finished:
                continue
            injected_values = context.get_injected_values(tool).values()
            pending.thread_bound_connections = find_thread_bound_connections(tool, injected_values)
            if tool.rules.confirm or pending.thread_bound_connections:
                serial_calls.append((pending, tool))
            else:
                jobs.append(self._execute_call(pending, tool, context, run_id, runtime))
        if serial_calls:
            # This job must be last, because the last job runs on the calling thread.
            jobs.append(self._execute_serially(serial_calls, context, run_id, runtime))
        await runtime.run_concurrently(jobs)

    def fail_call(self, pending: PendingCall, outcome: Outcome, detail: Any = "", **call_fields: Any) -> None:
        """Finish a call with the `toolbox_error` message for `outcome`."""
        name = pending.call.name[:100]
        message = self._prompts.render("toolbox_error", kind=outcome, name=name, detail=detail)
        message = serialize_result(message[:_MAX_ERROR_CHARS])
        self._finish_call(
            pending, dump_json({"error": message}), outcome=outcome, error=message, **call_fields
        )

    def fail_with_exception(
        self, pending: PendingCall, error: BaseException, context: RunContext, seconds: float = 0.0
    ) -> None:
        """Finish a call that raised `error`. The model receives the exception text with secrets redacted."""
        secrets = [
            *iter_injected_secrets(context.inject.values()),
            *self._call_log.find_secret_arguments(pending.call),
            *(pending.tool.secrets if pending.tool else ()),
        ]
        # Redact more text than is kept, so that truncation does not split a secret before it is matched.
        detail = redact_text(str(error)[: 2 * _MAX_ERROR_CHARS], secrets)
        if isinstance(error, InvalidArgumentsError):
            self.fail_call(pending, "bad_arguments", detail)
        elif isinstance(error, TimeoutError):
            self.fail_call(pending, "timeout", seconds=seconds)
        elif isinstance(error, UnknownOutcomeError):
            self.fail_call(pending, "interrupted", seconds=seconds, exception=error)
        elif isinstance(error, ToolError):
            self.fail_call(pending, "tool_error", detail, seconds=seconds, exception=error)
        else:
            detail = f"{type(error).__name__}: {detail}"
            self.fail_call(pending, "exception", detail, seconds=seconds, exception=error)

    def _finish_call(self, pending: PendingCall, result_text: str, **call_fields: Any) -> None:
        with self._lock:
            if pending.is_finished:  # the run was interrupted while the tool was executing
                return
            pending.call = replace(pending.call, **call_fields)
            pending.result_text = result_text
        self._call_log.record_call(pending.call)

    async def _execute_serially(
        self, calls: Sequence[tuple[PendingCall, Tool]], context: RunContext, run_id: str, runtime: Runtime
    ) -> None:
        for pending, tool in calls:
            if not tool.rules.confirm:
                await self._execute_call(pending, tool, context, run_id, runtime)
            elif pending.approved:
                # A timed-out call blocks the rest of its run, and the same call by the same user.
                duplicate_key = (pending.identity, context.user, context.get_immutable_values(tool))
                pending.conflict_keys = frozenset([run_id, duplicate_key])
                async with self._serial_queue.acquire_slot(pending.conflict_keys, runtime) as can_execute:
                    if can_execute:
                        await self._execute_call(pending, tool, context, run_id, runtime)
                    else:
                        self.fail_call(pending, "not_run", "still_running")

    async def _execute_call(
        self, pending: PendingCall, tool: Tool, context: RunContext, run_id: str, runtime: Runtime
    ) -> None:
        # Every approval is for a real execution.
        cache_ttl = None if tool.rules.confirm else tool.rules.cache_ttl
        cache_key = _build_cache_key(pending, tool, context, run_id) if cache_ttl else None
        with self._lock:
            entry = self._cache.get(cache_key)
        if entry:
            self._finish_call(
                pending, entry.output.text, outcome="ok", result=entry.output.value, cached=True
            )
            return

        kwargs = {**(pending.kwargs or {}), **context.get_injected_values(tool)}
        if tool.call_parameter:
            kwargs[tool.call_parameter] = pending.call
        pending.started = True
        start_time = time.perf_counter()
        output = await self._invoke_with_retries(pending, tool, kwargs, runtime)
        seconds = time.perf_counter() - start_time

        if isinstance(output, BaseException):
            self.fail_with_exception(pending, output, context, seconds)
            return
        if cache_ttl:
            with self._lock:
                self._cache[cache_key] = _CacheEntry(output, cache_ttl, context.inject)
        self._finish_call(pending, output.text, outcome="ok", result=output.value, seconds=seconds)

    async def _invoke_with_retries(
        self, pending: PendingCall, tool: Tool, kwargs: dict[str, Any], runtime: Runtime
    ) -> _ToolOutput | BaseException:
        # An approval covers a single attempt.
        max_retries = 0 if tool.rules.confirm else tool.rules.retries
        output = await self._invoke_tool(pending, tool, kwargs, runtime)
        for retry_number in range(1, max_retries + 1):
            if isinstance(output, _ToolOutput | ToolError | InvalidArgumentsError):
                break
            await runtime.sleep(min(_BASE_BACKOFF_SECONDS * 2**retry_number, _MAX_BACKOFF_SECONDS))
            output = await self._invoke_tool(pending, tool, kwargs, runtime)
        return output

    async def _invoke_tool(
        self, pending: PendingCall, tool: Tool, kwargs: dict[str, Any], runtime: Runtime
    ) -> _ToolOutput | BaseException:
        """Invoke the tool once. Its exception, or a `TimeoutError`, is returned and not raised."""
        timeout = tool.rules.timeout or self._default_timeout
        if pending.thread_bound_connections:
            return run_on_current_thread(
                lambda: _build_output(tool.function(**kwargs)), pending.thread_bound_connections, timeout
            )
        future: Future[_ToolOutput] = runtime.start_tool(tool.function, kwargs, _build_output)
        try:
            if not await runtime.wait_for(future, timeout):
                return TimeoutError()
        finally:
            if not future.done():
                runtime.cancel_tool(future)
                if pending.conflict_keys:
                    self._serial_queue.add_abandoned_call(future, pending.conflict_keys)
        if future.cancelled():
            return CancelledError()
        error = future.exception()
        return future.result() if error is None else error


def _build_output(value: Any) -> _ToolOutput:
    if isinstance(value, Iterator):
        value = list(value)
    return _ToolOutput(value, unescape_non_ascii(serialize_result(value)))


def _build_cache_key(pending: PendingCall, tool: Tool, context: RunContext, run_id: str) -> Hashable:
    if tool.rules.cache_shared:
        return pending.identity, context.get_immutable_values(tool), context.get_object_ids(tool)
    # A tool can read the identity from a context variable or a mutable object, so without `user` an
    # entry is valid for this run only.
    owner = ("user", context.user) if context.user else ("run", run_id)
    injected_values = (context.get_immutable_values(), context.get_object_ids())
    return pending.identity, owner, context.permissions, injected_values
