"""Presents the tensors of a GGUF file as a lazy transformers state dict."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import Weight
from .layout import build_layouts, list_model_tensors
from .reader import GgufError, GgufFile, TensorInfo
from .tensors import FLOAT_DTYPES, GgufMatrix, decode_rows

_MAX_INT4_BITS = 5  # per weight, including scales and minimums


class GgufWeights(Mapping[str, Weight]):
    """Maps the parameter names of `meta_model` to weights, each in its own memory mapping."""

    def __init__(self, file: GgufFile, meta_model: Any) -> None:
        self._file = file
        self._layouts = build_layouts(file, meta_model)
        self._verify_tensor_names()
        for name, parameter in meta_model.named_parameters():
            self._verify_tensor_shapes(self._layouts[name].tensor_names, list(parameter.shape))
        self._typical_bits = max(file.get_dominant_bits_per_weight(), _MAX_INT4_BITS)

    def __getitem__(self, name: str) -> Weight:
        layout = self._layouts[name]
        infos = [self._file.tensors[tensor_name] for tensor_name in layout.tensor_names]
        info = infos[0]
        if len(info.shape) == 3:
            return _read_experts(infos)
        data = info.map_bytes()
        if len(info.shape) == 2 and info.quantization_type not in FLOAT_DTYPES and not layout.convert_values:
            is_in_layer = layout.tensor_names[0].startswith("blk.")
            is_high_precision = is_in_layer and info.bits_per_weight > self._typical_bits
            return GgufMatrix(layout.reorder_rows(data), info.quantization_type, is_high_precision)
        tensor = layout.reorder_rows(decode_rows(data, info.quantization_type))
        return layout.convert_values(tensor.float()) if layout.convert_values else tensor

    def __contains__(self, name: object) -> bool:
        return name in self._layouts

    def __iter__(self) -> Iterator[str]:
        return iter(self._layouts)

    def __len__(self) -> int:
        return len(self._layouts)

    def _verify_tensor_names(self) -> None:
        """Raise unless the tensors match one to one, because an ignored tensor would change the output."""
        expected_names = {name for layout in self._layouts.values() for name in layout.tensor_names}
        actual_names = list_model_tensors(self._file)
        for problem, names in (
            ("lacks", expected_names - actual_names),
            ("has unknown", actual_names - expected_names),
        ):
            if names:
                raise GgufError(
                    self._file.path,
                    f"this variant of the {self._file.architecture!r} architecture is not supported. "
                    f"It {problem} tensors ({len(names)}), such as {min(names)}.",
                )

    def _verify_tensor_shapes(self, tensor_names: Sequence[str], expected_shape: list[int]) -> None:
        if len(tensor_names) > 1:
            expected_shape[1] //= len(tensor_names)
        for name in tensor_names:
            shape = list(self._file.tensors[name].shape)
            # llama.cpp removes dimensions of size 1.
            if [size for size in shape if size > 1] != [size for size in expected_shape if size > 1]:
                raise GgufError(
                    self._file.path, f"{name} has shape {shape}, but the metadata implies {expected_shape}."
                )


def _read_experts(infos: Sequence[TensorInfo]) -> Tensor:
    """Decode tensors [num_experts, num_rows, in_features], and concatenate them on their rows."""
    num_experts, num_rows, in_features = infos[0].shape
    # One layer's experts take gigabytes, and float16 is more precise than any quantized encoding.
    dtype = FLOAT_DTYPES.get(infos[0].quantization_type, torch.float16)
    output = torch.empty(num_experts, len(infos), num_rows, in_features, dtype=dtype)
    for part_index, info in enumerate(infos):
        for expert_index, data in enumerate(info.map_bytes()):
            output[expert_index, part_index] = decode_rows(data, info.quantization_type)
    return output.flatten(1, 2)
