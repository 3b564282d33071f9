"""Reads a checkpoint into the page cache while Python is still importing torch and transformers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

import psutil
from huggingface_hub import try_to_load_from_cache

_CHUNK_BYTES = 2**25  # large, because the thread waits for the GIL after each chunk
_MAX_MEMORY_FRACTION = 0.4  # of the available memory, which must also hold the converted weights


@contextmanager
def read_checkpoint_ahead(model_name: str, revision: str | None) -> Iterator[None]:
    """Read the model's safetensors files in the background until the block ends. Nothing is downloaded."""
    stop_event = Event()
    paths = _find_weight_files(model_name, revision)
    thread = Thread(target=_read_files, args=(paths, stop_event), name="surecall-read-ahead", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _find_weight_files(model_name: str, revision: str | None) -> list[Path]:
    if os.path.isdir(model_name):
        return sorted(Path(model_name).glob("*.safetensors"))
    with suppress(OSError, ValueError):  # the loader reports an invalid name
        config_path = try_to_load_from_cache(model_name, "config.json", revision=revision)
        if isinstance(config_path, str):
            return sorted(Path(config_path).parent.glob("*.safetensors"))
    return []


def _read_files(paths: Sequence[Path], stop_event: Event) -> None:
    remaining_bytes = psutil.virtual_memory().available * _MAX_MEMORY_FRACTION
    buffer = bytearray(_CHUNK_BYTES if paths else 0)
    for path in paths:
        # The loader reports an unreadable file.
        with suppress(OSError), path.open("rb", buffering=0) as file:
            while remaining_bytes > 0 and not stop_event.is_set() and (byte_count := file.readinto(buffer)):
                remaining_bytes -= byte_count
