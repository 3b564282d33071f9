"""Serializes tool results for the model, and splits those that exceed a size budget into pages."""

import json
import re
import secrets
import threading
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache
from pydantic_core import to_json

from ..prompt_loader import PromptLoader
from .exact_json import dump_json, parse_exact_json, quote_numbers

READ_MORE_TOOL_NAME = "read_more"
TRUNCATED_RESULT_PREFIX = '{"truncated": true, '
MIN_RESULT_BUDGET = 300  # the lower bound of both limits in `ResultBudget`

_MAX_STORED_CHARS = 64_000_000
_MAX_BODY_DEPTH = 4
_PAGE_MARGIN_CHARS = 40  # the counts and the offset in a page's metadata vary in length
# A run of non-ASCII \u escapes, or an escaped backslash, which must not be read as the start of one.
_ESCAPE_PATTERN = re.compile(r"(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+|\\\\")


def serialize_result(value: Any) -> str:
    """Return a string unchanged and any other value as JSON, with lone surrogates replaced."""
    if isinstance(value, str):
        text = value
    else:
        try:
            compact_json = to_json(quote_numbers(value), inf_nan_mode="strings", fallback=_convert_to_builtin)
            text = dump_json(json.loads(compact_json))
        except (ValueError, TypeError, RecursionError):
            text = repr(value)  # the tool has already succeeded, so the call must not fail here
    return text.encode(errors="replace").decode()


def unescape_non_ascii(text: str) -> str:
    """Decode non-ASCII escapes if `text` is JSON, because each takes six characters of the prompt."""
    if "\\u" not in text:
        return text
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    return serialize_result(_ESCAPE_PATTERN.sub(_decode_escape, text))


def _decode_escape(match: re.Match[str]) -> str:
    decoded = json.loads(f'"{match[0]}"')
    return dump_json(decoded)[1:-1]


def _convert_to_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):  # a NumPy array or scalar
        return value.tolist()
    if hasattr(value, "keys"):  # a database row
        return dict(value)
    return str(value)


@dataclass(frozen=True)
class ResultBudget:
    """Exclusive size limits for the content of one tool message."""

    max_chars: int
    max_tokens: int | None = None

    @classmethod
    def for_round(cls, max_chars: int, byte_counts: Sequence[int], context_length: int) -> "ResultBudget":
        """Give one result at most a quarter of the context, and the long results together about half."""
        equal_share = context_length // (2 * len(byte_counts))
        long_result_count = len([count for count in byte_counts if count > equal_share])
        max_tokens = context_length // max(4, 2 * long_result_count)
        return cls(max_chars, max(max_tokens, MIN_RESULT_BUDGET))

    def fits(self, text: str) -> bool:
        if len(text) >= self.max_chars:
            return False
        # A token is at least one byte, so the byte count bounds the token count for every tokenizer.
        return self.max_tokens is None or _count_bytes(text) < self.max_tokens


def truncate_error(message: str, budget: ResultBudget) -> str:
    """Return `{"error": message}` as JSON, shortening `message` until it fits `budget`."""
    while not budget.fits(content := dump_json({"error": message})):
        message = message[: len(message) * 3 // 4] + "…"
    return content


@dataclass(frozen=True)
class _PagedResult:
    """A long result, split into the list or string that is paged and the JSON that surrounds it."""

    envelope: Any  # the decoded result, which every page repeats with a slice in place of `body`
    body_path: tuple[str, ...]  # the keys that lead from `envelope` to `body`
    body: list[Any] | str
    char_count: int

    @classmethod
    def from_text(cls, text: str) -> "_PagedResult":
        return cls(envelope=None, body_path=(), body=text, char_count=len(text))

    def get_slice(self, start: int, end: int) -> Any:
        """Return the envelope with `body[start:end]` in place of the body."""

        def replace_body(node: Any, path: tuple[str, ...]) -> Any:
            if not path:
                return self.body[start:end]
            return {**node, path[0]: replace_body(node[path[0]], path[1:])}

        return replace_body(self.envelope, self.body_path)


def _split_result(text: str) -> _PagedResult:
    """Follow each object's largest member to a list or string. If there is none, page `text` itself."""
    with suppress(ValueError, RecursionError):
        envelope = parse_exact_json(text, parse_constant=str)
        body = envelope
        body_path: list[str] = []
        while isinstance(body, dict) and body and len(body_path) < _MAX_BODY_DEPTH:
            _, largest_key = max((len(dump_json(value)), key) for key, value in body.items())
            body_path.append(largest_key)
            body = body[largest_key]
        if isinstance(body, list | str):
            return _PagedResult(envelope, tuple(body_path), body, len(text))
    return _PagedResult.from_text(text)


class ResultPaginator:
    """Truncates long results, and keeps them in an LRU cache for `read_more`, keyed by owner and id."""

    def __init__(self, prompts: PromptLoader) -> None:
        self._prompts = prompts
        self._lock = threading.Lock()
        self._results: LRUCache[Hashable, tuple[_PagedResult, ResultBudget]] = LRUCache(
            _MAX_STORED_CHARS, getsizeof=lambda entry: min(entry[0].char_count, _MAX_STORED_CHARS)
        )

    def truncate_result(self, text: str, budget: ResultBudget, owner: Hashable) -> str:
        """Return `text` if it fits `budget`. Otherwise store it, and return its first page."""
        if budget.fits(text):
            return text
        result_id = secrets.token_hex(6)
        result = _split_result(text)
        # Pages hold whole list items if the envelope and the largest item fit; otherwise, raw JSON text.
        largest_item = ""
        if isinstance(result.body, list):
            largest_item = max(map(dump_json, result.body), key=_count_bytes, default="")
        empty_page = self._render_page(result_id, result, 0, 0)
        if not budget.fits(empty_page + largest_item + " " * _PAGE_MARGIN_CHARS):
            result = _PagedResult.from_text(text)
        with self._lock:
            self._results[owner, result_id] = result, budget
        return self._render_largest_page(result_id, result, 0, budget)

    def read_page(self, result_id: str, offset: int, owner: Hashable) -> str | None:
        """Return the page at `offset`, or None if `owner` has no such result or `offset` is out of range."""
        with self._lock:
            entry = self._results.get((owner, result_id))
        if entry is None:
            return None
        result, budget = entry
        if not 0 <= offset < len(result.body):
            return None
        return self._render_largest_page(result_id, result, offset, budget)

    def _render_largest_page(
        self, result_id: str, result: _PagedResult, start: int, budget: ResultBudget
    ) -> str:
        """Binary-search for the longest page from `start` that fits. It has at least one item."""

        def exceeds_budget(end: int) -> bool:
            return not budget.fits(self._render_page(result_id, result, start, end))

        max_end = min(len(result.body), start + budget.max_chars)
        item_count = bisect_right(range(start + 1, max_end + 1), False, key=exceeds_budget)
        return self._render_page(result_id, result, start, start + max(item_count, 1))

    def _render_page(self, result_id: str, result: _PagedResult, start: int, end: int) -> str:
        total_count = len(result.body)
        note = self._prompts.render(
            "toolbox_cut",
            items=isinstance(result.body, list),
            path=".".join(result.body_path),
            shown=end - start,
            left=total_count - end,
            total=total_count,
        )
        next_page = {"result_id": result_id, "offset": end} if end < total_count else None
        return dump_json(
            {"truncated": True, "result": result.get_slice(start, end), "note": note, "next": next_page}
        )


def _count_bytes(text: str) -> int:
    return len(text.encode())
