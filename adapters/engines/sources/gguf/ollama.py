"""Reads Ollama's model directory. Ollama itself is never contacted, and need not be running."""

import os
import re
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

from ....errors import NotFound

_Schema = TypeVar("_Schema", bound=BaseModel)

OLLAMA_PREFIX = "ollama:"

_DEFAULT_NAMESPACE = ("registry.ollama.ai", "library")
# The user's directory, then those of the Linux service.
_DEFAULT_DIRECTORIES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")
_REFERENCE_PATTERN = re.compile(r"(?P<path>(?:\w[\w.:-]*/){0,2}\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?")
_MEDIA_TYPE_PREFIX = "application/vnd.ollama.image."


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=r"^sha256[:-][0-9a-f]{64}$")


class _Manifest(BaseModel):
    layers: list[_Layer] | None = None


class _Parameters(BaseModel):
    """The sampling parameters of a Modelfile, under the names of `GenerationConfig`."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(default=None, alias="repeat_penalty")


def find_ollama_weights(name: str) -> Path:
    """Return the GGUF file of `name`, which has the form "ollama:NAME[:TAG]"."""
    blob_paths = _find_blobs(name)
    if "adapter" in blob_paths:
        raise NotFound(
            f"{name} applies a GGUF adapter, which is not supported. "
            "Set `model` to the directory of the adapter in peft's format.",
            param="model",
        )
    if "model" not in blob_paths:
        raise NotFound(f"{name} has no local GGUF weights. Cloud models are not supported.", param="model")
    if not blob_paths["model"].is_file():
        raise NotFound(
            f"The weights of {name} are missing: {blob_paths['model']} does not exist. {_suggest_pull(name)}",
            param="model",
        )
    return blob_paths["model"]


def read_ollama_sampling_params(name: str) -> dict[str, float]:
    parameters_path = _find_blobs(name).get("params")
    if parameters_path is None or not parameters_path.is_file():
        return {}
    return _read_json(parameters_path, _Parameters, name).model_dump(exclude_none=True)


def _read_json(path: Path, schema: type[_Schema], name: str) -> _Schema:
    try:
        return schema.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, ValidationError) as error:
        raise NotFound(f"{path} is unreadable or invalid. {_suggest_pull(name)}", param="model") from error


def _find_blobs(name: str) -> dict[str, Path]:
    """Return the path of each layer in the model's manifest, by layer type."""
    manifest_path, models_directory = _find_manifest(name)
    manifest = _read_json(manifest_path, _Manifest, name)
    blob_directory = models_directory / "blobs"
    return {
        layer.media_type.removeprefix(_MEDIA_TYPE_PREFIX): blob_directory / layer.digest.replace(":", "-")
        for layer in manifest.layers or ()
    }


def _find_manifest(name: str) -> tuple[Path, Path]:
    """Return the path of the model's manifest, and the models directory that contains it."""
    match = _REFERENCE_PATTERN.fullmatch(name.removeprefix(OLLAMA_PREFIX))
    if match is None:
        raise NotFound(f"{name!r} does not have the form ollama:NAME:TAG.", param="model")
    path_parts = match["path"].split("/")
    # A manifest's path is host/namespace/model/tag. Ollama compares it without case.
    expected_parts = (*_DEFAULT_NAMESPACE[: 3 - len(path_parts)], *path_parts, match["tag"] or "latest")
    expected_path = "/".join(expected_parts).lower()

    configured_directory = os.environ.get("OLLAMA_MODELS")
    directory_names = [configured_directory] if configured_directory else _DEFAULT_DIRECTORIES
    directories = [Path(directory_name).expanduser() for directory_name in directory_names]
    available_names = []
    for directory in filter(os.path.isdir, directories):
        for manifest_path in sorted(directory.glob("manifests/*/*/*/*")):
            relative_path = "/".join(manifest_path.parts[-4:])
            if relative_path.lower() == expected_path:
                return manifest_path, directory
            available_names.append(_format_reference(relative_path))
    raise NotFound(
        f"{name} is not in Ollama's directory ({', '.join(map(str, directories))}). "
        f"Pulled models: {', '.join(available_names) or 'none'}. {_suggest_pull(name)} "
        "Set OLLAMA_MODELS if the models are in another directory.",
        param="model",
    )


def _format_reference(manifest_path: str) -> str:
    """Convert "host/namespace/model/tag" to the name that `ollama list` shows."""
    path, _, tag = manifest_path.rpartition("/")
    for default_part in _DEFAULT_NAMESPACE:
        path = path.removeprefix(f"{default_part}/")
    return f"{path}:{tag}"


def _suggest_pull(name: str) -> str:
    return f"Run `ollama pull {name.removeprefix(OLLAMA_PREFIX)}`."
