"""Detects a valid value that the model derived from a forbidden one, because it read the schema.

Asked for 2500 under `maximum: 1000`, a model may write 1000 with no mask involved. A value counts as
a substitute if the request has a similar value that no argument uses and that the schema forbids there.
"""

import calendar
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice
from typing import Any

from ...schema.validation import Schema, ValidationIssue
from ..number_words import convert_number_words, extract_numbers
from .json_values import Location, is_number, iter_scalars, iter_values, replace_value
from .mentions import Mentions
from .respelling import MONTH_NAMES, MONTH_PATTERN, is_respelling, normalize_spelling

# Each check validates the whole document, so their number is bounded.
_MAX_CHECKED_VALUES = 64
_MAX_CANDIDATES = 16
_MAX_TEXT_LENGTH = 500
_MIN_SIMILARITY = 0.6
_MAX_CLAMP_FACTOR = 20
_ADJUSTMENT_REQUEST_PATTERN = re.compile(
    r"\b(?:max|min|maxim\w+|minim\w+|highest|lowest|closest|nearest|round\w*|as \w+ as|if not|otherwise"
    r"|short\w*|summar\w+|abbreviat\w+|truncat\w+|rephrase|rewrite|translat\w+)\b"
    r"|最[大小高低多少]|尽量|取整|四舍五入|缩短|总结|概括|摘要|翻译",
    re.IGNORECASE,
)
_QUOTED_TEXT_PATTERN = re.compile(
    r"""(?<![A-Za-z\d])["'“‘「]([^"“”「」\n]{1,500})["'”’」]|[:：] ?([^"“\n]{1,500})$"""
)
_IDENTIFIER_PATTERN = re.compile(r"[A-Za-z\d]+(?:[-_.@#/+][A-Za-z\d]+)*")
_ISO_DATE_PATTERN = re.compile(r"(\d{4})-(\d\d)-(\d\d)")
_DATE_PATTERNS = (
    re.compile(r"(?:\d{4}[-/.](?=\d\d?[-/.])|(?<!\d)(?=\d\d?月))(?P<month>\d\d?)[-/.月](?P<day>\d\d?)(?!\d)"),
    re.compile(rf"(?P<month>{MONTH_PATTERN})\.? (?:the )?(?P<day>\d\d?)(?!\d)"),
    re.compile(rf"(?<!\d)(?P<day>\d\d?)(?:st|nd|rd|th)? (?:of )?(?P<month>{MONTH_PATTERN})"),
)
_SUBUNIT_PATTERN = re.compile(r"cent|pence|minor|smallest|milli|(?<![a-z])[cm]m\b|[分厘毫]", re.IGNORECASE)
_LIST_CONTINUATION = r"(?:, \w+)*,? and (\w+)|、(\w+)"


