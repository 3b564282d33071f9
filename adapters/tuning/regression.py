"""Logistic regression on named features, with a Gaussian prior around given weights."""

from collections.abc import Mapping, Sequence

import numpy

from ..generation.decision.profile import Weights

Sample = tuple[Mapping[str, float], bool]

_PRIOR_PRECISION = 1.5
_MAX_STEPS = 100
_MAX_STEP_SIZE = 1.0  # Newton's method overshoots where the prior predicts with certainty
_TOLERANCE = 1e-5


def fit_weights(samples: Sequence[Sample], prior: Weights) -> Weights:
    """Return the most probable weights. With few `samples`, they stay near `prior`."""
    if not samples:
        return prior
    names = sorted({"bias", *prior, *(name for features, _ in samples for name in features)})
    rows = [{**features, "bias": 1.0} for features, _ in samples]
    inputs = numpy.array([[row.get(name, 0.0) for name in names] for row in rows])  # [samples, features]
    labels = numpy.array([label for _, label in samples], dtype=float)
    prior_weights = numpy.array([prior.get(name, 0.0) for name in names])
    weights = prior_weights.copy()
    for _ in range(_MAX_STEPS):
        probabilities = (1 + numpy.tanh(inputs @ weights / 2)) / 2
        gradient = inputs.T @ (probabilities - labels) + _PRIOR_PRECISION * (weights - prior_weights)
        hessian = (inputs.T * (probabilities * (1 - probabilities))) @ inputs
        step = numpy.linalg.solve(hessian + _PRIOR_PRECISION * numpy.eye(len(names)), gradient)
        step_size = numpy.abs(step).max()
        weights -= step / max(step_size / _MAX_STEP_SIZE, 1)
        if step_size < _TOLERANCE:
            break
    rounded = {name: round(float(weight), 3) for name, weight in zip(names, weights, strict=True)}
    return {name: weight for name, weight in rounded.items() if weight}
