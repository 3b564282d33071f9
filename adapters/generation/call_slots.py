"""Tracks each call of a choice across attempts, so that a repair neither loses nor duplicates one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..messages import ToolCall
from ..schema.validation import ValidationIssue
from .value_guard.guard import ValueReview


@dataclass(frozen=True)
class CallSlot:
    """The latest version of one call. `call` is None if the output there could not be parsed."""

    call: ToolCall | None = None
    issues: tuple[ValidationIssue, ...] = ()
    review: ValueReview = field(default_factory=ValueReview)

    @property
    def is_valid(self) -> bool:
        return self.call is not None and not self.issues and not self.review.refusals

    @property
    def needs_repair(self) -> bool:
        return not self.is_valid and not self.review.refusals


CallSlots = tuple[CallSlot, ...]


def assign_calls(slots: CallSlots, calls: Sequence[ToolCall]) -> list[tuple[CallSlot, ToolCall | None]]:
    """Pair each of `slots` with the one of `calls` that repairs it, or with None.

    A model often repeats its other calls in a repair. Those are dropped. An unparsed slot may stand for
    several calls, so it is followed by a new slot for each call that is left over.
    """
    settled_calls = [slot.call for slot in slots if slot.call and not slot.needs_repair]
    settled_identities = list(map(_get_identity, settled_calls))
    candidates = [call for call in calls if _get_identity(call) not in settled_identities]
    pending_calls = {index: slot.call for index, slot in enumerate(slots) if slot.call and slot.needs_repair}
    assigned_calls: dict[int, ToolCall] = {}

    pairs = [(index, candidate) for index in pending_calls for candidate in candidates]
    pairs.sort(key=lambda pair: _compute_similarity(pending_calls[pair[0]], pair[1]), reverse=True)
    for index, candidate in pairs:
        if index in assigned_calls or candidate not in candidates:
            continue
        if not _is_variant(candidate, settled_calls, pending_calls[index]):
            assigned_calls[index] = candidate
            candidates.remove(candidate)

    assignments: list[tuple[CallSlot, ToolCall | None]] = []
    for index, slot in enumerate(slots):
        if slot.call is None and candidates:
            assignments += [(slot, call) for call in candidates]
            candidates = []
        else:
            assignments.append((slot, assigned_calls.get(index)))
    return assignments


def _is_variant(candidate: ToolCall, settled_calls: list[ToolCall], pending_call: ToolCall) -> bool:
    """Return True if `candidate` rewrites one of `settled_calls` instead of repairing `pending_call`."""
    if _count_equal_arguments(pending_call, candidate):
        return False
    similarity = _compute_similarity(pending_call, candidate)
    return any(_compute_similarity(call, candidate) > similarity for call in settled_calls)


def _compute_similarity(first: ToolCall, second: ToolCall) -> tuple[bool, int]:
    return first.name == second.name, _count_equal_arguments(first, second)


def _count_equal_arguments(first: ToolCall, second: ToolCall) -> int:
    first_arguments, second_arguments = _parse_arguments(first), _parse_arguments(second)
    if not isinstance(first_arguments, dict) or not isinstance(second_arguments, dict):
        return 0
    return sum(member in first_arguments.items() for member in second_arguments.items())


def _get_identity(call: ToolCall) -> tuple[str, Any]:
    """Return a value that compares equal for calls that differ only in JSON formatting."""
    return call.name, _parse_arguments(call)


def _parse_arguments(call: ToolCall) -> Any:
    try:
        return json.loads(call.arguments)
    except (ValueError, RecursionError):
        return call.arguments
