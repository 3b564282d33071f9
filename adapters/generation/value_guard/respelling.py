"""Decides whether two JSON values are spellings of the same value."""

import re
import unicodedata
from collections import Counter
from decimal import Decimal
from typing import Any

from ..number_words import convert_number_words, extract_numbers
from .json_values import is_number

MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_PATTERN = (
    r"\b(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|(?:nov|dec)(?:ember)?)\b"
)
_ISO_TIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d|\d\d:\d\d|PT?\d")
_RELATIVE_TIME_PATTERN = re.compile(
    r"day\b|tomorrow|tonight|noon|midnight|\bnow\b|[今明昨后][天日晚]|周|星期"
)
_AFTERNOON_PATTERN = re.compile(r"(?<![a-z])p\.?m\b|afternoon|evening|night|下午|晚")
# Letters, digits, and the punctuation that changes a meaning: a sign, a decimal point, "C++", "C#", "@".
_SIGNIFICANT_PATTERN = re.compile(r"[^\W_]|^-(?=\d)|(?<=\d)\.(?=\d)|(?<=\w)[+#]+|@")
_URL_SCHEME_PATTERN = re.compile(r"^https?://")
_IDENTIFIER_PATTERN = re.compile(r"[A-Za-z]-?\d|\d[ -]?[A-Za-z]\b")  # "A-204" and "12B" are not numbers
_NEGATION_PATTERN = re.compile(r"\b(?:no|not|non|without)\b")
_MAX_NAME_LENGTH = 40
_BOOLEAN_SPELLINGS = {True: ("true", "yes", "on", "1", "是"), False: ("false", "no", "off", "0", "否")}


def is_respelling(original: Any, replacement: Any) -> bool:
    """Return True if `replacement` is `original` in another case, type, notation or date format."""
    if isinstance(replacement, list):
        items = original if isinstance(original, list) else [original]
        return len(items) == len(replacement) and all(map(is_respelling, items, replacement))
    if isinstance(original, list | dict) or isinstance(replacement, dict) or replacement is None:
        return bool(original == replacement)
    if isinstance(replacement, bool):
        return str(original).lower() in _BOOLEAN_SPELLINGS[replacement]
    if is_number(original) or is_number(replacement):
        return _parse_number(original) is not None and _parse_number(original) == _parse_number(replacement)
    if _ISO_TIME_PATTERN.match(replacement) and _is_same_time(str(original), replacement):
        return True
    return normalize_spelling(str(original)) == normalize_spelling(replacement)


def is_short_or_long_form(first: str, second: str) -> bool:
    """Return True for pairs such as "km" and "kilometers", or "juice" and "orange juice".

    A common prefix is not enough, because the mask prefers one: it turns "java" into "javascript".
    """
    shorter, longer = sorted((first.casefold(), second.casefold()), key=len)
    if not shorter or _NEGATION_PATTERN.search(longer):
        return False
    if longer in (f"{shorter}s", f"{shorter}es") or longer.endswith(f" {shorter}"):
        return True
    if longer.startswith((f"{shorter}, ", f"{shorter} (")):
        return True
    is_abbreviation = shorter.isalpha() and len(shorter) <= 3 and len(longer) >= 2 * len(shorter) + 2
    return is_abbreviation and bool(re.match(".*?".join(shorter), longer[:_MAX_NAME_LENGTH]))


def normalize_spelling(text: str) -> str:
    """Return `text` without case, accents, whitespace and separators."""
    text = _URL_SCHEME_PATTERN.sub("", unicodedata.normalize("NFKD", text).casefold().strip())
    return "".join(_SIGNIFICANT_PATTERN.findall(text)) or text


def _parse_number(value: str | float) -> Decimal | None:
    """Return the number that `value` is. A string may have a unit, as "$75" and "five nights" do."""
    if is_number(value):
        return Decimal(str(value))
    numbers = extract_numbers(str(value))
    return numbers[0] if len(numbers) == 1 and not _IDENTIFIER_PATTERN.search(str(value)) else None


def _is_same_time(original: str, iso_text: str) -> bool:
    """Return True if the ISO 8601 date, time or duration `iso_text` has every component of `original`."""
    text = convert_number_words(original)
    expected = [int(digits) for digits in re.findall(r"\d{1,9}", text)]
    expected += [MONTH_NAMES.index(name[:3]) + 1 for name in re.findall(MONTH_PATTERN, text)]
    if not expected:
        return bool(_RELATIVE_TIME_PATTERN.search(text))
    components = [int(digits) for digits in re.findall(r"\d{1,9}", iso_text)]
    if re.fullmatch(r"\d{4}\D\d[\d\W年月日tz]*|\d\d:[\d:]+", text):  # The order of components is unambiguous.
        length = max(len(expected), len(components))
        padded = [[*numbers, *[0] * length][:length] for numbers in (expected, components)]
        return padded[0] == padded[1]
    available = Counter(components)
    available.update(number - 2000 for number in components if number > 2000)
    if _AFTERNOON_PATTERN.search(text):
        available.update(number - 12 for number in components if 12 < number < 24)
    return Counter(filter(None, expected)) <= available
