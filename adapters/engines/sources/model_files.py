"""Lists the local files that identify a model, for fingerprints and cache keys."""

import json
import os
from pathlib import Path

from .gguf.locator import is_gguf_name, is_hub_gguf_name, locate_gguf_files

# Batch fingerprints depend on the patterns and their order.
_CHECKPOINT_FILE_PATTERNS = ("*config.json", "chat_template.*", "*.safetensors", "pytorch_model*.bin")


def list_model_files(model_name: str) -> list[Path]:
    """Return the files of a local model, with those of an adapter's local base. A hub model has none."""
    if is_gguf_name(model_name):
        return [] if is_hub_gguf_name(model_name) else locate_gguf_files(model_name, revision=None)
    files = list_checkpoint_files(model_name)
    adapter_config_path = Path(model_name, "adapter_config.json")
    if adapter_config_path in files and Path(model_name, "config.json") not in files:
        files += Path(model_name).glob("adapter_model.bin")
        files += list_checkpoint_files(read_base_model_name(adapter_config_path))
    return files


def list_checkpoint_files(directory: str) -> list[Path]:
    if not os.path.isdir(directory):
        return []
    return [file for pattern in _CHECKPOINT_FILE_PATTERNS for file in sorted(Path(directory).glob(pattern))]


def read_base_model_name(adapter_config_path: Path) -> str:
    """Return "" for an invalid file, which loading the adapter reports."""
    try:
        return str(json.loads(adapter_config_path.read_bytes())["base_model_name_or_path"] or "")
    except (LookupError, OSError, TypeError, ValueError):
        return ""


def stat_files(files: list[Path]) -> list[tuple[str, int, int]]:
    """Return (path, size, mtime_ns) for each file."""
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