class SubstitutionDetector:
    """Checks the documents of one attempt: the arguments of each call, or the JSON answer."""

    def __init__(self, mentions: Mentions, documents: Sequence[Any]) -> None:
        self._mentions = mentions
        self._request_text = mentions.request_text
        self._used_texts = [str(value) for value in iter_scalars(list(documents))]
        # Where one call has a substitute, a further call may have the remainder: 2500 as 2 x 1000 + 500.
        self._substituted_locations: set[tuple[Schema, Location]] = set()

    def find_issues(self, document: Any, schema: Schema) -> list[ValidationIssue]:
        """Return the issue that each requested value would have in place of its substitute in `document`."""
        issues: list[ValidationIssue] = []
        for location, value in islice(iter_values(document), _MAX_CHECKED_VALUES):
            for requested in islice(self._iter_requested_values(document, schema, location, value), 4):
                issue = find_issue_at(document, schema, location, requested)
                if issue and not _ADJUSTMENT_REQUEST_PATTERN.search(self._request_text):
                    self._substituted_locations.add((schema, location))
                    issues.append(issue)
                    break
        return issues

    def _iter_requested_values(
        self, document: Any, schema: Schema, location: Location, value: Any
    ) -> Iterator[Any]:
        """Yield the unused values of the request from which `value` may have been derived."""
        if is_number(value) and self._unused_numbers and not self._mentions.contains_value(value):
            for number in self._unused_numbers:
                is_remainder = (schema, location) in self._substituted_locations
                if is_remainder or _is_derived_number(document, schema, location, value, number):
                    yield number
        elif isinstance(value, str) and (date := _ISO_DATE_PATTERN.match(value)):
            yield from self._iter_impossible_dates(date)
        elif isinstance(value, str) and len(value) <= _MAX_TEXT_LENGTH:
            yield from (text for text in self._unused_texts if self._is_derived_text(value, text))
        elif isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value):
            last_items = rf"{re.escape(value[-2])}(?:, |、){re.escape(value[-1])}"
            if match := re.search(f"{last_items}(?:{_LIST_CONTINUATION})", self._request_text):
                yield [*value, match[1] or match[2]]

    @cached_property
    def _unused_numbers(self) -> list[float]:
        used_numbers = set(extract_numbers(" ".join(self._used_texts)))
        numbers = dict.fromkeys(extract_numbers(self._request_text))
        unused_numbers = [number for number in numbers if number not in used_numbers][:_MAX_CANDIDATES]
        return [int(number) if number == int(number) else float(number) for number in unused_numbers]

    @cached_property
    def _unused_texts(self) -> list[str]:
        """The quoted texts and the identifiers of the request that no value contains."""
        texts = ["".join(groups) for groups in _QUOTED_TEXT_PATTERN.findall(self._request_text)]
        words = _IDENTIFIER_PATTERN.findall(self._request_text)
        texts += [word for word in words if not word.replace("-", "").isalpha()]
        used_spellings = set(map(normalize_spelling, self._used_texts))
        used_words = set(_IDENTIFIER_PATTERN.findall(" ".join(self._used_texts)))
        unused_texts = [
            text[:_MAX_TEXT_LENGTH]
            for text in dict.fromkeys(texts)
            if text not in used_words and normalize_spelling(text) not in used_spellings
        ]
        return unused_texts[:_MAX_CANDIDATES]

    def _is_derived_text(self, value: str, text: str) -> bool:
        if is_respelling(text, value):
            return False
        is_without_label = value.isdigit() and re.findall(r"\d+", text) == [value]  # 4821 for "ORD-4821"
        is_part_of_value = text in value and self._mentions.contains_value(value)  # 402 of "LH 402"
        if is_without_label or is_part_of_value:
            return False
        matcher = SequenceMatcher(None, value.lower(), text.lower(), autojunk=False)
        return matcher.quick_ratio() >= _MIN_SIMILARITY and matcher.ratio() >= _MIN_SIMILARITY

    def _iter_impossible_dates(self, date: re.Match[str]) -> Iterator[str]:
        """Yield the value of `date` with each requested month and day that does not exist in its year."""
        year, *month_and_day = map(int, date.groups())
        text = convert_number_words(self._request_text)
        requested_dates = [
            [_parse_month(match["month"]), int(match["day"])]
            for pattern in _DATE_PATTERNS
            for match in pattern.finditer(text)
        ]
        if month_and_day in requested_dates or not year:
            return
        for month, day in requested_dates:
            if not 1 <= month <= 12 or day > calendar.monthrange(year, month)[1]:
                yield f"{year:04}-{month:02}-{day:02}{date.string[date.end() :]}"


def _is_derived_number(
    document: Any, schema: Schema, location: Location, value: float, number: float
) -> bool:
    """Return True if `value` is `number` without its sign or point, rounded, cut short or clamped."""
    if value in (-number, math.floor(number), math.ceil(number)):
        return True
    value_digits, number_digits = f"{Decimal(str(value)).normalize():f}", str(number)
    if len(number_digits) == len(value_digits) + 1 and number_digits.startswith(value_digits):
        return True
    if isinstance(number, float) and value in (round(number * 10, 9), round(number * 100, 9)):
        return not _SUBUNIT_PATTERN.search(str(schema.root))
    # A number that is far beyond the bound, such as a year, is probably meant for no argument at all.
    if abs(number) > _MAX_CLAMP_FACTOR * max(abs(value), 1):
        return False
    step = 1 if value == int(value) else 1e-6
    next_value = value + step if number > value else value - step
    issue = find_issue_at(document, schema, location, next_value)
    if issue and issue.rule == "multipleOf":
        return abs(number - value) < abs(value) / 2
    return issue is not None


def find_issue_at(document: Any, schema: Schema, location: Location, value: Any) -> ValidationIssue | None:
    """Return the issue of `value` at `location`, if it has one there."""
    issues = schema.find_issues(replace_value(document, location, value))
    return next((issue for issue in issues if issue.location == location), None)


def _parse_month(text: str) -> int:
    return int(text) if text.isdigit() else MONTH_NAMES.index(text[:3]) + 1
