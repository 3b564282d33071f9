"""Assigns KV caches to running sequences, and divides one memory budget between them and the prefix cache."""

from ..base import CacheScope
from .config import DeviceConfig
from .kv_cache import KVCache
from .long_rope import LONG_POSITION_OFFSET
from .malloc import trim_heap
from .model_runner import ModelRunner
from .radix_cache import RadixCache
from .sequence import SequenceState

_RESERVED_OUTPUT_TOKENS = 96  # KV cache capacity reserved at admission, in addition to the prompt
# The default cache budget grows to hold the running sequence and two cached ones of the same length.
_MIN_BUDGET_SEQUENCE_COUNT = 3


class KVCachePool:
    """Only the scheduler thread uses it."""

    def __init__(self, runner: ModelRunner, device_config: DeviceConfig, enable_prefix_caching: bool) -> None:
        self._runner = runner
        self._device_config = device_config
        self._enable_prefix_caching = enable_prefix_caching
        self._budget_bytes = device_config.cache_budget_bytes
        self._radix_cache = RadixCache(runner)
        self._kv_caches: dict[SequenceState, KVCache] = {}
        # The last released KV cache: already allocated, and likely to hold the next request's prefix.
        self._idle_kv_cache: KVCache | None = None

    def can_allocate(self, sequence: SequenceState) -> bool:
        """Return whether the KV cache of `sequence` fits in the budget beside those in use."""
        return self._runner.estimate_kv_cache_bytes(_compute_capacity(sequence)) <= self._get_radix_budget()

    def allocate_cache(self, sequence: SequenceState) -> KVCache:
        """Assign a KV cache to `sequence`, and load its longest cached prefix."""
        capacity = _compute_capacity(sequence)
        self._grow_budget(capacity)
        other_sequences = list(self._kv_caches)
        self._kv_caches[sequence] = self._idle_kv_cache or self._runner.create_kv_cache()
        self._idle_kv_cache = None
        for other_sequence in other_sequences:  # `sequence` may share a prefix with a running one
            self.save_prefix(self._kv_caches[other_sequence])
        self._restore_prefix(sequence, capacity)
        self._radix_cache.evict_nodes(self._get_radix_budget())
        self._trim_heap_if_needed()
        return self._kv_caches[sequence]

    def get_cache(self, sequence: SequenceState) -> KVCache:
        return self._kv_caches[sequence]

    def refresh_cache(self, sequence: SequenceState) -> KVCache:
        """Return the KV cache of `sequence`, which is replaced once it crosses the LongRoPE threshold."""
        if self._kv_caches[sequence].position_offset != self._get_position_offset(sequence):
            self._restore_prefix(sequence, len(sequence.token_ids))
        return self._kv_caches[sequence]

    def release_cache(self, sequence: SequenceState) -> None:
        """Save the tokens of `sequence` in the prefix cache, and keep its KV cache for reuse."""
        self._idle_kv_cache = self._kv_caches.pop(sequence)
        self.save_prefix(self._idle_kv_cache)
        self._trim_heap_if_needed()

    def discard_cache(self, sequence: SequenceState) -> None:
        """Drop the KV cache of `sequence`, which may be partially written."""
        self._kv_caches.pop(sequence, None)

    def clear_caches(self) -> None:
        self._radix_cache = RadixCache(self._runner)
        self._kv_caches.clear()
        self._idle_kv_cache = None

    def save_prefix(self, kv_cache: KVCache) -> None:
        if self._enable_prefix_caching:
            self._radix_cache.insert_prefix(kv_cache, self._get_radix_budget())

    def match_prompt(self, sequence: SequenceState) -> int:
        """Return the position at which the prompt of `sequence` diverges from the prefix cache."""
        prompt_token_ids = sequence.request.prompt_token_ids
        return self._radix_cache.match_prefix(prompt_token_ids[:-1], self._get_cache_scope(sequence))

    def _restore_prefix(self, sequence: SequenceState, capacity: int) -> None:
        position_offset = self._get_position_offset(sequence)
        if self._kv_caches[sequence].position_offset != position_offset:  # its keys have other frequencies
            self._kv_caches[sequence] = self._runner.create_kv_cache()
            self._kv_caches[sequence].position_offset = position_offset
        # The last token is always recomputed, because its logits are needed.
        reusable_token_ids = sequence.token_ids[:-1] if self._enable_prefix_caching else []
        self._radix_cache.restore_prefix(
            self._kv_caches[sequence], reusable_token_ids, capacity, self._get_cache_scope(sequence)
        )

    def _get_position_offset(self, sequence: SequenceState) -> int:
        threshold = self._runner.long_rope_threshold
        return LONG_POSITION_OFFSET if threshold and len(sequence.token_ids) > threshold else 0

    def _get_cache_scope(self, sequence: SequenceState) -> CacheScope:
        scope = sequence.request.cache_scope
        if self._get_position_offset(sequence):  # LongRoPE keys differ from those of a short sequence
            return CacheScope(f"{scope.cache_salt}\0long", shared_prefix_length=0)
        return scope

    def _trim_heap_if_needed(self) -> None:
        """Trim once the radix cache is half full. Retained free blocks would otherwise exceed the budget."""
        is_cpu = self._device_config.device.type == "cpu"
        if is_cpu and self._radix_cache.nbytes > self._get_radix_budget() / 2:
            trim_heap()

    def _grow_budget(self, capacity: int) -> None:
        """Grow the default budget for a request of `capacity` tokens, so that its prompt stays cached."""
        required_bytes = _MIN_BUDGET_SEQUENCE_COUNT * self._runner.estimate_kv_cache_bytes(capacity)
        allowed_bytes = min(required_bytes, self._device_config.max_cache_budget_bytes)
        self._budget_bytes = max(self._budget_bytes, allowed_bytes)

    def _get_radix_budget(self) -> int:
        """Return the radix cache's budget: the total minus the size of the running and idle KV caches."""
        used_bytes = sum(kv_cache.nbytes for kv_cache in self._kv_caches.values())
        if self._idle_kv_cache:
            used_bytes += self._idle_kv_cache.nbytes
        return self._budget_bytes - used_bytes


def _compute_capacity(sequence: SequenceState) -> int:
    return len(sequence.token_ids) + min(sequence.request.max_tokens, _RESERVED_OUTPUT_TOKENS)
