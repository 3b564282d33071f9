"""Loading a model: option validation, the memory check, weight files and quantization."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from surecall.engines.local import kernels
from surecall.engines.local.engine import LocalEngine
from surecall.engines.options import Options
from surecall.errors import EngineError, InvalidRequest, NotFound
from tests.engines.local.tiny_engines import (
    build_reference_model,
    create_engine,
    matches_reference,
    run_request,
    save_model,
)


@pytest.fixture
def copy_model(tmp_path):
    return lambda architecture="llama": shutil.copytree(save_model(architecture), tmp_path / architecture)


def load_engine(directory, **options):
    return LocalEngine(str(directory), Options(device="cpu", **options))


def test_a_model_too_large_for_memory_is_rejected_before_its_weights_are_read(copy_model):
    directory = copy_model()
    (directory / "model.safetensors").unlink()
    config = json.loads((directory / "config.json").read_text()) | {"intermediate_size": 10**10}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineError, match=r"Not enough memory .* needs about 8\d{3}\.\d GB .* smaller model"):
        load_engine(directory)
    with pytest.raises(NotFound):
        load_engine(directory, engine_options={"check_memory": False})


@pytest.mark.parametrize("architecture", ["llama", "sliding"])
def test_a_missing_tensor_or_a_truncated_file_raises(architecture, copy_model):
    directory = copy_model(architecture)
    weights_path = directory / "model.safetensors"
    tensors = {
        name: tensor.clone() for name, tensor in load_file(weights_path).items() if "1.mlp.up" not in name
    }
    save_file(tensors, weights_path)
    with pytest.raises(EngineError, match=r"is missing .*layers\.1\.mlp\.up_proj"):
        load_engine(directory)
    weights_path.write_bytes(weights_path.read_bytes()[:9000])
    with pytest.raises(EngineError, match="Cannot load the weights"):
        load_engine(directory)


def test_a_pytorch_bin_checkpoint_loads(copy_model):
    directory = copy_model()
    (directory / "model.safetensors").unlink()
    torch.save(build_reference_model("llama").state_dict(), directory / "pytorch_model.bin")
    engine = load_engine(directory, dtype="float32")
    assert matches_reference("llama", "Hello", run_request(engine, "Hello").text)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"engine_options": {"cache": 1}}, "cache=1.* accepts cache_gb, max_batch"),
        ({"engine_options": {"max_batch": 0}}, "max_batch=0"),
        ({"engine_options": {"cache_gb": "lots"}}, "cache_gb='lots'"),
        ({"engine_options": {"compile": True}}, "compile=True, which requires a single CUDA GPU"),
        ({"device": "gpu"}, "device='gpu' is not available. Available devices: cpu"),
        ({"device": "cuda:99"}, "device='cuda:99' is not available"),
    ],
)
def test_the_error_names_the_invalid_option(options, expected_message):
    with pytest.raises(InvalidRequest, match=expected_message):
        create_engine(**options)


@pytest.mark.skipif(
    not kernels.is_kernel_supported(kernels.build_int8_linear), reason="this CPU does not support the kernel"
)
@pytest.mark.parametrize("architecture", ["qwen3", "linear", "experts", "stock"])
def test_int8_mostly_agrees_with_float32_on_both_runners(architecture):
    float32_engine = create_engine(architecture)
    int8_engine = create_engine(architecture, dtype="auto", quantize="int8")
    prompts = [f"Question {number}" for number in range(20)]
    matching_prompts = [
        prompt
        for prompt in prompts
        if run_request(float32_engine, prompt, "/[a-z]/").text
        == run_request(int8_engine, prompt, "/[a-z]/").text
    ]
    assert len(matching_prompts) >= 15
