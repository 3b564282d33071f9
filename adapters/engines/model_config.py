"""Builds a model's `ModelConfig`, which needs its tokenizer and configuration but not its weights."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from transformers import GenerationConfig

from ..grammar.tokenizer import Tokenizer
from .base import ModelConfig, SamplingParams
from .options import Options
from .sources.base import ModelSource
from .sources.checkpoint import CheckpointSource
from .sources.digest import compute_weights_digest
from .sources.resolver import resolve_source

_DEFAULT_CONTEXT_LENGTH = 4096  # for a config without `max_position_embeddings`
_GENERATION_CONFIG_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def load_model_config(model_name: str, options: Options) -> ModelConfig:
    return build_model_config(resolve_source(model_name, options), options)


def build_model_config(source: ModelSource, options: Options) -> ModelConfig:
    hf_config = source.load_hf_config()
    hf_tokenizer = _load_hf_tokenizer(source, options)
    generation_config = source.load_generation_config()
    max_positions = getattr(hf_config.get_text_config(), "max_position_embeddings", None)
    return ModelConfig(
        name=source.name,
        tokenizer=Tokenizer(hf_tokenizer, _get_stop_token_ids(generation_config)),
        context_length=options.context_length or max_positions or _DEFAULT_CONTEXT_LENGTH,
        default_sampling_params=_get_default_sampling_params(generation_config),
    )


def add_weights_digest(model_config: ModelConfig, source: ModelSource) -> ModelConfig:
    """Return `model_config` with its `weights_digest`. This downloads the weights, unless they are local."""
    return replace(model_config, weights_digest=compute_weights_digest(source.open_stored_weights()))


def _load_hf_tokenizer(source: ModelSource, options: Options) -> Any:
    if options.loaded_tokenizer is not None:
        return deepcopy(options.loaded_tokenizer)  # `Tokenizer` changes its padding and truncation
    if not options.tokenizer or str(options.tokenizer) == source.name:
        return source.load_hf_tokenizer()
    # `revision` refers to the model's repository.
    return CheckpointSource(str(options.tokenizer), replace(options, revision=None)).load_hf_tokenizer()


def _get_stop_token_ids(generation_config: GenerationConfig) -> list[int]:
    eos_token_id = generation_config.eos_token_id  # an int, a list or None
    if isinstance(eos_token_id, int):
        return [eos_token_id]
    return eos_token_id or []


def _get_default_sampling_params(generation_config: GenerationConfig) -> SamplingParams:
    values: dict[str, Any] = {}
    for field_name in _GENERATION_CONFIG_FIELDS:
        value = getattr(generation_config, field_name, None)
        if value is not None:
            values[field_name] = value
    if not generation_config.do_sample:
        values["temperature"] = 0.0
    return SamplingParams(**values)
