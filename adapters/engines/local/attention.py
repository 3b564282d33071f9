"""The attention function that transformers' model code calls, with our KV cache and tree masks."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from .kv_cache import AttentionLayerSpec, AttentionWindow, KVCacheSpec
from .model_runner import ForwardAborted, SequenceInput

ATTENTION_IMPLEMENTATION = "surecall"
_MASK_ROW_ALIGNMENT = 16  # elements; CUDA's attention kernels require aligned mask rows
# Up to this query length, the query heads that share a KV head are folded into the query dimension, so that
# each key is read once. Beyond it, repeating the mask for each head costs more than that saves.
MAX_FOLDED_QUERY_LEN = 64
_MAX_SCORE_ELEMENTS = 2**25  # attention scores materialized at once for soft-capping or sinks


class KVCacheWritten(Exception):
    """Ends a forward pass that needs no logits, once its last keys and values are cached."""


@dataclass
class AttentionGroup:
    """Sequences that share one attention call: `batch_size` of them, each with `query_len` new tokens.

    Sequence i occupies the cache slots from `i * seq_len` to `(i + 1) * seq_len`.
    """

    token_slice: slice  # the group's rows in the flattened batch
    layer_caches: Sequence[Tensor]  # for each layer, [2, num_kv_heads, capacity, head_dim]
    seq_len: int
    slot_mapping: Tensor  # [batch_size * query_len], the cache slot of each new token
    positions: Tensor  # [batch_size, query_len]
    tree_mask: Tensor  # [batch_size, query_len, query_len], bool
    num_cached: int | None = None  # None if it is known only on the device, as in a CUDA graph
    _masks: dict[tuple[AttentionWindow | None, int], Tensor] = field(default_factory=dict)
    _upcast_buffers: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def get_upcast_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a buffer that all layers reuse. A new one's page faults would outlast the attention."""
        if shape not in self._upcast_buffers:
            self._upcast_buffers[shape] = torch.empty(shape, dtype=dtype, device=self.positions.device)
        return self._upcast_buffers[shape]

    def get_mask(self, window: AttentionWindow | None, num_repeats: int, dtype: torch.dtype) -> Tensor:
        """Return an additive mask [batch_size, 1, num_repeats * query_len, num_keys] for the last slots."""
        mask = self._masks.get((window, num_repeats))
        if mask is None:
            can_attend = self._compute_visibility(window)[:, None, None]
            batch_size, _, _, query_len, num_keys = can_attend.shape
            shape = (batch_size, 1, num_repeats, query_len, num_keys + -num_keys % _MASK_ROW_ALIGNMENT)
            mask = torch.full(shape, -torch.inf, dtype=dtype, device=can_attend.device)[..., :num_keys]
            mask = mask.masked_fill_(can_attend, 0).flatten(2, 3)
            self._masks[window, num_repeats] = mask
        return mask

    def _compute_visibility(self, window: AttentionWindow | None) -> Tensor:
        """Return whether each query attends to each key: [batch_size, query_len, num_keys]."""
        batch_size, query_len = self.positions.shape
        first_slot = 0
        if window and self.num_cached is not None:
            first_slot = max(self.num_cached - window.size + 1, 0)
        # A cached token's slot equals its position. Each [batch_size, num_keys].
        key_positions = torch.arange(first_slot, self.seq_len, device=self.positions.device)
        key_positions = key_positions.expand(batch_size, -1)
        new_columns = self.slot_mapping.view(batch_size, query_len) % self.seq_len - first_slot
        is_cached = key_positions < self.positions[:, :1]
        can_attend = is_cached[:, None].repeat(1, query_len, 1)
        can_attend.scatter_(2, new_columns[:, None].expand(-1, query_len, -1), self.tree_mask)
        if window:
            key_positions = key_positions.scatter(1, new_columns, self.positions)
            can_attend &= window.contains_key(self.positions[:, :, None], key_positions[:, None])
        return can_attend


