"""Priors for the tool, keys and values of an output, from what the latest messages mention.

The numeric weights are approximate odds, fitted on replayed tool calls.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ....stemming import extract_stems
from ...draft_template import Alternation, Branch, MemberList, Slot

# How the output has matched its template so far, oldest first. The entries are (slot, value),
# (alternation, branch), (member list, member) and, when a member list closes, (member list, b"").
MatchHistory = tuple[tuple[Slot | Alternation | MemberList, bytes | Branch], ...]

_MAX_MESSAGES = 3
_MAX_MESSAGE_CHARACTERS = 1500
_MAX_MENTIONS = 48
_CONTEXT_CHARACTERS = 24  # searched for keywords before a mention; half as many are searched after it
_MESSAGE_AGE_DECAY = 0.2
_KEYWORD_MATCH_BOOST = 4
_MIN_MENTIONED_MEMBER_PROBABILITY = 0.75
# The probability of another item in a repetition, indexed by the number of unused mentions.
_REPETITION_PROBABILITIES = (0.15, 0.45, 0.65, 0.75)

_NUMBER_WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_NUMBER_PATTERN = re.compile(
    r"(?<![A-Za-z\d.^])-?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?(?:%| million)?"
    rf"|\b(?:{'|'.join(_NUMBER_WORDS[2:])})\b"
)
_STRING_PATTERN = re.compile(
    r"""(?<![A-Za-z\d])(?:'(?P<single_quoted>[^\n]{1,200}?)'|"(?P<double_quoted>[^"\n]{1,200})")"""
    r"(?![A-Za-z\d:])"
    r"|[“「](?P<unicode_quoted>[^”」]+)"
    r"|(?P<identifier>\b\w+(?:[-_./:@]+\w+)+|\b[A-Za-z]+\d\w*)"
    r"|(?<=[\w,:)] )(?P<proper_noun>[A-Z]\w+(?: [A-Z]\w+)*)"
)
# Keyed by the group of `_STRING_PATTERN` that matched.
_STRING_WEIGHTS = {
    "single_quoted": 3.0,
    "double_quoted": 3.0,
    "unicode_quoted": 3.0,
    "identifier": 0.6,
    "proper_noun": 1.2,
}
_NUMBER_WORD_WEIGHT = 1.5
_DIGITS_WEIGHT = 5.0


@dataclass(frozen=True)
class _Mention:
    """A number or string in a message that may become an argument value."""

    value: bytes
    weight: float
    context_stems: frozenset[str]
    is_in_latest_message: bool


