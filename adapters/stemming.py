"""Prefix stemming, to match identifiers against natural-language text."""

import re

_WORD_PATTERN = re.compile(
    r"[A-Z]?[a-z]+"  # a lowercase or capitalized word, which splits camelCase
    r"|[A-Z]+(?![a-z])"  # an acronym
    r"|\d+"
    r"|[^\W\x00-\u2e7f]"  # a single CJK character
    r"|[^\W\d_]+"  # a word in any other script
)
_MAX_STEM_LENGTH = 5


def extract_stems(text: str) -> frozenset[str]:
    """Return the lowercase prefix of each word in `text`, so that `maxPrice` matches "prices"."""
    words = _WORD_PATTERN.findall(text)
    return frozenset(word.lower()[:_MAX_STEM_LENGTH].removesuffix("s") for word in words)
