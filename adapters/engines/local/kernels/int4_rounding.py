"""Converts a floating-point matrix to 4-bit values and scales, without loss if it has come from four bits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .base import split_row_chunks

GROUP_SIZE = 64  # ONNX Runtime stores two float32 values per group, so a weight takes five bits
ZERO_POINT = 8
_GGUF_GROUP_SIZE = 32
_MAX_VALUE = 15
_EXACTNESS_TOLERANCE = 1e-3  # in quantization steps


class Int4Weight(NamedTuple):
    """A matrix in which each weight is `scale * (value - 8) + offset`."""

    values: Tensor  # uint8 [out_features, num_groups, group_size], from 0 to 15
    scales: Tensor  # [out_features, num_groups]
    offsets: Tensor  # [out_features, num_groups]


# Rounds groups [num_rows, num_groups, group_size], or returns None if it does not apply to them.
_RoundingMethod = Callable[[Tensor], Int4Weight | None]


def quantize_to_int4(weight: Tensor) -> Int4Weight:
    """Quantize weight [out_features, in_features], where `in_features` is a multiple of `GROUP_SIZE`."""
    for method in (_recover_symmetric_groups, _recover_affine_groups):
        is_candidate = _round_matrix(weight[:1], _GGUF_GROUP_SIZE, method)
        if is_candidate and (recovered := _round_matrix(weight, _GGUF_GROUP_SIZE, method)):
            return recovered
    rounded = _round_matrix(weight, GROUP_SIZE, _round_symmetric_groups)
    assert rounded
    return rounded


def _round_matrix(weight: Tensor, group_size: int, method: _RoundingMethod) -> Int4Weight | None:
    groups = torch.unflatten(weight, 1, (-1, group_size))
    result = Int4Weight(
        values=groups.new_empty(groups.shape, dtype=torch.uint8),
        scales=groups.new_empty(groups.shape[:2], dtype=torch.float32),
        offsets=groups.new_empty(groups.shape[:2], dtype=torch.float32),
    )
    for chunk in split_row_chunks(weight):
        rounded = method(groups[chunk].float())
        if rounded is None:
            return None
        for destination, source in zip(result, rounded, strict=True):
            destination[chunk] = source
    return result


def _round_symmetric_groups(groups: Tensor) -> Int4Weight:
    minimums, maximums = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # The largest magnitude maps to -8, which has no positive counterpart.
    extremes = torch.where(maximums > -minimums, maximums, minimums)
    inverse_scales = (-ZERO_POINT / extremes).nan_to_num_(posinf=0, neginf=0)
    levels = (groups * inverse_scales).round_().clamp_(-ZERO_POINT, _MAX_VALUE - ZERO_POINT)
    scales = (groups * levels).sum(-1) / (levels * levels).sum(-1).clamp_(min=1)  # the least-squares fit
    return Int4Weight(levels.add_(ZERO_POINT).char(), scales, torch.zeros_like(scales))


def _recover_symmetric_groups(groups: Tensor) -> Int4Weight | None:
    """Return the exact representation of groups that are multiples of a scale, as in Q4_0."""
    rounded = _round_symmetric_groups(groups)
    errors = ((rounded.values - ZERO_POINT) * rounded.scales[..., None] - groups).abs_().amax(-1)
    return rounded if (errors <= _EXACTNESS_TOLERANCE * rounded.scales.abs()).all() else None


def _recover_affine_groups(groups: Tensor) -> Int4Weight | None:
    """Return the exact representation of groups that lie on 16 equidistant levels, as in Q4_1 and Q4_K."""
    minimums = groups.amin(-1)
    ranges = (groups.amax(-1) - minimums).clamp_(min=1e-30)
    # Each weight's position in its group's range, from 0 to 1: [num_rows * num_groups, group_size].
    fractions = ((groups - minimums[..., None]) / ranges[..., None]).flatten(0, 1)
    step_counts = torch.empty_like(fractions[:, 0])
    unresolved_indices = torch.arange(len(fractions), device=groups.device)
    for step_count in range(_MAX_VALUE, 0, -1):  # a group need not use its lowest and highest level
        step_counts[unresolved_indices] = step_count
        levels = fractions[unresolved_indices] * step_count
        errors = (levels - levels.round()).abs_().amax(-1)
        unresolved_indices = unresolved_indices[errors > _EXACTNESS_TOLERANCE]
        if not len(unresolved_indices):
            values = (fractions * step_counts[:, None]).round_().char().view(groups.shape)
            scales = ranges / step_counts.view(ranges.shape)
            return Int4Weight(values, scales, minimums + ZERO_POINT * scales)
    return None
