"""Builds a transformers config from GGUF metadata.

transformers converts the architectures in its `GGUF_CONFIG_ARCHS`. Its older conversion of the others lacks
Granite and SmolLM3, and drops RoPE scaling without an error, so `ARCHITECTURES` replaces it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig
from transformers.integrations.gguf.gguf_config_mapping import GGUF_CONFIG_ARCHS, get_gguf_config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .reader import GgufError, GgufFile
from .tensors import read_tensor

ConfigValues = dict[str, Any]

# Tensors that become part of the config.
ROPE_TENSOR_NAMES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

# GGUF stores only the resulting frequency factors. Every Llama 3 release uses these parameters.
_LLAMA3_ROPE_PARAMETERS = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_YARN_PARAMETER_KEYS = {
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
# GGUF omits `query_pre_attn_scalar`. Only the 27B models, identified by depth, do not use `head_dim`.
_GEMMA_27B_LAYER_COUNTS = (46, 62)


@dataclass(frozen=True)
class Architecture:
    """How llama.cpp's converter stores one model type."""

    model_type: str
    # Receives the file and the values that all architectures share, and returns the values to override.
    read_overrides: Callable[[GgufFile, ConfigValues], ConfigValues] = lambda file, values: {}
    interleaves_rope_rows: bool = False  # the rows of each query and key head are permuted
    norm_weight_offset: float = 0.0  # added to each norm's weight


def _read_llama_overrides(file: GgufFile, values: ConfigValues) -> ConfigValues:
    if file.get_hyperparameter("expert_count", 0):
        return {
            "model_type": "mixtral",
            "num_local_experts": file.get_hyperparameter("expert_count"),
            "num_experts_per_tok": file.get_hyperparameter("expert_used_count"),
        }
    return {}


