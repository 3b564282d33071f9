"""Records how confident the model was of the tokens in its calls or its JSON answer."""

import json
import math
from bisect import bisect_right
from typing import Any

# No trained model generates this many consecutive tokens below this logprob at a usable temperature.
_INCOHERENT_LOGPROB = -5.0
_INCOHERENT_TOKEN_COUNT = 4


class TokenConfidence:
    """The bytes and logprobs of the tokens of one attempt. Empty if the engine reports no logprobs."""

    def __init__(self) -> None:
        self.output = bytearray()
        self.logprobs: list[float] = []
        self._end_offsets: list[int] = []

    @property
    def is_incoherent(self) -> bool:
        """Whether the latest tokens are noise, so that they hold no value to preserve."""
        latest_logprobs = self.logprobs[-_INCOHERENT_TOKEN_COUNT:]
        return sum(logprob < _INCOHERENT_LOGPROB for logprob in latest_logprobs) == _INCOHERENT_TOKEN_COUNT

    def add_token(self, token_bytes: bytes, logprob: float) -> None:
        self.output += token_bytes
        self.logprobs.append(logprob)
        self._end_offsets.append(len(self.output))

    def count_tokens_before(self, offset: int) -> int:
        """Return the number of tokens that end at or before the byte `offset`."""
        return bisect_right(self._end_offsets, offset)

    def compute_probability(self, key: str, value: Any) -> float:
        """Return the probability of the scalar `value` after `key`, or 0 if the output lacks its text."""
        literal = json.dumps(value, ensure_ascii=False).strip('"').encode()
        start = self.output.find(literal, self.output.find(key.encode()) + len(key.encode()))
        if start < 0:
            return 0.0
        last_index = self.count_tokens_before(start + len(literal) - 1)
        return math.exp(sum(self.logprobs[self.count_tokens_before(start) : last_index + 1]))
