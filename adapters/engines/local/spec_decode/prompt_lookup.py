"""Prompt lookup: finds the output's suffix in earlier text, to predict that the copy continues."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# An escape sequence; a word, or one character of an unspaced script, with its leading space; a run of
# spaces; or any other byte.
_FRAGMENT_PATTERN = re.compile(rb"\\.| ?(?:[\xe0-\xf7][\x80-\xbf]+|[\w\x80-\xdf]{1,24})|[ ]+|.", re.DOTALL)
_NGRAM_SIZES = (5, 8, 11, 16, 24, 48, 96, 256)  # bytes
_MIN_EARLIER_OUTPUT_MATCH = 16  # bytes; a shorter n-gram often occurs in earlier outputs by chance
_MAX_OCCURRENCES_CHECKED = 16
SOURCE_SEPARATOR = b"\0"


@dataclass(frozen=True)
class SourceMatch:
    """A match of the output's last `length` bytes at `text[end - length : end]`."""

    text: bytes | bytearray
    end: int
    length: int

    def get_next_fragment(self) -> bytes:
        """Return the word or symbol after the match, or b"" at the end of the source."""
        match = _FRAGMENT_PATTERN.match(self.text, self.end)
        return match[0].removeprefix(SOURCE_SEPARATOR) if match else b""

    def extend_by(self, fragment: bytes) -> "SourceMatch":
        return SourceMatch(self.text, self.end + len(fragment), self.length + len(fragment))


class _Corpus(NamedTuple):
    """The source texts, joined by `SOURCE_SEPARATOR`."""

    text: bytes
    lowercase_text: bytes


class PromptLookup:
    """Searches the output, the source texts and earlier outputs. A scan is cheap, so it has no index."""

    def __init__(self, source_texts: Sequence[str], earlier_outputs: bytes) -> None:
        self.output = bytearray()
        self._earlier_outputs = earlier_outputs
        self._raw_corpus = _build_corpus(source_texts)
        self._escaped_corpus = _build_corpus(
            [json.dumps(text, ensure_ascii=False)[1:-1] for text in source_texts]
        )

    def find_value(self, value: bytes, is_json_escaped: bool) -> SourceMatch | None:
        """Return the first case-insensitive occurrence of `value` that starts at a word boundary."""
        text, lowercase_text = self._escaped_corpus if is_json_escaped else self._raw_corpus
        lowercase_value = value.lower()
        start = -1
        for _ in range(_MAX_OCCURRENCES_CHECKED):
            start = lowercase_text.find(lowercase_value, start + 1)
            if start < 0:
                break
            follows_escaped_newline = text[start - 2 : start] == b"\\n"
            if follows_escaped_newline or not text[start - 1 : start].isalnum():
                return SourceMatch(text, start + len(value), len(value))
        return None

    def find_longest_suffix(self, output_tail: bytes, is_json_escaped: bool) -> SourceMatch | None:
        """Return an earlier occurrence of the longest n-gram that ends `output_tail`."""
        longest_match = None
        for size in _NGRAM_SIZES:
            if len(output_tail) < size:
                break
            match = self._find_ngram(output_tail[-size:], is_json_escaped)
            if match is None:
                break
            if match.text is not self._earlier_outputs or size >= _MIN_EARLIER_OUTPUT_MATCH:
                longest_match = match
        return longest_match

    def _find_ngram(self, ngram: bytes, is_json_escaped: bool) -> SourceMatch | None:
        """Return an occurrence in the output, or else in a source, or else in an earlier output."""
        start = self.output.rfind(ngram, 0, -1)
        if start >= 0:
            return SourceMatch(self.output, start + len(ngram), len(ngram))
        # The raw corpus is always searched, because a source that is itself JSON is already escaped.
        corpora = (self._escaped_corpus, self._raw_corpus) if is_json_escaped else (self._raw_corpus,)
        for corpus in corpora:
            start = corpus.text.find(ngram)
            if start >= 0:
                return SourceMatch(corpus.text, start + len(ngram), len(ngram))
        start = self._earlier_outputs.rfind(ngram)
        return SourceMatch(self._earlier_outputs, start + len(ngram), len(ngram)) if start >= 0 else None


def _build_corpus(texts: Sequence[str]) -> _Corpus:
    text = SOURCE_SEPARATOR.join(text.encode(errors="replace") for text in texts)
    return _Corpus(text, text.lower())
