"""Finds values in the text of a conversation."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

from ...messages import Message
from ..number_words import convert_number_words, extract_numbers
from .json_values import iter_scalars
from .respelling import normalize_spelling

# Only this many characters at each end of a message are searched, which bounds the time of a search.
_EXCERPT_LENGTH = 20_000
# A shorter value occurs in a long system prompt or tool result by coincidence.
_MIN_DISTINCTIVE_LENGTH = 3
# English and Chinese, whose number words `number_words` reads.
_READABLE_LANGUAGE_PATTERN = re.compile(
    r"\b(?:the|my|please|what|some|about|with)\b|[的请我把]", re.IGNORECASE
)
_QUANTITY_PATTERN = re.compile(
    r"\d|\b(?:half|quarter|twice|double|triple|couple|grand|minute|hour|day|week|fortnight|month|year)|[半倍周月年]"
)


class Mentions:
    """The values that a conversation mentions. Each index is built on first use."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages

    @cached_property
    def request_text(self) -> str:
        """The latest user message."""
        contents = [message.content for message in self._messages if message.role == "user"]
        return _get_excerpt(contents[-1]) if contents else ""

    def contains_value(self, value: Any) -> bool:
        """Return True if the conversation mentions every string and number in `value`."""
        scalars = list(iter_scalars(value))
        return bool(scalars) and all(map(self._contains_scalar, scalars))

    @cached_property
    def may_imply_number(self) -> bool:
        """Whether an unmentioned number may follow from the conversation, as 120 does from "2 hours"."""
        text = "\n".join(
            _get_excerpt(message.content) for message in self._messages if message.role != "system"
        )
        is_readable = _READABLE_LANGUAGE_PATTERN.search(self.request_text)
        return not is_readable or bool(_QUANTITY_PATTERN.search(convert_number_words(text)))

    def is_percentage(self, number: float) -> bool:
        """Return True if the user wrote `number` as a percentage."""
        text = convert_number_words(self._user_index.text)
        matches = re.findall(r"(?<![\d.])([\d.]{1,20}) ?(?:%|per ?cent)|百分之([\d.]+)", text)
        return any(Decimal(str(number)) in extract_numbers("".join(match)) for match in matches)

    @cached_property
    def _user_index(self) -> "_TextIndex":
        return _TextIndex([message for message in self._messages if message.role == "user"])

    @cached_property
    def _context_index(self) -> "_TextIndex":
        return _TextIndex([message for message in self._messages if message.role != "user"])

    def _contains_scalar(self, value: str | float) -> bool:
        if self._user_index.contains_scalar(value):
            return True
        return len(str(value)) >= _MIN_DISTINCTIVE_LENGTH and self._context_index.contains_scalar(value)


class _TextIndex:
    def __init__(self, messages: Sequence[Message]) -> None:
        self.text = "\n".join(_get_excerpt(message.content) for message in messages)

    def contains_scalar(self, value: str | float) -> bool:
        if not isinstance(value, str):
            return Decimal(str(value)) in self._numbers
        spelling = normalize_spelling(value)
        if not spelling.strip():
            return False
        if spelling.isascii() and spelling.isalpha() and len(spelling) <= _MIN_DISTINCTIVE_LENGTH:
            return bool(re.search(rf"(?<![a-z]){re.escape(value.lower())}(?![a-z])", self.text.lower()))
        return spelling in self._normalized_text or value in self.text

    @cached_property
    def _normalized_text(self) -> str:
        return normalize_spelling(self.text)

    @cached_property
    def _numbers(self) -> set[Decimal]:
        # The second reading has a decimal comma, as in "1.200,50". The third has commas between numbers.
        decimal_comma_text = re.sub(r"\.(?=\d{3}(?!\d))", "", self.text).replace(",", ".")
        readings = (self.text, decimal_comma_text, self.text.replace(",", " "))
        return {number for reading in readings for number in extract_numbers(reading)}


def _get_excerpt(text: str) -> str:
    if len(text) <= 2 * _EXCERPT_LENGTH:
        return text
    return f"{text[:_EXCERPT_LENGTH]}\n{text[-_EXCERPT_LENGTH:]}"
