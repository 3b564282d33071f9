"""Point estimates with 95% confidence intervals, and McNemar's test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_Z_SCORE = 1.959964
_TAIL_PROBABILITY = 0.025
_MIN_SAMPLES_FOR_MEAN_INTERVAL = 5


@dataclass(frozen=True)
class Estimate:
    """A point estimate from `count` samples. `low` or `high` is infinite if `count` is too small."""

    value: float
    low: float
    high: float
    count: int

    def as_json(self) -> dict[str, float | None]:
        """Return the fields, with None for an infinite bound."""
        return {key: value if math.isfinite(value) else None for key, value in vars(self).items()}


def estimate_proportion(outcomes: Sequence[bool]) -> Estimate:
    """Use the Wilson score interval, which stays accurate for small samples and near 0 and 1."""
    count = len(outcomes)
    proportion = sum(outcomes) / count
    correction = _Z_SCORE**2 / count
    center = (proportion + correction / 2) / (1 + correction)
    half_width = math.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4) / (1 + correction)
    low = 0.0 if proportion == 0 else center - half_width
    high = 1.0 if proportion == 1 else center + half_width
    return Estimate(proportion, low, high, count)


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Use the normal approximation. `values` are non-negative, so the lower bound is clamped at 0."""
    count = len(values)
    mean = math.fsum(values) / count
    if count < _MIN_SAMPLES_FOR_MEAN_INTERVAL:
        return Estimate(mean, -math.inf, math.inf, count)
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1)
    half_width = _Z_SCORE * math.sqrt(variance / count)
    return Estimate(mean, max(mean - half_width, 0.0), mean + half_width, count)


def estimate_quantile(values: Sequence[float], level: float) -> Estimate:
    """Interpolate the `level` quantile. The bounds are order statistics, so they are distribution-free."""
    sorted_values = sorted(values)
    count = len(values)
    position = level * (count - 1)
    lower_neighbor = sorted_values[math.floor(position)]
    upper_neighbor = sorted_values[math.ceil(position)]
    quantile = lower_neighbor + (upper_neighbor - lower_neighbor) * (position % 1)

    cdf = _compute_binomial_cdf(count, level)
    low_rank = sum(probability <= _TAIL_PROBABILITY for probability in cdf)
    high_rank = sum(probability < 1 - _TAIL_PROBABILITY for probability in cdf) + 1
    values_by_rank = [-math.inf, *sorted_values, math.inf]
    return Estimate(quantile, values_by_rank[low_rank], values_by_rank[high_rank], count)


def estimate_paired_difference(fixed_count: int, broken_count: int, pair_count: int) -> Estimate:
    """Estimate the change in a proportion over the same cases, with the Agresti-Min interval."""
    net_count = fixed_count - broken_count
    difference = net_count / pair_count
    center = net_count / (pair_count + 2)
    standard_error = math.sqrt((fixed_count + broken_count + 1) - net_count * center) / (pair_count + 2)
    half_width = _Z_SCORE * standard_error
    # The interval always contains the point estimate, and stays within [-1, 1].
    low = min(center - half_width, difference)
    high = max(center + half_width, difference)
    return Estimate(difference, max(low, -1.0), min(high, 1.0), pair_count)


def compute_mcnemar_p_value(fixed_count: int, broken_count: int) -> float:
    """Return the two-sided p-value of McNemar's exact test for the two counts of discordant pairs."""
    cdf = _compute_binomial_cdf(fixed_count + broken_count, 0.5)
    return min(1.0, 2 * cdf[min(fixed_count, broken_count)])


def _compute_binomial_cdf(trials: int, probability: float) -> list[float]:
    """Return P(X <= k) for k from 0 to `trials`."""
    cdf = []
    cumulative = 0.0
    for successes in range(trials + 1):
        failures = trials - successes
        log_coefficient = math.lgamma(trials + 1) - math.lgamma(successes + 1) - math.lgamma(failures + 1)
        cumulative += math.exp(
            log_coefficient + successes * math.log(probability) + failures * math.log1p(-probability)
        )
        cdf.append(cumulative)
    return cdf
