"""Parses a partially generated slot value, and predicts how it continues and where it ends.

A slot is a position in a `DraftTemplate` where the model writes a free value, such as a string argument.
The numeric literals are heuristic probabilities.
"""

import re
from typing import NamedTuple

from ...draft_template import Slot
from .context_scorer import ContextScorer, MatchHistory
from .prompt_lookup import SOURCE_SEPARATOR, PromptLookup, SourceMatch

_MAX_VALUE_BYTES = 256  # only this suffix of a longer value is kept
_MAX_PHRASE_BYTES = 48  # a longer value is a copied passage, which is expected to end with its source
_MAX_VALUE_CANDIDATES = 5
_TEXT_KINDS = ("string", "bare")
# The end of a source, sentence punctuation, a closing quote, a newline, or CJK punctuation.
_CLAUSE_END_PATTERN = re.compile(
    rb"""\0|$|[.?!;:)](?:\s|\0|$|\\)|\\?["']\W|\\?["']$|\\n|\n|\xe3\x80|\xef\xbc"""
)
# A comma, an opening parenthesis or an English function word.
_PHRASE_END_PATTERN = re.compile(
    rb",| (?:\(|(?:a|an|and|are|as|at|by|for|from|in|is|of|on|or|that|the|to|using|which|with)\b)"
)


class SlotState(NamedTuple):
    """The parser state inside a slot."""

    slot: Slot
    value: bytes = b""
    bracket_depth: int = 0  # `json` slots only
    is_in_string: bool = False  # `json` slots only
    is_after_backslash: bool = False
    source_match: SourceMatch | None = None  # the source that a draft is copying this value from

    def consume_byte(self, byte: bytes) -> tuple["SlotState", bytes]:
        """Return the next state and the bytes that follow the slot, which are empty until the slot ends."""
        slot = self.slot
        value = self.value[-_MAX_VALUE_BYTES:] + byte
        if slot.kind == "number":
            if byte in b"0123456789.-+eE":
                return SlotState(slot, value), b""
            return self, byte

        bracket_depth = self.bracket_depth
        is_in_string = self.is_in_string
        if slot.kind == "json":
            if not is_in_string and bracket_depth == 0 and byte in b",]})\n":
                return self, byte
            if byte == b'"' and not self.is_after_backslash:
                is_in_string = not is_in_string
            elif not is_in_string and byte in b"[{":
                bracket_depth += 1
            elif not is_in_string and byte in b"]}":
                bracket_depth -= 1
        else:
            terminator = slot.terminator.encode()
            if terminator and value.endswith(terminator) and not self.is_after_backslash:
                return SlotState(slot, value.removesuffix(terminator)), terminator
        allows_escapes = slot.kind in ("string", "json")
        starts_escape = allows_escapes and byte == b"\\" and not self.is_after_backslash
        return SlotState(slot, value, bracket_depth, is_in_string, starts_escape), b""


class SlotPrediction(NamedTuple):
    probability: float
    fragment: bytes  # the predicted next bytes; may be empty
    state: SlotState  # after `fragment`
    ends_slot: bool


def predict_slot(
    state: SlotState,
    history: MatchHistory,
    output_tail: bytes,
    context_scorer: ContextScorer,
    prompt_lookup: PromptLookup,
) -> list[SlotPrediction]:
    """Return the likely continuations of `state`. `output_tail` ends with the slot's value so far."""
    if state.source_match:
        return _predict_from_source(state, state.source_match, probability=1)
    slot = state.slot
    value = state.value
    if slot.kind in ("prose", "bare"):
        completion = _complete_terminator(slot.terminator.encode(), value)
        if completion:
            next_state = state._replace(value=value + completion)
            return [SlotPrediction(0.7, completion, next_state, ends_slot=False)]

    predictions: list[SlotPrediction] = []
    if slot.kind in ("string", "bare", "number"):
        predictions = _predict_whole_values(state, context_scorer.score_values(slot, history))
    remaining_probability = 1.0 - sum(prediction.probability for prediction in predictions)
    if slot.kind == "number":
        if value:
            predictions.append(SlotPrediction(remaining_probability * 0.4, b"", state, ends_slot=True))
        return predictions

    is_json_escaped = slot.kind == "string"
    source_match = None
    if value and slot.kind in _TEXT_KINDS:
        source_match = prompt_lookup.find_value(value, is_json_escaped)
    if source_match is None:
        source_match = prompt_lookup.find_longest_suffix(output_tail, is_json_escaped)
    if source_match:
        predictions += _predict_from_source(state, source_match, remaining_probability)
    elif value and slot.kind == "string":
        predictions.append(SlotPrediction(remaining_probability * 0.35, b"", state, ends_slot=True))
    return predictions


