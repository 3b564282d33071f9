"""Resolves a model name to GGUF files: a path, a hub repository with a quantization, or an Ollama model."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ....errors import NotFound
from .ollama import OLLAMA_PREFIX, find_ollama_weights

_SHARD_SUFFIX_PATTERN = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?P<extension>\.gguf)$", re.IGNORECASE)
_HUB_NAME_PATTERN = re.compile(
    r"(?:hf\.co/)?(?P<repository>\w[\w.-]*/[\w.-]+)"
    r"(?::(?P<selector>(?:UD-)?(?:[IT]?Q|B?FP?|MXFP)\d\w*|[\w./-]+\.gguf)|(?<=-GGUF))",
    re.IGNORECASE,
)
_DEFAULT_QUANTIZATION = "Q4_K_M"  # also the default of llama.cpp and Ollama
_BLOB_PREFIX = "sha256-"


def is_gguf_name(name: str) -> bool:
    """Return whether `name` refers to a GGUF model. The network is not used."""
    if os.path.isdir(name):
        has_checkpoint = any(Path(name).glob("*.safetensors")) or any(Path(name).glob("*model*.bin"))
        return not has_checkpoint and bool(_list_directory(Path(name)))
    if name.lower().endswith(".gguf") or name.startswith(OLLAMA_PREFIX):
        return True
    # Ollama's blobs have no extension.
    return is_hub_gguf_name(name) or (os.path.isfile(name) and Path(name).name.startswith(_BLOB_PREFIX))


def is_hub_gguf_name(name: str) -> bool:
    return _HUB_NAME_PATTERN.fullmatch(name) is not None and not os.path.exists(name)


def locate_gguf_files(name: str, revision: str | None) -> list[Path]:
    """Return the paths of the model's shards in order, downloading them if they are on the hub."""
    if name.startswith(OLLAMA_PREFIX):
        return [find_ollama_weights(name)]
    if is_hub_gguf_name(name):
        return _download_shards(name, revision)
    path = Path(name)
    if path.is_dir():
        path /= _select_model_file(name, _list_directory(path), selector=None)
    shard_paths = [Path(shard_name) for shard_name in _list_shard_names(str(path))]
    for shard_path in shard_paths:
        if not shard_path.is_file():
            kind = "shard" if len(shard_paths) > 1 else "file"
            raise NotFound(f"The GGUF {kind} {shard_path.absolute()} does not exist.", param="model")
    return shard_paths


def _list_directory(directory: Path) -> list[str]:
    return [path.name for path in directory.glob("*.gguf")]


def _list_shard_names(filename: str) -> list[str]:
    """Return the names of all shards, given the name of any one. An unsplit file is its only shard."""
    match = _SHARD_SUFFIX_PATTERN.search(filename)
    if match is None or int(match["count"]) == 0:
        return [filename]
    prefix = filename[: match.start()]
    suffix = f"-of-{match['count']}{match['extension']}"
    return [f"{prefix}-{number:05}{suffix}" for number in range(1, int(match["count"]) + 1)]


def _select_model_file(location: str, filenames: Iterable[str], selector: str | None) -> str:
    """Return the first shard of the one model that matches `selector`: a quantization or a file name."""
    # An "mmproj" file holds a vision encoder.
    first_shards = {
        _list_shard_names(filename)[0]
        for filename in filenames
        if filename.lower().endswith(".gguf") and "mmproj" not in filename.lower()
    }
    candidates = sorted(first_shards)
    matches = [name for name in candidates if selector is None or _matches_selector(name, selector)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise NotFound(
            f"{location} has several GGUF models: {', '.join(matches)}. Name one file.", param="model"
        )
    raise NotFound(
        f"{location} has no GGUF file for {selector or 'a language model'}. "
        f"Its GGUF files: {', '.join(candidates) or 'none'}.",
        param="model",
    )


def _matches_selector(filename: str, selector: str) -> bool:
    if selector.lower().endswith(".gguf"):
        return _list_shard_names(selector)[0] in (filename, PurePosixPath(filename).name)
    stem = _SHARD_SUFFIX_PATTERN.sub(".gguf", filename)[: -len(".gguf")]
    return re.search(rf"(?:^|[-._/]){re.escape(selector)}$", stem, re.IGNORECASE) is not None


def _download_shards(name: str, revision: str | None) -> list[Path]:
    """Return the cached shards of a hub model. The hub is contacted only if a shard is not cached."""
    import httpx2
    from huggingface_hub import hf_hub_download, list_repo_files

    match = _HUB_NAME_PATTERN.fullmatch(name)
    assert match is not None
    repository = match["repository"]
    selector = match["selector"] or _DEFAULT_QUANTIZATION
    if cached_paths := _find_cached_shards(repository, selector, revision):
        return cached_paths
    try:
        filename = _select_model_file(repository, list_repo_files(repository, revision=revision), selector)
        return [
            Path(hf_hub_download(repository, shard_name, revision=revision))
            for shard_name in _list_shard_names(filename)
        ]
    except (OSError, ValueError, httpx2.HTTPError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise NotFound(
            f"Cannot download {name!r} from the Hugging Face hub, and it is not cached. Check the spelling "
            f"and the network, and set HF_TOKEN for a gated model. ({cause})",
            param="model",
        ) from error


def _find_cached_shards(repository: str, selector: str, revision: str | None) -> list[Path]:
    """Return the shards in the hub's cache, or an empty list unless all of them are there."""
    from huggingface_hub import snapshot_download

    try:
        # With no pattern to match, a partial snapshot counts as complete.
        snapshot = Path(
            snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True)
        )
        filenames = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
        filename = _select_model_file(repository, filenames, selector)
    except (OSError, ValueError, NotFound):
        return []
    paths = [snapshot / shard_name for shard_name in _list_shard_names(filename)]
    return paths if all(path.is_file() for path in paths) else []
