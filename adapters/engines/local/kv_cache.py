"""KV storage: the per-sequence cache protocol, its preallocated implementation, and saved segments."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .malloc import allocate_huge_pages

_CAPACITY_ALIGNMENT = 128  # tokens

# transformers' cache layers for linear attention, convolution or state-space layers, keyed by layer index.
RecurrentState = dict[int, Any]


@dataclass(frozen=True)
class KVSegment:
    """The keys and values of consecutive tokens, as the radix cache stores them."""

    tensors: list[Tensor]  # each [..., num_tokens, head_dim]
    recurrent_state: Any = None  # of the recurrent layers, after the segment's last token
    recurrent_state_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.recurrent_state_bytes + sum(tensor.nbytes for tensor in self.tensors)

    def slice_tokens(self, start: int, end: int | None = None) -> list[Tensor]:
        """Return a view [..., end - start, head_dim] of each tensor."""
        return [tensor[..., start:end, :] for tensor in self.tensors]


class KVCache(Protocol):
    """The keys and values of one sequence."""

    token_ids: list[int]  # the tokens whose keys and values are cached
    position_offset: int  # added to the position ids that the model receives; see `long_rope`

    @property
    def nbytes(self) -> int: ...

    def commit_tokens(
        self, token_ids: Sequence[int], num_draft_tokens: int = 0, accepted_indices: Sequence[int] = ()
    ) -> None:
        """Keep the entries that a forward pass over `token_ids` wrote, except those of rejected drafts.

        The last `num_draft_tokens` of `token_ids` are the draft, and `accepted_indices` are the indices in
        `token_ids` of its accepted path. A recurrent cache may commit nothing: check `self.token_ids`.
        """

    def save_segment(self, start: int, end: int) -> KVSegment:
        """Return a copy of the entries of `token_ids[start:end]`."""

    def load_prefix(self, token_ids: Sequence[int], segments: Sequence[KVSegment], capacity: int) -> None:
        """Replace the contents with the entries of `token_ids`, and reserve `capacity` tokens in total.

        `segments` are consecutive from position 0. They must cover every token that is not already cached.
        """


@dataclass(frozen=True)
class AttentionWindow:
    """Local attention: over the last `size` positions, or within aligned chunks of `size` positions."""

    size: int
    is_chunked: bool

    def contains_key(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        if self.is_chunked:
            return key_positions // self.size == query_positions // self.size
        return key_positions > query_positions - self.size


@dataclass(frozen=True)
class AttentionLayerSpec:
    num_kv_heads: int
    head_dim: int  # the larger of the key and value dimensions
    window: AttentionWindow | None


@dataclass(frozen=True)
class KVCacheSpec:
    """The shape, device and dtypes of a `PreallocatedKVCache`."""

    layers: tuple[AttentionLayerSpec, ...]
    device: torch.device
    compute_dtype: torch.dtype  # of attention
    storage_dtype: torch.dtype  # keys and values are rounded to it; may be narrower than `compute_dtype`
    budget_bytes: int  # for all KV caches of the engine

    def select_dtype(self, num_tokens: int) -> torch.dtype:
        """A large cache is allocated in `storage_dtype`, which halves its size but slows attention."""
        if self.count_elements(num_tokens) * self.compute_dtype.itemsize <= self.budget_bytes // 2:
            return self.compute_dtype
        return self.storage_dtype

    def count_bytes(self, num_tokens: int) -> int:
        return self.count_elements(num_tokens) * self.select_dtype(num_tokens).itemsize

    def count_elements(self, num_tokens: int) -> int:
        return num_tokens * sum(2 * layer.num_kv_heads * layer.head_dim for layer in self.layers)


class PreallocatedKVCache:
    """The `KVCache` of `BatchedRunner`: contiguous buffers that the forward pass writes in place."""

    def __init__(self, spec: KVCacheSpec) -> None:
        self.token_ids: list[int] = []
        self.position_offset = 0
        self.capacity = 0
        self.layer_views: list[Tensor] = []  # for each layer, [2, num_kv_heads, capacity, head_dim]
        self.recurrent_state: RecurrentState = {}  # after the last of `token_ids`
        # The state after the last known token and after each draft token of a pass, keyed by input index.
        self.uncommitted_states: dict[int, RecurrentState] = {}
        self.static_slots: range | None = None  # the slots that it occupies in a static cache
        self._spec = spec
        # On a GPU, consecutive layers of one shape share a buffer, which one kernel launch updates.
        # On a CPU, one buffer per layer keeps the peak memory of a resize low.
        shapes = [(layer.num_kv_heads, 0, layer.head_dim) for layer in spec.layers]
        runs = [(len(list(run)), shape) for shape, run in itertools.groupby(shapes)]
        if spec.device.type == "cpu":
            runs = [(1, shape) for shape in shapes]
        # Each buffer: [num_layers, 2 (keys, values), num_kv_heads, capacity, head_dim].
        self._buffers = [torch.empty(count, 2, *shape, device=spec.device) for count, shape in runs]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers) + count_state_bytes(self.recurrent_state)

    def reserve_capacity(self, num_tokens: int) -> None:
        if num_tokens > self.capacity:
            self.resize_buffers(max(num_tokens, self.capacity * 9 // 8))

    def commit_tokens(
        self, token_ids: Sequence[int], num_draft_tokens: int = 0, accepted_indices: Sequence[int] = ()
    ) -> None:
        start = len(self.token_ids)
        num_known_tokens = len(token_ids) - num_draft_tokens
        num_accepted = len(accepted_indices)
        last_index = accepted_indices[-1] if accepted_indices else num_known_tokens - 1
        if last_index != num_known_tokens + num_accepted - 1:
            # Rejected branches lie between the accepted tokens, so compact the accepted entries.
            source_slots = torch.tensor(
                [start + index for index in accepted_indices], device=self._spec.device
            )
            for buffer in self._buffers:
                destination = buffer.narrow(-2, start + num_known_tokens, num_accepted)
                destination.copy_(buffer.index_select(-2, source_slots))
        self.recurrent_state = self.uncommitted_states.get(last_index, {})
        self.uncommitted_states = {}
        self.token_ids += token_ids[:num_known_tokens]
        self.token_ids += [token_ids[index] for index in accepted_indices]

    def save_segment(self, start: int, end: int) -> KVSegment:
        dtype = self._spec.storage_dtype
        tensors = [buffer[..., start:end, :].to(dtype, copy=True) for buffer in self._buffers]
        # A committed state is never modified, so it needs no copy.
        return KVSegment(tensors, self.recurrent_state or None, count_state_bytes(self.recurrent_state))

    def load_prefix(self, token_ids: Sequence[int], segments: Sequence[KVSegment], capacity: int) -> None:
        num_cached = get_common_prefix_length(self.token_ids, token_ids)
        del self.token_ids[num_cached:]
        is_oversized = self.capacity > 2 * (capacity + _CAPACITY_ALIGNMENT)
        if is_oversized and self._spec.device.type == "cpu":
            self.resize_buffers(capacity)
        self.reserve_capacity(capacity)
        start = 0
        for segment in segments if self._buffers else ():
            end = min(start + segment.tensors[0].shape[-2], len(token_ids))
            if num_cached < end:
                sources = segment.slice_tokens(num_cached - start, end - start)
                for buffer, source in zip(self._buffers, sources, strict=True):
                    buffer[..., num_cached:end, :] = source
                num_cached = end
            start = end
        self.recurrent_state = (segments[-1].recurrent_state if segments else None) or {}
        self.token_ids = list(token_ids)

    def move_into(self, static_cache: "PreallocatedKVCache", slots: range) -> None:
        """Copy the entries into `slots` of `static_cache`, and use that storage until the next resize."""
        num_cached = len(self.token_ids)
        destinations = [buffer[..., slots.start : slots.stop, :] for buffer in static_cache._buffers]
        for source, destination in zip(self._buffers, destinations, strict=True):
            destination.zero_()
            destination[..., :num_cached, :] = source[..., :num_cached, :]
        self._buffers = destinations
        self._update_views(len(slots), slots)

    def resize_buffers(self, num_tokens: int) -> None:
        """Move the entries into newly allocated buffers that hold at least `num_tokens`."""
        capacity = math.ceil(num_tokens / _CAPACITY_ALIGNMENT) * _CAPACITY_ALIGNMENT
        dtype = self._spec.select_dtype(capacity)
        num_cached = len(self.token_ids)
        self.layer_views = []  # they would keep the old buffers alive
        for index, old_buffer in enumerate(self._buffers):
            shape = (*old_buffer.shape[:3], capacity, old_buffer.shape[-1])
            # Zero-filled: a CUDA graph reads unused slots, and an additive mask does not remove a NaN.
            if old_buffer.is_cpu:
                new_buffer = allocate_huge_pages(math.prod(shape), dtype).view(shape)
            else:
                new_buffer = old_buffer.new_zeros(shape, dtype=dtype)
            new_buffer[..., :num_cached, :] = old_buffer[..., :num_cached, :]
            self._buffers[index] = new_buffer
        self._update_views(capacity, static_slots=None)

    def _update_views(self, capacity: int, static_slots: range | None) -> None:
        self.capacity = capacity
        self.static_slots = static_slots
        self.layer_views = [layer for buffer in self._buffers for layer in buffer]


def count_state_bytes(state: RecurrentState) -> int:
    return sum(tensor.nbytes for tensor in iter_tensors([vars(layer) for layer in state.values()]))


def iter_tensors(value: Any) -> Iterator[Tensor]:
    """Yield every tensor in a nested structure of dicts, lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from iter_tensors(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_tensors(item)


def get_common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    return min(len(first), len(second))
