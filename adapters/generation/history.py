"""Normalizes message histories with missing, reordered or duplicated tool calls and results."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace

from ..errors import InvalidRequest
from ..messages import Message, ToolCall


@dataclass
class _CallRound:
    """An assistant message with tool calls, and the results matched so far, by call index."""

    message: Message
    results: dict[int, str] = field(default_factory=dict)

    @property
    def pending_indices(self) -> list[int]:
        return [index for index in range(len(self.message.calls)) if index not in self.results]

    def assign_result(self, result: Message) -> bool:
        """Assign `result` to the first pending call that has its id. Return False if there is none."""
        for index in self.pending_indices:
            if self.message.calls[index].id == result.call_id:
                self.results[index] = result.content
                return True
        return False

    def find_candidate_indices(self, result: Message) -> list[int]:
        """Return the pending calls of the tool that `result` names or, failing that, all pending calls."""
        indices = self.pending_indices
        return [index for index in indices if self.message.calls[index].name == result.name] or indices

    def to_messages(self, missing_result_text: str) -> list[Message]:
        # Ids may be missing or repeated, so the index makes each one unique within the message.
        calls = [replace(call, id=f"{call.id}/{index}") for index, call in enumerate(self.message.calls)]
        results = [
            Message("tool", self.results.get(index, missing_result_text), call_id=call.id, name=call.name)
            for index, call in enumerate(calls)
        ]
        return [replace(self.message, calls=tuple(calls)), *results]


def normalize_messages(messages: Iterable[Message], missing_result_text: str) -> tuple[Message, ...]:
    """Return a history in which each assistant message appears once, followed by its results in call order.

    A call without a result gets `missing_result_text`. Consecutive system messages are merged.
    """
    normalized: list[Message] = []
    for entry in _group_call_rounds(messages):
        if isinstance(entry, _CallRound):
            normalized += entry.to_messages(missing_result_text)
        elif entry.role == "system" and normalized and normalized[-1].role == "system":
            normalized[-1] = Message("system", f"{normalized[-1].content}\n\n{entry.content}")
        else:
            normalized.append(entry)
    return tuple(normalized)


def get_message_texts(message: Message) -> list[str]:
    """Return the content of `message` and the arguments of each of its calls."""
    return [message.content, *(call.arguments for call in message.calls)]


def _group_call_rounds(messages: Iterable[Message]) -> list[Message | _CallRound]:
    """Replace each message that has tool calls, and the results of those calls, with a `_CallRound`."""
    entries: list[Message | _CallRound] = []
    rounds_by_call_id: dict[str, _CallRound] = {}  # covers all rounds, since a result may arrive late
    current_round: _CallRound | None = None
    unmatched_results: list[Message] = []
    for message in messages:
        if message.role == "tool":
            call_round = rounds_by_call_id.get(message.call_id)
            if call_round is None or not call_round.assign_result(message):
                unmatched_results.append(message)
            continue
        if current_round and message.calls == current_round.message.calls:
            # Some clients append the assistant message again before each of its results.
            is_duplicate = len(unmatched_results) < len(current_round.pending_indices)
            if is_duplicate:
                continue
        entries += _assign_unmatched_results(unmatched_results, current_round, rounds_by_call_id)
        unmatched_results = []
        if message.calls:
            current_round = _CallRound(message)
            rounds_by_call_id |= {call.id: current_round for call in message.calls if call.id}
            entries.append(current_round)
        else:
            current_round = None
            entries.append(message)
    entries += _assign_unmatched_results(unmatched_results, current_round, rounds_by_call_id)
    return entries


def _assign_unmatched_results(
    results: list[Message], call_round: _CallRound | None, known_call_ids: Container[str]
) -> list[Message]:
    """Assign results with a missing or unknown id to pending calls. Return those that remain unassigned.

    Raises InvalidRequest if a result could answer more than one call.
    """
    if call_round is None:
        return results
    unassigned = []
    # A tool name narrows the choice, so results that name a called tool go first.
    called_names = {call.name for call in call_round.message.calls}
    anonymous_results = [result for result in results if result.call_id not in known_call_ids]
    is_complete = len(anonymous_results) >= len(call_round.pending_indices)
    for result in sorted(results, key=lambda result: result.name not in called_names):
        indices = [] if result.call_id in known_call_ids else call_round.find_candidate_indices(result)
        # Protocols without ids pair by position, which is reliable only if no result is missing.
        has_conflicting_id = result.call_id and any(call_round.message.calls[index].id for index in indices)
        if len(indices) > 1 and (has_conflicting_id or not is_complete):
            raise _build_ambiguity_error(result, [call_round.message.calls[index] for index in indices])
        if indices:
            call_round.results[indices[0]] = result.content
        else:
            unassigned.append(result)
    return unassigned


def _build_ambiguity_error(result: Message, calls: list[ToolCall]) -> InvalidRequest:
    problem = f"the id {result.call_id!r:.80}, which no call has" if result.call_id else "no call id"
    call_labels = ", ".join(f"{call.id!r} ({call.name})" for call in calls)
    return InvalidRequest(
        f"A tool result has {problem}, and could answer any of {len(calls)} calls: {call_labels:.300}. "
        "Give it the id of its call.",
        param="messages",
    )
