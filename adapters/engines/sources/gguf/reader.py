"""Reads the metadata and tensor table of a GGUF model, and maps its tensors into memory one at a time."""

import math
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers.integrations.gguf.reader import _read_value

from ....errors import EngineError

# Newer converters concatenate the rows of two tensors.
# Merged name -> (first name, second name, the hyperparameter that gives the second's row count).
_MERGED_TENSORS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
}


class GgufError(EngineError):
    """A GGUF file is damaged, or holds a model that cannot be converted correctly."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"Cannot load the GGUF file {path}: {cause}", param="model")


@dataclass(frozen=True)
class TensorInfo:
    """The location and encoding of one tensor."""

    path: Path
    offset: int
    byte_count: int
    shape: tuple[int, ...]  # in torch's order
    quantization_type: gguf.GGMLQuantizationType

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.byte_count / math.prod(self.shape)

    def select_rows(self, start: int, end: int) -> "TensorInfo":
        row_bytes = self.byte_count // self.shape[0]
        offset = self.offset + start * row_bytes
        shape = (end - start, *self.shape[1:])
        return replace(self, offset=offset, byte_count=shape[0] * row_bytes, shape=shape)

    def map_bytes(self) -> torch.Tensor:
        """Return the encoded data [..., bytes_per_row] in a new mapping, which is released with it."""
        mapping = np.memmap(self.path, np.uint8, mode="c", offset=self.offset, shape=self.byte_count)
        return torch.from_numpy(mapping).view(*self.shape[:-1], -1)


class _Reader(gguf.GGUFReader):
    """A `GGUFReader` that reads arrays with transformers' parser, and does not map tensors.

    The base class creates two numpy arrays for each token and merge, which takes seconds and hundreds of MB.
    """

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        buffer: Any = self.data.data  # a memoryview, whose slices are much cheaper than an array's
        values, end_offset = _read_value(buffer, int(orig_offs), raw_type, keep_strings=True)
        return end_offset - orig_offs, [values], [0], [gguf.GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.tensor_infos: dict[str, TensorInfo] = {}
        for field in fields:
            *_, dimensions, type_id, relative_offset = field.parts
            quantization_type = gguf.GGMLQuantizationType(type_id[0])
            shape = tuple(reversed(dimensions.tolist()))
            byte_count = math.prod(gguf.quant_shape_to_byte_shape(shape, quantization_type))
            offset = int(start_offs) + int(relative_offset[0])
            path = Path(str(self.data.filename))
            self.tensor_infos[field.name] = TensorInfo(path, offset, byte_count, shape, quantization_type)

    def get_metadata(self) -> dict[str, Any]:
        return {
            key: field.parts[-1] if field.types == [gguf.GGUFValueType.ARRAY] else field.contents()
            for key, field in self.fields.items()
        }


class GgufFile:
    """The metadata and tensor table of one model, which may be split into several files."""

    def __init__(self, shard_paths: Sequence[Path]) -> None:
        self.path = shard_paths[0]
        shards = [_read_shard(path) for path in shard_paths]
        self.metadata = shards[0][0]
        self.tensors = {name: info for _, tensors in shards for name, info in tensors.items()}
        shard_count = self.metadata.get("split.count") or 1
        if shard_count != len(shard_paths):
            raise GgufError(
                self.path,
                f"it is one of {shard_count} shards, which must be in one directory "
                f"under names that end in -00001-of-{shard_count:05}.gguf and so on.",
            )
        self.architecture: str = self.get_required("general.architecture")
        self._split_merged_tensors()

    def _split_merged_tensors(self) -> None:
        for merged_name, (first_name, second_name, row_count_key) in _MERGED_TENSORS.items():
            for name in [name for name in self.tensors if name.endswith(f".{merged_name}.weight")]:
                info = self.tensors.pop(name)
                boundary = info.shape[0] - self.get_hyperparameter(row_count_key)
                self.tensors[name.replace(merged_name, first_name)] = info.select_rows(0, boundary)
                self.tensors[name.replace(merged_name, second_name)] = info.select_rows(
                    boundary, info.shape[0]
                )

    def get_dominant_bits_per_weight(self) -> float:
        """Return the bits per weight of the encoding that holds the most weights of the decoder layers."""
        weight_counts: Counter[float] = Counter()
        for name, info in self.tensors.items():
            weight_counts[info.bits_per_weight] += math.prod(info.shape) if name.startswith("blk.") else 0
        return weight_counts.most_common(1)[0][0]

    def get_required(self, key: str) -> Any:
        if key not in self.metadata:
            raise GgufError(self.path, f"its metadata has no {key}.")
        return self.metadata[key]

    def get_hyperparameter(self, key: str, default: Any = ...) -> Any:
        """Return the value of "<architecture>.<key>". It is required unless `default` is given."""
        full_key = f"{self.architecture}.{key}"
        return self.get_required(full_key) if default is ... else self.metadata.get(full_key, default)


def _read_shard(path: Path) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            header = file.read(4)
    except OSError as error:
        raise GgufError(path, f"{error.strerror}.") from error
    if not b"GGUF".startswith(header):
        raise GgufError(path, f"it starts with {header!r} instead of b'GGUF', so it is not a GGUF file.")
    try:
        reader = _Reader(path)
        metadata = reader.get_metadata()
    except (IndexError, KeyError, OverflowError, ValueError, struct.error) as error:
        if "GGMLQuantizationType" in str(error) or "version" in str(error):
            raise GgufError(path, f"the installed gguf package cannot read it ({error}).") from error
        raise GgufError(
            path, f"its header is truncated or damaged; the file has {file_size:,} bytes. Download it again."
        ) from error
    expected_size = max((info.offset + info.byte_count for info in reader.tensor_infos.values()), default=0)
    if file_size < expected_size:
        raise GgufError(
            path, f"it is truncated, with {file_size:,} of {expected_size:,} bytes. Download it again."
        )
    return metadata, reader.tensor_infos
