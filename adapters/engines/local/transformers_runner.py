"""The stock forward pass and cache of transformers, for the models that `BatchedRunner` cannot serve."""

import copy
import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .kv_cache import KVSegment, RecurrentState, count_state_bytes, get_common_prefix_length, iter_tensors
from .long_rope import wrap_long_rope
from .model_runner import SequenceInput
from .recurrent import find_cache_argument


class TransformersKVCache:
    """A `KVCache` that wraps a transformers `DynamicCache`.

    Attention layers hold keys and values [1, num_kv_heads, seq_len, head_dim], and roll back by truncation.
    Recurrent layers roll back by restoring a copy of their earlier state.
    """

    def __init__(self, hf_config: Any) -> None:
        self.token_ids: list[int] = []
        self.position_offset = 0
        self.hf_cache = _create_hf_cache(hf_config)
        self._hf_config = hf_config
        self._rollback_state: RecurrentState = {}

    @property
    def nbytes(self) -> int:
        return count_state_bytes(dict(enumerate(self.hf_cache.layers)))

    def copy_recurrent_state(self) -> RecurrentState:
        layers = enumerate(self.hf_cache.layers)
        return {index: copy.deepcopy(layer) for index, layer in layers if type(layer) is not DynamicLayer}

    def save_rollback_state(self) -> None:
        """Save the recurrent state before a forward pass whose draft may be rejected."""
        self._rollback_state = self.copy_recurrent_state()

    def commit_tokens(
        self, token_ids: Sequence[int], num_draft_tokens: int = 0, accepted_indices: Sequence[int] = ()
    ) -> None:
        num_rejected = num_draft_tokens - len(accepted_indices)
        if self._rollback_state and num_rejected:
            # The next forward pass recomputes the known and the accepted tokens.
            self._set_recurrent_state(self._rollback_state)
        else:
            # The draft is a chain, so the rejected tokens are the last ones.
            self.token_ids += token_ids[: len(token_ids) - num_rejected]
        self._rollback_state = {}
        self._truncate_attention_layers()

    def save_segment(self, start: int, end: int) -> KVSegment:
        kv_pairs = [(layer.keys, layer.values) for layer in self._get_attention_layers()]
        tensors = [tensor[..., start:end, :].clone() for tensor in iter_tensors(kv_pairs)]
        state = self.copy_recurrent_state()
        return KVSegment(tensors, state or None, count_state_bytes(state))

    def load_prefix(self, token_ids: Sequence[int], segments: Sequence[KVSegment], capacity: int) -> None:
        state = segments[-1].recurrent_state if segments else None
        is_cached = get_common_prefix_length(self.token_ids, token_ids) == len(token_ids)
        self.token_ids = list(token_ids)
        if state or not token_ids or not is_cached:
            self.hf_cache = _create_hf_cache(self._hf_config)
            # Keys and values alternate, layer by layer.
            segment_tensors = [segment.tensors for segment in segments]
            tensors = [torch.cat(parts, -2) for parts in zip(*segment_tensors, strict=True)]
            layers = (layer for layer in self.hf_cache.layers if type(layer) is DynamicLayer)
            for keys, values, layer in zip(tensors[::2], tensors[1::2], layers, strict=False):
                layer.update(keys, values)
            self._set_recurrent_state(copy.deepcopy(state or {}))
        self._truncate_attention_layers()

    def _get_attention_layers(self) -> list[Any]:
        """Return the attention layers that hold at least one token."""
        return [
            layer for layer in self.hf_cache.layers if type(layer) is DynamicLayer and layer.get_seq_length()
        ]

    def _set_recurrent_state(self, state: RecurrentState) -> None:
        for index, layer in state.items():
            self.hf_cache.layers[index] = layer

    def _truncate_attention_layers(self) -> None:
        seq_len = len(self.token_ids)
        for layer in self._get_attention_layers():
            layer.keys = layer.keys[..., :seq_len, :]
            layer.values = layer.values[..., :seq_len, :]


