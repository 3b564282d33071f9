"""Measures how much of a value or a tool's description occurs in a text."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from ...stemming import extract_stems
from ..number_words import extract_numbers
from ..value_guard.respelling import MONTH_NAMES, MONTH_PATTERN

# Only this many characters at the end of a text are split into terms, which bounds the time of a search.
_MAX_INDEXED_LENGTH = 8000
_MAX_VALUE_LENGTH = 400
_MIN_SUBSTRING_LENGTH = 4  # a shorter value occurs inside another word by coincidence
_STOPWORD_STEMS = extract_stems(
    "a about all also am an and any are as at be been but by can could d did do does for from get give "
    "go had has have hello help hey hi how i if in into is it its just know let like ll m me my need "
    "no not now of ok on or our out please s should so some t tell thanks that the their them then "
    "there these they this those to up us ve want was we were what when where which who will with would "
    "you your 我 你 您 他 她 它 们 的 了 吗 呢 吧 啊 请 帮 把 给 想 要 是 在 有 个 下 这 那 和 能 可 以 麻 烦"
)
_MAX_TERSE_WORDS = 4
_SUBSCRIBER_NUMBER_LENGTH = 8  # the digits of a phone number that a country code leaves unchanged
_SEPARATOR_PATTERN = re.compile(r"[\W_]+")
_CHARACTERS_PER_CHINESE_WORD = 3
_ENGLISH_PATTERN = re.compile(
    r"\b(?:the|my|please|what|which|how|some|about|with|and|for|of|to|you|from|is|it|this|that|can)\b",
    re.IGNORECASE,
)
_CHINESE_IDIOM_PATTERN = re.compile("一[下些起直定样]|[这那]一")  # these 一 are no count
_CJK_PATTERN = re.compile(r"[\u3400-\u9fff]")


class TextIndex:
    """The terms of a text: its word stems, and its numbers as significant digits. Built on first use."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._text = "\n".join(texts)

    @cached_property
    def terms(self) -> frozenset[str]:
        text = _CHINESE_IDIOM_PATTERN.sub(" ", self._text[-_MAX_INDEXED_LENGTH:])
        # "1,200" may be one number or two, and "March" stands for the 3 of a date.
        numbers = [f"{number:f}" for number in extract_numbers(text)] + re.findall(r"(?!000)(?<!\d)\d+", text)
        months = re.findall(MONTH_PATTERN, text.lower())
        numbers += [str(MONTH_NAMES.index(month[:3]) + 1) for month in months]
        words = {stem for stem in extract_stems(text) if not stem.isdigit()}
        return frozenset(words.union(map(_get_number_term, numbers)))

    @cached_property
    def _lowercase_text(self) -> str:
        return self._text.lower()

    def contains_verbatim(self, value: str | float) -> bool:
        """Return True if `value` occurs in the text, in any letter case."""
        literal = str(value).lower().removesuffix(".0").strip()[:_MAX_VALUE_LENGTH]
        if not literal or literal not in self._lowercase_text:
            return False
        if isinstance(value, str) and len(literal) >= _MIN_SUBSTRING_LENGTH and not literal.isdigit():
            return True
        boundary = "[a-z0-9]" if literal[0].isalpha() else "[0-9]"
        return bool(re.search(f"(?<!{boundary}){re.escape(literal)}(?!{boundary})", self._lowercase_text))

    def contains_reformatted(self, value: str) -> bool:
        """Return True if the text has `value` with other separators, or a number without its prefix."""
        characters = _SEPARATOR_PATTERN.sub("", value.lower())
        if characters.isdigit():
            characters = characters[-_SUBSCRIBER_NUMBER_LENGTH:]
        return len(characters) >= _MIN_SUBSTRING_LENGTH and characters in self._text_without_separators

    @cached_property
    def _text_without_separators(self) -> str:
        return _SEPARATOR_PATTERN.sub("", self._lowercase_text[-_MAX_INDEXED_LENGTH:])

    def compute_coverage(self, value: str | float) -> float:
        """Return the fraction of the terms of `value` that occur in the text."""
        if self.contains_verbatim(value):
            return 1.0
        value_terms = extract_terms(value)
        return len(value_terms & self.terms) / len(value_terms) if value_terms else float(_is_symbol(value))


def extract_terms(value: str | float) -> frozenset[str]:
    """Return the terms of `value` that carry content, in the form of `TextIndex.terms`."""
    if not isinstance(value, str):
        return frozenset([_get_number_term(str(value).partition("e")[0])])
    return extract_text_terms(value[:_MAX_VALUE_LENGTH])


def extract_text_terms(text: str) -> frozenset[str]:
    text = text[-_MAX_INDEXED_LENGTH:]
    words = {stem for stem in extract_stems(text) - _STOPWORD_STEMS if not stem.isdigit()}
    return frozenset(words.union(map(_get_number_term, re.findall(r"\d+(?:\.\d+)?", text))))


def count_words(terms: Iterable[str]) -> float:
    """Return the approximate number of words in `terms`, where each Chinese character is a term."""
    return sum(1 / _CHARACTERS_PER_CHINESE_WORD if contains_chinese(term) else 1 for term in terms)


def is_number_term(term: str) -> bool:
    return term.startswith("#")


def detect_language(text: str) -> Literal["en", "zh", "other"]:
    """Short ASCII text counts as English."""
    if contains_chinese(text):
        return "zh"
    is_short_ascii = text.isascii() and text.count(" ") < _MAX_TERSE_WORDS
    return "en" if is_short_ascii or _ENGLISH_PATTERN.search(text) else "other"


def contains_chinese(text: str) -> bool:
    return bool(_CJK_PATTERN.search(text))


def _is_symbol(value: str | float) -> bool:
    """A value such as "." or "*" is a convention, which no one needs to mention."""
    return bool(re.fullmatch(r"[./*~]{1,3}", str(value)))


def _get_number_term(number: str) -> str:
    """Strip punctuation and outer zeros, so that "5%" matches 0.05 and "2 million" matches 2000000."""
    return "#" + re.sub(r"\D", "", number).strip("0")
