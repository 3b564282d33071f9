"""Reads the numbers in natural-language text: digits, English words and Chinese numerals."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

_CARDINALS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth "
    "fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ENGLISH_VALUES = {
    **{word: value for value, word in enumerate(_CARDINALS.split())},
    **{word: value for value, word in enumerate(_ORDINALS.split(), 1)},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
    "thirtieth": 30,
}
_ENGLISH_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_CHINESE_VALUES = {character: value for value, character in enumerate("零一二三四五六七八九")} | {
    "〇": 0,
    "两": 2,
    "兩": 2,
}
_CHINESE_SCALES = {"十": 10, "百": 100, "千": 10**3, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_VALUES = _ENGLISH_VALUES | _CHINESE_VALUES
_SCALES = _ENGLISH_SCALES | _CHINESE_SCALES | {"k": 10**3}


def _join_words(words: Iterable[str]) -> str:
    return f"(?:{'|'.join(sorted(words, key=len, reverse=True))})"


# Repetitions are bounded, so that a long run of digits or number words takes linear time.
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)|\d{1,40})(?:\.\d{1,40})?"
_ENGLISH_UNIT = _join_words(word for word, value in _ENGLISH_VALUES.items() if value < 10)
_ENGLISH_SCALE = rf"{_join_words(_ENGLISH_SCALES)}\b"
_BELOW_HUNDRED = rf"(?:{_join_words(_TENS.split())}[ -]{_ENGLISH_UNIT}|{_join_words(_ENGLISH_VALUES)})\b"
_ENGLISH_NUMBER = (
    rf"\b(?:{_BELOW_HUNDRED}|{_ENGLISH_SCALE})"
    rf"(?:[ -]{_ENGLISH_SCALE}|(?:(?<=hundred)|(?<=thousand)|(?<=illion))(?: and)? {_BELOW_HUNDRED}){{0,12}}"
    rf"(?: point(?: {_ENGLISH_UNIT}\b){{1,12}})?"
)
_CHINESE_DIGIT = f"[{''.join(_CHINESE_VALUES)}]"
_CHINESE_SCALE = f"[{''.join(_CHINESE_SCALES)}]"
_CHINESE_NUMBER = (
    rf"(?:{_CHINESE_DIGIT}|十)(?:{_CHINESE_DIGIT}|{_CHINESE_SCALE}){{0,24}}"
    rf"(?:[点點]{_CHINESE_DIGIT}{{1,12}}(?!{_CHINESE_SCALE}))?"
)
_SCALED_DIGITS = rf"(?<![\da-z]){_DIGITS}(?: ?{_ENGLISH_SCALE}|{_CHINESE_SCALE}|k\b)"
_NUMBER_WORDS_PATTERN = re.compile(f"{_SCALED_DIGITS}|{_ENGLISH_NUMBER}|{_CHINESE_NUMBER}")
_TERM_PATTERN = re.compile(rf"{_DIGITS}|[a-z]+|\w")
_MINUS_PATTERN = re.compile(r"\b(?:minus|negative) |零下|[负負\u2212]")
_SIGNED_DIGITS_PATTERN = re.compile(rf"(?:(?<![\da-z])-)?{_DIGITS}")


def extract_numbers(text: str) -> list[Decimal]:
    """Return the numbers in `text`, in order."""
    literals = _SIGNED_DIGITS_PATTERN.findall(convert_number_words(text))
    return [Decimal(literal.replace(",", "")) for literal in literals]


def convert_number_words(text: str) -> str:
    """Return `text` in lowercase, with digits in place of number words such as "two thousand" and "两千"."""
    text = _MINUS_PATTERN.sub(" -", unicodedata.normalize("NFKC", text).lower())
    return _NUMBER_WORDS_PATTERN.sub(lambda match: _convert_number(match[0]), text)


def _convert_number(words: str) -> str:
    whole_words, *fraction_words = re.split(" point |[点點]", words)
    number = _sum_terms([term for term in _TERM_PATTERN.findall(whole_words) if term != "and"])
    if not fraction_words:
        return f"{number.normalize():f}"
    return f"{number}." + "".join(str(_VALUES[term]) for term in _TERM_PATTERN.findall(fraction_words[0]))


def _sum_terms(terms: list[str]) -> Decimal:
    if all(term in _CHINESE_VALUES for term in terms):  # read digit by digit, as in the year 二〇二七
        return Decimal("".join(str(_VALUES[term]) for term in terms))
    addends: list[Decimal] = []
    for term in terms:
        if term not in _SCALES:
            addends.append(Decimal(_VALUES.get(term, term.replace(",", ""))))
            continue
        # A scale multiplies the smaller addends before it: 2000 + 5 becomes 2000 + 500 at "hundred".
        multiplier = Decimal(0)
        while addends and addends[-1] < _SCALES[term]:
            multiplier += addends.pop()
        addends.append((multiplier or Decimal(1)) * _SCALES[term])
    if terms[-1] in _CHINESE_VALUES and terms[-2] in _CHINESE_SCALES:  # 两千五 omits the last scale: 2500
        addends[-1] *= _SCALES[terms[-2]] // 10
    return sum(addends, Decimal(0))
