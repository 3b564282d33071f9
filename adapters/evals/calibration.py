"""Measures how well confidences predict correctness. Each function takes (confidence, is_correct) pairs."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

ScoredOutcome = tuple[float, bool]
"""A confidence between 0 and 1, and whether the prediction was correct."""

_BIN_COUNT = 10


@dataclass(frozen=True)
class CoveragePoint:
    """The predictions whose confidence is at least `threshold`."""

    threshold: float
    coverage: float
    """Their fraction of all predictions."""
    accuracy: float
    count: int


def compute_auroc(outcomes: Iterable[ScoredOutcome]) -> float | None:
    """Return the probability that a correct prediction has a higher confidence than an incorrect one.

    A tie counts as half. Returns None unless there is at least one prediction of each kind.
    """
    correct_count = incorrect_count = 0
    ordered_pair_count = 0.0
    for _, flags in _group_by_confidence(outcomes):
        tied_incorrect_count = flags.count(False)
        tied_correct_count = len(flags) - tied_incorrect_count
        ordered_pair_count += tied_incorrect_count * (correct_count + tied_correct_count / 2)
        correct_count += tied_correct_count
        incorrect_count += tied_incorrect_count
    if not correct_count or not incorrect_count:
        return None
    return ordered_pair_count / (correct_count * incorrect_count)


def compute_calibration_error(outcomes: Iterable[ScoredOutcome]) -> float | None:
    """Return the expected calibration error over 10 equal-width bins, or None if `outcomes` is empty.

    It is the mean of |accuracy - mean confidence| over the bins, each weighted by its size.
    """
    residuals_by_bin: dict[int, list[float]] = defaultdict(list)
    for confidence, is_correct in outcomes:
        bin_index = min(int(confidence * _BIN_COUNT), _BIN_COUNT - 1)
        residuals_by_bin[bin_index].append(is_correct - confidence)
    total_count = sum(map(len, residuals_by_bin.values()))
    if not total_count:
        return None
    return sum(abs(math.fsum(residuals)) for residuals in residuals_by_bin.values()) / total_count


def compute_coverage_curve(outcomes: Iterable[ScoredOutcome]) -> list[CoveragePoint]:
    """Return one point for each distinct confidence, from the highest threshold to the lowest."""
    groups = _group_by_confidence(outcomes)
    total_count = sum(len(flags) for _, flags in groups)
    curve = []
    count = correct_count = 0
    for threshold, flags in groups:
        count += len(flags)
        correct_count += sum(flags)
        curve.append(CoveragePoint(threshold, count / total_count, correct_count / count, count))
    return curve


def _group_by_confidence(outcomes: Iterable[ScoredOutcome]) -> list[tuple[float, list[bool]]]:
    """Return each distinct confidence with its `is_correct` flags, in descending order of confidence."""
    flags_by_confidence: dict[float, list[bool]] = defaultdict(list)
    for confidence, is_correct in outcomes:
        flags_by_confidence[confidence].append(is_correct)
    return sorted(flags_by_confidence.items(), reverse=True)
