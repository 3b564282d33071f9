"""Forward passes as CUDA graphs of compiled layers, because kernel launches dominate a small batch."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy
import torch
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...garbage_collection import pause_garbage_collection
from .attention import MAX_FOLDED_QUERY_LEN, AttentionGroup, ForwardContext
from .batched_runner import BatchedRunner
from .kv_cache import KVCacheSpec, PreallocatedKVCache, iter_tensors
from .layer_overhead import find_decoder_layers
from .model_runner import SequenceInput
from .model_structure import ModelStructure

_logger = logging.getLogger(__name__)

# A batch is padded to the next of these sizes.
_QUERY_LENS = (16, 32, 64, 128, 256)
_BATCH_SIZES = (1, 2, 4, 8, 16)
_MAX_GRAPH_TOKENS = 512
_MIN_SEQ_LEN = 1024
_MIN_STATIC_CACHE_CAPACITY = 8 * _MIN_SEQ_LEN  # if the budget allows; growing it discards all graphs
# Excludes cuDNN attention, which builds a plan for each new sequence length.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_NUM_INDEX_COLUMNS = 4  # of the packed input: token id, position, position id and cache slot
_capture_lock = threading.Lock()  # torch allows one capture at a time per process


class _GraphShape(NamedTuple):
    batch_size: int
    query_len: int
    seq_len: int


@dataclass(frozen=True)
class _CapturedGraph:
    # [batch_size, query_len, _NUM_INDEX_COLUMNS + query_len]; the last columns are the tree mask.
    packed_input: Tensor
    replay: Callable[[], Tensor]  # returns logits [batch_size * query_len, vocab_size]


class GraphCapturer:
    """Captures functions as CUDA graphs that share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture_function(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that replays `function`. Any later replay overwrites its output."""
        graph = torch.cuda.CUDAGraph()
        pool = next((other_graph.pool() for other_graph in self._graphs), None)
        torch.cuda.synchronize(self._device)
        # Unlike `torch.cuda.graph`, this restores the current stream if the capture fails.
        # Collecting another model's graph would invalidate the capture.
        with (
            _capture_lock,
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
            pause_garbage_collection(),
        ):
            function()  # libraries initialize on first use of a stream, which a capture does not allow
            self._stream.synchronize()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
        self._graphs.add(graph)

        def replay_graph() -> Tensor:
            graph.replay()
            return output

        return replay_graph


class CudaGraphRunner(BatchedRunner):
    """Pads a small batch to a static shape and replays its graph, and runs any other batch eagerly.

    A graph reads fixed addresses, so each sequence's keys and values are first moved into a static KV cache.
    """

    prefill_chunk_size = 2048
    profile_token_counts: tuple[int, ...] = _QUERY_LENS

    def __init__(
        self, model: Any, structure: ModelStructure, kv_spec: KVCacheSpec, compiles_layers: bool
    ) -> None:
        self._capturer: GraphCapturer | None = None  # None runs every batch eagerly
        self._compiled_layers: list[torch.nn.Module] = []
        super().__init__(model, structure, kv_spec)
        self._static_cache = PreallocatedKVCache(kv_spec)
        self._bound_caches: weakref.WeakSet[PreallocatedKVCache] = weakref.WeakSet()
        self._graphs: dict[_GraphShape, _CapturedGraph] = {}
        if not self.is_recurrent:  # the steps of a recurrent layer depend on the shape of the draft tree
            self._capturer = GraphCapturer(kv_spec.device)
            if compiles_layers:
                self._compile_layers()

    def forward(
        self, inputs: Sequence[SequenceInput], is_aborted: Callable[[], bool] | None = None
    ) -> Tensor:
        shape = self._select_graph_shape(inputs)
        logits = self._replay_graph(inputs, shape) if shape else None
        return super().forward(inputs, is_aborted) if logits is None else logits

    def measure_forward_seconds(self, num_tokens: int) -> float:
        token_ids = list(range(num_tokens))
        dummy_input = SequenceInput(self.create_kv_cache(), token_ids, token_ids, token_ids[:-1])
        # The first call captures the graph. `item()` synchronizes with the GPU.
        self.forward([dummy_input])[0, 0].item()
        start_time = time.perf_counter()
        self.forward([dummy_input])[0, 0].item()
        return time.perf_counter() - start_time

    def _compile_layers(self) -> None:
        """Compile each decoder layer on first use. Layers and token counts share a compilation."""
        self._compiled_layers = find_decoder_layers(self._model)
        for layer in self._compiled_layers:
            layer.forward = torch.compile(layer.forward, fullgraph=True)
            layer.register_forward_pre_hook(_mark_token_dimension, with_kwargs=True)

    def _run_model(
        self, context: ForwardContext, token_ids: Tensor, positions: Tensor, logits_rows: Tensor
    ) -> Tensor:
        with sdpa_kernel(_ATTENTION_BACKENDS):
            try:
                return super()._run_model(context, token_ids, positions, logits_rows)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                self._discard_compiled_layers(error)
            context.layer_index = 0
            return super()._run_model(context, token_ids, positions, logits_rows)

    def _discard_compiled_layers(self, error: Exception) -> None:
        _logger.warning(
            "Compilation failed, so the decoder layers run uncompiled: %s", _format_error_summary(error)
        )
        for layer in self._compiled_layers:
            del layer.forward
        self._compiled_layers = []

    def _select_graph_shape(self, inputs: Sequence[SequenceInput]) -> _GraphShape | None:
        """Return the smallest static shape that holds `inputs`, or None if they must run eagerly."""
        longest_query = max(len(sequence_input.token_ids) for sequence_input in inputs)
        query_len = next((size for size in _QUERY_LENS if size >= longest_query), None)
        batch_size = next((size for size in _BATCH_SIZES if size >= len(inputs)), None)
        if not (self._capturer and query_len and batch_size):
            return None
        longest_prefix = max(len(sequence_input.kv_cache.token_ids) for sequence_input in inputs)
        seq_len = _round_up_to_bucket(longest_prefix + query_len)
        if batch_size > 1:
            is_too_wide = query_len > MAX_FOLDED_QUERY_LEN or batch_size * query_len > _MAX_GRAPH_TOKENS
            if is_too_wide or not self._fits_cache_budget(batch_size * seq_len):
                return None
        return _GraphShape(batch_size, query_len, seq_len)

    def _fits_cache_budget(self, num_tokens: int) -> bool:
        """Return whether a static KV cache of `num_tokens` takes at most half of the KV cache budget."""
        return self._kv_spec.count_bytes(num_tokens) <= self._kv_spec.budget_bytes // 2

    def _replay_graph(self, inputs: Sequence[SequenceInput], shape: _GraphShape) -> Tensor | None:
        """Return the logits of `inputs`, or None if their graph cannot be captured."""
        kv_caches = [cast(PreallocatedKVCache, sequence_input.kv_cache) for sequence_input in inputs]
        batch_indices = self._bind_static_cache(kv_caches, shape)
        packed_input = _pack_inputs(dict(zip(batch_indices, inputs, strict=True)), shape)
        # Copied to the device before the replay: afterwards the copy would block until the graph finishes.
        logits_rows = self._to_index_tensor(
            [
                batch_index * shape.query_len + index
                for batch_index, sequence_input in zip(batch_indices, inputs, strict=True)
                for index in sequence_input.logits_indices
            ]
        )
        if shape not in self._graphs:
            try:
                self._graphs[shape] = self._capture_graph(packed_input, shape)
            except RuntimeError as error:  # typically, the model's code reads a tensor on the host
                _logger.warning(
                    "CUDA graph capture failed, so passes run eagerly: %s", _format_error_summary(error)
                )
                self._capturer = None
                self._graphs.clear()
                return None
        graph = self._graphs[shape]
        graph.packed_input.copy_(packed_input)
        return graph.replay()[logits_rows]

    def _bind_static_cache(self, kv_caches: Sequence[PreallocatedKVCache], shape: _GraphShape) -> list[int]:
        """Move each of `kv_caches` into the slots of one batch index, and return those indices."""
        capacity = shape.batch_size * shape.seq_len
        free_slots = [range(start, start + shape.seq_len) for start in range(0, capacity, shape.seq_len)]
        is_growing = capacity > self._static_cache.capacity
        for kv_cache in list(self._bound_caches):
            may_keep_slots = kv_cache in kv_caches and not is_growing
            if may_keep_slots and kv_cache.static_slots in free_slots:
                free_slots.remove(kv_cache.static_slots)
                continue
            self._bound_caches.remove(kv_cache)
            if kv_cache.static_slots:
                kv_cache.resize_buffers(len(kv_cache.token_ids))  # moves it into buffers of its own
        if is_growing:
            self._graphs.clear()  # they refer to the old buffers
            self._static_cache = PreallocatedKVCache(self._kv_spec)
            if self._fits_cache_budget(_MIN_STATIC_CACHE_CAPACITY):
                capacity = max(capacity, _MIN_STATIC_CACHE_CAPACITY)
            self._static_cache.reserve_capacity(capacity)
        for kv_cache in kv_caches:
            if kv_cache not in self._bound_caches:
                kv_cache.move_into(self._static_cache, free_slots.pop(0))
                self._bound_caches.add(kv_cache)
        return [cast(range, kv_cache.static_slots).start // shape.seq_len for kv_cache in kv_caches]

    def _capture_graph(self, packed_input: Tensor, shape: _GraphShape) -> _CapturedGraph:
        assert self._capturer
        packed_input = packed_input.to(self._kv_spec.device)
        layer_caches = self._static_cache.layer_views

        def run_model() -> Tensor:
            index_columns = packed_input[..., :_NUM_INDEX_COLUMNS].permute(2, 0, 1).contiguous()
            token_ids, positions, position_ids, slots = index_columns  # each [batch_size, query_len]
            tree_mask = packed_input[..., _NUM_INDEX_COLUMNS:].bool()
            group = AttentionGroup(
                slice(None), layer_caches, shape.seq_len, slots.flatten(), positions, tree_mask
            )
            all_rows = torch.arange(token_ids.numel(), device=token_ids.device)
            context = ForwardContext(self._kv_spec, [group])
            return self._run_model(context, token_ids.view(1, -1), position_ids.view(1, -1), all_rows)

        return _CapturedGraph(packed_input, self._capturer.capture_function(run_model))


def _pack_inputs(inputs: dict[int, SequenceInput], shape: _GraphShape) -> Tensor:
    """Return the `packed_input` of `inputs`, which are keyed by batch index."""
    batch_size, query_len, seq_len = shape
    packed = numpy.zeros((batch_size, query_len, _NUM_INDEX_COLUMNS + query_len), numpy.int64)
    token_ids, positions, position_ids, slots = packed[..., :_NUM_INDEX_COLUMNS].transpose(2, 0, 1)
    tree_mask = packed[..., _NUM_INDEX_COLUMNS:]
    # A padding token writes an unused slot, and attends at least to itself.
    tree_mask[:] = numpy.eye(query_len)
    slots[:] = numpy.arange(batch_size)[:, None] * seq_len + numpy.arange(query_len)
    for batch_index, sequence_input in inputs.items():
        num_tokens = len(sequence_input.token_ids)
        token_ids[batch_index, :num_tokens] = sequence_input.token_ids
        positions[batch_index, :num_tokens] = sequence_input.compute_positions()
        position_ids[batch_index] = positions[batch_index] + sequence_input.kv_cache.position_offset
        slots[batch_index] += len(sequence_input.kv_cache.token_ids)
        tree_mask[batch_index, :num_tokens, :num_tokens] = sequence_input.build_tree_mask().numpy()
    return torch.from_numpy(packed)


def _mark_token_dimension(layer: torch.nn.Module, args: Any, kwargs: Any) -> None:
    """Mark the token count as dynamic, so that a new count needs no compilation and all else stays static."""
    for tensor in iter_tensors([args, kwargs]):
        if tensor.dim() > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)


def _round_up_to_bucket(seq_len: int) -> int:
    """Round `seq_len` up to the next of 1024, 1536, 2048, 3072, 4096, 6144 and so on."""
    power_of_two = max(_MIN_SEQ_LEN, 1 << (seq_len - 1).bit_length())
    three_quarters = power_of_two * 3 // 4
    if seq_len <= three_quarters and three_quarters > _MIN_SEQ_LEN:
        return three_quarters
    return power_of_two


def _format_error_summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
