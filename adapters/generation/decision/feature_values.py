"""The representation of features, and their scales.

Stored profiles refer to features by name, so a name must keep its meaning.
"""

import math
from collections.abc import Mapping

Features = dict[str, float]

_MAX_LOG_ODDS = 7.0
_LOG_ODDS_UNIT = 3.0


def compute_log_odds(logprob: float) -> float:
    """Return the log odds, clipped, and scaled to the range of the other features."""
    log_odds = logprob - math.log(max(-math.expm1(logprob), 1e-12))
    return max(-_MAX_LOG_ODDS, min(log_odds, _MAX_LOG_ODDS)) / _LOG_ODDS_UNIT


def compute_improbability(logprob: float) -> float:
    """Map a logprob to a scale that starts at 0 for certainty, and also separates 0.9 from 0.999."""
    return compute_log_odds(0.0) - compute_log_odds(logprob)


def drop_zeros(values: Mapping[str, float]) -> Features:
    return {name: float(value) for name, value in values.items() if value}
