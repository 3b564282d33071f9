"""Packs float16 weights for FBGEMM with vectorized tensor operations.

torch's `linear_prepack_fp16` converts and moves one element at a time, which would take most of a model's
load time. FBGEMM can also use a matrix that its caller has packed, but torch does not expose that
constructor. This module therefore prepacks a small placeholder and points its descriptor at our buffer. The
descriptor is written only if it holds the expected values. On any other build, torch packs the weights.
"""

import ctypes
import math
import os
import struct
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ..malloc import allocate_huge_pages

_BLOCK_ROWS = 512  # input features per block, as in torch's own packing
_COPY_CHUNK_ELEMENTS = 2**17  # weights converted at once: few enough to stay in the CPU cache
_PLACEHOLDER_SHAPE = (32, 7)  # [out_features, in_features]
# The byte offsets of the pointers that lead from a `ScriptObject` to its matrix: `ivalue::Object::slots_`,
# the payload of slot 0, and `PackedLinearWeightFp16::w`.
_POINTER_OFFSETS = (80, 0, 16)


class _MatrixDescriptor(ctypes.Structure):
    """`fbgemm::PackedGemmMatrixB`, as declared in torch/include/fbgemm/FbgemmPackMatrixB.h."""

    _fields_ = (
        ("nrow", ctypes.c_int),
        ("ncol", ctypes.c_int),
        ("brow", ctypes.c_int),
        ("last_brow", ctypes.c_int),
        ("bcol", ctypes.c_int),
        ("nbrow", ctypes.c_int),
        ("nbcol", ctypes.c_int),
        ("size", ctypes.c_uint64),
        ("kernel_ncol_blocks", ctypes.c_int),
        ("pmat", ctypes.c_void_p),
        ("packed", ctypes.c_bool),
        ("pmat_passed_in", ctypes.c_bool),
    )


@dataclass(frozen=True)
class PackedFloat16Weight:
    params: object  # the second argument of `linear_dynamic_fp16`
    buffer: Tensor | None = None  # the memory that `params` points to, unless `params` owns it


def pack_float16_weight(weight: Tensor) -> PackedFloat16Weight:
    """Pack weight [out_features, in_features], which may have any floating-point dtype."""
    return _pack_vectorized(weight) if is_vectorized_packing_supported() else _pack_with_torch(weight)


@cache
def is_vectorized_packing_supported() -> bool:
    """Return whether this torch build has the expected layout, and both packings give equal products."""
    values = torch.randn(78, _BLOCK_ROWS + 40, generator=torch.Generator().manual_seed(0)).half().float()
    weight, x = values[:70], values[70:]
    try:
        packed_weights = (_pack_with_torch(weight), _pack_vectorized(weight))
    except (OSError, OverflowError):
        return False
    expected, actual = (torch.ops.quantized.linear_dynamic_fp16(x, item.params) for item in packed_weights)
    return torch.equal(expected, actual)


def _pack_with_torch(weight: Tensor) -> PackedFloat16Weight:
    return PackedFloat16Weight(torch.ops.quantized.linear_prepack_fp16(weight.float(), None))


def _pack_vectorized(weight: Tensor) -> PackedFloat16Weight:
    params = _pack_with_torch(torch.zeros(_PLACEHOLDER_SHAPE)).params
    descriptor = _find_descriptor(params)
    buffer = _build_blocked_matrix(weight, descriptor.bcol)
    ctypes.CDLL(None).free(ctypes.c_void_p(descriptor.pmat))
    descriptor.pmat = buffer.data_ptr()
    descriptor.pmat_passed_in = True  # FBGEMM must not free `buffer`
    descriptor.size = buffer.numel()
    descriptor.ncol, descriptor.nrow = weight.shape
    descriptor.nbcol = math.ceil(descriptor.ncol / descriptor.bcol)
    descriptor.nbrow = math.ceil(descriptor.nrow / _BLOCK_ROWS)
    descriptor.last_brow = descriptor.nrow - (descriptor.nbrow - 1) * _BLOCK_ROWS
    return PackedFloat16Weight(params, buffer)


def _find_descriptor(placeholder_params: object) -> _MatrixDescriptor:
    """Return the placeholder's descriptor. Raises `OSError` if this build has another memory layout."""
    address = hash(placeholder_params)  # the hash of a `ScriptObject` is the address of its C++ object
    # Reading an invalid address through this file is an error, not a segmentation fault.
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for offset in _POINTER_OFFSETS:
            (address,) = struct.unpack("P", os.pread(memory.fileno(), struct.calcsize("P"), address + offset))
        data = os.pread(memory.fileno(), ctypes.sizeof(_MatrixDescriptor), address)
    found = _MatrixDescriptor.from_buffer_copy(data)
    out_features, in_features = _PLACEHOLDER_SHAPE
    expected_fields = {
        "nrow": in_features,
        "ncol": out_features,
        "brow": _BLOCK_ROWS,
        "last_brow": in_features,
        "nbrow": 1,
        "size": _BLOCK_ROWS * out_features,
        "kernel_ncol_blocks": 2,
        "packed": True,
        "pmat_passed_in": False,
    }
    if any(getattr(found, name) != value for name, value in expected_fields.items()):
        raise OSError("FBGEMM's PackedGemmMatrixB has an unknown memory layout.")
    return _MatrixDescriptor.from_address(address)


def _build_blocked_matrix(weight: Tensor, block_columns: int) -> Tensor:
    """Return weight [out_features, in_features] in FBGEMM's layout, flattened.

    Each `_BLOCK_ROWS` input features form one block [num_panels, block_rows, block_columns], where a panel
    is `block_columns` output features. The last block may have fewer rows; the last panel is zero-padded.
    """
    out_features, in_features = weight.shape
    num_panels = math.ceil(out_features / block_columns)
    buffer = allocate_huge_pages(num_panels * block_columns * in_features, torch.float16)
    blocks = [
        block.view(num_panels, -1, block_columns)
        for block in torch.split(buffer, num_panels * block_columns * _BLOCK_ROWS)
    ]
    panels_per_chunk = math.ceil(_COPY_CHUNK_ELEMENTS / (block_columns * in_features))
    for start in range(0, num_panels, panels_per_chunk):
        end = start + panels_per_chunk
        panels = _transpose_panels(weight[start * block_columns : end * block_columns], block_columns)
        for block, source in zip(blocks, torch.split(panels, _BLOCK_ROWS, 1), strict=True):
            block[start:end] = source
    return buffer


def _transpose_panels(rows: Tensor, panel_size: int) -> Tensor:
    """Map rows [num_rows, in_features] to float32 panels [num_panels, in_features, panel_size]."""
    rows = rows.float()
    if num_padding_rows := -len(rows) % panel_size:
        rows = functional.pad(rows, (0, 0, 0, num_padding_rows))
    num_panels = len(rows) // panel_size
    # A channels-last channel shuffle is a batched transposition, and the only one that torch vectorizes.
    images = rows.reshape(num_panels, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(images, panel_size).view(num_panels, -1, panel_size)
