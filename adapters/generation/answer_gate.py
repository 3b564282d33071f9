"""Releases the part of a streamed JSON answer that is known to be valid so far."""

import re

from ..grammar.builder import Grammar
from ..grammar.tokenizer import Tokenizer
from .events import ContentDelta

# An incoherent model is detected within this many tokens, and its output must not have been sent by then.
_INITIAL_DELTA_COUNT = 16
_VALUE_CONTINUATION_PATTERN = re.compile(r"[\w.+\-/:@]", re.ASCII)


class AnswerGate:
    """Follows an answer that is generated under a relaxed grammar with a matcher for the full `grammar`.

    A number or a word is released once it has ended: 250 may be the start of 2500. The last delta is
    never released, so the client has complete JSON only after validation.
    """

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._matcher = tokenizer.create_matcher(grammar.text)
        self._pending_deltas: list[ContentDelta] = []
        self._delta_count = 0
        self._has_violation = False

    def release_deltas(self, delta: ContentDelta) -> list[ContentDelta]:
        """Add `delta`, and return the earlier deltas that can now be sent."""
        token_ids = self._tokenizer.encode_bytes(delta.text.encode())
        if self._has_violation or self._matcher.count_valid_tokens(token_ids) < len(token_ids):
            self._has_violation = True
            return []
        self._matcher.consume_tokens(token_ids)
        self._delta_count += 1
        released_deltas = []
        if self._delta_count > _INITIAL_DELTA_COUNT and not _VALUE_CONTINUATION_PATTERN.match(delta.text):
            released_deltas, self._pending_deltas = self._pending_deltas, []
        self._pending_deltas.append(delta)
        return released_deltas
