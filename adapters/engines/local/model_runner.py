"""The interface between the scheduler and a model's forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from .kv_cache import KVCache


class ForwardAborted(Exception):
    """A forward pass stopped early because its `is_aborted` callback returned True."""


@dataclass
class SequenceInput:
    """One sequence's input to a forward pass: known tokens, followed by a flattened tree of draft tokens.

    Known tokens (prompt, sampled or grammar-forced) need no verification. All indices refer to `token_ids`.
    """

    kv_cache: KVCache
    token_ids: list[int]
    logits_indices: list[int]  # the tokens for which logits are computed
    draft_parents: list[int] = field(default_factory=list)  # the index of each draft token's parent

    @property
    def num_known_tokens(self) -> int:
        return len(self.token_ids) - len(self.draft_parents)

    def truncate_tokens(self, max_tokens: int) -> None:
        """Keep the first `max_tokens` tokens of an input that has no draft."""
        del self.token_ids[max_tokens:]
        self.logits_indices = [index for index in self.logits_indices if index < max_tokens]

    def compute_positions(self) -> list[int]:
        """Return each token's position in the sequence. Siblings in the draft tree share a position."""
        start = len(self.kv_cache.token_ids)
        positions = list(range(start, start + self.num_known_tokens))
        for parent in self.draft_parents:
            positions.append(positions[parent] + 1)
        return positions

    def build_tree_mask(self) -> Tensor:
        """Return a bool mask [num_tokens, num_tokens]: row i is True at token i and at its ancestors."""
        num_tokens = len(self.token_ids)
        tree_mask = torch.ones(num_tokens, num_tokens, dtype=torch.bool).tril_()
        rows = tree_mask.numpy()  # shares memory, and indexes faster than a tensor
        for index, parent in enumerate(self.draft_parents, self.num_known_tokens):
            rows[index, :index] = rows[parent, :index]
        return tree_mask


class ModelRunner(Protocol):
    """Runs a model's forward pass and creates the KV caches for it."""

    supports_tree_attention: bool  # a draft may be a tree, and a forward pass may batch several sequences
    is_recurrent: bool  # a KV cache can roll back only to a position where its state was saved
    long_rope_threshold: int | None  # a longer sequence uses other RoPE frequencies at every position
    prefill_chunk_size: int  # the maximum number of prompt tokens per forward pass
    kv_bytes_per_token: int  # in a `KVSegment`
    profile_token_counts: tuple[int, ...]  # the forward pass sizes that the cost model measures

    def create_kv_cache(self) -> KVCache: ...

    def estimate_kv_cache_bytes(self, num_tokens: int) -> int: ...

    def forward(
        self, inputs: Sequence[SequenceInput], is_aborted: Callable[[], bool] | None = None
    ) -> Tensor:
        """Return the logits [num_logits, vocab_size] at the `logits_indices` of all `inputs`, in order.

        Writes the keys and values of all input tokens; the caller then calls `KVCache.commit_tokens`.
        A runner may poll `is_aborted`, and raises `ForwardAborted` if it returns True.
        """

    def measure_forward_seconds(self, num_tokens: int) -> float:
        """Measure the latency of a forward pass over `num_tokens` tokens."""
