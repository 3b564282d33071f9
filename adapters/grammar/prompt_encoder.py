"""Tokenizes prompts, and caches the token ids of their messages.

An agent resends its tools and its whole history with every request, and tokenizing them again would take
most of surecall's own time for that request.
"""

import re
import sys
from array import array
from collections.abc import Iterable, Mapping
from threading import Lock
from typing import Any

from cachetools import LRUCache

from ..caching import MIB

_CACHE_BYTES = 16 * MIB
_ENTRY_OVERHEAD_BYTES = 400
_MIN_CACHED_TEXT_LENGTH = 8_000  # characters; a shorter text is tokenized directly


class PromptEncoder:
    """Splits a long text before special tokens, and tokenizes only the segments that it has not seen.

    The result equals that of tokenizing the whole text, because the backend also splits at added tokens
    first. `added_tokens` are its `AddedToken`s by id. Thread-safe.
    """

    def __init__(self, backend: Any, added_tokens: Mapping[int, Any]) -> None:
        self._backend = backend
        self._boundary_tokens = _find_boundary_tokens(added_tokens.values())
        longest_first = sorted((token.content for token in added_tokens.values()), key=len, reverse=True)
        self._added_token_pattern = re.compile("|".join(map(re.escape, longest_first)))
        # Keyed by cache salt and segment. Each value holds the token ids and the entry's size in bytes.
        self._cache: LRUCache[tuple[str, str], tuple[array[int], int]] = LRUCache(
            _CACHE_BYTES, lambda entry: entry[1]
        )
        self._lock = Lock()

    def encode_text(self, text: str, cache_salt: str | None) -> list[int]:
        """Cache by `cache_salt`, since a fast hit would confirm a guess at another tenant's message.

        None bypasses the cache.
        """
        if len(text) < _MIN_CACHED_TEXT_LENGTH:
            return list(self._backend.encode(text, add_special_tokens=False).ids)
        if cache_salt is None:
            return list(self._encode_batch([text])[0].ids)
        segments = self._split_text(text)
        with self._lock:
            ids_by_segment = {
                segment: self._cache[cache_salt, segment][0]
                for segment in segments
                if (cache_salt, segment) in self._cache
            }
        new_segments = [segment for segment in dict.fromkeys(segments) if segment not in ids_by_segment]
        for segment, encoding in zip(new_segments, self._encode_batch(new_segments), strict=True):
            ids_by_segment[segment] = array("I", encoding.ids)
            self._cache_segment(cache_salt, segment, ids_by_segment[segment])
        token_ids: list[int] = []
        for segment in segments:
            token_ids += ids_by_segment[segment]
        return token_ids

    def _encode_batch(self, texts: list[str]) -> Any:
        # The batch method releases the GIL, and uses several cores.
        return self._backend.encode_batch_fast(texts, add_special_tokens=False)

    def _split_text(self, text: str) -> list[str]:
        if not self._boundary_tokens:
            return [text]
        matches = self._added_token_pattern.finditer(text)
        starts = [0, *(match.start() for match in matches if match[0] in self._boundary_tokens)]
        return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]

    def _cache_segment(self, cache_salt: str, segment: str, token_ids: "array[int]") -> None:
        byte_count = sys.getsizeof(segment) + sys.getsizeof(token_ids) + _ENTRY_OVERHEAD_BYTES
        if byte_count <= _CACHE_BYTES:
            with self._lock:
                self._cache[cache_salt, segment] = (token_ids, byte_count)


def _find_boundary_tokens(added_tokens: Iterable[Any]) -> set[str]:
    """Return the added tokens whose match does not depend on the text before them."""
    return {
        token.content
        for token in added_tokens
        if token.special and not (token.lstrip or token.single_word or token.normalized)
    }
