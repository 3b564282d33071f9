"""Logs each finished tool call, and keeps per-tool statistics."""

import logging
import statistics
import threading
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .exact_json import dump_json
from .redaction import REDACTED, find_secret_fields, redact_arguments, redact_values
from .tools import Tool
from .types import Call

logger = logging.getLogger("surecall.toolbox")

_MAX_LATENCY_SAMPLES = 1000


def format_exception_location(error: BaseException) -> str:
    """Return the exception's type, file and line. Its message is omitted, because it can contain secrets."""
    type_name = type(error).__name__
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return type_name
    return f"{type_name} at {frames[-1].filename}:{frames[-1].lineno}"


@dataclass
class _ToolStats:
    outcome_counts: Counter[str] = field(default_factory=Counter)
    cache_hits: int = 0
    latency_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_LATENCY_SAMPLES))

    def add_call(self, call: Call) -> None:
        self.outcome_counts[call.outcome] += 1
        if call.cached:
            self.cache_hits += 1
        if call.seconds:  # 0 for cached and rejected calls
            self.latency_seconds.append(call.seconds)

    def to_dict(self) -> dict[str, Any]:
        call_count = self.outcome_counts.total()
        latencies = sorted(self.latency_seconds) or [0.0]
        return {
            "count": call_count,
            "success_rate": self.outcome_counts["ok"] / call_count,
            "cached": self.cache_hits,
            "latency_ms": {
                "median": statistics.median(latencies) * 1000,
                "p95": latencies[int(0.95 * len(latencies))] * 1000,
                "max": latencies[-1] * 1000,
            },
            "errors": {outcome: count for outcome, count in self.outcome_counts.items() if outcome != "ok"},
        }


class CallLog:
    """The log and statistics of one toolbox. Thread-safe."""

    def __init__(self, tools: Sequence[Tool], log_arguments: bool) -> None:
        self._log_arguments = log_arguments
        self._secret_fields_by_tool = {tool.name: find_secret_fields(tool) for tool in tools}
        self._stats_by_tool: defaultdict[str, _ToolStats] = defaultdict(_ToolStats)
        self._lock = threading.Lock()

    def find_secret_arguments(self, call: Call) -> list[Any]:
        """Return the values of the secret fields in the call's arguments."""
        _, secret_values = redact_arguments(call.arguments, self._secret_fields_by_tool.get(call.name, ()))
        return secret_values

    def record_call(self, call: Call) -> None:
        is_known_tool = call.name in self._secret_fields_by_tool
        with self._lock:
            self._stats_by_tool[call.name if is_known_tool else "(unknown)"].add_call(call)
        if not logger.isEnabledFor(logging.INFO):
            return
        outcome: str = call.outcome
        if call.exception:
            outcome += f" ({format_exception_location(call.exception)})"
        logger.info(
            "%s %s in %.1f ms%.1000s",
            call.name if is_known_tool else repr(call.name[:64]),
            outcome,
            call.seconds * 1000,
            f": {self._format_arguments(call)}" if self._log_arguments else "",
            extra={
                "tool": call.name,
                "outcome": call.outcome,
                "seconds": call.seconds,
                "cached": call.cached,
            },
        )

    def get_stats(self) -> dict[str, dict[str, Any]]:
        with self._lock:
            return {name: stats.to_dict() for name, stats in self._stats_by_tool.items()}

    def _format_arguments(self, call: Call) -> str:
        secret_fields = self._secret_fields_by_tool.get(call.name)
        # Arguments that match no schema can contain a secret under any name.
        if secret_fields is None or call.outcome == "bad_arguments":
            return dump_json(REDACTED)
        arguments, secret_values = redact_arguments(call.arguments, secret_fields)
        # Another argument can contain a copy of a secret value.
        return redact_values(dump_json(arguments), secret_values)
