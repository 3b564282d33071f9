"""Drafts prose from the logits of earlier forward passes, including those of rejected draft tokens.

Three sources predict the token after the last one:
- the most recent logits that followed the same token;
- the logits that followed its rejected siblings, which predict the same position;
- the logits that it was sampled from, whose other top tokens often come next.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence

import numpy
from cachetools import LRUCache

from ..top_logits import TopLogits
from .draft_model import DraftPaths

_NUM_SUCCESSORS = 12  # per row of logits
_MAX_RECORDED_TOKENS = 4096
_MAX_SIBLINGS = 5
_MAX_CANDIDATES = 24
_MAX_DEPTH = 4
# Least-squares fits of the acceptance rate on generated answers. Each multiplies the square root of a
# probability, except the last, which multiplies the fourth root.
_SUCCESSOR_WEIGHT = 0.32
_SIBLING_WEIGHT = 0.3
_PREVIOUS_POSITION_WEIGHT = 0.05

_Successors = dict[int, float]  # maps a token id to the square root of its probability


class TokenRecycler:
    """The recycled logits of one sequence."""

    def __init__(self) -> None:
        self._successors: LRUCache[int, _Successors] = LRUCache(_MAX_RECORDED_TOKENS)
        self._sibling_ids: Sequence[int] = ()

    def record_logits(
        self, input_ids: Sequence[int], rows: Sequence[TopLogits], sibling_ids: Sequence[int]
    ) -> None:
        """Record the `rows` of logits that follow `input_ids` in a forward pass.

        `sibling_ids` are the rejected draft tokens at the position of the last output token.
        """
        for token_id, top_logits in zip(input_ids, rows, strict=True):
            self._successors[token_id] = _compute_successors(top_logits)
        self._sibling_ids = sibling_ids[:_MAX_SIBLINGS]

    def propose_paths(self, last_token_id: int, top_logits: TopLogits, min_probability: float) -> DraftPaths:
        """Return the tree that may follow `last_token_id`, which was sampled from the row of `top_logits`."""
        scores: dict[int, float] = defaultdict(float)
        for token_id, weight in _compute_successors(top_logits).items():
            scores[token_id] += _PREVIOUS_POSITION_WEIGHT * weight**0.5
        for token_id, weight in self._successors.get(last_token_id, {}).items():
            scores[token_id] += _SUCCESSOR_WEIGHT * weight
        for sibling_id in self._sibling_ids:
            for token_id, weight in self._successors.get(sibling_id, {}).items():
                scores[token_id] += _SIBLING_WEIGHT * weight / len(self._sibling_ids)
        scores.pop(last_token_id, None)
        self._sibling_ids = ()

        best_ids = heapq.nlargest(_MAX_CANDIDATES, scores, key=scores.__getitem__)
        leaves: DraftPaths = {(token_id,): scores[token_id] for token_id in best_ids}
        paths = dict(leaves)
        for _ in range(_MAX_DEPTH - 1):
            leaves = self._extend_paths(leaves, min_probability)
            paths |= leaves
        return paths

    def _extend_paths(self, paths: DraftPaths, min_probability: float) -> DraftPaths:
        """Return each extension of `paths` by one token that has at least `min_probability`."""
        extended_paths: DraftPaths = {}
        for path, path_probability in paths.items():
            for token_id, weight in self._successors.get(path[-1], {}).items():
                probability = path_probability * _SUCCESSOR_WEIGHT * weight
                if probability < min_probability:
                    break
                extended_paths[(*path, token_id)] = probability
        return extended_paths


def _compute_successors(top: TopLogits) -> _Successors:
    """Return the most probable tokens, in descending order."""
    weights = numpy.exp((top.logits[:_NUM_SUCCESSORS] - top.log_normalizer) / 2)
    return dict(zip(top.token_ids[:_NUM_SUCCESSORS].tolist(), weights.tolist(), strict=True))