def _complete_terminator(terminator: bytes, value: bytes) -> bytes:
    """Return the rest of `terminator` if `value` ends with at least its first two bytes, or else b""."""
    for prefix_length in range(len(terminator) - 1, 1, -1):
        if value.endswith(terminator[:prefix_length]):
            return terminator[prefix_length:]
    return b""


def _predict_whole_values(state: SlotState, candidate_weights: dict[bytes, float]) -> list[SlotPrediction]:
    """Predict the highest-weighted candidate values that start with `state.value`."""
    prefix = state.value
    weights = {value: weight for value, weight in candidate_weights.items() if value.startswith(prefix)}
    unlisted_value_weight = 0.5 if prefix else 1
    total_weight = sum(weights.values()) + unlisted_value_weight
    top_values = sorted(weights, key=weights.__getitem__, reverse=True)[:_MAX_VALUE_CANDIDATES]
    return [
        SlotPrediction(
            probability=weights[value] / total_weight * 0.93,
            fragment=value[len(prefix) :],
            state=SlotState(state.slot, value),
            ends_slot=True,
        )
        for value in top_values
    ]


def _predict_from_source(state: SlotState, match: SourceMatch, probability: float) -> list[SlotPrediction]:
    """Split `probability` between copying the next fragment of `match` and ending the slot."""
    fragment = match.get_next_fragment()
    is_text = state.slot.kind in _TEXT_KINDS
    matches_whole_value = is_text and match.length == len(state.value)
    # The longer the match, the more likely it is that the output keeps following the source.
    copy_probability = 1 - 1 / (1 + (match.length / 14) ** 1.4)
    if matches_whole_value:
        copy_probability = max(copy_probability, 0.9)
    probability *= copy_probability
    end_probability = 0.0
    if is_text:
        end_probability = _estimate_end_probability(state, match, fragment, matches_whole_value)

    predictions = []
    if fragment:
        next_state = state._replace(value=state.value + fragment, source_match=match.extend_by(fragment))
        predictions.append(
            SlotPrediction(probability * (1 - end_probability), fragment, next_state, ends_slot=False)
        )
    if end_probability:
        predictions.append(SlotPrediction(probability * end_probability, b"", state, ends_slot=True))
    return predictions


def _estimate_end_probability(
    state: SlotState, match: SourceMatch, next_fragment: bytes, matches_whole_value: bool
) -> float:
    """Return the probability that a value copied from `match` ends before `next_fragment`."""
    value = state.value
    if not next_fragment or (next_fragment == b'"' and state.slot.kind == "string"):
        return 1
    if not value or value.endswith(b" "):
        return 0
    if next_fragment[:1].isalnum() and value[-1:].isalnum():  # inside a word
        return 0.03
    value_start = match.end - len(value)
    preceding_byte = match.text[value_start - 1 : value_start]
    if matches_whole_value and preceding_byte in (b'"', b"'", b"`"):  # the source quotes the value
        return 0.95 if next_fragment.endswith(preceding_byte) else 0.02
    if len(value) > _MAX_PHRASE_BYTES:
        is_at_last_source_byte = match.text[match.end + 1 : match.end + 2] in (b"", SOURCE_SEPARATOR)
        return 0.3 if is_at_last_source_byte else 0.01
    if _CLAUSE_END_PATTERN.match(match.text, match.end):
        return 0.9
    num_words = value.count(b" ") + 1
    if _PHRASE_END_PATTERN.match(match.text, match.end):
        return 0.8 if num_words <= 3 else 0.3
    if not next_fragment.startswith(b" "):
        return 0.25
    last_word = value.rpartition(b" ")[2]
    if last_word[:1].isupper():  # a proper noun continues while its words are capitalized
        return 0.1 if next_fragment[1:2].isupper() else 0.6
    return 0.5 if num_words <= 2 else 0.15
