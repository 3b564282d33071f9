"""Computes a call's confidence from its features, and applies a profile's thresholds to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..events import ScoredCall
from .argument_text import remove_arguments
from .feature_values import Features
from .features import CallFeatures
from .profile import Classifiers, Thresholds, predict_probability

_MIN_PROBABILITY = 1e-4


@dataclass(frozen=True)
class CallEstimate:
    """The probabilities that the decision on one call depends on."""

    features: CallFeatures
    provided: Mapping[str, float]  # by required argument
    arguments: Mapping[str, float]
    requested: float = 1


class Action(NamedTuple):
    """What to do with a call. `keys` are the arguments to ask for or, if the call is sent, to omit."""

    kind: Literal["send", "not_requested", "missing_value"]
    keys: tuple[str, ...] = ()

    @property
    def omitted_keys(self) -> tuple[str, ...]:
        return self.keys if self.kind == "send" else ()


def estimate_call(features: CallFeatures, classifiers: Classifiers) -> CallEstimate:
    provided = {
        key: predict_probability(classifiers.provided, argument.values)
        for key, argument in features.arguments.items()
        if argument.is_required
    }
    arguments = {
        key: predict_probability(classifiers.argument, argument.values)
        for key, argument in features.arguments.items()
    }
    estimate = CallEstimate(features, provided, arguments)
    return replace(estimate, requested=predict_probability(classifiers.requested, stack_features(estimate)))


def stack_features(estimate: CallEstimate, omitted_keys: Sequence[str] = ()) -> Features:
    """Return the call's own features, with summaries of its arguments and of the estimates so far."""
    own_arguments = {key: item for key, item in estimate.features.arguments.items() if not item.is_added}
    arguments = own_arguments.values()
    sent_probabilities = [estimate.arguments[key] for key in own_arguments if key not in omitted_keys]
    return estimate.features.values | {
        "mentioned_arguments": math.log1p(sum(argument.is_mentioned for argument in arguments)),
        "provided_surprisal": _compute_surprisal(min(estimate.provided.values(), default=1)),
        "arguments_surprisal": _compute_surprisal(math.prod(sent_probabilities)),
        "requested_surprisal": _compute_surprisal(estimate.requested),
    }


def select_action(estimate: CallEstimate, thresholds: Thresholds) -> Action:
    features = estimate.features
    follows_result = "follows_result" in features.values
    min_requested = thresholds.min_requested_after_result if follows_result else thresholds.min_requested
    if estimate.requested < min_requested:
        return Action("not_requested")
    missing_keys = tuple(key for key, value in estimate.provided.items() if value < thresholds.min_provided)
    if missing_keys:
        return Action("missing_value", missing_keys)
    omitted_keys = []
    for key, argument in features.arguments.items():
        if argument.is_added:
            is_omitted = estimate.arguments[key] <= thresholds.min_added
        else:
            may_be_invented = not (argument.is_required or argument.is_mentioned)
            is_omitted = may_be_invented and estimate.arguments[key] < thresholds.min_optional
        if is_omitted:
            omitted_keys.append(key)
    return Action("send", tuple(omitted_keys))


def score_call(estimate: CallEstimate, action: Action, classifiers: Classifiers) -> ScoredCall:
    """Return the call as `action` leaves it, with its confidence."""
    omitted_keys = action.omitted_keys
    confidence = predict_probability(classifiers.call, stack_features(estimate, omitted_keys))
    # An added argument that is not sent was never part of the model's own call.
    arguments = estimate.features.arguments
    hidden_keys = [
        key for key in arguments if arguments[key].is_added and (action.kind != "send" or key in omitted_keys)
    ]
    return ScoredCall(
        remove_arguments(estimate.features.call, {*omitted_keys, *hidden_keys}),
        confidence,
        argument_confidence={
            key: value for key, value in estimate.arguments.items() if key not in hidden_keys
        },
        withheld_arguments=tuple(key for key in omitted_keys if key not in hidden_keys),
    )


def _compute_surprisal(probability: float) -> float:
    return math.sqrt(-math.log(max(probability, _MIN_PROBABILITY)))
