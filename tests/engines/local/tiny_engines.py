"""Local engines on tiny byte-level models with random weights, and their transformers reference models."""

import functools
import string
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from surecall.engines.base import DraftHints, EngineRequest, SamplingParams
from surecall.engines.draft_template import Alternation, Branch
from surecall.engines.local.engine import LocalEngine
from surecall.engines.local.spec_decode.cost_model import ForwardCostModel
from surecall.engines.options import Options
from surecall.testing import ScriptedEngine

TOKENIZER = ScriptedEngine([]).model_config.tokenizer
GREEDY = SamplingParams(temperature=0)
EXTRA_STOP_TOKEN_ID = TOKENIZER.special_tokens["<|im_start|>"]
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]

_BASE_CONFIG = {
    "vocab_size": 384,  # larger than the tokenizer's vocabulary, so the logits are padded
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,  # large enough for the output to depend on the context
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": [TOKENIZER.eos_token_id, EXTRA_STOP_TOKEN_ID],
}
_SLIDING_WINDOW_CONFIG = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR_ATTENTION_CONFIG = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_VISION_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
_YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 2048}
LONG_ROPE_THRESHOLD = 400
_LONG_ROPE_CONFIG = {
    "original_max_position_embeddings": LONG_ROPE_THRESHOLD,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}
