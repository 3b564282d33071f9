"""Prometheus metrics. Label values come from fixed sets, so that clients cannot raise their cardinality."""

import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from threading import Event

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)

from ..engines.base import Engine, EngineOutput, EngineRequest, ModelConfig
from ..generation.events import Usage
from .settings import OPERATOR_KEY_NAME

_LATENCY_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# One counter for each field of `Usage`.
_USAGE_COUNTER_DESCRIPTIONS = {
    "prompt_tokens": "Prompt tokens, summed over all attempts.",
    "cached_tokens": "Prompt tokens served from the prefix cache.",
    "completion_tokens": "Generated tokens, summed over all attempts.",
    "reasoning_tokens": "Generated reasoning tokens.",
    "repairs": "Retries after invalid model output.",
    "forward_passes": "Forward passes, if the engine reports them.",
}


class ServerMetrics:
    def __init__(self, key_names: Iterable[str]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "surecall_requests",
            "Finished requests.",
            ["route", "status", "error", "api_key"],
            registry=self.registry,
        )
        self.request_duration = Histogram(
            "surecall_request_duration_seconds",
            "Time from the arrival of a request to the end of its response.",
            ["route"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=self.registry,
        )
        self.time_to_first_token = Histogram(
            "surecall_time_to_first_token_seconds",
            "Time in the engine's queue and in prefill.",
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=self.registry,
        )
        self.requests_in_flight = Gauge(
            "surecall_requests_in_flight", "Requests being served.", registry=self.registry
        )
        self.queue_depth = Gauge(
            "surecall_queue_depth", "Engine requests waiting for their first token.", registry=self.registry
        )
        self._usage_counters = {
            field_name: Counter(f"surecall_{field_name}", description, ["api_key"], registry=self.registry)
            for field_name, description in _USAGE_COUNTER_DESCRIPTIONS.items()
        }
        for key_name in key_names:  # a counter that first appears above 0 would lose its first increase
            self.record_usage(Usage(), key_name)

    def record_usage(self, usage: Usage, key_name: str) -> None:
        for field_name, counter in self._usage_counters.items():
            counter.labels(key_name).inc(getattr(usage, field_name))

    def render_metrics(self, key_name: str) -> bytes:
        """Return the metrics as text. For a tenant's `key_name`, omit the samples of other API keys."""
        if key_name in ("", OPERATOR_KEY_NAME):
            return generate_latest(self.registry)
        return generate_latest(_TenantCollector(self.registry, key_name))


@dataclass(frozen=True)
class _TenantCollector:
    """A view of `registry` without the samples of other API keys."""

    registry: CollectorRegistry
    key_name: str

    def collect(self) -> Iterator[Metric]:
        for metric in map(copy, self.registry.collect()):
            metric.samples = [
                sample for sample in metric.samples if sample.labels.get("api_key") in (None, self.key_name)
            ]
            yield metric


@dataclass
class UsageMeter:
    """The engine's work for one HTTP request. A failed or cancelled request reports no other usage."""

    usage: Usage = field(default_factory=Usage)


current_usage_meter: ContextVar[UsageMeter] = ContextVar("current_usage_meter")


class MeteredEngine:
    """An engine wrapper that records queue depth, time to first token and the current request's usage."""

    def __init__(self, engine: Engine, metrics: ServerMetrics) -> None:
        self._engine = engine
        self._metrics = metrics

    @property
    def model_config(self) -> ModelConfig:
        return self._engine.model_config

    def generate(self, request: EngineRequest, cancel_event: Event) -> Generator[EngineOutput, None, None]:
        start_time = time.perf_counter()
        meter = current_usage_meter.get(UsageMeter())
        with closing(self._engine.generate(request, cancel_event)) as outputs:
            awaiting_first_token = True
            self._metrics.queue_depth.inc()
            try:
                for output in outputs:
                    if awaiting_first_token and output.token_ids:
                        awaiting_first_token = False
                        meter.usage += Usage(prompt_tokens=len(request.prompt_token_ids))
                        self._metrics.queue_depth.dec()
                        self._metrics.time_to_first_token.observe(time.perf_counter() - start_time)
                    meter.usage += Usage(
                        completion_tokens=len(output.token_ids),
                        cached_tokens=output.cached_tokens,
                        forward_passes=output.forward_passes,
                    )
                    yield output
            finally:
                if awaiting_first_token:
                    self._metrics.queue_depth.dec()
