"""Linear kernels with unquantized weights."""

import torch
from torch import Tensor
from torch.nn import functional

from .base import LinearFunction, LinearKernel, call_packed_operator, is_kernel_supported
from .fbgemm_packing import pack_float16_weight


def make_torch_kernel(dtype: torch.dtype) -> LinearKernel:
    """Return a kernel that runs `functional.linear` in `dtype` and casts back to the input's dtype."""

    def build_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        return lambda x: functional.linear(x.to(dtype), weight, bias).to(x.dtype)

    return build_linear


def build_bfloat16_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    """Build a oneDNN layer with prepacked bfloat16 weights and bfloat16 activations."""
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), 16)
    bias = None if bias is None else bias.bfloat16()
    linear_op = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: linear_op(x.bfloat16(), packed_weight, bias, "none", [], "").float()


def build_float16_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    """Build an FBGEMM layer with prepacked float16 weights and float32 arithmetic."""
    packed_weight = pack_float16_weight(weight)
    linear_op = torch.ops.quantized.linear_dynamic_fp16.default
    if bias is None:
        return lambda x: call_packed_operator(linear_op, x, packed_weight.params)
    float_bias = bias.to(torch.float32, copy=True)
    return lambda x: call_packed_operator(linear_op, x, packed_weight.params).add_(float_bias)


def select_cpu_kernel(dtype: str) -> LinearKernel:
    """Return the fastest CPU kernel for the `dtype` option. Its inputs and outputs are always float32."""
    if dtype == "float32":
        return make_torch_kernel(torch.float32)
    if dtype != "float16" and _has_native_bfloat16() and is_kernel_supported(build_bfloat16_linear):
        return build_bfloat16_linear
    if is_kernel_supported(build_float16_linear):
        return build_float16_linear
    return make_torch_kernel(torch.float16 if dtype == "float16" else torch.bfloat16)


def _has_native_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Without them, oneDNN emulates bfloat16."""
    probes = [getattr(torch.cpu, f"_is_{name}_supported", None) for name in ("avx512_bf16", "amx_tile")]
    return any(probe() for probe in probes if probe)