@dataclass
class ForwardContext:
    """The state of one forward pass, which the model's own code does not pass down to its layers."""

    kv_spec: KVCacheSpec
    groups: Sequence[AttentionGroup]
    inputs: Sequence[SequenceInput] = ()
    # [num_logits]. If set, the linear layers after the last attention layer compute only these rows.
    output_rows: Tensor | None = None
    stops_after_last_write: bool = False
    is_aborted: Callable[[], bool] | None = None
    layer_index: int = 0  # counts attention calls, since a model may call one module several times

    def __enter__(self) -> None:
        _thread_state.context = self

    def __exit__(self, *exception_info: object) -> None:
        del _thread_state.context

    def raise_if_aborted(self) -> None:
        if self.is_aborted and self.is_aborted():
            raise ForwardAborted


_thread_state = threading.local()


def get_forward_context() -> ForwardContext:
    context: ForwardContext = _thread_state.context
    return context


def set_attention_implementation(model: Any, name: str) -> None:
    """Unlike `set_attn_implementation`, this neither reads the model's source file nor logs warnings."""
    configs = {id(module.config): module.config for module in model.modules() if "config" in vars(module)}
    for hf_config in configs.values():
        hf_config._attn_implementation = name


def _compute_attention(
    query: Tensor,  # [1, num_heads, num_tokens, head_dim]
    new_kv: Tensor,  # [2 (keys, values), num_kv_heads, num_tokens, head_dim]
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,  # [num_heads]
) -> Tensor:
    """Cache the new keys and values, and return the output [1, num_tokens, num_heads, head_dim]."""
    context = get_forward_context()
    context.raise_if_aborted()
    spec = context.kv_spec
    layer_index = context.layer_index
    context.layer_index += 1
    layer = spec.layers[layer_index]
    # Round to `storage_dtype` now, so that a prefix from the radix cache equals a recomputed one.
    new_kv = new_kv.to(spec.storage_dtype)

    outputs = []
    is_batched = len(context.groups) > 1
    for group in context.groups:
        layer_cache = group.layer_caches[layer_index]
        group_kv = new_kv[:, :, group.token_slice] if is_batched else new_kv
        layer_cache.index_copy_(2, group.slot_mapping, group_kv.to(layer_cache.dtype))
    if context.stops_after_last_write and context.layer_index == len(spec.layers):
        raise KVCacheWritten
    for group in context.groups:
        group_query = query[:, :, group.token_slice] if is_batched else query
        outputs.append(
            _compute_group_attention(group_query, group, layer_index, layer, scale, softcap, sinks)
        )
    return torch.cat(outputs, 1) if is_batched else outputs[0]