class ContextScorer:
    def __init__(self, source_texts: Sequence[str]) -> None:
        self._messages = [text[-_MAX_MESSAGE_CHARACTERS:] for text in source_texts[:_MAX_MESSAGES]]
        self._branch_priors: dict[Alternation, list[float]] = {}

    def score_branches(self, alternation: Alternation, history: MatchHistory) -> list[float]:
        """Return the probability of each branch. The probabilities sum to 1."""
        if alternation not in self._branch_priors:
            self._branch_priors[alternation] = self._compute_branch_priors(alternation.branches)
        # Discount a keyword-selected branch that was already taken, such as a tool that was already called.
        taken_branches = {branch for node, branch in history if node is alternation}
        weights = [
            prior**0.35 * 0.5 if branch in taken_branches and branch.keywords else prior
            for branch, prior in zip(alternation.branches, self._branch_priors[alternation], strict=True)
        ]
        return _normalize_weights(weights)

    def score_member(self, member: Branch) -> float:
        """Return the probability that a member list includes `member`."""
        if member.keywords & self._latest_message_stems:
            return max(member.probability, _MIN_MENTIONED_MEMBER_PROBABILITY)
        return member.probability

    def score_repetition(self, history: MatchHistory) -> float:
        """Return the probability of another item, which rises with the latest message's unused mentions."""
        used_values = b"\0".join(value for _, value in history if isinstance(value, bytes))
        num_unused = sum(
            1
            for mention in (*self._number_mentions, *self._string_mentions)
            if mention.is_in_latest_message and mention.value not in used_values
        )
        return _REPETITION_PROBABILITIES[min(num_unused, len(_REPETITION_PROBABILITIES) - 1)]

    def score_values(self, slot: Slot, history: MatchHistory) -> dict[bytes, float]:
        """Return candidate values for `slot` with their odds against a value that is not listed."""
        is_number = slot.kind == "number"
        mentions = self._number_mentions if is_number else self._string_mentions
        used_indices, next_index = _align_mentions(mentions, history)
        weights: dict[bytes, float] = {}
        for index, mention in enumerate(mentions):
            if index in used_indices:
                weight = mention.weight * 0.03
            elif index == next_index:
                weight = mention.weight
            else:
                weight = mention.weight * 0.15
            if slot.keywords & mention.context_stems:
                weight *= _KEYWORD_MATCH_BOOST
            weights[mention.value] = weights.get(mention.value, 0) + weight

        for example in slot.examples:
            value = example.encode(errors="replace")
            is_mentioned = not is_number and example.lower() in self._lowercase_messages
            weight = 5 if is_mentioned and (slot, value) not in history else 0.6 / len(slot.examples)
            weights[value] = weights.get(value, 0) + weight

        previous_values = [value for node, value in history if node is slot and isinstance(value, bytes)]
        if previous_values:
            last_value = previous_values[-1]
            weights[last_value] = weights.get(last_value, 0) + _score_repeated_value(previous_values)
        return weights

    def _compute_branch_priors(self, branches: Sequence[Branch]) -> list[float]:
        """Score branches by keyword matches. As in IDF, a keyword that many branches share counts less."""
        matched_keywords = [branch.keywords & self._latest_message_stems for branch in branches]
        branch_counts = Counter(keyword for keywords in matched_keywords for keyword in keywords)
        scores = [
            sum(1 / branch_counts[keyword] for keyword in keywords) / (len(branch.keywords) or 1) ** 0.3
            for branch, keywords in zip(branches, matched_keywords, strict=True)
        ]
        max_score = max(scores)
        weights = [
            branch.probability * math.exp(3 * (score - max_score))
            for branch, score in zip(branches, scores, strict=True)
        ]
        return _normalize_weights(weights)

    @cached_property
    def _latest_message_stems(self) -> frozenset[str]:
        return extract_stems(self._messages[0] if self._messages else "")

    @cached_property
    def _lowercase_messages(self) -> str:
        return "\0".join(self._messages).lower()

    @cached_property
    def _number_mentions(self) -> list[_Mention]:
        return self._find_mentions(_NUMBER_PATTERN)

    @cached_property
    def _string_mentions(self) -> list[_Mention]:
        return self._find_mentions(_STRING_PATTERN)

    def _find_mentions(self, pattern: re.Pattern[str]) -> list[_Mention]:
        mentions: list[_Mention] = []
        for age, message in enumerate(self._messages):  # newest first
            for match in list(pattern.finditer(message))[: _MAX_MENTIONS - len(mentions)]:
                if match.lastgroup:
                    value = match[match.lastgroup]
                    weight = _STRING_WEIGHTS[match.lastgroup]
                else:
                    value = _normalize_number(match[0])
                    weight = _NUMBER_WORD_WEIGHT if match[0].isalpha() else _DIGITS_WEIGHT
                context_start = max(match.start() - _CONTEXT_CHARACTERS, 0)
                context_end = match.end() + _CONTEXT_CHARACTERS // 2
                mention = _Mention(
                    value=value.encode(errors="replace"),
                    weight=weight * _MESSAGE_AGE_DECAY**age,
                    context_stems=extract_stems(message[context_start:context_end]),
                    is_in_latest_message=age == 0,
                )
                mentions.append(mention)
        return mentions


def _align_mentions(mentions: Sequence[_Mention], history: MatchHistory) -> tuple[set[int], int | None]:
    """Return the indices of the mentions that the output has used, and the index most likely to be next.

    Values tend to be used in the order in which the message gives them.
    """
    used_indices: set[int] = set()
    last_used_index = -1
    for _, value in history:
        matching_indices = [
            index
            for index, mention in enumerate(mentions)
            if mention.value == value and index not in used_indices
        ]
        if matching_indices:
            last_used_index = _find_next_index(matching_indices, last_used_index)
            used_indices.add(last_used_index)
    unused_indices = [index for index in range(len(mentions)) if index not in used_indices]
    return used_indices, _find_next_index(unused_indices, last_used_index) if unused_indices else None


def _find_next_index(indices: Sequence[int], previous_index: int) -> int:
    """Return the first of `indices` above `previous_index`, wrapping around if there is none."""
    for index in indices:
        if index > previous_index:
            return index
    return indices[0]


def _score_repeated_value(previous_values: Sequence[bytes]) -> float:
    """Return the odds that a slot repeats the last of its `previous_values`."""
    if len(previous_values) == 1:
        return 1.5
    return 8 if previous_values[-1] == previous_values[-2] else 0.2


def _normalize_weights(weights: Sequence[float]) -> list[float]:
    total_weight = sum(weights)
    return [weight / total_weight for weight in weights]


def _normalize_number(text: str) -> str:
    """Convert a number in prose ("two", "1,000", "5%", "3 million") to a JSON literal."""
    if text in _NUMBER_WORDS:
        return str(_NUMBER_WORDS.index(text))
    text = text.replace(",", "")
    for suffix, factor in (("%", 0.01), (" million", 1e6)):
        if text.endswith(suffix):
            return f"{float(text.removesuffix(suffix)) * factor:.12g}"
    return text
