import copy
import math

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as QuantizationType

from surecall.engines.local import config, kernels
from surecall.engines.local.model_loader import create_meta_model
from surecall.engines.options import Options
from surecall.engines.sources.gguf.reader import GgufFile
from surecall.engines.sources.gguf.source import GgufSource
from surecall.engines.sources.gguf.tensors import read_tensor
from surecall.errors import EngineError
from tests.engines.sources.tiny_gguf import (
    ARCHITECTURES,
    assert_matches_model,
    build_model,
    create_client,
    write_gguf,
)


def build_rounded_model(architecture, quantization_type):
    """Return the model with the weights that its quantized file holds."""
    model = copy.deepcopy(build_model(architecture))
    for name, parameter in model.named_parameters():
        is_high_precision = quantization_type == QuantizationType.Q4_1 and "v_proj" in name
        tensor_type = QuantizationType.Q8_0 if is_high_precision else quantization_type
        if parameter.dim() > 1:
            rounded = gguf.dequantize(gguf.quantize(parameter.numpy(), tensor_type), tensor_type)
            parameter.copy_(torch.from_numpy(rounded))
    return model


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_file_gives_the_output_of_the_original_model(tmp_path, architecture):
    client = create_client(write_gguf(tmp_path / "model.gguf", architecture), dtype="float32")
    assert_matches_model(client, build_model(architecture))


@pytest.mark.parametrize(
    ("architecture", "type_name"), [("llama", "Q5_0"), ("llama", "BF16"), ("gemma2", "Q4_0")]
)
def test_a_quantized_file_gives_the_output_of_its_rounded_weights(tmp_path, architecture, type_name):
    path = write_gguf(tmp_path / "model.gguf", architecture, QuantizationType[type_name])
    expected_model = build_rounded_model(architecture, QuantizationType[type_name])
    assert_matches_model(create_client(path, dtype="float32"), expected_model)


@pytest.mark.parametrize(
    ("type_name", "quantize"), [("Q8_0", None), ("Q4_0", None), ("Q4_0", "int4"), ("Q4_1", "int4")]
)
def test_quantized_kernels_stay_close_to_the_weights_of_the_file(tmp_path, type_name, quantize):
    path = write_gguf(tmp_path / "model.gguf", "qwen2", QuantizationType[type_name])
    expected_model = build_rounded_model("qwen2", QuantizationType[type_name])
    assert_matches_model(create_client(path, quantize=quantize), expected_model, tolerance=0.25)


@pytest.mark.parametrize(
    ("type_name", "free_bytes_per_weight", "expected_quantize"),
    [("Q4_0", 2, "int8"), ("Q4_0", 0.9, "int4"), ("Q8_0", 2, "int8"), ("F16", 3, None)],
)
def test_the_default_precision_is_the_fastest_that_fits(
    tmp_path, monkeypatch, type_name, free_bytes_per_weight, expected_quantize
):
    free_bytes = build_model().num_parameters() * free_bytes_per_weight
    monkeypatch.setattr(config, "_get_free_bytes", lambda device: free_bytes)
    selections = [None]
    select_kernel = kernels.select_quantized_kernel

    def record_and_select_kernel(name, device):
        selections.append(name)
        return select_kernel(name, device)

    monkeypatch.setattr(kernels, "select_quantized_kernel", record_and_select_kernel)
    path = write_gguf(tmp_path / "model.gguf", quantization_type=QuantizationType[type_name])
    create_client(path).model_registry.get_model()
    assert selections[-1] == expected_quantize


def test_an_8_bit_file_that_does_not_fit_is_not_requantized_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "_get_free_bytes", lambda device: build_model().num_parameters() * 0.9)
    path = write_gguf(tmp_path / "model.gguf", quantization_type=QuantizationType.Q8_0)
    with pytest.raises(EngineError, match=r'Not enough memory.*try quantize="int4"'):
        create_client(path).model_registry.get_model()


def test_merged_projections_are_split(tmp_path):
    weight = torch.randn(6, 32)
    path = write_gguf(
        tmp_path / "model.gguf",
        metadata={"llama.ssm.inner_size": 2},
        tensors={"blk.0.attn_qkv_gate.weight": weight},
    )
    tensors = GgufFile([path]).tensors
    assert read_tensor(tensors["blk.0.attn_qkv.weight"]).equal(weight[:4])
    assert read_tensor(tensors["blk.0.attn_gate.weight"]).equal(weight[4:])


def test_llama_3_rope_factors_become_rope_parameters(tmp_path):
    # Llama 3's scaling with factor=32, low_freq_factor=1, high_freq_factor=4 and an original context of 8192.
    wavelengths = 2 * math.pi * 5e4 ** (torch.arange(8) / 8)
    smoothing = ((8192 / wavelengths - 1) / 3).clamp(0, 1)
    factors = 1 / ((1 - smoothing) / 32 + smoothing)
    path = write_gguf(tmp_path / "model.gguf", tensors={"rope_freqs.weight": factors})
    rope_parameters = create_meta_model(GgufSource(str(path), None), Options()).config.rope_parameters
    assert (rope_parameters["rope_type"], rope_parameters["factor"]) == ("llama3", 32)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"metadata": {"general.architecture": "rwkv7"}}, r"architecture 'rwkv7' is not supported.*llama"),
        ({"metadata": {"general.type": "adapter"}}, "holds an adapter"),
        ({"metadata": {"llama.attention.causal": False}}, "embedding model"),
        ({"metadata": {"llama.block_count": None}}, "has no llama.block_count"),
        ({"metadata": {"llama.attention.head_count_kv": [2, 0]}}, "differs between layers"),
        ({"metadata": {"llama.feed_forward_length": 64}}, r"shape \[128, 64\], but the metadata implies"),
        ({"metadata": {"llama.attention.head_count": 0}}, "metadata is invalid"),
        ({"metadata": {"llama.rope.scaling.type": "other"}}, "RoPE scaling type 'other'"),
        ({"tensors": {"rope_freqs.weight": torch.full((8,), 2.0)}}, "not Llama 3's"),
        ({"tensors": {"blk.0.attn_sinks.weight": torch.ones(4)}}, "unknown tensors.*attn_sinks"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks tensors.*blk.1.ffn_up"),
    ],
)
def test_a_model_that_cannot_be_converted_is_refused(tmp_path, overrides, message):
    client = create_client(write_gguf(tmp_path / "model.gguf", **overrides))
    with pytest.raises(EngineError, match=message):
        client.model_registry.get_model()


@pytest.mark.parametrize("length", [0, 3, 10, 100, 2000, 7000, 20_000, -1])
def test_a_truncated_file_is_reported_as_such(tmp_path, length):
    path = write_gguf(tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(EngineError, match=r"truncated.*Download it again"):
        create_client(path).model_registry.get_model()


def test_a_git_lfs_pointer_is_not_a_gguf_file(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(EngineError, match="not a GGUF file"):
        create_client(path).model_registry.get_model()
