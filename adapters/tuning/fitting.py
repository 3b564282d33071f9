"""Fits a profile's classifiers and thresholds to labelled examples. Nothing here runs the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..generation.decision.policy import (
    Action,
    CallEstimate,
    estimate_call,
    score_call,
    select_action,
    stack_features,
)
from ..generation.decision.profile import Classifiers, Profile, Thresholds
from .examples import Example
from .regression import Sample, fit_weights

THRESHOLD_GRID = tuple(step / 20 for step in range(21))
# The credit for a question where an answer is due, or the reverse. Either is better than a wrong call.
_OTHER_TEXT_UTILITY = 0.6
# Two errors are worse than others: spoiling a correct reply, and acting on a result without being asked.
_LOST_CALL_UTILITY = -0.5
_UNREQUESTED_STEP_UTILITY = -1.0
# A threshold moves only for a gain of more than this, for each unit that it moves. A tie changes nothing.
_THRESHOLD_CHANGE_COST = 1.5


@dataclass(frozen=True)
class Outcome:
    """What a profile makes of one example."""

    is_correct: bool
    actions: tuple[Action, ...]
    confidences: tuple[float, ...]  # of every generated call, sent or withheld
    labels: tuple[bool, ...]  # whether each of those calls is correct


def fit_profile(examples: Sequence[Example], prior: Profile) -> Profile:
    """Return `prior` with every classifier and threshold fitted."""
    classifiers = fit_decision_classifiers(examples, prior.classifiers)
    thresholds = _fit_thresholds(examples, classifiers, prior.thresholds)
    return fit_confidence(
        examples, prior.model_copy(update={"classifiers": classifiers, "thresholds": thresholds})
    )


def fit_confidence(examples: Sequence[Example], prior: Profile) -> Profile:
    """Return `prior` with only the confidence of calls fitted, which changes no decision."""
    samples: list[Sample] = []
    for example in examples:
        estimates = _estimate_calls(example, prior.classifiers)
        outcome = apply_profile(example, prior)
        for estimate, action, label in zip(estimates, outcome.actions, outcome.labels, strict=True):
            samples.append((stack_features(estimate, action.omitted_keys), label))
    weights = fit_weights(samples, prior.classifiers.call)
    return prior.model_copy(update={"classifiers": prior.classifiers.model_copy(update={"call": weights})})


def fit_decision_classifiers(examples: Sequence[Example], prior: Classifiers) -> Classifiers:
    calls = [(example, features) for example in examples for features in example.calls]
    provided_samples: list[Sample] = []
    argument_samples: list[Sample] = []
    for example, features in calls:
        for samples, labels in (
            (provided_samples, example.label_provided_arguments(features)),
            (argument_samples, example.label_arguments(features)),
        ):
            samples += [(features.arguments[key].values, label) for key, label in labels.items()]
    classifiers = prior.model_copy(
        update={
            "provided": fit_weights(provided_samples, prior.provided),
            "argument": fit_weights(argument_samples, prior.argument),
        }
    )
    # `requested` weighs the other two estimates, but cannot weigh its own.
    unrequested = classifiers.model_copy(update={"requested": {"bias": 1000}})
    requested_samples = [
        (stack_features(estimate_call(features, unrequested)), example.is_tool_requested(features.call))
        for example, features in calls
    ]
    return classifiers.model_copy(update={"requested": fit_weights(requested_samples, prior.requested)})


def apply_profile(example: Example, profile: Profile) -> Outcome:
    estimates = _estimate_calls(example, profile.classifiers)
    actions = tuple(select_action(estimate, profile.thresholds) for estimate in estimates)
    scored_calls = [
        score_call(estimate, action, profile.classifiers)
        for estimate, action in zip(estimates, actions, strict=True)
    ]
    calls = [scored.call for scored in scored_calls]
    sent_calls = [call for call, action in zip(calls, actions, strict=True) if action.kind == "send"]
    return Outcome(
        is_correct=example.is_reply_correct(sent_calls),
        actions=actions,
        confidences=tuple(scored.confidence for scored in scored_calls),
        labels=tuple(example.label_calls(calls)),
    )


def _fit_thresholds(examples: Sequence[Example], classifiers: Classifiers, prior: Thresholds) -> Thresholds:
    """Maximize the total utility by coordinate ascent."""
    tables = [_UtilityTable(example, classifiers) for example in examples if example.calls]

    def compute_objective(candidate: Thresholds) -> float:
        change = sum(abs(value - getattr(prior, name)) for name, value in candidate)
        return sum(table.get_utility(candidate) for table in tables) - _THRESHOLD_CHANGE_COST * change

    def iter_neighbors(center: Thresholds, name: str) -> Iterator[Thresholds]:
        yield center
        yield from (center.model_copy(update={name: value}) for value in THRESHOLD_GRID)

    thresholds = prior
    for name in [*Thresholds.model_fields] * 2:
        thresholds = max(iter_neighbors(thresholds, name), key=compute_objective)
    return thresholds


class _UtilityTable:
    """Scores each distinct decision on one example once."""

    def __init__(self, example: Example, classifiers: Classifiers) -> None:
        self._example = example
        self._classifiers = classifiers
        self._estimates = _estimate_calls(example, classifiers)
        self._is_correct_without_policy = apply_profile(example, Profile(format_version=1)).is_correct
        self._utilities: dict[tuple[Action, ...], float] = {}

    def get_utility(self, thresholds: Thresholds) -> float:
        actions = tuple(select_action(estimate, thresholds) for estimate in self._estimates)
        if actions not in self._utilities:
            self._utilities[actions] = self._compute_utility(actions)
        return self._utilities[actions]

    def _compute_utility(self, actions: tuple[Action, ...]) -> float:
        sent_calls = [
            score_call(estimate, action, self._classifiers).call
            for estimate, action in zip(self._estimates, actions, strict=True)
            if action.kind == "send"
        ]
        if not self._example.is_reply_correct(sent_calls):
            if sent_calls and not self._example.case.wants_call and self._example.follows_result:
                return _UNREQUESTED_STEP_UTILITY
            return _LOST_CALL_UTILITY if self._is_correct_without_policy else 0
        asks_user = any(action.kind == "missing_value" for action in actions)
        return 1 if sent_calls or asks_user == self._example.lacks_value else _OTHER_TEXT_UTILITY


def _estimate_calls(example: Example, classifiers: Classifiers) -> list[CallEstimate]:
    return [estimate_call(features, classifiers) for features in example.calls]
