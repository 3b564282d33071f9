"""Tool-calling accuracy evaluation: datasets, scoring, metrics and reports."""

from .calibration import compute_auroc, compute_calibration_error, compute_coverage_curve
from .confidence import summarize_confidence
from .dataset import read_cases
from .fingerprint import connect
from .metrics import Comparison, by_tag, compare, summarize
from .report import write_report
from .results import Result, Run, load_run
from .runner import Watcher, evaluate, select
from .scoring import Cause, Verdict, score
from .types import Case

__all__ = [
    "Case",
    "Cause",
    "Comparison",
    "Result",
    "Run",
    "Verdict",
    "Watcher",
    "by_tag",
    "compare",
    "compute_auroc",
    "compute_calibration_error",
    "compute_coverage_curve",
    "connect",
    "evaluate",
    "load_run",
    "read_cases",
    "score",
    "select",
    "summarize",
    "summarize_confidence",
    "write_report",
]
