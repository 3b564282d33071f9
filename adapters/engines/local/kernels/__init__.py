"""Linear layers, each on the fastest kernel that the device supports for its precision.

This is the only package that uses torch's private and deprecated operators. `is_kernel_supported` tests
each kernel before it is selected.
"""

from .base import LinearFunction, LinearKernel, is_kernel_supported
from .floating_point import build_bfloat16_linear, build_float16_linear, make_torch_kernel, select_cpu_kernel
from .int4 import build_int4_linear
from .int8 import add_top_k_rescoring, build_cuda_int8_linear, build_int8_linear, build_onnx_int8_linear
from .selection import select_quantized_kernel, uses_onnx_runtime

__all__ = [
    "LinearFunction",
    "LinearKernel",
    "add_top_k_rescoring",
    "build_bfloat16_linear",
    "build_cuda_int8_linear",
    "build_float16_linear",
    "build_int4_linear",
    "build_int8_linear",
    "build_onnx_int8_linear",
    "is_kernel_supported",
    "make_torch_kernel",
    "select_cpu_kernel",
    "select_quantized_kernel",
    "uses_onnx_runtime",
]
