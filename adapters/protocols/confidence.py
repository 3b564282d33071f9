"""Converts the scored and the withheld calls of finished choices to entries of the `surecall` field."""

from collections.abc import Iterable
from typing import Any

from ..confidence_report import CallConfidence, ConfidenceReport, WithheldCall
from ..generation.events import ChoiceFinished, ScoredCall
from .http import JsonObject
from .tool_set import ToolSet

_DECIMAL_PLACES = 4


def format_confidence(
    choices: Iterable[ChoiceFinished], tool_set: ToolSet, *, include_ids: bool = True
) -> JsonObject:
    """Return the `calls` and `withheld_calls` entries. Tools have the names that the client gave them."""
    calls = []
    withheld_calls = []
    for choice in choices:
        calls += [
            CallConfidence(
                id=scored.call.id if include_ids else None,
                withheld_arguments=scored.withheld_arguments,
                **_get_shared_fields(scored, choice, tool_set),
            )
            for scored in choice.scored_calls
        ]
        withheld_calls += [
            WithheldCall(
                arguments=withheld.scored.call.arguments,
                reason=withheld.reason,
                missing_arguments=withheld.missing_arguments,
                **_get_shared_fields(withheld.scored, choice, tool_set),
            )
            for withheld in choice.withheld_calls
        ]
    return ConfidenceReport(tuple(calls), tuple(withheld_calls)).to_json_object()


def _get_shared_fields(scored: ScoredCall, choice: ChoiceFinished, tool_set: ToolSet) -> dict[str, Any]:
    tool = tool_set.get_tool(scored.call.name)
    return {
        "choice": choice.choice_index,
        "name": tool.definition.name,
        "namespace": tool.namespace,
        "confidence": round(scored.confidence, _DECIMAL_PLACES),
        "argument_confidence": {
            key: round(confidence, _DECIMAL_PLACES) for key, confidence in scored.argument_confidence.items()
        },
    }
