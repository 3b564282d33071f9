"""Linear kernels with int8 weights and activations, on FBGEMM, ONNX Runtime or cuBLAS."""

import math
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ...sources.base import Weight
from .base import LinearFunction, call_packed_operator, split_row_chunks
from .onnx_runtime import build_onnx_int8_matmul

# Maps int8 weight [out_features, in_features], its scales [out_features] and `levels` to a function that
# quantizes x [num_rows, in_features] in [-1, 1] to `levels` steps on each side of zero, and multiplies it.
Int8Backend = Callable[[Tensor, Tensor, int], LinearFunction]

_MAX_HADAMARD_SIZE = 64
_NUM_RESCORED_LOGITS = 8
_CUBLAS_ROW_ALIGNMENT = 32  # `_int_mm` needs more than 16 rows
_CUBLAS_FEATURE_ALIGNMENT = 8


def build_int8_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    """Build an FBGEMM layer, for x86 CPUs."""
    return _build_rotated_linear(_build_fbgemm_matmul, weight, bias)


def build_onnx_int8_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    """Build an ONNX Runtime layer, for any CPU."""
    return _build_rotated_linear(build_onnx_int8_matmul, weight, bias)


def build_cuda_int8_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    """Build a layer on `torch._int_mm`, for CUDA GPUs."""
    return _build_rotated_linear(_build_int_mm_matmul, weight, bias)


def add_top_k_rescoring(lm_head: LinearFunction, weight: Weight) -> LinearFunction:
    """Wrap a quantized `lm_head` to recompute its largest logits, which decide the token, in float32.

    weight: [vocab_size, hidden_size], unquantized.
    """

    def compute_logits(x: Tensor) -> Tensor:
        logits = lm_head(x)  # [num_tokens, vocab_size]
        top_token_ids = logits.topk(_NUM_RESCORED_LOGITS).indices  # [num_tokens, k]
        exact_logits = (weight[top_token_ids].float() @ x[..., None])[..., 0]  # [num_tokens, k]
        return logits.scatter_(-1, top_token_ids, exact_logits)

    return compute_logits


def _build_rotated_linear(backend: Int8Backend, weight: Tensor, bias: Tensor | None) -> LinearFunction:
    """Build a layer that rotates its weights and activations before it quantizes them.

    Activation outliers make plain int8 inaccurate. Applying one orthogonal rotation to both the weights
    and the activations spreads the outliers over all features and preserves the product.
    """
    out_features, in_features = weight.shape
    device = weight.device
    largest_power_of_two_divisor = in_features & -in_features
    block_size = min(_MAX_HADAMARD_SIZE, largest_power_of_two_divisor)
    num_blocks = in_features // block_size
    within_block_rotation = _build_hadamard_matrix(block_size).to(device)
    across_block_rotation = _build_hartley_matrix(num_blocks).to(device)

    def rotate_rows(x: Tensor) -> tuple[Tensor, Tensor]:
        """Return x [..., in_features] rotated [num_rows, in_features], and its rows' absolute maxima."""
        blocks = x.float().reshape(-1, num_blocks, block_size)
        rotated = (across_block_rotation @ (blocks @ within_block_rotation)).reshape(-1, in_features)
        return rotated, rotated.abs().amax(-1, keepdim=True).clamp_(min=1e-12)

    int8_weight = torch.empty(weight.shape, dtype=torch.int8, device=device)
    weight_scales = torch.empty(out_features, 1, device=device)
    for chunk in split_row_chunks(weight):
        rotated, absmax = rotate_rows(weight[chunk])
        weight_scales[chunk] = scales = absmax.div_(127)
        int8_weight[chunk] = rotated.div_(scales).round_()
    matmul = backend(int8_weight, weight_scales.flatten(), _detect_activation_levels(backend, device))
    bias = None if bias is None else bias.to(torch.float32, copy=True)

    def apply_linear(x: Tensor) -> Tensor:
        # Per-token scales make each token's result independent of the rest of the batch.
        rotated, absmax = rotate_rows(x)
        output = matmul(rotated.div_(absmax)).mul_(absmax).view(*x.shape[:-1], out_features)
        return (output if bias is None else output.add_(bias)).to(x.dtype)

    return apply_linear


def _build_fbgemm_matmul(weight: Tensor, scales: Tensor, levels: int) -> LinearFunction:
    zero_points = torch.zeros_like(scales).long()
    # `catch_warnings` is not thread-safe, and layers are converted in parallel.
    warnings.filterwarnings("ignore", "torch.quantize_per_tensor, torch.quantize_per_channel")
    quantized_weight = torch._make_per_channel_quantized_tensor(weight, scales.double(), zero_points, 0)
    packed_weight = torch.ops.quantized.linear_prepack(quantized_weight, None)
    linear_op = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
    return lambda x: call_packed_operator(linear_op, x, 1 / levels, levels, packed_weight)


def _build_int_mm_matmul(weight: Tensor, scales: Tensor, levels: int) -> LinearFunction:
    out_features = len(weight)
    out_padding, in_padding = (-size % _CUBLAS_FEATURE_ALIGNMENT for size in weight.shape)
    transposed_weight = functional.pad(weight, (0, in_padding, 0, out_padding)).T
    output_scales = scales / levels

    def multiply_rows(x: Tensor) -> Tensor:
        padding = (0, in_padding, 0, -len(x) % _CUBLAS_ROW_ALIGNMENT)
        int8_x = functional.pad((x * levels).round_().char(), padding)
        return torch._int_mm(int8_x, transposed_weight)[: len(x), :out_features] * output_scales

    return multiply_rows


@cache
def _detect_activation_levels(backend: Int8Backend, device: torch.device) -> int:
    """Return the number of activation quantization levels that is safe on `device`.

    An x86 CPU without VNNI accumulates pairs of products in 16 bits, which 127 levels overflow too often.
    """
    ones = torch.ones(16, 64, device=device)
    matmul = backend((ones * 127).char(), ones[:, 0] / 127, 127)
    overflows = matmul(ones).min() < 63  # the exact result is 64
    return 96 if overflows else 127


@cache
def _build_hadamard_matrix(size: int) -> Tensor:
    """Return the orthonormal Hadamard matrix [size, size]. `size` must be a power of two."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, _build_hadamard_matrix(size // 2))


@cache
def _build_hartley_matrix(size: int) -> Tensor:
    """Return the orthonormal Hartley matrix [size, size], which replaces Hadamard's for arbitrary sizes."""
    indices = torch.arange(size)
    angles = torch.outer(indices, indices) % size * (2 * torch.pi / size)
    return (angles.cos() + angles.sin()) / math.sqrt(size)
