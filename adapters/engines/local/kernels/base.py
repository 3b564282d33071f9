"""The interface of a linear kernel, and the test that a kernel passes before it is selected."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Maps x [..., in_features] to [..., out_features].
LinearFunction = Callable[[Tensor], Tensor]
# Builds a linear layer from weight [out_features, in_features] and bias [out_features] or None.
LinearKernel = Callable[[Tensor, Tensor | None], LinearFunction]

# The number of weights that are quantized at once. A CPU chunk fits in the processor's cache.
_CPU_CHUNK_ELEMENTS = 2**18
_GPU_CHUNK_ELEMENTS = 2**24


@cache
def is_kernel_supported(kernel: LinearKernel, device: torch.device | str = "cpu") -> bool:
    """Return whether `kernel` runs on `device` with this torch release, with a relative error below 5%."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(-8, 8, (32, 256), generator=generator).float()
    weight[:, ::8] = -8  # every group has the same scale, so these weights are exact in four bits
    x = torch.randn(8, 256, generator=generator)
    expected = x @ weight.T
    try:
        error = kernel(weight.to(device), None)(x.to(device)).cpu() - expected
    except Exception:  # each library has exception types of its own
        return False
    return bool(error.norm() < 0.05 * expected.norm())


def call_packed_operator(overload: Any, *arguments: object) -> Tensor:
    """Call an overload of a torch operator, one of whose `arguments` is a packed weight.

    torch looks up `__torch_function__` on each argument. On a packed weight that throws a C++ exception,
    which makes the dispatch ten times as slow, so the lookup is disabled.
    """
    with torch._C.DisableTorchFunctionSubclass():
        output: Tensor = overload._op(*arguments)  # `_op` skips a Python check of the arguments
    return output


def split_row_chunks(weight: Tensor) -> list[slice]:
    """Return row slices of weight [out_features, in_features], so that quantizing it uses bounded memory."""
    out_features, in_features = weight.shape
    chunk_elements = _CPU_CHUNK_ELEMENTS if weight.is_cpu else _GPU_CHUNK_ELEMENTS
    rows_per_chunk = math.ceil(chunk_elements / in_features)
    return [slice(start, start + rows_per_chunk) for start in range(0, out_features, rows_per_chunk)]
