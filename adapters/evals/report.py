"""Renders a run as one self-contained HTML file, without scripts or external resources."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .confidence import summarize_confidence
from .metrics import METRICS, NO_CALL, by_tag, compare, compute_confusion_matrix, count_causes, summarize
from .results import Run

_MAX_MATRIX_TOOLS = 16
_HISTOGRAM_BIN_COUNT = 12
_MIN_HISTOGRAM_SECONDS = 1e-3


@dataclass(frozen=True)
class _LatencyHistogram:
    bin_width: float
    counts: list[int]


def write_report(run: Run, path: str | Path, *, baseline: Run | None = None) -> None:
    """Write the HTML report of `run` to `path`, with a comparison if `baseline` is given."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["json"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.filters["percent"] = "{:.1%}".format
    matrix = compute_confusion_matrix(run)
    ranked_tools = _rank_tools_by_confusion(matrix)
    html_chunks = environment.get_template("report.html.jinja").stream(
        run=run,
        comparison=compare(baseline, run) if baseline else None,
        metrics=METRICS,
        summarize=summarize,
        by_tag=by_tag,
        confidence=summarize_confidence(run),
        cause_counts=count_causes(run),
        confusion_matrix=matrix,
        matrix_labels=[*sorted(ranked_tools[:_MAX_MATRIX_TOOLS]), NO_CALL],
        omitted_tool_count=len(ranked_tools[_MAX_MATRIX_TOOLS:]),
        confused_pairs=[
            (expected, called, count)
            for (expected, called), count in matrix.most_common()
            if expected != called
        ],
        histogram=_build_histogram(
            [result.reply.seconds for result in run.results if not result.reply.error]
        ),
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(html_chunks)


def _rank_tools_by_confusion(matrix: Counter[tuple[str, str]]) -> list[str]:
    """Order the tool names so that those in the most frequent off-diagonal cells come first."""

    def get_sort_key(pair: tuple[str, str]) -> tuple[bool, int, bool]:
        expected, called = pair
        return expected == called, -matrix[pair], NO_CALL in pair

    ranked_pairs = sorted(matrix, key=get_sort_key)
    return list(dict.fromkeys(name for pair in ranked_pairs for name in pair if name != NO_CALL))


def _build_histogram(latencies: list[float]) -> _LatencyHistogram | None:
    if not latencies:
        return None
    bin_width = max(max(latencies), _MIN_HISTOGRAM_SECONDS) / _HISTOGRAM_BIN_COUNT
    counts = Counter(min(int(latency / bin_width), _HISTOGRAM_BIN_COUNT - 1) for latency in latencies)
    return _LatencyHistogram(bin_width, [counts[index] for index in range(_HISTOGRAM_BIN_COUNT)])
