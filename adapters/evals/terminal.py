"""Prints the progress and the metrics of a run to a terminal or a CI log."""

import sys
import time
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from .confidence import ConfidenceSummary, summarize_confidence
from .metrics import METRICS, by_tag, compare, count_causes, summarize
from .results import Result, Run
from .runner import Watcher

_LOG_INTERVAL_SECONDS = 10
_MAX_LISTED_RESULTS = 5


def escape_text(text: str) -> Text:
    """Disable Rich markup, and escape control characters and any character that stdout cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return Text(
        "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    )


class ProgressWatcher(Watcher):
    """Shows a progress bar on a terminal, and prints periodic log lines otherwise."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._total_count = 0
        self._completed_count = 0
        self._correct_count = 0
        self._last_log_time = time.monotonic()
        description_column, bar_column, *_ = Progress.get_default_columns()
        columns = (bar_column, MofNCompleteColumn(), TimeRemainingColumn(), description_column)
        self._progress = Progress(*columns, console=console, transient=True, speed_estimate_period=600)

    def started(self, run: Run, total: int, moved_to: Path | None) -> None:
        self._total_count = total
        self._completed_count = len(run.results)
        self._correct_count = len(run.results) - len(run.misses)
        if moved_to:
            self._print_line(f"Starting a new run. The previous results were moved to {moved_to}.")
        if run.results:
            self._print_line(f"Resuming: {len(run.results)} of {total} replies are reused from {run.path}.")
        self._task_id = self._progress.add_task("", total=total, completed=self._completed_count)
        if self._console.is_terminal:
            self._progress.start()

    def scored(self, result: Result) -> None:
        self._completed_count += 1
        if result.right:
            self._correct_count += 1
        accuracy_text = f"{self._correct_count / self._completed_count:.0%} correct"
        self._progress.update(self._task_id, advance=1, description=accuracy_text)
        if self._console.is_terminal:
            return
        is_last_case = self._completed_count == self._total_count
        if is_last_case or time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            self._print_line(f"{self._completed_count}/{self._total_count} cases, {accuracy_text}")

    def close(self) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def _print_line(self, text: str) -> None:
        self._console.print(escape_text(text), soft_wrap=True)


def print_run(console: Console, run: Run, baseline: Run | None) -> None:
    """Print the metrics, the first incorrect results and the comparison with `baseline`."""
    console.print(escape_text(f"{run.setup.model} on {run.setup.where}"), _build_metrics_table(run))
    if confidence := summarize_confidence(run):
        console.print(f"\n{confidence.sentence}", soft_wrap=True, highlight=False)
        if confidence.curve:
            console.print(_build_coverage_table(confidence))
    lines = []
    if run.misses:
        lines += ["", "Incorrect: " + ", ".join(f"{count} {cause}" for cause, count in count_causes(run))]
        for result in run.misses[:_MAX_LISTED_RESULTS]:
            lines.append(f"  {result.id}: {result.detail:.200}")
    if baseline:
        comparison = compare(baseline, run)
        lines += ["", f"Compared with {baseline.setup.model} on {baseline.setup.where}:", comparison.sentence]
        for result in comparison.broken[:_MAX_LISTED_RESULTS]:
            lines.append(f"  broken: {result.id}: {result.detail:.200}")
    for line in lines:
        console.print(escape_text(line), soft_wrap=True)


def _build_metrics_table(run: Run) -> Table:
    table = Table("", "", "95% interval", "of", box=None, pad_edge=False)
    for name, estimate in summarize(run).items():
        metric = METRICS[name]
        table.add_row(
            metric.label, *metric.format_estimate(estimate), f"{estimate.count} {metric.population}"
        )
    accuracy_by_tag = by_tag(run)
    if accuracy_by_tag:
        table.add_row()
    for tag, estimate in accuracy_by_tag.items():
        table.add_row(
            escape_text(tag), *METRICS["accuracy"].format_estimate(estimate), f"{estimate.count} cases"
        )
    return table


def _build_coverage_table(confidence: ConfidenceSummary) -> Table:
    table = Table("Threshold", "Coverage", "Accuracy", "of", box=None, pad_edge=False)
    for point in confidence.threshold_points:
        table.add_row(
            f"{point.threshold:.2f}",
            f"{point.coverage:.1%}",
            f"{point.accuracy:.1%}",
            f"{point.count} replies",
        )
    return table
