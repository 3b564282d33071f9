"""Downloads a checkpoint, and reads its tensors one at a time."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_file


class SafetensorsWeights(Mapping[str, Tensor]):
    """The tensors of a model's safetensors files. It is empty if the model has no such files."""

    def __init__(self, model_name: str, revision: str | None) -> None:
        paths = _download_safetensors(model_name, revision)
        self.file_paths = {name: path for path in paths for name in _open_safetensors(path).offset_keys()}

    def __getitem__(self, name: str) -> Tensor:
        # Each tensor has its own memory mapping, so that its pages are released once it is converted.
        tensor: Tensor = _open_safetensors(self.file_paths[name]).get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.file_paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.file_paths)

    def __len__(self) -> int:
        return len(self.file_paths)


def _download_safetensors(model_name: str, revision: str | None) -> list[str]:
    def download_file(filename: str, required: bool) -> str | None:
        return cached_file(
            model_name, filename, revision=revision, _raise_exceptions_for_missing_entries=required
        )

    if single_file_path := download_file("model.safetensors", required=False):
        return [single_file_path]
    if index_path := download_file("model.safetensors.index.json", required=False):
        shards = set(json.loads(Path(index_path).read_bytes())["weight_map"].values())
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda shard: str(download_file(shard, required=True)), sorted(shards)))
    return []


def _open_safetensors(path: str) -> Any:
    return safe_open(path, "pt")
