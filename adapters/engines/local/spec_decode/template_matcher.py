"""Matches the output against its draft template with beam search, and predicts the text that follows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...base import DraftHints
from ...draft_template import Alternation, MemberList, Repetition, Slot
from .context_scorer import ContextScorer, MatchHistory
from .prompt_lookup import PromptLookup
from .slot_predictor import SlotState, predict_slot

# The unmatched template nodes as an immutable linked list: (top node, rest), or None if it is empty.
# A node is a `DraftTemplate`, literal bytes, a `SlotState`, a `_MemberListState` or a `_RepetitionState`.
_NodeStack = tuple[Any, Any] | None

_BEAM_WIDTH = 4
_MAX_HISTORY_ENTRIES = 48
_OUTPUT_TAIL_BYTES = 256
_MIN_HYPOTHESIS_PROBABILITY = 1e-9  # relative to the best hypothesis; prevents underflow
# A literal byte has likelihood 1, so a literal is preferred where both it and a slot match.
_SLOT_BYTE_LIKELIHOOD = 0.5
_OUT_OF_ORDER_MEMBER_PROBABILITY = 0.02
_REQUIRED_MEMBER_THRESHOLD = 0.9  # a member with a higher prior is expected even out of order
# When a member list occurs again, it tends to have the members that it had before.
_REPEATED_MEMBER_PROBABILITY = 0.95
_NEW_MEMBER_PROBABILITY = 0.1


class Hypothesis(NamedTuple):
    """One possible parse of the output so far."""

    probability: float
    stack: _NodeStack
    history: MatchHistory = ()


class _MemberListState(NamedTuple):
    """The position between two members of a `MemberList`."""

    member_list: MemberList
    matched_indices: tuple[int, ...] = ()


class _RepetitionState(NamedTuple):
    """The position after an item of a `Repetition`."""

    repetition: Repetition


class TemplateMatcher:
    def __init__(self, hints: DraftHints, earlier_outputs: bytes) -> None:
        self._context_scorer = ContextScorer(hints.source_texts)
        self._prompt_lookup = PromptLookup(hints.source_texts, earlier_outputs)
        self._hypotheses = list(self._expand_hypothesis(Hypothesis(1.0, (hints.template, None))))

    def consume_text(self, text: bytes) -> None:
        """Advance the beam over newly generated `text`."""
        self._prompt_lookup.output += text
        for index in range(len(text)):
            hypotheses = self._consume_byte(self._hypotheses, text[index : index + 1])
            max_probability = max((hypothesis.probability for hypothesis in hypotheses), default=0) or 1
            self._hypotheses = [
                Hypothesis(max(probability / max_probability, _MIN_HYPOTHESIS_PROBABILITY), stack, history)
                for probability, stack, history in hypotheses
            ]

    def get_hypotheses(self) -> list[Hypothesis]:
        """Return the hypotheses that predict more text. An output that left the template counts as prose."""
        hypotheses = [hypothesis for hypothesis in self._hypotheses if hypothesis.stack]
        if not hypotheses:
            return [Hypothesis(1.0, (SlotState(Slot("prose")), None))]
        # The total includes the hypotheses that the output is complete.
        total = sum(hypothesis.probability for hypothesis in self._hypotheses)
        return [Hypothesis(probability / total, stack, history) for probability, stack, history in hypotheses]

    def is_in_prose(self) -> bool:
        """Return whether the output is more likely than not to be inside a `prose` slot."""
        prose_probability = sum(
            probability
            for probability, stack, _ in self.get_hypotheses()
            if stack and isinstance(stack[0], SlotState) and stack[0].slot.kind == "prose"
        )
        return prose_probability > 0.5

    def predict_continuations(
        self, hypothesis: Hypothesis, drafted_text: bytes, min_probability: float
    ) -> Iterator[tuple[bytes, Hypothesis]]:
        """Yield each fragment that may follow the output plus `drafted_text`, and the next hypothesis."""
        for probability, stack, history in self._expand_hypothesis(hypothesis, min_probability):
            if not stack:
                continue
            node, rest = stack
            if isinstance(node, bytes):
                yield node, Hypothesis(probability, rest, history)
                continue
            output_tail = bytes(self._prompt_lookup.output[-_OUTPUT_TAIL_BYTES:]) + drafted_text
            terminator = node.slot.terminator.encode()
            predictions = predict_slot(node, history, output_tail, self._context_scorer, self._prompt_lookup)
            for slot_probability, fragment, state, ends_slot in predictions:
                successor = Hypothesis(probability * slot_probability, (state, rest), history)
                if ends_slot:
                    yield fragment, _close_slot(successor)
                elif fragment and terminator and state.value.endswith(terminator):
                    yield from self._continue_after_terminator(fragment, terminator, _close_slot(successor))
                else:
                    yield fragment, successor

    def _continue_after_terminator(
        self, fragment: bytes, terminator: bytes, hypothesis: Hypothesis
    ) -> Iterator[tuple[bytes, Hypothesis]]:
        """Extend a `fragment` that completes `terminator` with the rest of the following literal."""
        for probability, stack, history in self._expand_hypothesis(hypothesis):
            node, rest = stack or (None, None)
            if isinstance(node, bytes) and node.startswith(terminator):
                yield fragment + node[len(terminator) :], Hypothesis(probability, rest, history)

    def _consume_byte(self, hypotheses: list[Hypothesis], byte: bytes) -> list[Hypothesis]:
        """Return the successors of the `hypotheses` that accept `byte`."""
        expanded: list[Hypothesis] = []  # inside a literal, or already expanded after a slot
        unexpanded: list[Hypothesis] = []  # inside a slot, or at the end of a literal
        for probability, stack, history in hypotheses:
            node, rest = stack or (b"", None)
            if isinstance(node, SlotState):
                state, trailing_bytes = node.consume_byte(byte)
                successor = Hypothesis(probability * _SLOT_BYTE_LIKELIHOOD, (state, rest), history)
                if not trailing_bytes:
                    unexpanded.append(successor)
                elif state.value or state.slot.terminator:  # an undelimited slot cannot be empty
                    # The bytes that ended the slot belong to the nodes after it.
                    after_slot = list(self._expand_hypothesis(_close_slot(successor)))
                    for index in range(len(trailing_bytes)):
                        after_slot = self._consume_byte(after_slot, trailing_bytes[index : index + 1])
                    expanded += after_slot
            elif node == byte:
                unexpanded.append(Hypothesis(probability, rest, history))
            elif node.startswith(byte):
                expanded.append(Hypothesis(probability, (node[1:], rest), history))
        # Prune before expanding, so that an ambiguous template cannot grow the beam exponentially.
        unexpanded.sort(key=lambda hypothesis: -hypothesis.probability)
        for hypothesis in unexpanded[:_BEAM_WIDTH]:
            expanded += self._expand_hypothesis(hypothesis)
        return expanded

    def _expand_hypothesis(self, root: Hypothesis, min_probability: float = 0.0) -> Iterator[Hypothesis]:
        """Expand `root` into hypotheses whose stack is empty or has bytes or a `SlotState` on top."""
        pending = [root]
        while pending:
            hypothesis = pending.pop()
            probability, stack, history = hypothesis
            if probability < min_probability:
                continue
            node, rest = stack or (b"", None)
            if isinstance(node, bytes | SlotState):
                yield hypothesis
            elif isinstance(node, str):
                if node:
                    rest = (node.encode(errors="replace"), rest)
                pending.append(Hypothesis(probability, rest, history))
            elif isinstance(node, Slot):
                yield Hypothesis(probability, (SlotState(node), rest), history)
            elif isinstance(node, Alternation):
                priors = self._context_scorer.score_branches(node, history)
                for branch, prior in zip(node.branches, priors, strict=True):
                    if probability * prior >= min_probability:
                        new_history = (*history[-_MAX_HISTORY_ENTRIES:], (node, branch))
                        pending.append(Hypothesis(probability * prior, (branch.template, rest), new_history))
            elif isinstance(node, Repetition):
                pending.append(Hypothesis(probability, (node.item, (_RepetitionState(node), rest)), history))
            elif isinstance(node, _RepetitionState):
                repeat_probability = self._context_scorer.score_repetition(history)
                repeat_stack = (node.repetition.separator, (node.repetition, rest))
                pending.append(Hypothesis(probability * repeat_probability, repeat_stack, history))
                pending.append(Hypothesis(probability * (1 - repeat_probability), rest, history))
            elif isinstance(node, MemberList):
                pending += self._expand_member_list(_MemberListState(node), hypothesis, rest)
            elif isinstance(node, _MemberListState):
                pending += self._expand_member_list(node, hypothesis, rest)
            else:  # a concatenation
                for item in reversed(node):
                    rest = (item, rest)
                pending.append(Hypothesis(probability, rest, history))

    def _expand_member_list(
        self, state: _MemberListState, hypothesis: Hypothesis, rest: _NodeStack
    ) -> Iterator[Hypothesis]:
        """Yield one hypothesis for each member that may come next, and one that closes the list."""
        member_list, matched_indices = state
        history = hypothesis.history[-_MAX_HISTORY_ENTRIES:]
        separator = member_list.separator if matched_indices else ""
        last_index = matched_indices[-1] if matched_indices else -1
        matched_index_set = set(matched_indices)
        previous_members = {member for node, member in history if node is member_list}
        has_closed_before = (member_list, b"") in history

        remaining_probability = hypothesis.probability
        # Later members come first, then those that were skipped.
        for index in (*range(last_index + 1, len(member_list.members)), *range(last_index)):
            if index in matched_index_set:
                continue
            member = member_list.members[index]
            if index < last_index and member.probability <= _REQUIRED_MEMBER_THRESHOLD:
                prior = _OUT_OF_ORDER_MEMBER_PROBABILITY
            elif not has_closed_before:
                prior = self._context_scorer.score_member(member)
            elif member in previous_members:
                prior = _REPEATED_MEMBER_PROBABILITY
            else:
                prior = _NEW_MEMBER_PROBABILITY
            next_state = _MemberListState(member_list, (*matched_indices, index))
            stack = (separator, (member.template, (next_state, rest)))
            yield Hypothesis(remaining_probability * prior, stack, (*history, (member_list, member)))
            remaining_probability *= 1 - prior
        yield Hypothesis(remaining_probability, rest, (*history, (member_list, b"")))


def _close_slot(hypothesis: Hypothesis) -> Hypothesis:
    """Pop the `SlotState` from the top of the stack, and add its value to the history."""
    assert hypothesis.stack
    state, rest = hypothesis.stack
    history = (*hypothesis.history[-_MAX_HISTORY_ENTRIES:], (state.slot, state.value))
    return Hypothesis(hypothesis.probability, rest, history)
