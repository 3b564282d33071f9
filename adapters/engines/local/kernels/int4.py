"""The linear kernel with 4-bit weights: ONNX Runtime's MatMulNBits on a CPU, torch's tinygemm on CUDA."""

import torch
from torch import Tensor
from torch.nn import functional

from ..malloc import trim_heap
from .base import LinearFunction
from .floating_point import select_cpu_kernel
from .int4_rounding import GROUP_SIZE, Int4Weight, quantize_to_int4
from .onnx_runtime import build_onnx_int4_matmul

_TINYGEMM_INNER_TILES = 2
_TINYGEMM_ROW_ALIGNMENT = 16


def build_int4_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    """Build a layer with 4-bit weights. Weights that were dequantized from four bits keep their values."""
    out_features, in_features = weight.shape
    if num_padding_features := -in_features % GROUP_SIZE:
        padded_linear = build_int4_linear(functional.pad(weight, (0, num_padding_features)), bias)
        return lambda x: padded_linear(functional.pad(x, (0, num_padding_features)))

    build_matmul = _build_cpu_matmul if weight.is_cpu else _build_tinygemm_matmul
    matmul = build_matmul(quantize_to_int4(weight))
    trim_heap()  # the temporaries of all layers would otherwise add up between their packed weights
    float_bias = None if bias is None else bias.to(torch.float32, copy=True)

    def apply_linear(x: Tensor) -> Tensor:
        output = matmul(x.reshape(-1, in_features)).view(*x.shape[:-1], out_features)
        return output if float_bias is None else output.add_(float_bias)

    return apply_linear


def _build_cpu_matmul(weight: Int4Weight) -> LinearFunction:
    matmul = build_onnx_int4_matmul(weight.values, weight.scales)
    if not weight.offsets.any():
        return matmul
    # The fast kernel takes no fractional zero points. A group's offset multiplies the sum of its inputs.
    apply_offsets = select_cpu_kernel("float16")(weight.offsets, None)
    group_shape = weight.values.shape[1:]

    def multiply_rows(x: Tensor) -> Tensor:
        group_sums = torch.unflatten(x, 1, group_shape).sum(-1)  # [num_rows, num_groups]
        return matmul(x).add_(apply_offsets(group_sums))

    return multiply_rows


def _build_tinygemm_matmul(weight: Int4Weight) -> LinearFunction:
    out_features = len(weight.values)
    group_size = weight.values.shape[-1]
    row_padding = (0, 0, 0, -out_features % _TINYGEMM_ROW_ALIGNMENT)
    values = functional.pad(weight.values.flatten(1), row_padding)
    packed_values = torch._convert_weight_to_int4pack(
        values[:, ::2] << 4 | values[:, 1::2], _TINYGEMM_INNER_TILES
    )
    columns = [functional.pad(tensor, row_padding).T for tensor in (weight.scales, weight.offsets)]
    scales_and_offsets = torch.stack(columns, -1).bfloat16().contiguous()  # [num_groups, out_features, 2]

    def multiply_rows(x: Tensor) -> Tensor:
        if not len(x):  # an empty launch is a CUDA error
            return x.new_empty(0, out_features)
        output = torch._weight_int4pack_mm(
            x.bfloat16().contiguous(), packed_values, group_size, scales_and_offsets
        )
        return output[:, :out_features].to(x.dtype)

    return multiply_rows
