"""Converts calls to the named features that a profile's classifiers weigh. None costs a forward pass."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ...messages import ToolCall, ToolDefinition
from ...schema.validation import Schema
from ..output_validation import parse_document
from .argument_features import COMPOSED_KEY_PATTERN, ArgumentDescriber, ArgumentFeatures, list_scalars
from .call_logprobs import ArgumentLogprobs, CallLogprobs
from .conversation import Conversation
from .feature_values import Features, compute_improbability, compute_log_odds, drop_zeros
from .grounding import (
    count_words,
    extract_terms,
    extract_text_terms,
    is_number_term,
)
from .tool_info import ToolInfo

_MAX_COMPARED_TOOLS = 64
_RARE_FEATURE_SCALE = 2  # lets a feature gain weight from few cases, despite the prior


@dataclass(frozen=True)
class CallFeatures:
    call: ToolCall
    values: Features
    arguments: Mapping[str, ArgumentFeatures]


class FeatureExtractor:
    """Extracts the features of calls that were generated for one conversation."""

    def __init__(
        self, conversation: Conversation, tools: Sequence[ToolDefinition], schemas: Mapping[str, Schema]
    ) -> None:
        self._conversation = conversation
        self._tools = {tool.name: ToolInfo(tool, schemas[tool.name]) for tool in tools}

    def extract_features(self, calls: Sequence[tuple[ToolCall, CallLogprobs]]) -> list[CallFeatures]:
        """Return the features of each of `calls`, which form one reply and name known tools."""
        parsed_arguments = [_parse_arguments(call) for call, _ in calls]
        documents = [
            _select_own_arguments(arguments, logprobs)
            for arguments, (_, logprobs) in zip(parsed_arguments, calls, strict=True)
        ]
        unexplained_terms = set(self._conversation.request_terms)
        for (call, _), document in zip(calls, documents, strict=True):
            unexplained_terms -= self._tools[call.name].topic_terms
            unexplained_terms.difference_update(*map(extract_terms, list_scalars(document)))

        results = []
        for index, ((call, logprobs), document) in enumerate(zip(calls, documents, strict=True)):
            tool = self._tools[call.name]
            all_arguments = parsed_arguments[index]
            describer = ArgumentDescriber(self._conversation, tool, all_arguments, unexplained_terms)
            arguments = {
                key: describer.describe_argument(key, logprobs.arguments.get(key, ArgumentLogprobs()))
                for key in all_arguments
            }
            omitted_keys = [key for key in tool.properties if key not in document]
            values = {
                "reply_opening_log_odds": compute_log_odds(calls[0][1].opening),
                "added_call_improbability": compute_improbability(logprobs.opening) if index else 0,
                "name_improbability": compute_improbability(logprobs.name),
                "closing_improbability": compute_improbability(logprobs.closing),
                "is_added_call": index > 0,
                "unexplained_terms": math.log1p(count_words(unexplained_terms)),
                "has_unexplained_number": any(map(is_number_term, unexplained_terms)),
                "omitted_arguments": math.log1p(len(omitted_keys)),
                "omits_named_argument": any(
                    extract_text_terms(key) & (self._conversation.request_terms - tool.name_terms)
                    for key in omitted_keys
                ),
                "has_composed_argument": any(map(COMPOSED_KEY_PATTERN.search, document)),
                **self._describe_overlap(tool, unexplained_terms),
                **self._describe_history(call, document),
            }
            if self._conversation.follows_result:  # A model's readiness to call differs after a result.
                values["result_opening_log_odds"] = values.pop("reply_opening_log_odds")
            results.append(CallFeatures(call, drop_zeros(values), arguments))
        return results

    def _describe_overlap(self, tool: ToolInfo, unexplained_terms: set[str]) -> Features:
        request_terms = self._conversation.request_terms
        if self._conversation.language != tool.language:
            return {"is_other_language": True}
        shared_count = len(request_terms & tool.topic_terms)
        other_tools = islice(self._tools.values(), _MAX_COMPARED_TOOLS)
        max_shared_count = max(len(request_terms & other.topic_terms) for other in other_tools)
        return {
            "name_overlap": len(request_terms & tool.name_terms) / max(len(tool.name_terms), 1),
            "description_overlap": math.log1p(shared_count),
            "unexplained_fraction": len(unexplained_terms - tool.schema_terms) / max(len(request_terms), 1),
            "has_no_overlap": not shared_count,
            "other_tool_has_more_overlap": max_shared_count > shared_count,
        }

    def _describe_history(self, call: ToolCall, document: dict[str, Any]) -> Features:
        conversation = self._conversation
        repeat_count = conversation.count_identical_calls(call)
        if not conversation.follows_result:
            was_called = conversation.has_called_tool(call.name, in_this_turn=False)
            return {"follows_up_on_tool": was_called and not repeat_count, "repeats_call": repeat_count > 0}
        is_same_tool = conversation.has_called_tool(call.name, in_this_turn=True)
        uses_result = any(
            conversation.result_index.contains_verbatim(scalar)
            and not conversation.request_index.contains_verbatim(scalar)
            for scalar in list_scalars(document)
        )
        called_tools = [
            self._tools[item.name] for item in conversation.turn_calls if item.name in self._tools
        ]
        # "flight" does not show that `book_flight` is requested, once `search_flights` has run.
        new_terms = self._tools[call.name].summary_terms.difference(
            *(tool.topic_terms for tool in called_tools)
        )
        is_next_step_named = bool(new_terms & conversation.request_terms)
        has_unmentioned_value = not all(map(conversation.index.compute_coverage, list_scalars(document)))
        return {
            "follows_result": True,
            "next_step_is_named": _RARE_FEATURE_SCALE * is_next_step_named,
            "next_step_is_not_named": _RARE_FEATURE_SCALE * (not is_same_tool and not is_next_step_named),
            "same_tool_with_unmentioned_value": _RARE_FEATURE_SCALE
            * (is_same_tool and has_unmentioned_value and not conversation.result_is_error),
            "result_repeats": math.log2(1 + repeat_count),
            "repeats_on_retry_hint": _RARE_FEATURE_SCALE
            * (repeat_count > 0 and conversation.result_suggests_retry),
            "same_tool_after_result": is_same_tool,
            "corrects_after_error": _RARE_FEATURE_SCALE
            * (is_same_tool and not repeat_count and conversation.result_is_error),
            "other_tool_after_error": not is_same_tool and conversation.result_is_error,
            "uses_result": uses_result,
        }


def _parse_arguments(call: ToolCall) -> dict[str, Any]:
    document = parse_document(call.arguments)
    return document if isinstance(document, dict) else {}


def _select_own_arguments(arguments: dict[str, Any], logprobs: CallLogprobs) -> dict[str, Any]:
    """Leave out the added arguments, so that adding one changes no feature of the call."""
    added_keys = {key for key, argument in logprobs.arguments.items() if argument.is_added}
    return {key: value for key, value in arguments.items() if key not in added_keys}
