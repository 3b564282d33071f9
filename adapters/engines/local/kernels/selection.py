"""Selects the kernel for the `quantize` option."""

import torch

from .base import LinearKernel, is_kernel_supported
from .int4 import build_int4_linear
from .int8 import build_cuda_int8_linear, build_int8_linear, build_onnx_int8_linear

# Keyed by `quantize` and device type, fastest first.
_QUANTIZED_KERNELS: dict[tuple[str, str], tuple[LinearKernel, ...]] = {
    ("int8", "cpu"): (build_int8_linear, build_onnx_int8_linear),
    ("int8", "cuda"): (build_cuda_int8_linear,),
    ("int4", "cpu"): (build_int4_linear,),
    ("int4", "cuda"): (build_int4_linear,),
}


def select_quantized_kernel(quantize: str, device: torch.device) -> LinearKernel | None:
    """Return the fastest kernel for `quantize` that works on `device`, or None."""
    candidates = _QUANTIZED_KERNELS.get((quantize, device.type), ())
    return next((kernel for kernel in candidates if is_kernel_supported(kernel, device)), None)


def uses_onnx_runtime(kernel: LinearKernel, device: torch.device) -> bool:
    return device.type == "cpu" and kernel in (build_int4_linear, build_onnx_int8_linear)
