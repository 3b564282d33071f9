"""Identifies a model by a sample of its weights, whatever its name, file format and precision."""

import hashlib
import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..base import WeightsDigest
from .base import Weight

_LAYER_INDEX_PATTERN = re.compile(r"\.(\d+)\.")


def compute_weights_digest(weights: Mapping[str, Weight]) -> WeightsDigest | None:
    """Hash the tensors of the last layer, which almost any training changes. None if there are no layers."""
    layer_indices = {name: int(match[1]) for name in weights if (match := _LAYER_INDEX_PATTERN.search(name))}
    if not layer_indices:
        return None
    last_index = max(layer_indices.values())
    tensors = [weights[name] for name, index in layer_indices.items() if index == last_index]
    dense_tensors = [
        tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_floating_point()
    ]
    # Quantized formats keep the vectors. Conversion between floating-point formats keeps the signs.
    vectors = (tensor.bfloat16().float() for tensor in dense_tensors if tensor.dim() == 1)
    signs = (tensor[0].float().signbit() for tensor in dense_tensors if tensor.dim() == 2)
    is_quantized = len(dense_tensors) < len(tensors)
    return WeightsDigest(_hash_tensors(vectors), None if is_quantized else _hash_tensors(signs))


def _hash_tensors(tensors: Iterable[Tensor]) -> str:
    """Return a digest that does not depend on the order of `tensors`."""
    contents = sorted(
        tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes() for tensor in tensors
    )
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]
