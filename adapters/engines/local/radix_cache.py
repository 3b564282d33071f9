"""The prefix cache: a radix tree of KV segments with LRU eviction. A shared prefix is stored once.

The tree is keyed by token ids, except that a tenant's first private token is tagged with its cache salt.
Tenants therefore branch there, and share no later node.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from ..base import CacheScope
from .kv_cache import KVCache, KVSegment, get_common_prefix_length
from .model_runner import ModelRunner

_TOKEN_ID_BITS = 32


@dataclass(eq=False)
class _RadixNode:
    token_ids: list[int]  # as returned by `_tag_token_ids`
    segment: KVSegment
    siblings: dict[int, "_RadixNode"]  # the parent's `children`, which include this node
    children: dict[int, "_RadixNode"] = field(default_factory=dict)  # keyed by first token id


class RadixCache:
    def __init__(self, runner: ModelRunner) -> None:
        self.nbytes = 0
        self._is_recurrent = runner.is_recurrent
        self._kv_bytes_per_token = runner.kv_bytes_per_token
        self._roots: dict[int, _RadixNode] = {}
        # Least recently used first. A node always precedes its parent, so the first node is a leaf.
        self._lru_nodes: OrderedDict[_RadixNode, None] = OrderedDict()
        self._scope_by_kv_cache: WeakKeyDictionary[KVCache, CacheScope] = WeakKeyDictionary()

    def match_prefix(self, token_ids: Sequence[int], scope: CacheScope) -> int:
        """Return the length of the longest prefix of `token_ids` in the tree."""
        _, num_matched = self._find_path(_tag_token_ids(token_ids, scope))
        return num_matched

    def restore_prefix(
        self, kv_cache: KVCache, token_ids: Sequence[int], capacity: int, scope: CacheScope
    ) -> None:
        """Load the longest cached prefix of `token_ids` into `kv_cache`, and reserve `capacity` tokens.

        `kv_cache` belongs to `scope` from then on.
        """
        tagged_ids = _tag_token_ids(token_ids, scope)
        path, prefix_length = self._find_path(tagged_ids)
        if self._is_recurrent:
            # A recurrent model can resume only at the end of a fully matched node that has a saved state.
            path_length = _count_tokens(path)
            while path and (path_length > prefix_length or path[-1].segment.recurrent_state is None):
                path_length -= len(path.pop().token_ids)
            prefix_length = path_length
        else:
            # A reused `kv_cache` may already hold a longer prefix than the tree does.
            prefix_length = max(
                prefix_length, get_common_prefix_length(self._get_tagged_ids(kv_cache), tagged_ids)
            )
        self._mark_used(path)
        self._scope_by_kv_cache[kv_cache] = scope
        kv_cache.load_prefix(token_ids[:prefix_length], [node.segment for node in path], capacity)

    def insert_prefix(self, kv_cache: KVCache, budget_bytes: int) -> None:
        """Insert the longest prefix of `kv_cache` that fits in `budget_bytes`, evicting older nodes."""
        max_tokens = max(budget_bytes, 0) // self._kv_bytes_per_token
        token_ids = self._get_tagged_ids(kv_cache)[:max_tokens]
        if self._is_recurrent and len(token_ids) < len(kv_cache.token_ids):
            return  # the recurrent state is valid only for the whole sequence
        path, num_matched = self._find_path(token_ids)
        num_new_tokens = len(token_ids) - num_matched
        num_unmatched_in_node = _count_tokens(path) - num_matched
        if num_unmatched_in_node and (num_new_tokens or self._is_recurrent):
            split_index = len(path[-1].token_ids) - num_unmatched_in_node
            path[-1] = self._split_node(path[-1], split_index)
        self._mark_used(path)
        if num_new_tokens:
            # Evict before copying, so that peak memory also stays within the budget.
            new_bytes = num_new_tokens * self._kv_bytes_per_token
            self.evict_nodes(budget_bytes - new_bytes, num_protected_nodes=len(path))
            siblings = path[-1].children if path else self._roots
            segment = kv_cache.save_segment(num_matched, len(token_ids))
            node = _RadixNode(token_ids[num_matched:], segment, siblings)
            siblings[node.token_ids[0]] = node
            self.nbytes += segment.nbytes
            path.append(node)
        elif path and self._is_recurrent and path[-1].segment.recurrent_state is None:
            state_only_segment = kv_cache.save_segment(num_matched, num_matched)
            path[-1].segment = replace(state_only_segment, tensors=path[-1].segment.tensors)
            self.nbytes += state_only_segment.recurrent_state_bytes
        self._mark_used(path)
        self.evict_nodes(budget_bytes)

    def evict_nodes(self, budget_bytes: int, num_protected_nodes: int = 0) -> None:
        """Evict in LRU order down to `budget_bytes`, but keep the `num_protected_nodes` most recent nodes."""
        while len(self._lru_nodes) > num_protected_nodes and self.nbytes > budget_bytes:
            node, _ = self._lru_nodes.popitem(last=False)
            del node.siblings[node.token_ids[0]]
            self.nbytes -= node.segment.nbytes

    def _get_tagged_ids(self, kv_cache: KVCache) -> list[int]:
        if not kv_cache.token_ids:  # a new cache has no scope yet
            return []
        return _tag_token_ids(kv_cache.token_ids, self._scope_by_kv_cache[kv_cache])

    def _find_path(self, token_ids: Sequence[int]) -> tuple[list[_RadixNode], int]:
        """Return the nodes that match `token_ids`, the last perhaps partially, and the matched length."""
        path: list[_RadixNode] = []
        num_matched = 0
        children = self._roots
        while num_matched < len(token_ids) and token_ids[num_matched] in children:
            node = children[token_ids[num_matched]]
            next_token_ids = token_ids[num_matched : num_matched + len(node.token_ids)]
            num_matched_in_node = get_common_prefix_length(node.token_ids, next_token_ids)
            path.append(node)
            num_matched += num_matched_in_node
            if num_matched_in_node < len(node.token_ids):
                break
            children = node.children
        return path, num_matched

    def _split_node(self, node: _RadixNode, index: int) -> _RadixNode:
        """Move the first `index` tokens of `node` into a new parent node, and return that parent."""
        # Clone both halves: a view would keep the other half's storage alive after its eviction.
        parent_tensors = [tensor.clone() for tensor in node.segment.slice_tokens(0, index)]
        child_tensors = [tensor.clone() for tensor in node.segment.slice_tokens(index)]
        parent = _RadixNode(node.token_ids[:index], KVSegment(parent_tensors), node.siblings)
        parent.siblings[parent.token_ids[0]] = parent
        node.segment = replace(node.segment, tensors=child_tensors)
        node.token_ids = node.token_ids[index:]
        node.siblings = parent.children
        parent.children[node.token_ids[0]] = node
        return parent

    def _mark_used(self, path: Sequence[_RadixNode]) -> None:
        for node in reversed(path):
            self._lru_nodes[node] = None
            self._lru_nodes.move_to_end(node)


def _tag_token_ids(token_ids: Sequence[int], scope: CacheScope) -> list[int]:
    """Copy `token_ids`, with the cache salt in the high bits of the first token after the shared prefix."""
    tagged_ids = list(token_ids)
    if scope.shared_prefix_length < len(tagged_ids):
        tagged_ids[scope.shared_prefix_length] |= int.from_bytes(scope.cache_salt.encode()) << _TOKEN_ID_BITS
    return tagged_ids


def _count_tokens(path: Sequence[_RadixNode]) -> int:
    return sum(len(node.token_ids) for node in path)
