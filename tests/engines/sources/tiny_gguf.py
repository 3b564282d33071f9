"""Writes tiny models with random weights as GGUF files, in the layout of llama.cpp's converter."""

import functools
import json
import threading

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as QuantizationType
from transformers import AutoConfig, AutoModelForCausalLM

from surecall import OpenAI
from surecall.engines.base import SamplingParams
from tests.engines.local.tiny_engines import TOKENIZER, MergedOutput, make_request

PROMPT = "The capital of France is"

_BASE_CONFIG = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-5,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": TOKENIZER.eos_token_id,
}
_ROPE = {"rope_type": "default", "rope_theta": 5e4}
_YARN_ROPE = _ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
# GGUF architecture -> (transformers model type, config fields, the metadata that stores those fields).
_ARCHITECTURES = {
    "llama": ("llama", {}, {}),
    "qwen2": (
        "qwen2",
        {"rope_parameters": _YARN_ROPE},
        {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 4096,
        },
    ),
    "qwen3moe": (
        "qwen3_moe",
        {
            "head_dim": 32,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
        {
            "attention.key_length": 32,
            "expert_count": 4,
            "expert_used_count": 2,
            "expert_feed_forward_length": 32,
        },
    ),
    "granite": (
        "granite",
        {
            "attention_multiplier": 0.5,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.25,
            "logits_scaling": 2.0,
            "tie_word_embeddings": True,
        },
        {"attention.scale": 0.5, "embedding_scale": 3.0, "residual_scale": 0.25, "logit_scale": 2.0},
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1]}, {"attention.rope_pattern": [False, True]}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "sliding_window": 8,
            "tie_word_embeddings": True,
            "attn_logit_softcapping": 5.0,
            "final_logit_softcapping": 8.0,
        },
        {"attention.sliding_window": 8, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 8.0},
    ),
}
ARCHITECTURES = list(_ARCHITECTURES)


@functools.cache
def build_model(architecture="llama"):
    model_type, config_fields, _ = _ARCHITECTURES[architecture]
    config = AutoConfig.for_model(
        model_type, **_BASE_CONFIG | {"rope_parameters": dict(_ROPE)} | config_fields
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # biases and norms are initialized to constants
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def build_tokenizer_metadata(hf_tokenizer, vocab_size=0, pre_tokenizer_name="gpt-2"):
    tokens = hf_tokenizer.convert_ids_to_tokens(range(len(hf_tokenizer)))
    token_types = [gguf.TokenType.NORMAL] * len(tokens)
    for token_id, token in hf_tokenizer.added_tokens_decoder.items():
        token_types[token_id] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    padding = [f"[PAD{token_id}]" for token_id in range(len(tokens), vocab_size)]
    merges = json.loads(hf_tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer_name,
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": list(map(int, token_types + [gguf.TokenType.UNUSED] * len(padding))),
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges] or None,
        "tokenizer.ggml.eos_token_id": hf_tokenizer.eos_token_id,
        "tokenizer.chat_template": hf_tokenizer.chat_template,
    }


def write_gguf(
    path,
    architecture="llama",
    quantization_type=QuantizationType.F32,
    metadata=None,
    tensors=None,
    **writer_kwargs,
):
    """Write `build_model(architecture)`. `metadata` and `tensors` override entries, and None removes one."""
    config = build_model(architecture).config
    _, _, architecture_metadata = _ARCHITECTURES[architecture]
    hyperparameters = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": _ROPE["rope_theta"],
    } | architecture_metadata
    all_metadata = {f"{architecture}.{key}": value for key, value in hyperparameters.items()}
    all_metadata |= build_tokenizer_metadata(TOKENIZER.hf_tokenizer, config.vocab_size) | (metadata or {})

    writer = gguf.GGUFWriter(path, all_metadata.pop("general.architecture", architecture), **writer_kwargs)
    for key, value in all_metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (_convert_tensors(architecture) | (tensors or {})).items():
        if tensor is not None:
            tensor_type = _select_tensor_type(name, tensor, quantization_type)
            writer.add_tensor(name, gguf.quantize(tensor.numpy(), tensor_type), raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _select_tensor_type(name, tensor, quantization_type):
    if tensor.dim() == 1:
        return QuantizationType.F32
    # As in a Q4_K_M file, the value projection has more bits than the query and key projections.
    if quantization_type == QuantizationType.Q4_1 and "attn_v" in name:
        return QuantizationType.Q8_0
    return quantization_type


def _convert_tensors(architecture):
    model = build_model(architecture)
    architecture_id = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(architecture_id, model.config.num_hidden_layers)
    tensors = {}
    for name, tensor in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            layer_index = name.split(".")[2]
            gate_weight, up_weight = tensor.chunk(2, dim=1)
            tensors[f"blk.{layer_index}.ffn_gate_exps.weight"] = gate_weight
            tensors[f"blk.{layer_index}.ffn_up_exps.weight"] = up_weight
            continue
        if architecture in ("llama", "granite", "smollm3") and ("q_proj" in name or "k_proj" in name):
            # llama.cpp interleaves the two rotary halves of each head, which have 8 rows each here.
            tensor = tensor.view(-1, 2, 8, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        if architecture == "gemma2" and name.endswith("norm.weight"):
            tensor = tensor + 1  # Gemma scales by 1 + weight, and GGUF stores the sum
        full_name = f"{name}.weight" if name.endswith("experts.down_proj") else name
        tensors[name_map.get_name(full_name, try_suffixes=(".weight", ".bias"))] = tensor
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def create_client(model, **options):
    return OpenAI(model=model, **{"device": "cpu", "speculate": False} | options)


def run_engine(client, max_tokens=12):
    """Return the engine's greedy token ids and their logprobs."""
    request = make_request(PROMPT, None, SamplingParams(temperature=0, logprobs=0), max_tokens)
    output = MergedOutput(client.model_registry.get_model().engine.generate(request, threading.Event()))
    return output.token_ids, [entry.logprob for entry in output.logprobs]


@torch.no_grad()
def assert_matches_model(client, model, tolerance=1e-4, vocab_size=TOKENIZER.vocab_size):
    """Assert that the client's greedy tokens and logprobs are those of `model`, a transformers model."""
    token_ids, logprobs = run_engine(client)
    input_ids = torch.tensor([TOKENIZER.encode(PROMPT) + token_ids[:-1]])
    logits = model(input_ids=input_ids).logits[0, -len(token_ids) :, :vocab_size]
    expected_logprobs = logits.log_softmax(-1)
    assert len(token_ids) > 1
    assert logprobs == pytest.approx(
        expected_logprobs[range(len(token_ids)), token_ids].tolist(), abs=tolerance
    )
    assert logprobs == pytest.approx(expected_logprobs.amax(-1).tolist(), abs=tolerance)
