"""Fingerprints the model, so that a resumed batch never mixes the outputs of different models."""

import hashlib
from pathlib import Path

from ..engines.options import Options
from ..engines.sources.model_files import list_checkpoint_files, list_model_files
from ..formats.overrides import serialize_format_overrides
from ..generation.decision.profile import serialize_configured_profile

_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 4096


def compute_model_fingerprint(model_name: str | None, options: Options) -> str:
    """Hash the model, its options and their files. `model_name` is None if lines select the model.

    The fingerprint is stored in every row id, so hashing anything else stops existing outputs from
    resuming. That is why the options are listed explicitly. The engine and the device may change.
    """
    digest = hashlib.sha256(f"{options.revision}\n{options.quantize}\n".encode())
    has_local_weights = options.engine in ("local", "vllm")
    list_files = list_model_files if has_local_weights else list_checkpoint_files
    model_files = list_files(model_name) if model_name else []
    if model_files or (model_name and Path(model_name).is_dir()):
        # Hash the contents, not the path: the files may be moved, or overwritten by retraining.
        for file in model_files:
            digest.update(_sample_file(file))
    else:
        digest.update(str(model_name).encode())
    if options.prompts:
        for file in sorted(Path(options.prompts).glob("*.jinja")):
            digest.update(file.name.encode() + file.read_bytes())
    digest.update(serialize_format_overrides(options).encode())
    digest.update(serialize_configured_profile(options.profile).encode())
    return digest.hexdigest()[:8]


def add_hub_weights_digest(fingerprint: str, model_name: str | None, options: Options) -> str:
    """Append a digest of a hub model's downloaded weights, which change when its branch moves."""
    from huggingface_hub import try_to_load_from_cache

    if not model_name or options.engine not in ("local", "vllm"):
        return fingerprint
    try:
        config_path = try_to_load_from_cache(model_name, "config.json", revision=options.revision)
    except ValueError:  # not a hub id
        return fingerprint
    if not isinstance(config_path, str):
        return fingerprint
    samples = b"".join(map(_sample_file, sorted(Path(config_path).parent.glob("model*.safetensors"))))
    return f"{fingerprint}-{hashlib.sha256(samples).hexdigest()[:8]}" if samples else fingerprint


def is_same_model(fingerprint: str, other_fingerprint: str) -> bool:
    """Compare by prefix: a fingerprint from a remote engine or release 0.1.0 has no digest of hub weights."""
    return fingerprint.startswith(other_fingerprint) or other_fingerprint.startswith(fingerprint)


def _sample_file(path: Path) -> bytes:
    """Read evenly spaced chunks, because reading all the weights could take minutes."""
    file_size = path.stat().st_size
    stride = max(file_size // _SAMPLES_PER_FILE, _SAMPLE_BYTES)
    chunks = []
    with path.open("rb") as file:
        for offset in range(0, file_size, stride):
            file.seek(offset)
            chunks.append(file.read(_SAMPLE_BYTES))
    return b"".join(chunks)
