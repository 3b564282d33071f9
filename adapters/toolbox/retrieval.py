"""Ranks tools by their BM25 relevance to the user's questions."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import bm25s
import Stemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS

from .tools import Tool

_UNSEGMENTED_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\u0e00-\u0e7f"  # kana, Han, Hangul, Thai
# Group 1 matches a run of unsegmented characters; group 2 matches a word or a number.
_TOKEN_PATTERN = re.compile(rf"([{_UNSEGMENTED_SCRIPTS}]+)|([^\W\d_{_UNSEGMENTED_SCRIPTS}]+|\d+)")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_STOPWORDS = frozenset(STOPWORDS_EN_PLUS)
_PREFIX_LENGTH = 4
_QUERY_EDGE_CHARS = 2000  # a longer question is truncated to this many characters from each end
_QUESTION_WEIGHTS = (1.0, 0.3, 0.1)  # most recent question first
_PLACEHOLDER_TERM = "(tool)"  # keeps every document non-empty; no query produces it


class ToolIndex:
    """A BM25 index with one document for each tool."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tool_names = [tool.name for tool in tools]
        self._bm25 = bm25s.BM25()
        self._bm25.index([_build_document(tool) for tool in tools], show_progress=False)

    def has_match(self, question: str) -> bool:
        """Return whether `question` shares a term with any tool."""
        return bool(self._bm25.get_tokens_ids(_extract_terms(_truncate_query(question))))

    def rank_tools(self, questions: Sequence[str]) -> list[str]:
        """Return all tool names, most relevant first.

        `questions` is in conversation order. Earlier questions supply the topic of a follow-up question.
        """
        total_scores = [0.0] * len(self._tool_names)
        for weight, question in zip(_QUESTION_WEIGHTS, reversed(questions), strict=False):
            unique_terms = list(dict.fromkeys(_extract_terms(_truncate_query(question))))
            term_ids = self._bm25.get_tokens_ids(unique_terms)
            if not term_ids:
                continue
            scores = self._bm25.get_scores(term_ids).tolist()
            max_score = max(scores) or 1.0
            for index, score in enumerate(scores):
                total_scores[index] += weight * score / max_score
        ranked_indices = sorted(range(len(total_scores)), key=lambda index: -total_scores[index])
        return [self._tool_names[index] for index in ranked_indices]


def _build_document(tool: Tool) -> list[str]:
    example_questions = [question for question, _ in tool.rules.examples]
    purpose_terms = _extract_terms(" ".join([tool.name, tool.description, *example_questions]))
    parameter_terms = _extract_terms(" ".join(_iter_schema_text(tool.parameters)))
    # Repeating `purpose_terms` doubles their term frequency relative to `parameter_terms`.
    return [*purpose_terms, *purpose_terms, *parameter_terms, _PLACEHOLDER_TERM]


def _truncate_query(question: str) -> str:
    if len(question) < 2 * _QUERY_EDGE_CHARS:
        return question
    return f"{question[:_QUERY_EDGE_CHARS]} {question[-_QUERY_EDGE_CHARS:]}"


def _extract_terms(text: str) -> list[str]:
    """Return the index terms of `text`: character n-grams, word stems and word prefixes."""
    normalized = _CAMEL_CASE_BOUNDARY.sub(" ", unicodedata.normalize("NFKC", text)).casefold()
    ngrams: list[str] = []
    words: list[str] = []
    for unsegmented, word in _TOKEN_PATTERN.findall(normalized):
        # Character unigrams and bigrams replace word segmentation, which would need a dictionary.
        ngrams.extend(unsegmented)
        ngrams.extend(unsegmented[index : index + 2] for index in range(len(unsegmented) - 1))
        if word and word not in _STOPWORDS:
            words.append(word)
    stems = Stemmer.Stemmer("english", 0).stemWords(words)
    # Prefixes match related words that have different stems, such as "multiply" and "multiplication".
    prefixes = [word[:_PREFIX_LENGTH] + "*" for word in words if not word.isdigit()]
    return [*ngrams, *stems, *prefixes]


def _iter_schema_text(schema: Any) -> Iterator[str]:
    """Yield the descriptions, enum values and property names in `schema`, at any depth."""
    if isinstance(schema, list):
        for subschema in schema:
            yield from _iter_schema_text(subschema)
    elif isinstance(schema, Mapping):
        for keyword, value in schema.items():
            if keyword == "description" and isinstance(value, str):
                yield value
            elif keyword in ("enum", "properties") and isinstance(value, list | Mapping):
                yield from map(str, value)
            yield from _iter_schema_text(value)
