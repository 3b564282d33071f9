"""Decodes GGUF tensors with the dequantizers of transformers and the gguf package."""

import math
from dataclasses import dataclass, replace

import gguf
import torch
from gguf import GGMLQuantizationType as QuantizationType
from torch import Tensor
from transformers.integrations.gguf import dequant

from ..base import QuantizedMatrix
from .reader import TensorInfo

FLOAT_DTYPES = {
    QuantizationType.F32: torch.float32,
    QuantizationType.F16: torch.float16,
    QuantizationType.BF16: torch.bfloat16,
}

_CHUNK_ELEMENTS = 2**18  # weights decoded at once: few enough to stay in the CPU cache


def read_tensor(info: TensorInfo) -> Tensor:
    return decode_rows(info.map_bytes(), info.quantization_type)


def decode_rows(data: Tensor, quantization_type: QuantizationType) -> Tensor:
    """Decode uint8 data [..., bytes_per_row]. Floats are not copied, and quantized blocks become float32."""
    if quantization_type in FLOAT_DTYPES:
        return data.view(FLOAT_DTYPES[quantization_type])
    if quantization_type in dequant.GGML_BLOCK:  # twice as fast as the gguf package, but knows fewer types
        return dequant.dequantize(data, quantization_type).view(*data.shape[:-1], -1)
    return torch.from_numpy(gguf.dequantize(data.numpy(), quantization_type))


@dataclass(frozen=True)
class GgufMatrix(QuantizedMatrix):
    """A matrix in one of ggml's block encodings. No block spans two rows."""

    data: Tensor  # uint8 [num_rows, bytes_per_row]
    quantization_type: QuantizationType
    is_high_precision: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_from_byte_shape(self.data.shape, self.quantization_type)

    @property
    def encoding(self) -> str:
        return self.quantization_type.name

    def __getitem__(self, row_indices: Tensor) -> Tensor:
        return decode_rows(self.data[row_indices], self.quantization_type)

    def split(self, num_rows: int) -> list["GgufMatrix"]:
        return [replace(self, data=rows) for rows in torch.split(self.data, num_rows)]

    def dequantize_into(self, output: Tensor) -> None:
        rows_per_chunk = math.ceil(_CHUNK_ELEMENTS / self.shape[1])
        chunks = zip(torch.split(self.data, rows_per_chunk), torch.split(output, rows_per_chunk), strict=True)
        for rows, output_rows in chunks:
            output_rows.copy_(decode_rows(rows, self.quantization_type))
