"""Decides, for each value that fails validation, whether a retry may replace it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...grammar.scalar_rules import NUMBER_KEYWORDS
from ...schema.validation import Schema, ValidationIssue
from ..token_confidence import TokenConfidence
from .classifier import SynonymClassifier
from .json_values import get_value, is_number, iter_scalars
from .mentions import Mentions
from .respelling import is_respelling, is_short_or_long_form
from .substitution import SubstitutionDetector, find_issue_at

_MAX_ISSUES = 256
# A model that has read the schema is this sure of a forbidden value only if the conversation implies it.
_MIN_REQUESTED_PROBABILITY = 0.5
_MIN_SYNONYM_LOG_ODDS = 0.0
_MIN_SIMILAR_SYNONYM_LOG_ODDS = -1.5
_PLACEHOLDERS = ("0", "0.0", "-1", "null", "none", "n/a", "unknown", "default")
_ITEM_COUNT_RULES = ("minItems", "maxItems")
_MEMBER_RULES = ("enum", "const", "anyOf", "oneOf")
# Rules that a value may violate by its spelling alone.
_SPELLING_RULES = (*_MEMBER_RULES, "type", "pattern", "format")


@dataclass(frozen=True)
class RejectedValue:
    """A value that failed validation. If `is_requested`, a retry may only respell it."""

    value: Any
    issue: ValidationIssue
    is_requested: bool

    @property
    def allows_masking(self) -> bool:
        """Whether the full grammar may correct it. The guard compares a requested value with the result."""
        return self.is_requested or self.issue.rule in _SPELLING_RULES


@dataclass(frozen=True)
class ValueReview:
    """The guard's findings on one call or JSON answer, which its next version is checked against."""

    rejected_values: tuple[RejectedValue, ...] = ()
    refusals: tuple[ValidationIssue, ...] = ()  # the issues of the values that no retry may replace

    def refuse_values(self, only_requested: bool) -> "ValueReview":
        """Return a copy that refuses the rejected values, for when no retry is left to correct them."""
        refused = [
            rejected for rejected in self.rejected_values if rejected.is_requested or not only_requested
        ]
        return replace(self, refusals=self.refusals or tuple(rejected.issue for rejected in refused))


class ValueGuard:
    """Reviews the `documents` of one attempt: the arguments of each call, or the JSON answer."""

    def __init__(
        self,
        documents: Sequence[Any],
        mentions: Mentions,
        confidence: TokenConfidence,
        classifier: SynonymClassifier | None,
    ) -> None:
        self._mentions = mentions
        self._confidence = confidence
        self._classifier = classifier
        self._detector = SubstitutionDetector(mentions, documents)

    def review_document(
        self, document: Any, schema: Schema, is_valid: bool, previous: ValueReview
    ) -> ValueReview:
        """Compare `document` with its `previous` version, and classify its invalid values."""
        requested_values = [rejected for rejected in previous.rejected_values if rejected.is_requested]
        altered_issues = [
            rejected.issue
            for rejected in requested_values
            if not self._is_preserved(rejected, get_value(document, rejected.issue.location))
        ]
        if altered_issues:
            return ValueReview(refusals=tuple(altered_issues))
        if is_valid:
            return ValueReview(refusals=tuple(self._detector.find_issues(document, schema)))

        rejected_by_location = {rejected.issue.location: rejected for rejected in requested_values}
        for issue in schema.find_issues(document, _MAX_ISSUES):
            value = get_value(document, issue.location)
            is_list_issue = isinstance(value, list) and issue.rule in _ITEM_COUNT_RULES
            if is_list_issue or isinstance(value, str) or is_number(value):
                is_requested = self._is_requested(value, issue) and not _is_structural(
                    document, schema, issue
                )
                rejected = RejectedValue(value, issue, is_requested)
                rejected_by_location.setdefault(issue.location, rejected)
        rejected_values = tuple(rejected_by_location.values())
        refusals = tuple(rejected.issue for rejected in rejected_values if self._is_irreparable(rejected))
        return ValueReview(rejected_values, refusals)

    def _is_requested(self, value: Any, issue: ValidationIssue) -> bool:
        if self._mentions.contains_value(value):
            return True
        if isinstance(value, list) or issue.rule in ("minLength", "maxLength"):
            return False  # The model composed it.
        is_placeholder = str(value).lower() in _PLACEHOLDERS or not any(map(str.isalnum, str(value)))
        if is_placeholder or (is_number(value) and not self._mentions.may_imply_number):
            return False
        # The model may have translated or computed the value, which no search of the text finds.
        key = next((step for step in reversed(issue.location) if isinstance(step, str)), "")
        return self._confidence.compute_probability(key, value) >= _MIN_REQUESTED_PROBABILITY

    def _is_irreparable(self, rejected: RejectedValue) -> bool:
        """Return True if `rejected` is requested, and no other spelling of it can be valid."""
        if not rejected.is_requested:
            return False
        if rejected.issue.rule in NUMBER_KEYWORDS:
            return not self._mentions.is_percentage(rejected.value)
        return rejected.issue.rule in _ITEM_COUNT_RULES

    def _is_preserved(self, rejected: RejectedValue, replacement: Any) -> bool:
        original = rejected.value
        if is_respelling(original, replacement):
            return True
        if isinstance(replacement, dict):  # The model had omitted the object around the value.
            return original in iter_scalars(replacement)
        is_extended = isinstance(original, str) and isinstance(replacement, str) and original in replacement
        if is_extended and self._mentions.contains_value(
            replacement
        ):  # The model had copied "UA" of "UA193".
            return True
        if is_number(original) and is_number(replacement):
            fraction, percentage = sorted((original, replacement), key=abs)
            return self._mentions.is_percentage(percentage) and is_respelling(
                round(fraction * 100, 9), percentage
            )
        if rejected.issue.rule in _MEMBER_RULES and isinstance(original, str) and replacement is not None:
            return self._is_synonym(original, str(replacement))
        return False

    def _is_synonym(self, original: str, member: str) -> bool:
        """Return True if the enum `member` abbreviates, expands or translates `original`."""
        # Resemblance is evidence, not proof: "km" is "kilometers", but "Ukraine" is not "UK".
        is_similar = is_short_or_long_form(original, member)
        is_other_script = original.isascii() != member.isascii()
        if not (is_similar or is_other_script):
            return False  # A small model would confirm that "CNY" means "USD".
        if self._classifier is None:
            return True
        min_log_odds = _MIN_SIMILAR_SYNONYM_LOG_ODDS if is_similar else _MIN_SYNONYM_LOG_ODDS
        return self._classifier.score_synonym(original, member) > min_log_odds


def _is_structural(document: Any, schema: Schema, issue: ValidationIssue) -> bool:
    """Return True if the schema takes a boolean or a container at `issue`, and no string or number.

    Text in such a position is the model's mistake, even if it was copied from the request.
    """
    if issue.rule not in ("type", "anyOf", "oneOf"):
        return False
    text, number, boolean = (
        find_issue_at(document, schema, issue.location, probe) for probe in ("", 0, True)
    )
    if text is None or number is None:
        return False
    return boolean is None or text.rule == number.rule == "type"
