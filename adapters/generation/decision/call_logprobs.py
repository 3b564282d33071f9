"""Attributes the logprobs of an output's tokens to the choices that make up its calls, in any call syntax."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...messages import ToolCall
from ..token_confidence import TokenConfidence

# A value follows its key, or the previous value, within this many bytes of markup.
_MAX_MARKUP_LENGTH = 256


@dataclass(frozen=True)
class ArgumentLogprobs:
    key: float = 0.0  # of adding this argument
    value: tuple[float, ...] = ()  # of each token of the value
    is_added: bool = False  # a second attempt generated it, under a grammar that required it


@dataclass(frozen=True)
class CallLogprobs:
    """Sums of logprobs. The defaults describe a call of which the model was certain."""

    opening: float = 0.0  # of calling instead of answering or, for a later call, of adding it
    name: float = 0.0
    arguments: Mapping[str, ArgumentLogprobs] = field(default_factory=dict)
    closing: float = 0.0  # of adding no further argument and, for the last call, no further call


def split_logprobs(tokens: TokenConfidence, calls: Sequence[ToolCall]) -> list[CallLogprobs]:
    """Return the logprobs of each of `calls`, which were parsed from `tokens` in this order."""
    cursor = _OutputCursor(tokens)
    results = []
    for index, call in enumerate(calls):
        opening = cursor.advance_to_word(call.name)
        name = cursor.advance_past([call.name])
        arguments = {}
        for key, value in _parse_literals(call.arguments).items():
            key_logprobs = cursor.advance_to_word(key) + cursor.advance_past([key])
            value_logprobs = [
                logprob for literal in _iter_literals(value) for logprob in cursor.advance_past(literal)
            ]
            arguments[key] = ArgumentLogprobs(sum(key_logprobs), tuple(value_logprobs))
        closing = cursor.advance_to(len(tokens.output)) if index == len(calls) - 1 else []
        results.append(CallLogprobs(sum(opening), sum(name), arguments, sum(closing)))
    return results


class _OutputCursor:
    """Moves through the output. Each method returns the logprobs of the tokens that it passes."""

    def __init__(self, tokens: TokenConfidence) -> None:
        self._tokens = tokens
        self._output = tokens.output
        self._offset = 0
        self._token_index = 0

    def advance_to(self, offset: int) -> list[float]:
        """Pass the tokens that end at or before `offset`."""
        self._offset = offset
        return self._take_tokens(self._tokens.count_tokens_before(offset))

    def advance_to_word(self, word: str) -> list[float]:
        pattern = re.compile(rb"(?<!\w)" + re.escape(_encode_text(word)) + rb"(?!\w)")
        match = pattern.search(self._output, self._offset)
        return self.advance_to(match.start()) if match else []

    def advance_past(self, spellings: Sequence[str]) -> list[float]:
        """Pass every token up to the end of the first of `spellings` that follows. Stay if none does."""
        for spelling in map(_encode_text, spellings):
            search_end = self._offset + _MAX_MARKUP_LENGTH + len(spelling)
            start = self._output.find(spelling, self._offset, search_end)
            if start >= 0:
                self._offset = start + len(spelling)
                return self._take_tokens(self._tokens.count_tokens_before(self._offset - 1) + 1)
        return []

    def _take_tokens(self, end_index: int) -> list[float]:
        logprobs = self._tokens.logprobs[self._token_index : end_index]
        self._token_index = max(self._token_index, end_index)
        return logprobs


def _parse_literals(arguments: str) -> dict[str, Any]:
    """Parse `arguments`, with each number as its source text. Return {} unless it is a JSON object."""
    try:
        document = json.loads(arguments, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _iter_literals(value: Any) -> Iterator[list[str]]:
    """Yield the spellings that each scalar or empty container in `value` may have in the output."""
    stack = [value]
    while stack:
        value = stack.pop()
        if value and isinstance(value, dict | list):
            stack += reversed(value.values() if isinstance(value, dict) else value)
        elif value and isinstance(value, str):
            yield [json.dumps(value, ensure_ascii=False)[1:-1], value, json.dumps(value)[1:-1]]
        else:
            yield [json.dumps(value), repr(value)]


def _encode_text(text: str) -> bytes:
    return text.encode(errors="replace")
