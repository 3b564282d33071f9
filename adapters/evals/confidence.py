"""Summarizes how well the confidences of a run predict which replies are correct."""

from dataclasses import dataclass, replace

from .calibration import CoveragePoint, compute_auroc, compute_calibration_error, compute_coverage_curve
from .results import Run
from .scoring import Cause

_REPORTED_THRESHOLDS = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class ConfidenceSummary:
    """Measured on the replies that have a call. A reply's confidence is the lowest of its calls."""

    reply_count: int
    auroc: float | None
    """None unless there are both correct and incorrect replies."""
    calibration_error: float | None
    curve: list[CoveragePoint]
    withheld_count: int
    """The number of replies, with or without a call, that withheld a call."""
    incorrect_withheld_count: int
    """How many of those are incorrect."""

    @property
    def threshold_points(self) -> list[CoveragePoint]:
        """The curve at fixed thresholds, in ascending order, omitting those that no reply reaches."""
        points = []
        for threshold in _REPORTED_THRESHOLDS:
            if covered := [point for point in self.curve if point.threshold >= threshold]:
                points.append(replace(covered[-1], threshold=threshold))
        return points

    @property
    def sentence(self) -> str:
        sentences = []
        if self.calibration_error is not None:
            auroc = "undefined" if self.auroc is None else f"{self.auroc:.3f}"
            sentences.append(
                f"Confidence of {self.reply_count} replies with a call: AUROC {auroc}, "
                f"calibration error {self.calibration_error:.3f}."
            )
        if self.withheld_count:
            sentences.append(
                f"Replies that withheld a call: {self.withheld_count}, "
                f"of which {self.incorrect_withheld_count} incorrect."
            )
        return " ".join(sentences)


def summarize_confidence(run: Run) -> ConfidenceSummary | None:
    """Return None if no reply of `run` has a confidence or a withheld call."""
    # The confidence concerns the calls, so a phrase that is missing from the text does not count.
    outcomes = [
        (result.reply.confidence, result.cause in (None, Cause.MISSING_WORDS))
        for result in run.results
        if result.reply.confidence is not None
    ]
    withheld_results = [result for result in run.results if result.reply.withheld_calls]
    if not outcomes and not withheld_results:
        return None
    return ConfidenceSummary(
        reply_count=len(outcomes),
        auroc=compute_auroc(outcomes),
        calibration_error=compute_calibration_error(outcomes),
        curve=compute_coverage_curve(outcomes),
        withheld_count=len(withheld_results),
        incorrect_withheld_count=sum(not result.right for result in withheld_results),
    )