def _compute_group_attention(
    query: Tensor,  # [1, num_heads, batch_size * query_len, head_dim]
    group: AttentionGroup,
    layer_index: int,
    layer: AttentionLayerSpec,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Return one group's attention output [1, batch_size * query_len, num_heads, head_dim]."""
    batch_size, query_len = group.positions.shape
    _, num_heads, num_tokens, head_dim = query.shape
    num_kv_heads = layer.num_kv_heads
    group_size = num_heads // num_kv_heads
    needs_scores = softcap is not None or sinks is not None
    is_folded = query_len <= MAX_FOLDED_QUERY_LEN and not needs_scores
    mask = group.get_mask(layer.window, group_size if is_folded else 1, query.dtype)

    # One `as_strided` replaces a chain of views, whose dispatch time is significant in a small model.
    cache = group.layer_caches[layer_index]
    kv_stride, head_stride, _, _ = cache.stride()
    num_keys = mask.shape[-1]
    shape = (2, batch_size, num_kv_heads, num_keys, head_dim)
    strides = (kv_stride, group.seq_len * head_dim, head_stride, head_dim, 1)
    offset = cache.storage_offset() + (group.seq_len - num_keys) * head_dim
    cached_kv = cache.as_strided(shape, strides, offset)
    if cached_kv.dtype != query.dtype:
        cached_kv = group.get_upcast_buffer(shape, query.dtype).copy_(cached_kv)
    keys, values = cached_kv.unbind()

    if batch_size > 1:
        query = torch.unflatten(query[0], 1, (batch_size, query_len)).transpose(0, 1)
    if is_folded:
        query = query.reshape(batch_size, num_kv_heads, -1, head_dim)
        output = functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
    elif needs_scores:
        output = _compute_unfused_attention(query * scale, keys, values, mask, softcap, sinks)
    else:
        # Grouped-query attention without a copy: each KV head is a batch entry that its query heads share.
        query = query.view(num_kv_heads, group_size, query_len, head_dim)
        keys, values = (x.transpose(0, 1).expand(-1, group_size, -1, -1) for x in (keys, values))
        output = functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
    if query_len > 1:
        output = output.view(batch_size, num_kv_heads, group_size, query_len, head_dim).permute(0, 3, 1, 2, 4)
    return output.reshape(1, num_tokens, num_heads, head_dim)


def _compute_unfused_attention(
    query: Tensor,  # [batch_size, num_heads, query_len, head_dim], already scaled
    keys: Tensor,  # [batch_size, num_kv_heads, num_keys, head_dim]
    values: Tensor,  # [batch_size, num_kv_heads, num_keys, head_dim]
    mask: Tensor,  # [batch_size, 1, query_len, num_keys]
    softcap: float | None,
    sinks: Tensor | None,  # [num_heads]
) -> Tensor:
    """Compute attention with soft-capping or sinks, which no fused kernel supports. Shaped like `query`."""
    batch_size, num_heads, _, head_dim = query.shape
    _, num_kv_heads, num_keys, _ = keys.shape
    chunk_len = max(_MAX_SCORE_ELEMENTS // (batch_size * num_heads * num_keys), 1)
    outputs = []
    for chunk, chunk_mask in zip(
        torch.split(query, chunk_len, 2), torch.split(mask, chunk_len, 2), strict=True
    ):
        scores = chunk.reshape(batch_size, num_kv_heads, -1, head_dim) @ keys.mT
        scores = scores.view(batch_size, num_heads, -1, num_keys).float()
        if softcap is not None:
            scores = scores.div_(softcap).tanh_().mul_(softcap)
        scores += chunk_mask
        if sinks is not None:  # a sink is one more score, which has no value
            scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        probabilities = scores.softmax(-1)[..., :num_keys].to(values.dtype)
        output = probabilities.reshape(batch_size, num_kv_heads, -1, num_keys) @ values
        outputs.append(output.view(chunk.shape))
    return torch.cat(outputs, 2)


@torch.library.custom_op("surecall::attention", mutates_args=())
def _call_opaque_attention(
    query: Tensor, new_kv: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Hide attention from `torch.compile`, so that one compiled layer serves every layer and KV cache."""
    return _compute_attention(query, new_kv, scale, softcap, sinks).contiguous()


@_call_opaque_attention.register_fake
def _create_attention_output(query: Tensor, *other_arguments: Any) -> Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], query.shape[3])


def _forward_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None = None,  # transformers builds none for an implementation without a mask function
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    key_dim, value_dim = key.shape[-1], value.shape[-1]
    if key_dim != value_dim:  # as in multi-head latent attention
        head_dim = max(key_dim, value_dim)
        query, key, value = (functional.pad(x, (0, head_dim - x.shape[-1])) for x in (query, key, value))
    new_kv = torch.cat([key, value])
    if torch.compiler.is_compiling():
        output = _call_opaque_attention(query.contiguous(), new_kv, scale, softcap, s_aux)
    else:
        output = _compute_attention(query, new_kv, scale, softcap, s_aux)
    return (output if key_dim == value_dim else output[..., :value_dim]).contiguous(), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _forward_attention)
