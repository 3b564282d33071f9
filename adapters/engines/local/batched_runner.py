"""The model runner: transformers' own model code on a flattened batch, with our attention and KV cache."""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor

from .attention import (
    ATTENTION_IMPLEMENTATION,
    AttentionGroup,
    ForwardContext,
    KVCacheWritten,
    set_attention_implementation,
)
from .kv_cache import KVCacheSpec, PreallocatedKVCache, count_state_bytes
from .long_rope import wrap_long_rope
from .model_runner import ForwardAborted, SequenceInput
from .model_structure import ModelStructure
from .recurrent import RecurrentMixer

_MIN_SKIPPED_ROWS = 4  # selecting the rows that need logits pays off from this many other rows
_MIN_PROFILED_PARAMETERS = 40_000_000  # enough not to stay in the CPU cache
_MIN_PROFILED_HYBRID_LAYERS = 4  # enough to include both recurrent and attention layers
_RECURRENT_PROFILE_TOKEN_COUNTS = (1, 6, 12)  # each draft token keeps a copy of the recurrent state


class BatchedRunner:
    """A `ModelRunner` that flattens all sequences into one batch and computes attention per sequence."""

    supports_tree_attention = True
    prefill_chunk_size = 1024
    # CPU kernels process tiles of rows (six with AVX2), so latency is a step function of the token count.
    profile_token_counts: tuple[int, ...] = (1, 6, 7, 12, 13, 24, 48)

    def __init__(self, model: Any, structure: ModelStructure, kv_spec: KVCacheSpec) -> None:
        self.is_recurrent = bool(structure.mixers)
        self.kv_bytes_per_token = max(kv_spec.count_elements(1) * kv_spec.storage_dtype.itemsize, 1)
        self.long_rope_threshold = wrap_long_rope(model)
        self._model = model
        self._structure = structure
        self._kv_spec = kv_spec
        self._forward_parameters = inspect.signature(model.forward).parameters
        self._recurrent_state_bytes = 0

        set_attention_implementation(model, ATTENTION_IMPLEMENTATION)
        for spec in structure.mixers:
            mixer = model.get_submodule(spec.name)
            wrapper = RecurrentMixer(mixer, spec, model.config, structure.resumes_with_one_token)
            model.set_submodule(spec.name, wrapper)
        if self.is_recurrent:
            self.profile_token_counts = _RECURRENT_PROFILE_TOKEN_COUNTS
            kv_cache = self.create_kv_cache()
            self.forward([SequenceInput(kv_cache, [0], logits_indices=[])])
            self._recurrent_state_bytes = count_state_bytes(kv_cache.uncommitted_states[0])

    def create_kv_cache(self) -> PreallocatedKVCache:
        return PreallocatedKVCache(self._kv_spec)

    def estimate_kv_cache_bytes(self, num_tokens: int) -> int:
        return self._recurrent_state_bytes + self._kv_spec.count_bytes(num_tokens)

    def forward(
        self, inputs: Sequence[SequenceInput], is_aborted: Callable[[], bool] | None = None
    ) -> Tensor:
        groups: list[AttentionGroup] = []
        token_ids: list[int] = []
        position_ids: list[Tensor] = []
        logits_indices: list[int] = []
        for sequence_input in inputs:
            batch_offset = len(token_ids)
            groups.append(self._build_attention_group(sequence_input, batch_offset))
            logits_indices += [batch_offset + index for index in sequence_input.logits_indices]
            token_ids += sequence_input.token_ids
            position_ids.append(groups[-1].positions + sequence_input.kv_cache.position_offset)
        positions = torch.cat(position_ids, 1)
        logits_rows = self._to_index_tensor(logits_indices or [0])  # kernels reject an empty input

        context = ForwardContext(self._kv_spec, groups, inputs, is_aborted=is_aborted)
        context.stops_after_last_write = not logits_indices and not self.is_recurrent
        if len(token_ids) - len(logits_rows) >= _MIN_SKIPPED_ROWS:
            context.output_rows = logits_rows
        try:
            logits = self._run_model(context, self._to_index_tensor([token_ids]), positions, logits_rows)
        except KVCacheWritten:
            return torch.empty(0, 0, device=self._kv_spec.device)
        return logits[: len(logits_indices)]

    def measure_forward_seconds(self, num_tokens: int) -> float:
        """On a CPU, time the first layers and extrapolate, which keeps loading fast."""
        token_ids = list(range(num_tokens))  # distinct tokens are routed to distinct experts
        dummy_input = SequenceInput(self.create_kv_cache(), token_ids, token_ids, token_ids[:-1])
        structure = self._structure
        num_layers = len(structure.attention_layers) + len(structure.mixers)
        num_timed_layers = math.ceil(_MIN_PROFILED_PARAMETERS * num_layers / structure.num_layer_parameters)
        if self.is_recurrent:
            num_timed_layers = max(num_timed_layers, _MIN_PROFILED_HYBRID_LAYERS)
        layer_times: list[float] = []

        def record_layer_time() -> bool:
            layer_times.append(time.perf_counter())
            return self._kv_spec.device.type == "cpu" and len(layer_times) > num_timed_layers

        start_time = time.perf_counter()
        with suppress(ForwardAborted):
            self.forward([dummy_input], record_layer_time)[0, 0].item()  # synchronizes with the device
            return time.perf_counter() - start_time
        layer_seconds = (layer_times[-1] - layer_times[0]) / num_timed_layers
        lm_head_ratio = structure.num_lm_head_parameters / structure.num_layer_parameters
        return layer_seconds * num_layers * (1 + lm_head_ratio)

    def _run_model(
        self,
        context: ForwardContext,
        token_ids: Tensor,  # [1, num_tokens]
        positions: Tensor,  # [1, num_tokens]
        logits_rows: Tensor,  # [num_logits]
    ) -> Tensor:
        """Return logits [num_logits, vocab_size]."""
        selects_rows = "logits_to_keep" in self._forward_parameters
        kwargs = {"logits_to_keep": logits_rows} if selects_rows else {}
        with context:
            output = self._model(input_ids=token_ids, position_ids=positions, use_cache=False, **kwargs)
        logits: Tensor = output.logits[0]
        return logits if selects_rows else logits[logits_rows]

    def _to_index_tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._kv_spec.device)

    def _build_attention_group(self, sequence_input: SequenceInput, batch_offset: int) -> AttentionGroup:
        kv_cache = cast(PreallocatedKVCache, sequence_input.kv_cache)
        device = self._kv_spec.device
        num_cached = len(kv_cache.token_ids)
        query_len = len(sequence_input.token_ids)
        seq_len = num_cached + query_len
        kv_cache.reserve_capacity(seq_len)
        return AttentionGroup(
            token_slice=slice(batch_offset, batch_offset + query_len),
            layer_caches=kv_cache.layer_views,
            seq_len=seq_len,
            slot_mapping=torch.arange(num_cached, seq_len, device=device),
            positions=self._to_index_tensor([sequence_input.compute_positions()]),
            tree_mask=sequence_input.build_tree_mask()[None].to(device),
            num_cached=num_cached,
        )
