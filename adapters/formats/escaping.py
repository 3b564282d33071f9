"""Escapes user-supplied text so that it passes through a chat template as plain text.

`_ESCAPE_MARK` is inserted into the text of each special token, in keys and values, so that only the
template can emit special tokens. A number whose digits `float` would change is passed as a string
between two `_NUMBER_MARK`s. `encode_escaped_text` reverses both after rendering.
"""

import json
import re
from typing import Any

from pydantic_core import from_json

from ..grammar.tokenizer import Tokenizer
from ..strict_json import replace_escaped_lone_surrogates, replace_lone_surrogates

# Unicode noncharacters, which are reserved for internal use.
_ESCAPE_MARK = "\ufdd0"
_NUMBER_MARK = "\ufdd1"
_ANY_MARK = re.compile(f"[{_ESCAPE_MARK}{_NUMBER_MARK}]")
_ESCAPE_SEQUENCE = re.compile(
    f"{_ESCAPE_MARK}(?P<literal_mark>[{_ESCAPE_MARK}{_NUMBER_MARK}]?)"
    f"|(?P<quote>[\"']?){_NUMBER_MARK}(?P<number>[-+.0-9eE]+){_NUMBER_MARK}(?P=quote)"
)
# Chat templates look these keys up by name, so they must not be prefixed with a mark.
_TEMPLATE_KEYS = {
    "role",
    "content",
    "reasoning_content",
    "tool_calls",
    "tool_call_id",
    "id",
    "type",
    "function",
    "name",
    "description",
    "arguments",
    "parameters",
    "properties",
    "required",
    "items",
    "enum",
}


class _MarkedNumber(str):
    """A number's original text between `_NUMBER_MARK`s. It is exempt from escaping."""

    __slots__ = ()


def _parse_float_losslessly(text: str) -> float | _MarkedNumber:
    if repr(float(text)) == text:
        return float(text)
    return _MarkedNumber(f"{_NUMBER_MARK}{text}{_NUMBER_MARK}")


def parse_history_arguments(text: str, keeps_digits: bool = True) -> Any:
    """Parse the arguments of a call in the message history, recovering what it can from invalid JSON."""
    text = replace_escaped_lone_surrogates(replace_lone_surrogates(text).encode()).decode()
    try:
        value = from_json(text)  # rejects nesting that is too deep for a template
        if isinstance(value, str) and value.startswith("{"):  # some clients JSON-encode the arguments twice
            return parse_history_arguments(value, keeps_digits)
        parse_float = _parse_float_losslessly if keeps_digits else float
        return {} if value is None else json.loads(text, parse_float=parse_float)
    except ValueError:
        try:
            return from_json(text, allow_partial="trailing-strings")
        except ValueError:
            return {"arguments": text} if text.strip() else {}


def escape_special_tokens(value: Any, tokenizer: Tokenizer) -> Any:
    """Return a copy of the JSON-like `value` in which no string can be encoded as a special token."""
    if isinstance(value, str) and not isinstance(value, _MarkedNumber):
        return _escape_string(value, tokenizer)
    if isinstance(value, dict):
        return {
            _escape_key(key, tokenizer): escape_special_tokens(child, tokenizer)
            for key, child in value.items()
        }
    if isinstance(value, list | tuple):
        return [escape_special_tokens(child, tokenizer) for child in value]
    return value


def _escape_string(text: str, tokenizer: Tokenizer) -> str:
    special_token_pattern = tokenizer.special_token_pattern
    if not text.isascii():  # constant time, unlike the two scans
        text = _ANY_MARK.sub(rf"{_ESCAPE_MARK}\g<0>", replace_lone_surrogates(text))
    text = special_token_pattern.sub(lambda match: match[0][0] + _ESCAPE_MARK + match[0][1:], text)
    # Templates put names inside tags, as in `<function=name>`, where the `>` could complete a special token.
    if special_token_pattern.search(text[-64:] + ">"):
        return text + _ESCAPE_MARK
    return text


def _escape_key(key: str, tokenizer: Tokenizer) -> str:
    escaped: str = escape_special_tokens(key, tokenizer)
    # Qwen3-Coder's template renders each unknown schema key as a tag, so `think` would become `<think>`.
    if key not in _TEMPLATE_KEYS and tokenizer.special_token_pattern.search(f"<{escaped}></{escaped}>"):
        return _ESCAPE_MARK + escaped
    return escaped


def _has_mark(text: str) -> bool:
    return _ESCAPE_MARK in text or _NUMBER_MARK in text  # far faster than a regex on a long prompt


def unescape_special_tokens(text: str) -> str:
    """Remove the escape marks from rendered `text`, and unquote its marked numbers."""
    if not _has_mark(text):
        return text
    return _ESCAPE_SEQUENCE.sub(lambda match: match["number"] or match["literal_mark"], text)


def encode_escaped_text(text: str, tokenizer: Tokenizer, cache_salt: str) -> list[int]:
    """Encode a rendered prompt. Escaped special tokens are encoded as ordinary text."""
    if not _has_mark(text):
        return tokenizer.encode(text, cache_salt)
    token_ids: list[int] = []
    # Consecutive segments without marks are encoded together, to match the tokenizer's usual output.
    unmarked_text = ""
    for segment in tokenizer.special_token_pattern.split(text):
        if _has_mark(segment):
            token_ids += tokenizer.encode(unmarked_text, cache_salt)
            token_ids += tokenizer.encode_plain(unescape_special_tokens(segment), cache_salt)
            unmarked_text = ""
        else:
            unmarked_text += segment
    return token_ids + tokenizer.encode(unmarked_text, cache_salt)
