"""Aggregate metrics of a run, and the paired comparison of two runs."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

from ..errors import InvalidRequest
from .results import Result, Run
from .scoring import Cause, diff_tool_names
from .statistics import (
    Estimate,
    compute_mcnemar_p_value,
    estimate_mean,
    estimate_paired_difference,
    estimate_proportion,
    estimate_quantile,
)

NO_CALL = "(no call)"
_SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class MetricDefinition:
    label: str
    population: str
    """A description of the results to which the metric applies."""
    get_value: Callable[[Result], Any]
    """Returns None for a result outside the population."""
    estimator: Callable[[Sequence[Any]], Estimate] = estimate_proportion
    value_format: str = "{:.1%}"

    def format_estimate(self, estimate: Estimate) -> tuple[str, str]:
        """Return the value and its confidence interval as text."""
        format_value = self.value_format.format
        if math.isinf(estimate.low):
            interval = "too few cases"
        elif math.isinf(estimate.high):
            interval = f"{format_value(estimate.low)} or more"
        else:
            interval = f"{format_value(estimate.low)} to {format_value(estimate.high)}"
        return format_value(estimate.value), interval


def _get_tool_names(result: Result) -> tuple[list[str], list[str]]:
    """Return the expected tool names and the called tool names."""
    return [call["name"] for call in result.expected], [name for name, _ in result.reply.calls]


def _has_correct_tools(result: Result) -> bool | None:
    if not result.expected:
        return None
    missing_names, extra_names = diff_tool_names(*_get_tool_names(result))
    return not missing_names and not extra_names


def _has_correct_arguments(result: Result) -> bool | None:
    if not _has_correct_tools(result):
        return None
    return result.cause in (None, Cause.MISSING_WORDS)


def _get_latency(result: Result) -> float | None:
    return None if result.reply.error else result.reply.seconds


# The keys are public: `summarize` and `surecall eval --json` return them.
METRICS = {
    "accuracy": MetricDefinition("Accuracy", "cases", lambda result: result.right),
    "calls": MetricDefinition(
        "Call accuracy",
        "cases that expect a call",
        lambda result: result.right if result.wants_call else None,
    ),
    "no_calls": MetricDefinition(
        "No-call accuracy",
        "cases that expect none",
        lambda result: result.right if result.expects_text else None,
    ),
    "extraction": MetricDefinition(
        "Extraction accuracy",
        "cases that expect an object",
        lambda result: None if result.expected_object is None else result.right,
    ),
    "tool_choice": MetricDefinition("Tool accuracy", "cases that list their calls", _has_correct_tools),
    "arguments": MetricDefinition("Argument accuracy", "cases with correct tools", _has_correct_arguments),
    "needless_calls": MetricDefinition(
        "Needless calls",
        "cases that expect none",
        lambda result: bool(result.reply.calls) if result.expects_text else None,
    ),
    "missed_calls": MetricDefinition(
        "Missed calls",
        "cases that expect a call",
        lambda result: not result.reply.calls if result.wants_call else None,
    ),
    "invalid_calls": MetricDefinition(
        "Invalid calls",
        "replies with a call",
        lambda result: bool(result.problems) if result.reply.calls else None,
    ),
    "repairs": MetricDefinition(
        "Repaired",
        "replies",
        lambda result: None if result.reply.repairs is None else result.reply.repairs > 0,
    ),
    "cut_off": MetricDefinition("Truncated", "cases", lambda result: result.reply.cut_off),
    "errors": MetricDefinition("Errors", "cases", lambda result: result.reply.error is not None),
    "latency": MetricDefinition(
        "Latency, median", "replies", _get_latency, partial(estimate_quantile, level=0.5), "{:.3f} s"
    ),
    "latency_p95": MetricDefinition(
        "Latency, p95", "replies", _get_latency, partial(estimate_quantile, level=0.95), "{:.3f} s"
    ),
    "prompt_tokens": MetricDefinition(
        "Input tokens, mean", "replies", lambda result: result.reply.prompt_tokens, estimate_mean, "{:.0f}"
    ),
    "completion_tokens": MetricDefinition(
        "Output tokens, mean",
        "replies",
        lambda result: result.reply.completion_tokens,
        estimate_mean,
        "{:.1f}",
    ),
    "forward_passes": MetricDefinition(
        "Forward passes, mean", "replies", lambda result: result.reply.forward_passes, estimate_mean, "{:.1f}"
    ),
}


def summarize(run: Run) -> dict[str, Estimate]:
    """Estimate each metric that applies to at least one result of `run`."""
    estimates = {}
    for name, metric in METRICS.items():
        values = [value for value in map(metric.get_value, run.results) if value is not None]
        if values:
            estimates[name] = metric.estimator(values)
    return estimates


def by_tag(run: Run) -> dict[str, Estimate]:
    """Estimate the accuracy for each tag."""
    outcomes_by_tag: dict[str, list[bool]] = {}
    for result in run.results:
        for tag in result.tags:
            outcomes_by_tag.setdefault(tag, []).append(result.right)
    return {tag: estimate_proportion(outcomes_by_tag[tag]) for tag in sorted(outcomes_by_tag)}


def count_causes(run: Run) -> list[tuple[Cause, int]]:
    """Count the incorrect results by cause, most frequent first."""
    return Counter(result.cause for result in run.results if result.cause).most_common()


def compute_confusion_matrix(run: Run) -> Counter[tuple[str, str]]:
    """Count each (expected tool, called tool) pair. `NO_CALL` fills the side that has no tool."""
    matrix: Counter[tuple[str, str]] = Counter()
    for result in run.results:
        accepts_any_call = result.wants_call and not result.expected
        if result.reply.error or accepts_any_call or result.expected_object is not None:
            continue
        expected_names, called_names = _get_tool_names(result)
        if not expected_names and not called_names:
            matrix[NO_CALL, NO_CALL] += 1
            continue
        matched_names = Counter(expected_names) & Counter(called_names)
        matrix.update((name, name) for name in matched_names.elements())
        missing_names, extra_names = diff_tool_names(expected_names, called_names)
        matrix.update(zip_longest(missing_names, extra_names, fillvalue=NO_CALL))
    return matrix


@dataclass(frozen=True)
class Comparison:
    """Two runs, each restricted to the cases that they have in common."""

    before: Run
    after: Run
    fixed: tuple[Result, ...]
    """Results that are correct only in `after`."""
    broken: tuple[Result, ...]
    """Results of `after` that are correct only in `before`."""
    left_out: int
    """The number of cases that are in only one run, or that differ between the two."""
    change: Estimate
    """The accuracy of `after` minus that of `before`."""
    p_value: float

    @property
    def sentence(self) -> str:
        """A summary of the comparison."""
        change = self.change
        significance = "significant" if self.p_value < _SIGNIFICANCE_LEVEL else "not significant"
        summary = (
            f"On {change.count} shared cases, {len(self.fixed)} fixed and {len(self.broken)} broken: "
            f"{change.value * 100:+.1f} points ({change.low * 100:+.1f} to {change.high * 100:+.1f}), "
            f"which is {significance} (p = {self.p_value:.2g})."
        )
        if self.left_out:
            summary += f" {self.left_out} other cases are in only one run, or differ between the two."
        return summary


def _get_case_definition(result: Result) -> tuple[Any, ...]:
    return result.asked, result.expected, result.expected_object, result.says


def compare(before: Run, after: Run) -> Comparison:
    """Compare two runs on the cases whose id, request and expectations are identical in both."""
    before_by_id = {result.id: result for result in before.results}
    pairs = []
    for new in after.results:
        old = before_by_id.get(new.id)
        if old and _get_case_definition(old) == _get_case_definition(new):
            pairs.append((old, new))
    if not pairs:
        raise InvalidRequest("The two runs have no case in common, so they cannot be compared.")
    fixed = tuple(new for old, new in pairs if new.right and not old.right)
    broken = tuple(new for old, new in pairs if old.right and not new.right)
    all_ids = before_by_id.keys() | {result.id for result in after.results}
    return Comparison(
        before=Run(before.setup, tuple(old for old, _ in pairs), path=before.path),
        after=Run(after.setup, tuple(new for _, new in pairs), path=after.path),
        fixed=fixed,
        broken=broken,
        left_out=len(all_ids) - len(pairs),
        change=estimate_paired_difference(len(fixed), len(broken), len(pairs)),
        p_value=compute_mcnemar_p_value(len(fixed), len(broken)),
    )