# Architecture name -> (transformers model type, config fields).
_MODEL_CONFIGS = {
    "llama": ("llama", _BASE_CONFIG | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", _BASE_CONFIG | {"sliding_window": None, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _BASE_CONFIG | {"rope_parameters": _YARN_ROPE}),
    "qwen3": ("qwen3", _BASE_CONFIG | {"head_dim": 32}),
    "sliding": ("mistral", _BASE_CONFIG | {"sliding_window": 8}),
    "half-sliding": ("gemma3_text", _BASE_CONFIG | _SLIDING_WINDOW_CONFIG),
    "linear": ("qwen3_5_text", _BASE_CONFIG | _LINEAR_ATTENTION_CONFIG),
    "convolution": ("lfm2", _BASE_CONFIG | {"layer_types": ["conv", "full_attention"]}),
    "experts": (
        "qwen3_moe",
        _BASE_CONFIG | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    ),
    "soft-capping": ("gemma2", _BASE_CONFIG | _SLIDING_WINDOW_CONFIG | {"attn_logit_softcapping": 0.5}),
    "sinks": (
        "gpt_oss",
        _BASE_CONFIG | _SLIDING_WINDOW_CONFIG | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "mamba": (
        "jamba",
        _BASE_CONFIG | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_dt_rank": 8},
    ),
    "long-rope": ("phi3", _BASE_CONFIG | _LONG_ROPE_CONFIG),
    # Its code has no attention interface, so it runs on `TransformersRunner`.
    "stock": ("bloom", {key: value for key, value in _BASE_CONFIG.items() if key != "head_dim"}),
    "multimodal": (
        "mistral3",
        {"text_config": _BASE_CONFIG | {"model_type": "mistral"}, "vision_config": _VISION_CONFIG},
    ),
    "multimodal-linear": (
        "qwen3_5",
        {
            "text_config": _BASE_CONFIG | _LINEAR_ATTENTION_CONFIG,
            "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 1},
        },
    ),
}
ARCHITECTURES = list(_MODEL_CONFIGS)
_MODELS_DIRECTORY = tempfile.TemporaryDirectory(prefix="surecall-local-")


@functools.cache
def build_reference_model(architecture):
    model_type, config_fields = _MODEL_CONFIGS[architecture]
    auto_class = AutoModelForImageTextToText if "vision_config" in config_fields else AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto_class.from_config(
        AutoConfig.for_model(model_type, **config_fields), attn_implementation="eager"
    )
    model.eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # biases and norms are initialized to 0 and 1, which would hide bugs
            parameter += 0.2 * torch.randn_like(parameter)
    return model


@functools.cache
def save_model(architecture):
    """Save the reference model with its tokenizer, and return the directory. qwen2 is saved in shards."""
    directory = Path(_MODELS_DIRECTORY.name) / architecture
    max_shard_size = "200KB" if architecture == "qwen2" else "1GB"
    build_reference_model(architecture).save_pretrained(directory, max_shard_size=max_shard_size)
    TOKENIZER.hf_tokenizer.save_pretrained(directory)
    return str(directory)


def create_engine(architecture="llama", **options):
    return load_engine(save_model(architecture), **options)


def load_engine(directory, **options):
    """Create an engine with a constant cost model, so that its drafts do not depend on machine load."""

    def create_constant_cost_model(runner):
        cost_model = ForwardCostModel((1, 256), (1.0, 1.0), runner.supports_tree_attention)
        cost_model.record_latency = lambda num_tokens, seconds: None
        return cost_model

    default_options = {"dtype": "float32", "device": "cpu", "tokenizer": save_model("llama")}
    # Compiling a layer takes longer than the rest of a test, so test_cuda_graph_runner.py covers it alone.
    options["engine_options"] = {"compile": False} | options.get("engine_options", {})
    with mock.patch.object(ForwardCostModel, "profile_runner", create_constant_cost_model):
        return LocalEngine(str(directory), Options(**default_options | options))


def make_request(prompt, start_rule="/[a-z]{24}/", sampling_params=GREEDY, max_tokens=4000, draft_texts=()):
    """`start_rule` is the body of the Lark grammar, or None. `draft_texts` are the outputs to draft."""
    hints = DraftHints(Alternation(tuple(map(Branch, draft_texts)))) if draft_texts else DraftHints()
    grammar = f"%llguidance {{}}\nstart: {start_rule}" if start_rule else None
    return EngineRequest(tuple(TOKENIZER.encode(prompt)), grammar, sampling_params, max_tokens, hints)


class MergedOutput:
    """All the `EngineOutput`s of one request, combined."""

    def __init__(self, outputs):
        outputs = list(outputs)
        self.token_ids = [token_id for output in outputs for token_id in output.token_ids]
        self.logprobs = [logprobs for output in outputs for logprobs in output.logprobs]
        self.forward_passes = sum(output.forward_passes for output in outputs)
        self.cached_tokens = sum(output.cached_tokens for output in outputs)
        self.finish_reason = outputs[-1].finish_reason
        self.text = TOKENIZER.decode(self.token_ids).removesuffix("<|im_end|>")


def run_request(engine, *args, **kwargs):
    """Run `make_request(*args, **kwargs)` to completion."""
    return MergedOutput(engine.generate(make_request(*args, **kwargs), threading.Event()))


def run_concurrently(engine, prompts, start_rules):
    """Submit one request for each prompt before reading any output."""
    streams = [
        engine.generate(make_request(prompt, start_rule, draft_texts=["abc"]), threading.Event())
        for prompt, start_rule in zip(prompts, start_rules, strict=True)
    ]
    first_outputs = [next(stream) for stream in streams]
    return [MergedOutput([first, *stream]) for first, stream in zip(first_outputs, streams, strict=True)]


def compute_reference_logits(architecture, text):
    """Return logits [num_tokens, vocab_size] from transformers alone, without a KV cache."""
    input_ids = torch.tensor([TOKENIZER.encode(text)])  # [1, num_tokens]
    logits = build_reference_model(architecture)(input_ids=input_ids, use_cache=False).logits
    return logits[0, :, : TOKENIZER.vocab_size]


def matches_reference(architecture, prompt, output_text):
    """Return whether `output_text` is the reference model's greedy output, restricted to a-z."""
    logits = compute_reference_logits(architecture, prompt + output_text)
    letter_logits = logits[
        len(prompt) - 1 : -1, TOKENIZER.encode(string.ascii_lowercase)
    ]  # [num_outputs, 26]
    expected_text = "".join(string.ascii_lowercase[index] for index in letter_logits.argmax(1))
    return bool(output_text) and output_text == expected_text