class TransformersRunner:
    """A `ModelRunner` that calls the model's own `forward`, with one sequence and a chain-shaped draft."""

    supports_tree_attention = False
    profile_token_counts: tuple[int, ...] = (1, 6, 16)

    def __init__(self, model: Any, resumes_with_one_token: bool) -> None:
        self.long_rope_threshold = wrap_long_rope(model)
        self._model = model
        self._resumes_with_one_token = resumes_with_one_token
        self._forward_parameters = inspect.signature(model.forward).parameters
        self._cache_argument = find_cache_argument(model) or "past_key_values"
        self.prefill_chunk_size = 256 if model.device.type == "cpu" else 1024

        # Measure the size of the cache with a dummy forward pass.
        kv_cache = self.create_kv_cache()
        self.is_recurrent = bool(kv_cache.copy_recurrent_state())
        self.forward([SequenceInput(kv_cache, [0, 0], logits_indices=[1])])
        segment = kv_cache.save_segment(0, 1)
        self._recurrent_state_bytes = segment.recurrent_state_bytes
        self.kv_bytes_per_token = max(segment.nbytes - segment.recurrent_state_bytes, 1)

    def create_kv_cache(self) -> TransformersKVCache:
        return TransformersKVCache(self._model.config)

    def estimate_kv_cache_bytes(self, num_tokens: int) -> int:
        return self._recurrent_state_bytes + self.kv_bytes_per_token * num_tokens

    def forward(
        self, inputs: Sequence[SequenceInput], is_aborted: Callable[[], bool] | None = None
    ) -> Tensor:
        (sequence_input,) = inputs
        kv_cache = sequence_input.kv_cache
        assert isinstance(kv_cache, TransformersKVCache)
        if sequence_input.draft_parents:
            kv_cache.save_rollback_state()
        token_ids = sequence_input.token_ids
        positions = sequence_input.compute_positions()
        num_tokens = len(token_ids)
        if self._resumes_with_one_token and kv_cache.token_ids:
            steps = zip(token_ids, positions, strict=True)
            logits = torch.cat(
                [self._run_model(kv_cache, [token], [position], 1) for token, position in steps]
            )
        else:
            num_logits = num_tokens - min(sequence_input.logits_indices, default=num_tokens - 1)
            logits = self._run_model(kv_cache, token_ids, positions, num_logits)
        # Negative indices are correct whether or not the model supports `logits_to_keep`.
        return logits[[index - num_tokens for index in sequence_input.logits_indices]]

    def _run_model(
        self, kv_cache: TransformersKVCache, token_ids: list[int], positions: list[int], num_logits: int
    ) -> Tensor:
        """Return logits [num_logits or num_tokens, vocab_size] for the last tokens."""
        device = self._model.device
        optional_kwargs = {
            "position_ids": torch.tensor([positions], device=device) + kv_cache.position_offset,
            "logits_to_keep": num_logits,
        }
        logits: Tensor = self._model(
            input_ids=torch.tensor([token_ids], device=device),  # [1, num_tokens]
            use_cache=True,
            **{self._cache_argument: kv_cache.hf_cache},
            **{name: value for name, value in optional_kwargs.items() if name in self._forward_parameters},
        ).logits
        return logits[0]

    def measure_forward_seconds(self, num_tokens: int) -> float:
        start_time = time.perf_counter()
        dummy_input = SequenceInput(self.create_kv_cache(), [0] * num_tokens, logits_indices=[num_tokens - 1])
        self.forward([dummy_input]).cpu()  # the copy synchronizes with the device
        return time.perf_counter() - start_time


def _create_hf_cache(hf_config: Any) -> Any:
    hf_cache = DynamicCache(config=hf_config)
    for index, layer in enumerate(hf_cache.layers):
        # A sliding-window layer drops old entries and cannot roll back. The model's mask applies the window.
        if type(layer) is DynamicSlidingWindowLayer:
            hf_cache.layers[index] = cast(Any, DynamicLayer)()
    return hf_cache
