"""Estimates by cross-validation whether fitting helps, and returns the profile to use."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..evals.calibration import compute_auroc, compute_calibration_error
from ..evals.statistics import Estimate, estimate_paired_difference, estimate_proportion
from ..generation.decision.profile import Profile
from .examples import Example
from .fitting import Outcome, apply_profile, fit_confidence, fit_profile

FOLD_COUNT = 5


@dataclass(frozen=True)
class ProfileScores:
    accuracy: Estimate
    auroc: float | None  # None unless there are both correct and incorrect calls
    calibration_error: float | None  # None without calls


@dataclass(frozen=True)
class TuningResult:
    """`tuned` and `gain` describe a full fit, on cases that each fold did not see."""

    profile: Profile
    # What `profile` changes: the decisions and the confidence, only the confidence, or nothing.
    changes: Literal["policy", "confidence", "nothing"]
    baseline: ProfileScores
    tuned: ProfileScores
    gain: Estimate
    fixed_ids: tuple[str, ...]
    broken_ids: tuple[str, ...]


def select_best_profile(examples: Sequence[Example], baseline: Profile) -> TuningResult:
    """Keep a fit only if its cross-validated gain over `baseline` exceeds one standard error."""
    baseline_outcomes = [apply_profile(example, baseline) for example in examples]
    tuned_outcomes = _cross_validate(examples, baseline, fit_profile)
    gains = [
        new.is_correct - old.is_correct for old, new in zip(baseline_outcomes, tuned_outcomes, strict=True)
    ]
    changes: Literal["policy", "confidence", "nothing"] = "nothing"
    profile = baseline
    if _exceeds_standard_error(gains):
        changes, profile = "policy", fit_profile(examples, baseline)
    else:
        pairs = zip(baseline_outcomes, _cross_validate(examples, baseline, fit_confidence), strict=True)
        if _exceeds_standard_error(
            [_compute_brier_loss(old) - _compute_brier_loss(new) for old, new in pairs]
        ):
            changes, profile = "confidence", fit_confidence(examples, baseline)
    fixed_ids, broken_ids = (
        tuple(example.case.id for example, gain in zip(examples, gains, strict=True) if gain == sign)
        for sign in (1, -1)
    )
    return TuningResult(
        profile,
        changes,
        baseline=summarize_outcomes(baseline_outcomes),
        tuned=summarize_outcomes(tuned_outcomes),
        gain=estimate_paired_difference(len(fixed_ids), len(broken_ids), len(examples)),
        fixed_ids=fixed_ids,
        broken_ids=broken_ids,
    )


def summarize_outcomes(outcomes: Sequence[Outcome]) -> ProfileScores:
    pairs = [pair for outcome in outcomes for pair in zip(outcome.confidences, outcome.labels, strict=True)]
    accuracy = estimate_proportion([outcome.is_correct for outcome in outcomes])
    return ProfileScores(accuracy, compute_auroc(pairs), compute_calibration_error(pairs))


def _cross_validate(
    examples: Sequence[Example], baseline: Profile, fit: Callable[[Sequence[Example], Profile], Profile]
) -> list[Outcome]:
    """Return the outcome of each example under a profile that was fitted without it."""
    fold_indices = [index % FOLD_COUNT for index in range(len(examples))]
    random.Random(0).shuffle(fold_indices)
    assignments = list(zip(examples, fold_indices, strict=True))
    profiles = [
        fit([example for example, index in assignments if index != held_out_index], baseline)
        for held_out_index in range(FOLD_COUNT)
    ]
    return [apply_profile(example, profiles[index]) for example, index in assignments]


def _compute_brier_loss(outcome: Outcome) -> float:
    return sum(
        (confidence - label) ** 2
        for confidence, label in zip(outcome.confidences, outcome.labels, strict=True)
    )


def _exceeds_standard_error(gains: Sequence[float]) -> bool:
    return sum(gains) > math.sqrt(sum(gain**2 for gain in gains))
