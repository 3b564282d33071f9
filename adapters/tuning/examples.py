"""Runs a case without withholding any call, and labels the calls that the model makes."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

from ..errors import RepairFailed
from ..evals import Case, score
from ..evals.scoring import PredictedCall, is_argument_correct
from ..generation.decision.features import CallFeatures
from ..generation.decision.profile import Thresholds
from ..generation.events import ContentDelta, ToolCalls
from ..generation.model import Model
from ..generation.pipeline import start_generation
from ..messages import ToolCall
from ..protocols.chat_request import ChatRequest
from ..protocols.http import encode_json, parse_body

MISSING_VALUE_TAGS = frozenset({"missing", "ask"})
# Only calls are scored, so an output that starts with this many pieces of text counts as an answer.
_MAX_TEXT_DELTAS = 8


@dataclass(frozen=True)
class Example:
    """A case, and the features of the calls that the model made for it."""

    case: Case
    calls: tuple[CallFeatures, ...]

    @property
    def lacks_value(self) -> bool:
        """Whether the correct reply asks for a required value."""
        return not self.case.wants_call and not MISSING_VALUE_TAGS.isdisjoint(map(str.lower, self.case.tags))

    @property
    def follows_result(self) -> bool:
        return bool(self.case.messages[-1]["role"] == "tool")

    def is_reply_correct(self, calls: Sequence[ToolCall]) -> bool:
        return score(replace(self.case, says=()), list(map(_parse_call, calls))).right

    def is_tool_requested(self, call: ToolCall) -> bool:
        is_expected = any(expected.name == call.name for expected in self.case.expected)
        return is_expected or self.case.any_call or self.lacks_value

    def label_calls(self, calls: Sequence[ToolCall]) -> list[bool]:
        """Return whether each of `calls` is correct. The last one is not if a further call is missing."""
        unmatched = list(self.case.expected)
        labels = []
        for call in map(_parse_call, calls):
            cases = ((item, replace(self.case, expected=(item,), says=())) for item in unmatched)
            match = next((item for item, case in cases if score(case, [call]).right), None)
            if match:
                unmatched.remove(match)
            labels.append(self.case.any_call or match is not None)
        if labels and len(calls) < len(self.case.expected):
            labels[-1] = False
        return labels

    def label_arguments(self, features: CallFeatures) -> dict[str, bool]:
        """Return whether each argument is correct, for those of which the case can tell."""
        name, arguments = _parse_call(features.call)
        if self.lacks_value:
            return self.label_provided_arguments(features)
        candidates = [
            {key: is_argument_correct(expected, key, arguments[key]) for key in features.arguments}
            for expected in self.case.expected
            if expected.name == name
        ]
        return max(candidates, key=lambda labels: sum(labels.values()), default={})

    def label_provided_arguments(self, features: CallFeatures) -> dict[str, bool]:
        """Return whether the conversation determines each required argument, where the case can tell."""
        required = {key: argument for key, argument in features.arguments.items() if argument.is_required}
        if not self.lacks_value:
            return dict.fromkeys(required, True) if self.is_tool_requested(features.call) else {}
        # The case does not say which value is missing: take the unmentioned ones, or else the least probable.
        missing_keys = [key for key, argument in required.items() if not argument.is_mentioned]
        missing_keys = (
            missing_keys
            or sorted(required, key=lambda key: required[key].values.get("value_improbability", 0))[-1:]
        )
        return {key: key not in missing_keys for key in required}


def generate_example(case: Case, model: Model, settings: Mapping[str, Any]) -> Example:
    """Run `case` on `model`, withholding nothing and generating every omitted argument."""
    model = copy(model)
    model.profile = model.profile.model_copy(update={"thresholds": Thresholds(min_added=0)})
    observed: list[list[CallFeatures]] = []
    body = {**settings, "messages": case.messages, "tools": case.tools}
    request = replace(
        parse_body(ChatRequest, encode_json(body)).to_generation_request(), on_features=observed.append
    )
    text_delta_count = 0
    with suppress(RepairFailed), closing(start_generation(request, model, Event())) as events:
        for event in events:
            if isinstance(event, ToolCalls):
                return Example(case, tuple(observed[-1]))
            text_delta_count += isinstance(event, ContentDelta)
            if text_delta_count >= _MAX_TEXT_DELTAS:
                break
    return Example(case, ())


def _parse_call(call: ToolCall) -> PredictedCall:
    return call.name, json.loads(call.arguments)
