"""LongRoPE (Phi-3, Phi-4-mini): every position uses other frequencies once a sequence passes a threshold.

transformers selects the frequencies by the largest position in a forward pass, which is wrong for a prefill
chunk or a batch. The positions of a long sequence are therefore marked by adding `LONG_POSITION_OFFSET`.
"""

from typing import Any

import torch
from torch import Tensor, nn

LONG_POSITION_OFFSET = 2**30


class _LongRotaryEmbedding(nn.Module):
    def __init__(self, rotary_embedding: nn.Module, threshold: int) -> None:
        super().__init__()
        self.rotary_embedding = rotary_embedding
        self._threshold = threshold

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """Return cos and sin, each [1, num_tokens, rotary_dim], for position_ids [1, num_tokens]."""
        is_long = position_ids >= LONG_POSITION_OFFSET
        positions = position_ids % LONG_POSITION_OFFSET
        short_tables = self.rotary_embedding(x, positions.clamp(max=self._threshold - 1))
        # One extra position at the threshold selects the long frequencies.
        long_tables = self.rotary_embedding(x, nn.functional.pad(positions, (0, 1), value=self._threshold))
        return tuple(
            torch.where(is_long[..., None], long_table[:, :-1], short_table)
            for short_table, long_table in zip(short_tables, long_tables, strict=True)
        )


def wrap_long_rope(model: Any) -> int | None:
    """Make `model` accept offset positions. Returns the threshold, or None if it does not use LongRoPE."""
    threshold = None
    for name, module in list(model.named_modules()):
        if getattr(module, "rope_type", None) == "longrope" and hasattr(module, "inv_freq"):
            threshold = module.config.rope_parameters["original_max_position_embeddings"]
            model.set_submodule(name, _LongRotaryEmbedding(module, threshold))
    return threshold
