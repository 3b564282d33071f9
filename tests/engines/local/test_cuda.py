"""GPU-only tests. test_exactness.py and test_sampler.py also run on a GPU if one is available."""

import json

import jsonschema
import pytest
import torch

from surecall import OpenAI
from surecall.engines.local import config
from tests.engines.local.tiny_engines import create_engine, matches_reference, run_request
from tests.tiny_models import build_tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "unit": {"enum": ["摄氏", "fahrenheit"]},
        "days": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["city", "unit"],
}


def test_random_weights_produce_only_valid_calls_on_the_default_gpu():
    allocated_bytes_before = torch.cuda.memory_allocated()
    client = OpenAI(model=build_tiny_model("qwen3_instruct_2507", "qwen3"), max_repairs=0)
    for seed in range(25):
        completion = client.chat.completions.create(
            model="gpt-4o",
            messages=[{"role": "user", "content": f"Weather in Oslo for {seed} days?"}],
            tools=[{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=1,
            seed=seed,
            n=1 + seed % 3,
        )
        for choice in completion.choices:
            (call,) = choice.message.tool_calls
            jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
    assert torch.cuda.memory_allocated() > allocated_bytes_before


def test_a_model_too_large_for_one_gpu_is_loaded_with_a_device_map(monkeypatch):
    monkeypatch.setattr(config, "_get_free_bytes", lambda device: 0 if device.index is None else 10**10)
    assert matches_reference("llama", "Hello", run_request(create_engine(device="cuda"), "Hello").text)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_quantized_model_runs_in_a_cuda_graph(quantize):
    engine = create_engine(device="cuda", dtype="auto", quantize=quantize)
    assert len(run_request(engine, "Hello").text) == 24
    assert engine._scheduler._runner._graphs
