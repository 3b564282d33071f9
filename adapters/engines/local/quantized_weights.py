"""Builds linear layers and embeddings from weights that may be stored quantized, as in a GGUF file."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import groupby

import torch
from torch import Tensor, nn

from ..sources.base import QuantizedMatrix, Weight
from . import kernels
from .malloc import allocate_huge_pages


def concatenate_rows(weights: Sequence[Weight], device: torch.device) -> Tensor:
    """Return the weights [out_features, ...] as one tensor. A quantized weight becomes float32."""
    first = weights[0]
    if len(weights) == 1 and isinstance(first, Tensor):
        return first.to(device)
    dtypes = [weight.dtype if isinstance(weight, Tensor) else torch.float32 for weight in weights]
    dtype = reduce(torch.promote_types, dtypes)
    row_counts = [weight.shape[0] for weight in weights]
    shape = (sum(row_counts), first.shape[1])
    if device.type == "cpu":
        output = allocate_huge_pages(math.prod(shape), dtype).view(shape)
    else:
        output = torch.empty(shape, dtype=dtype, device=device)
    for weight, output_rows in zip(weights, torch.split(output, row_counts), strict=True):
        if isinstance(weight, QuantizedMatrix):
            weight.dequantize_into(output_rows)
        else:
            output_rows.copy_(weight)
    return output


def build_linear(
    weights: Sequence[Weight], bias: Tensor | None, kernel: kernels.LinearKernel, device: torch.device
) -> kernels.LinearFunction:
    """Build one layer whose output concatenates those of `weights`, each [out_features, in_features]."""
    if kernel is not kernels.build_int4_linear:
        return kernel(concatenate_rows(weights, device), bias)
    # The int4 kernel keeps stored 4-bit values only if a whole matrix has them, and a file mixes encodings.
    runs = [list(run) for _, run in groupby(weights, _get_encoding)]
    if len(runs) == 1:
        return _select_int4_kernel(weights[0], device)(concatenate_rows(weights, device), bias)
    row_counts = [sum(weight.shape[0] for weight in run) for run in runs]
    biases = [None] * len(runs) if bias is None else torch.split(bias, row_counts)
    linears = [build_linear(run, part, kernel, device) for run, part in zip(runs, biases, strict=True)]
    return lambda x: torch.cat([linear(x) for linear in linears], -1)


def bind_embedding(module: nn.Embedding, matrix: QuantizedMatrix) -> None:
    """Make `module` dequantize only the rows that it looks up. A subclass's `forward` still applies."""

    def look_up_rows(token_ids: Tensor) -> Tensor:
        module.weight = nn.Parameter(matrix[token_ids.flatten()], requires_grad=False)
        return type(module).forward(module, torch.arange(token_ids.numel()).view(token_ids.shape))

    module.padding_idx = None  # affects only gradients, and must be below the number of rows
    module.weight = nn.Parameter(torch.empty(0, matrix.shape[1]), requires_grad=False)
    module.forward = look_up_rows  # type: ignore[assignment]


def _get_encoding(weight: Weight) -> str | None:
    return weight.encoding if isinstance(weight, QuantizedMatrix) else None


def _select_int4_kernel(weight: Weight, device: torch.device) -> kernels.LinearKernel:
    """A 4-bit file gives its most sensitive matrices more bits, so those are not rounded to four."""
    if not (isinstance(weight, QuantizedMatrix) and weight.is_high_precision):
        return kernels.build_int4_linear
    # On a CPU, a kernel of another library would compete with ONNX Runtime's threads.
    return kernels.build_onnx_int8_linear if device.type == "cpu" else kernels.build_cuda_int8_linear
