"""Loads the engine's model, and its draft model if there is one."""

import os
from dataclasses import dataclass, replace

import torch
from safetensors import SafetensorError

from ...errors import EngineError, InvalidRequest
from ...grammar.tokenizer import Tokenizer
from ..base import ModelConfig
from ..model_config import add_weights_digest, build_model_config
from ..options import Options
from ..sources.base import ModelSource
from ..sources.checkpoint import translate_load_errors
from ..sources.resolver import resolve_source
from .config import DeviceConfig, LocalEngineConfig, resolve_default_quantize, resolve_device_config
from .model_loader import create_meta_model, load_model_runner
from .model_runner import ModelRunner
from .radix_cache import RadixCache
from .spec_decode.cost_model import ForwardCostModel
from .spec_decode.draft_model import DraftModel
from .threads import limit_torch_threads


@dataclass(frozen=True)
class LoadedModel:
    model_config: ModelConfig
    device_config: DeviceConfig
    runner: ModelRunner
    cost_model: ForwardCostModel | None  # None without speculative decoding


def load_models(
    name: str, options: Options, engine_config: LocalEngineConfig
) -> tuple[LoadedModel, DraftModel | None]:
    source = resolve_source(name, options)
    model_config = build_model_config(source, options)
    if not options.draft_model:
        return _load_weights(source, model_config, options, engine_config), None

    # A small model's time is overhead, which quantized kernels increase.
    draft_name = os.path.expanduser(options.draft_model)
    draft_options = replace(
        options, model=draft_name, revision=None, tokenizer=None, quantize=None, context_length=None
    )
    draft_source = resolve_source(draft_name, draft_options)
    draft_config = build_model_config(draft_source, draft_options)
    _check_same_vocabulary(model_config, draft_config)  # before any weights are downloaded
    model = _load_weights(source, model_config, options, engine_config)
    with limit_torch_threads(model.device_config.torch_thread_count):
        draft = _load_weights(draft_source, draft_config, draft_options, engine_config)
    if not (draft.cost_model and draft.runner.supports_tree_attention):
        raise InvalidRequest(
            f"draft_model={draft_name!r} cannot compute a tree of tokens in one forward pass. "
            "Choose a model of another architecture.",
            param="draft_model",
        )
    return model, DraftModel(
        runner=draft.runner,
        cost_model=draft.cost_model,
        radix_cache=RadixCache(draft.runner),
        cache_budget_bytes=draft.device_config.cache_budget_bytes if options.prefix_cache else 0,
        context_length=draft_config.context_length,
        vocab_size=model_config.tokenizer.vocab_size,
    )


def _load_weights(
    source: ModelSource, model_config: ModelConfig, options: Options, engine_config: LocalEngineConfig
) -> LoadedModel:
    try:
        with translate_load_errors(source.name):
            meta_model = create_meta_model(source, options)
            options = resolve_default_quantize(source.quantized_bits, meta_model, options)
            device_config = resolve_device_config(source.name, meta_model, options, engine_config)
            runner = load_model_runner(source, meta_model, options, device_config)
            model_config = add_weights_digest(model_config, source)
        with torch.inference_mode(), limit_torch_threads(device_config.torch_thread_count):
            cost_model = ForwardCostModel.profile_runner(runner) if options.speculate else None
    except (ImportError, MemoryError, RuntimeError, SafetensorError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise EngineError(
            f"Cannot load the weights of {source.name!r}: {first_line}", param="model"
        ) from error
    return LoadedModel(model_config, device_config, runner, cost_model)


def _check_same_vocabulary(model_config: ModelConfig, draft_config: ModelConfig) -> None:
    difference = _find_vocabulary_difference(model_config.tokenizer, draft_config.tokenizer)
    if difference:
        raise InvalidRequest(
            f"draft_model={draft_config.name!r} has another vocabulary than {model_config.name!r}: "
            f"{difference}. Choose a smaller model of the same family.",
            param="draft_model",
        )


def _find_vocabulary_difference(tokenizer: Tokenizer, draft_tokenizer: Tokenizer) -> str | None:
    """Special tokens may have other names, since a wrong draft costs only time."""
    if draft_tokenizer.vocab_size < tokenizer.vocab_size:
        return f"it has {draft_tokenizer.vocab_size:,} tokens, not {tokenizer.vocab_size:,}"
    special_token_ids = set(tokenizer.special_tokens.values())
    for token_id in range(tokenizer.vocab_size):
        expected, actual = tokenizer.get_token_bytes(token_id), draft_tokenizer.get_token_bytes(token_id)
        if actual != expected and token_id not in special_token_ids:
            return f"token {token_id} is {actual!r}, not {expected!r}"
    return None