def _read_qwen3_moe_overrides(file: GgufFile, values: ConfigValues) -> ConfigValues:
    return {
        "num_experts": file.get_hyperparameter("expert_count"),
        "num_experts_per_tok": file.get_hyperparameter("expert_used_count"),
        "moe_intermediate_size": file.get_hyperparameter("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _read_granite_overrides(file: GgufFile, values: ConfigValues) -> ConfigValues:
    if not file.get_hyperparameter("rope.scaling.finetuned", True):
        raise GgufError(file.path, "a granite model without position embeddings is not supported.")
    return {
        "attention_multiplier": file.get_hyperparameter("attention.scale", values["head_dim"] ** -0.5),
        "embedding_multiplier": file.get_hyperparameter("embedding_scale", 1.0),
        "residual_multiplier": file.get_hyperparameter("residual_scale", 1.0),
        "logits_scaling": file.get_hyperparameter("logit_scale", 1.0),
    }


def _read_smollm3_overrides(file: GgufFile, values: ConfigValues) -> ConfigValues:
    # Older files have no pattern, and the config's default then applies.
    rope_pattern = file.get_hyperparameter("attention.rope_pattern", None)
    return {"no_rope_layers": [int(has_rope) for has_rope in rope_pattern]} if rope_pattern else {}


def _read_gemma2_overrides(file: GgufFile, values: ConfigValues) -> ConfigValues:
    query_scalar = values["head_dim"]
    if values["num_hidden_layers"] in _GEMMA_27B_LAYER_COUNTS:
        query_scalar = values["hidden_size"] // values["num_attention_heads"]
    return {
        "query_pre_attn_scalar": query_scalar,
        "sliding_window": file.get_hyperparameter("attention.sliding_window", None),
        "attn_logit_softcapping": file.get_hyperparameter("attn_logit_softcapping", None),
        "final_logit_softcapping": file.get_hyperparameter("final_logit_softcapping", None),
    }


def _read_gemma3_overrides(file: GgufFile, values: ConfigValues) -> ConfigValues:
    file.get_hyperparameter("rope.freq_base")  # required, because the usual default is wrong for Gemma 3
    overrides = _read_gemma2_overrides(file, values)
    if not overrides["sliding_window"]:
        overrides["layer_types"] = ["full_attention"] * values["num_hidden_layers"]
        overrides["sliding_window"] = values["max_position_embeddings"]
    sliding_rope_theta = file.get_hyperparameter("rope.freq_base_swa", 10_000.0)
    overrides["rope_parameters"] = {
        "full_attention": values["rope_parameters"],
        "sliding_attention": {"rope_type": "default", "rope_theta": sliding_rope_theta},
    }
    return overrides


def _read_phi3_overrides(file: GgufFile, values: ConfigValues) -> ConfigValues:
    return {
        "sliding_window": file.get_hyperparameter("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": file.get_hyperparameter("rope.scaling.original_context_length"),
    }


ARCHITECTURES = {
    "gemma": Architecture("gemma", norm_weight_offset=1.0),
    "gemma2": Architecture("gemma2", _read_gemma2_overrides, norm_weight_offset=1.0),
    "gemma3": Architecture("gemma3_text", _read_gemma3_overrides, norm_weight_offset=1.0),
    "granite": Architecture("granite", _read_granite_overrides, interleaves_rope_rows=True),
    "llama": Architecture("llama", _read_llama_overrides, interleaves_rope_rows=True),
    "phi3": Architecture("phi3", _read_phi3_overrides),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _read_qwen3_moe_overrides),
    "smollm3": Architecture("smollm3", _read_smollm3_overrides, interleaves_rope_rows=True),
}


def get_architecture(file: GgufFile) -> Architecture | None:
    """Return None for an architecture that transformers converts, and raise for an unsupported one."""
    if file.metadata.get("general.type") == "adapter":
        raise GgufError(file.path, "it holds an adapter. Set `model` to the adapter in peft's format.")
    supported_names = ARCHITECTURES.keys() | GGUF_CONFIG_ARCHS.keys()
    if file.architecture not in supported_names:
        raise GgufError(
            file.path,
            f"its architecture {file.architecture!r} is not supported in GGUF form. Supported: "
            f"{', '.join(sorted(supported_names))}. Set `model` to the original checkpoint instead.",
        )
    return ARCHITECTURES.get(file.architecture)


def build_hf_config(file: GgufFile) -> Any:
    architecture = get_architecture(file)
    if not file.get_hyperparameter("attention.causal", True) or file.get_hyperparameter("pooling_type", 0):
        raise GgufError(file.path, "it holds an embedding model, which does not generate text.")
    if architecture is None:
        return _build_config_with_transformers(file)
    values = _read_shared_values(file) | {"model_type": architecture.model_type}
    values |= architecture.read_overrides(file, values)
    hf_config = AutoConfig.for_model(**values)
    if "rope_freqs.weight" in file.tensors:
        with torch.device("cpu"):  # the caller may be building a model on the meta device
            _verify_llama3_rope(file, hf_config)
    return hf_config


def _build_config_with_transformers(file: GgufFile) -> Any:
    if _read_rope_scaling(file):  # transformers would ignore it
        raise GgufError(file.path, f"RoPE scaling is not supported for {file.architecture!r}.")
    metadata = file.metadata | {"tokenizer.ggml.tokens": _get_vocab_size(file)}
    try:
        return AutoConfig.for_model(**get_gguf_config(metadata, tuple(file.tensors)))
    except (KeyError, TypeError) as error:
        raise GgufError(file.path, f"its metadata is not in llama.cpp's layout ({error!r}).") from error


def _get_vocab_size(file: GgufFile) -> int:
    if "token_embd.weight" not in file.tensors:
        raise GgufError(file.path, "it has no tensor token_embd.weight.")
    return file.tensors["token_embd.weight"].shape[0]


def _read_shared_values(file: GgufFile) -> ConfigValues:
    hidden_size = file.get_hyperparameter("embedding_length")
    head_count = _get_uniform_value(file, "attention.head_count")
    head_dim = file.get_hyperparameter("attention.key_length", hidden_size // head_count)
    return {
        "vocab_size": _get_vocab_size(file),
        "hidden_size": hidden_size,
        "intermediate_size": _get_uniform_value(file, "feed_forward_length"),
        "num_hidden_layers": file.get_hyperparameter("block_count"),
        "num_attention_heads": head_count,
        "num_key_value_heads": _get_uniform_value(file, "attention.head_count_kv", head_count),
        "head_dim": head_dim,
        "max_position_embeddings": file.get_hyperparameter("context_length"),
        "rms_norm_eps": file.get_hyperparameter("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _read_rope_parameters(file, head_dim),
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # The config classes default to the token ids of one particular checkpoint.
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }


def _get_uniform_value(file: GgufFile, key: str, default: Any = ...) -> Any:
    """Return a hyperparameter that the file may store once or for each layer."""
    value = file.get_hyperparameter(key, default)
    if not isinstance(value, list):
        return value
    if len(set(value)) != 1:
        raise GgufError(file.path, f"its {key} differs between layers, which is not supported.")
    return value[0]


def _read_rope_parameters(file: GgufFile, head_dim: int) -> ConfigValues:
    parameters = {"rope_type": "default", "rope_theta": file.get_hyperparameter("rope.freq_base", 10_000.0)}
    rotary_dim = file.get_hyperparameter("rope.dimension_count", head_dim)
    if rotary_dim != head_dim:
        parameters["partial_rotary_factor"] = rotary_dim / head_dim
    return parameters | _read_rope_scaling(file)


def _read_rope_scaling(file: GgufFile) -> ConfigValues:
    if "rope_freqs.weight" in file.tensors:
        factor = read_tensor(file.tensors["rope_freqs.weight"]).max().item()
        return _LLAMA3_ROPE_PARAMETERS | {"factor": factor}
    original_length = file.get_hyperparameter("rope.scaling.original_context_length", None)
    if "rope_factors_long.weight" in file.tensors:
        return {
            "rope_type": "longrope",
            "long_factor": read_tensor(file.tensors["rope_factors_long.weight"]).tolist(),
            "short_factor": read_tensor(file.tensors["rope_factors_short.weight"]).tolist(),
            "factor": file.get_hyperparameter("context_length") / original_length,
            "original_max_position_embeddings": original_length,
        }

    # Older files have only `rope.scale_linear`.
    legacy_factor = file.get_hyperparameter("rope.scale_linear", None)
    factor = file.get_hyperparameter("rope.scaling.factor", legacy_factor)
    scaling_type = file.get_hyperparameter("rope.scaling.type", "linear" if factor else "none")
    if scaling_type == "none":
        return {}
    if scaling_type == "linear":
        return {"rope_type": "linear", "factor": factor or 1.0}
    if scaling_type == "yarn":
        optional = {name: file.get_hyperparameter(key, None) for name, key in _YARN_PARAMETER_KEYS.items()}
        required = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original_length,
        }
        return required | {name: value for name, value in optional.items() if value is not None}
    raise GgufError(file.path, f"its RoPE scaling type {scaling_type!r} is not supported.")


def _verify_llama3_rope(file: GgufFile, hf_config: Any) -> None:
    factors = read_tensor(file.tensors["rope_freqs.weight"])  # [head_dim / 2]
    exponents = torch.arange(len(factors)) / len(factors)
    expected_frequencies = hf_config.rope_parameters["rope_theta"] ** -exponents / factors
    frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](hf_config)
    if not torch.allclose(frequencies, expected_frequencies, rtol=1e-4, atol=0):
        raise GgufError(file.path, "its RoPE frequency factors are not Llama 3's, which is not supported.")
