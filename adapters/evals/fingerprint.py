"""Fingerprints the model and settings of a run, so that stored replies are reused only for the same setup."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai

from .. import prompts
from ..client import OpenAI
from ..engines.options import Options
from ..engines.sources.gguf.locator import is_gguf_name, locate_gguf_files
from ..engines.sources.model_files import read_base_model_name, stat_files
from ..errors import InvalidRequest
from ..formats.overrides import serialize_format_overrides
from ..generation.decision.profile import serialize_configured_profile
from .model_client import convert_api_error, get_redacted_url
from .results import Setup, compute_digest

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_INFERENCE_LIBRARIES = ("torch", "transformers", "llguidance", "vllm")
# The model and the engine are hashed separately, and the key does not affect the output.
_EXCLUDED_OPTIONS = ("model", "engine", "engine_api_key")
# Fields of a /v1/models entry that can change while the model stays the same.
_VOLATILE_MODEL_FIELDS = ("created", "permission", "status")


def connect(url: str, api_key: str | None = None) -> openai.OpenAI:
    """Create a client for an OpenAI-compatible server. No OPENAI_* environment variable is sent to it."""
    if not url.startswith(("http://", "https://")):
        raise InvalidRequest(f"The URL must look like http://localhost:8000/v1, not {url!r}.")
    with suppress(ValueError):
        if urlsplit(url).path in ("", "/"):
            url = urlsplit(url)._replace(path="/v1").geturl()
    try:
        client = openai.OpenAI(base_url=url, api_key=api_key or "unused")
    except Exception as error:  # the SDK does not wrap the exceptions of its HTTP library
        raise InvalidRequest(f"{url!r} is not a valid URL: {error}") from None
    client.organization = client.project = client.admin_api_key = None
    client._custom_headers = {}  # the SDK reads OPENAI_CUSTOM_HEADERS and has no option to disable that
    return client


def resolve_setup(client: openai.OpenAI, model: str | None, settings: Mapping[str, Any]) -> Setup:
    """Identify the model behind `client`. An in-process model is loaded here, before latency is measured."""
    if isinstance(client, OpenAI):
        return _resolve_in_process_setup(client, model, settings)
    return _resolve_remote_setup(client, model, settings)


def _resolve_in_process_setup(client: OpenAI, model: str | None, settings: Mapping[str, Any]) -> Setup:
    options = client.model_registry.options
    model_name = client.model_registry.get_model(model).name
    engine_label = _describe_engine(options)
    custom_options = _get_non_default_options(options)
    has_local_files = options.engine in ("local", "vllm") and options.loaded_model is None
    model_files = _stat_model_files(model_name, options.revision) if has_local_files else None
    tokenizer_files = None
    if options.loaded_tokenizer is not None:
        custom_options["tokenizer"] = _compute_tokenizer_digest(options.loaded_tokenizer)
    elif options.tokenizer:
        tokenizer_files = _stat_checkpoint_files(str(options.tokenizer), None)
    prompt_overrides = _hash_files(Path(options.prompts), "*.jinja") if options.prompts else None
    fingerprint = compute_digest(
        model_name,
        options.engine if options.is_remote else engine_label,
        settings,
        custom_options,
        model_files,
        tokenizer_files,
        prompt_overrides,
        *filter(None, [serialize_format_overrides(options), serialize_configured_profile(options.profile)]),
        _compute_code_digest(),
    )
    reported_settings = {**settings, **_serialize_options(custom_options)}
    # The name of a loaded model contains a checksum of its weights.
    is_verifiable = bool(model_files) or options.loaded_model is not None
    return Setup(model_name, engine_label, reported_settings, fingerprint, verifiable=is_verifiable)


def _compute_tokenizer_digest(hf_tokenizer: Any) -> str:
    vocabulary = sorted(hf_tokenizer.get_vocab().items())
    return compute_digest(vocabulary, hf_tokenizer.chat_template, hf_tokenizer.special_tokens_map)


def _describe_engine(options: Options) -> str:
    if not isinstance(options.engine, str):
        return type(options.engine).__name__
    if options.is_remote:
        host_without_userinfo = urlsplit(options.engine).netloc.rpartition("@")[2]
        return f"vLLM at {host_without_userinfo}"
    return f"the {options.engine} engine"


def _get_non_default_options(options: Options) -> dict[str, Any]:
    """Omit defaults, so that adding a field to `Options` does not change existing fingerprints."""
    defaults = type(options)()
    names = [field.name for field in fields(options) if field.name not in _EXCLUDED_OPTIONS]
    return {
        name: getattr(options, name) for name in names if getattr(options, name) != getattr(defaults, name)
    }


def _serialize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    serialized = {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}
    if "engine_options" in serialized:
        # Only the keys are stored, because a value may be an access token.
        serialized["engine_options"] = sorted(serialized["engine_options"])
    return serialized


def _resolve_remote_setup(client: openai.OpenAI, model: str | None, settings: Mapping[str, Any]) -> Setup:
    url = get_redacted_url(client)
    entries_by_id: dict[str, Any] = {}
    try:
        model_list: Any = client.get("/models", cast_to=object)
        entries_by_id = {entry["id"]: entry for entry in model_list["data"]}
    except openai.APIError as error:
        if model is None or isinstance(error, openai.APIConnectionError):
            raise convert_api_error(client, error) from error
    except (LookupError, TypeError, ValueError):
        pass  # /v1/models is optional
    if model is None:
        if len(entries_by_id) != 1:
            model_ids = ", ".join(list(entries_by_id)[:10]) or "none"
            raise InvalidRequest(f"Select a model with --model. {url} lists: {model_ids}.")
        (model,) = entries_by_id
    # Some servers use their loaded model for any name, so an unlisted name depends on every entry.
    entries = [entries_by_id[model]] if model in entries_by_id else entries_by_id.values()
    stable_entries = [
        {key: value for key, value in entry.items() if key not in _VOLATILE_MODEL_FIELDS} for entry in entries
    ]
    fingerprint = compute_digest(model, str(client.base_url), settings, stable_entries)
    return Setup(model, url, dict(settings), fingerprint, verifiable=False)


def _stat_model_files(name_or_path: str, revision: str | None) -> list[tuple[str, int, int]]:
    """Return (path, size, mtime_ns) for each file of a model, and of its base if it is an adapter."""
    if is_gguf_name(name_or_path):
        return stat_files(locate_gguf_files(name_or_path, revision))
    file_stats = _stat_checkpoint_files(name_or_path, revision)
    for path in [Path(path) for path, _, _ in file_stats]:
        if path.name == "adapter_config.json" and (base_model_name := read_base_model_name(path)):
            file_stats += _stat_checkpoint_files(base_model_name, None)
    return file_stats


def _stat_checkpoint_files(name_or_path: str, revision: str | None) -> list[tuple[str, int, int]]:
    """For a hub model, cached paths are sufficient, because they contain the commit hash."""
    from huggingface_hub import try_to_load_from_cache

    directory = Path(os.path.expanduser(name_or_path))
    if directory.is_dir():
        return stat_files(sorted(path for path in directory.resolve().iterdir() if path.is_file()))
    cached_paths = [
        try_to_load_from_cache(name_or_path, filename, revision=revision)
        for filename in ("tokenizer_config.json", "adapter_config.json")
    ]
    return [(path, 0, 0) for path in cached_paths if isinstance(path, str)]


def _hash_files(directory: Path, pattern: str) -> list[tuple[str, str]]:
    """Return (relative path, SHA-256) for each file under `directory` that matches `pattern`."""
    return [
        (file.relative_to(directory).as_posix(), hashlib.sha256(file.read_bytes()).hexdigest())
        for file in sorted(directory.rglob(pattern))
    ]


@cache
def _compute_code_digest() -> str:
    """Hash the modules, profiles and prompts of surecall, and the versions of the inference libraries.

    surecall's own version number is insufficient, because editing a checkout does not change it.
    """
    library_versions = [
        distribution.version
        for name in _INFERENCE_LIBRARIES
        for distribution in metadata.distributions(name=name)
    ]
    return compute_digest(
        _hash_files(_PACKAGE_DIRECTORY, "*.py"),
        _hash_files(_PACKAGE_DIRECTORY, "*.json"),
        _hash_files(Path(prompts.__file__).parent, "*.jinja"),
        library_versions,
    )
