"""Drafts prose with a smaller model that has the same vocabulary."""

import heapq
import time
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...base import EngineRequest
from ..kv_cache import KVCache
from ..model_runner import ModelRunner, SequenceInput
from ..radix_cache import RadixCache
from ..sampler import Sampler
from .cost_model import DraftBudget, ForwardCostModel

_NUM_CANDIDATES = 4  # per node of the tree
_MAX_DEPTH = 12
_MAX_PARENTS = 4  # per level, which bounds the tree where draft tokens are nearly free
_RESERVED_OUTPUT_TOKENS = 96
# The probability that a candidate is the target model's token is `_SOFTMAX_WEIGHT` times the draft model's
# probability, plus `_SAMPLED_TOKEN_WEIGHT` for the token that the draft model would sample.
_SOFTMAX_WEIGHT = 0.72
_SAMPLED_TOKEN_WEIGHT = 0.25
_MEAN_ACCEPTANCE = 0.65  # the expected probability of a node's children, before they are computed
# A prefill by the draft model must pay off within as many tokens as the output has, or within this many.
_MIN_EXPECTED_TOKENS = 48
_SAVED_FRACTION = 0.25  # of the time per token

# Maps a path of draft tokens to the probability that the output follows it. Parents precede children.
DraftPaths = dict[tuple[int, ...], float]


@dataclass(frozen=True)
class DraftModel:
    """The state that all sequences share. Only the scheduler thread uses it."""

    runner: ModelRunner
    cost_model: ForwardCostModel
    radix_cache: RadixCache
    cache_budget_bytes: int  # for `radix_cache`
    context_length: int
    vocab_size: int  # of the target model's tokenizer


class DraftModelProposer:
    """Grows one sequence's draft tree by a level per forward pass, while a pass saves more than it costs."""

    def __init__(self, model: DraftModel, request: EngineRequest, sampler: Sampler) -> None:
        self._model = model
        self._request = request
        self._sampler = sampler  # the sequence's own, so that both models sample with the same noise
        self._kv_cache: KVCache | None = None

    def propose_paths(
        self, output_token_ids: Sequence[int], budget: DraftBudget, max_depth: int
    ) -> tuple[DraftPaths, float]:
        """Return the tree that may follow `output_token_ids`, and the estimated seconds that it took."""
        token_ids = [*self._request.prompt_token_ids, *output_token_ids]
        position = len(output_token_ids)
        paths: DraftPaths = {}
        leaves: DraftPaths = {(): 1.0}
        expanded_paths: list[tuple[int, ...]] = []
        total_seconds = 0.0
        for depth in range(min(max_depth, _MAX_DEPTH, self._model.context_length - len(token_ids))):
            pass_seconds = self._model.cost_model.estimate_seconds(len(expanded_paths) + 1)
            parents = _select_parents(paths, leaves, budget, pass_seconds)
            if not parents or not self._prefill_tokens(token_ids, position, budget):
                break
            total_seconds += pass_seconds
            expanded_paths += parents
            logits = self._compute_logits(token_ids, expanded_paths, len(parents))
            leaves = {
                (*parent, token_id): leaves[parent] * probability
                for parent, parent_logits in zip(parents, logits, strict=True)
                for token_id, probability in self._score_candidates(parent_logits, position + depth).items()
            }
            paths |= leaves
        return paths, total_seconds

    def _prefill_tokens(self, token_ids: list[int], num_output_tokens: int, budget: DraftBudget) -> bool:
        """Cache a long backlog of `token_ids`. Return False if that would take longer than it may save."""
        model = self._model
        if self._kv_cache is None:
            self._kv_cache = model.runner.create_kv_cache()
            capacity = len(token_ids) + _RESERVED_OUTPUT_TOKENS
            model.radix_cache.restore_prefix(
                self._kv_cache, token_ids[:-1], capacity, self._request.cache_scope
            )
        backlog = token_ids[len(self._kv_cache.token_ids) : -1]
        if len(backlog) <= _MAX_DEPTH:  # the next pass includes these tokens
            return True
        num_expected_tokens = max(num_output_tokens, _MIN_EXPECTED_TOKENS)
        expected_saving = num_expected_tokens * budget.seconds_saved_per_token * _SAVED_FRACTION
        if model.cost_model.estimate_seconds(len(backlog)) > expected_saving:
            return False
        for start in range(0, len(backlog), model.runner.prefill_chunk_size):
            chunk = backlog[start : start + model.runner.prefill_chunk_size]
            model.runner.forward([SequenceInput(self._kv_cache, chunk, logits_indices=[])])
            self._kv_cache.commit_tokens(chunk)
        model.radix_cache.insert_prefix(self._kv_cache, model.cache_budget_bytes)
        return True

    def _compute_logits(self, token_ids: list[int], paths: list[tuple[int, ...]], num_leaves: int) -> Tensor:
        """Return the logits [num_leaves, vocab_size] after the last `num_leaves` of `paths`.

        `paths` starts with the empty path, which stands for the last of `token_ids`. That token stays
        uncached, because each pass recomputes the tree from it.
        """
        assert self._kv_cache
        uncached_ids = token_ids[len(self._kv_cache.token_ids) :]
        root_index = len(uncached_ids) - 1
        input_ids = uncached_ids + [path[-1] for path in paths[1:]]
        draft_parents = [root_index + paths.index(path[:-1]) for path in paths[1:]]
        if root_index:
            draft_parents.insert(0, root_index - 1)
        logits_indices = list(range(len(input_ids) - num_leaves, len(input_ids)))
        start_time = time.perf_counter()
        logits = self._model.runner.forward(
            [SequenceInput(self._kv_cache, input_ids, logits_indices, draft_parents)]
        )
        if logits.is_cpu:
            self._model.cost_model.record_latency(len(input_ids), time.perf_counter() - start_time)
        if root_index:
            self._kv_cache.commit_tokens(input_ids, num_draft_tokens=len(draft_parents))
        return logits

    def _score_candidates(self, logits: Tensor, position: int) -> dict[int, float]:
        """Return likely tokens at output index `position`, given the draft model's logits [vocab_size]."""
        top = logits[: self._model.vocab_size].float().softmax(0).topk(_NUM_CANDIDATES)
        candidates = dict(zip(top.indices.tolist(), (top.values * _SOFTMAX_WEIGHT).tolist(), strict=True))
        sampled_token_id = self._sampler.sample_token(logits, None, position)
        candidates[sampled_token_id] = candidates.get(sampled_token_id, 0) + _SAMPLED_TOKEN_WEIGHT
        return candidates


def _select_parents(
    paths: DraftPaths, leaves: DraftPaths, budget: DraftBudget, pass_seconds: float
) -> list[tuple[int, ...]]:
    """Return the `leaves` to expand, or none if their children would not save `pass_seconds`."""
    _, current_saving = budget.find_best_size(sorted(paths.values(), reverse=True))
    best_leaves = heapq.nlargest(_MAX_PARENTS, leaves, key=leaves.__getitem__)
    children = [leaves[leaf] * _MEAN_ACCEPTANCE for leaf in best_leaves]
    probabilities = sorted([*paths.values(), *children], reverse=True)
    size, saving = budget.find_best_size(probabilities)
    if saving - current_saving <= pass_seconds:
        return []
    return [
        leaf for leaf, child in zip(best_leaves, children, strict=True) if child >= probabilities[size - 1]
    ]
