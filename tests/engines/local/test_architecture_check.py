"""The load-time check selects a runner that reproduces the stock forward pass, or refuses the model."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.masking_utils import create_bidirectional_mask
from transformers.models.llama import modeling_llama

from surecall.engines.local.architecture_check import check_architecture
from surecall.engines.local.batched_runner import BatchedRunner
from surecall.engines.local.layers import PackedExperts, is_experts, is_linear
from surecall.engines.local.transformers_runner import TransformersRunner
from surecall.errors import EngineError, InvalidRequest
from tests.engines.local.tiny_engines import (
    ARCHITECTURES,
    create_engine,
    matches_reference,
    run_request,
)


@pytest.fixture
def clear_check_results():
    """A test that patches the model's code invalidates the cached results."""
    check_architecture.cache_clear()
    yield
    check_architecture.cache_clear()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kind_of_layer_is_batched_and_packed(architecture):
    runner = create_engine(architecture)._scheduler._runner
    assert type(runner) is (TransformersRunner if architecture == "stock" else BatchedRunner)
    modules = dict(runner._model.named_modules())
    # Mamba multiplies by the weight of `dt_proj` itself.
    assert {name.rpartition(".")[2] for name in modules if is_linear(modules[name])} <= {"dt_proj"}
    assert all(isinstance(module.forward, PackedExperts) for module in filter(is_experts, modules.values()))


def test_rounding_errors_in_a_deep_model_do_not_fail_the_check():
    hf_config = AutoConfig.for_model(
        "gemma4_text",
        num_hidden_layers=48,
        hidden_size=128,
        head_dim=64,
        vocab_size=64,
        vocab_size_per_layer_input=64,
        intermediate_size=64,
    )
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(hf_config)
    assert check_architecture(meta_model).is_batched


def test_a_model_that_ignores_position_ids_falls_back_to_the_stock_pass(monkeypatch, clear_check_results):
    def drop_position_ids(model, *args, position_ids=None, **kwargs):
        return stock_forward(model, *args, **kwargs)

    stock_forward = modeling_llama.LlamaModel.forward
    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", drop_position_ids)
    engine = create_engine()
    assert type(engine._scheduler._runner) is TransformersRunner
    assert matches_reference("llama", "Hello", run_request(engine, "Hello").text)


def test_a_layer_that_modifies_its_input_between_projections_is_not_fused(monkeypatch, clear_check_results):
    def scale_input_in_place(mlp, x):
        gate = mlp.act_fn(mlp.gate_proj(x))
        return mlp.down_proj(gate * mlp.up_proj(x.mul_(-3)))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", scale_input_in_place)
    engine = create_engine()
    assert type(engine._scheduler._runner) is BatchedRunner
    assert matches_reference("llama", "Hello", run_request(engine, "Hello").text)


def test_a_model_that_mixes_tokens_outside_its_cache_is_refused(monkeypatch, clear_check_results):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, x: x.cumsum(1))
    with pytest.raises(EngineError, match="does not support LlamaForCausalLM"):
        create_engine()


def test_a_model_with_bidirectional_attention_is_refused(monkeypatch, clear_check_results):
    def create_mask(config, inputs_embeds, **kwargs):
        return create_bidirectional_mask(config, inputs_embeds, attention_mask=None)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", create_mask)
    with pytest.raises(EngineError, match="does not support LlamaForCausalLM"):
        create_engine()


def test_quantizing_a_model_without_standard_linear_layers_is_an_error(monkeypatch, clear_check_results):
    def read_weights_directly(mlp, x):
        return (x @ mlp.gate_proj.weight.T) * (x @ mlp.up_proj.weight.T) @ mlp.down_proj.weight.T

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", read_weights_directly)
    with pytest.raises(InvalidRequest, match="quantize='int8' cannot take effect"):
        create_engine(dtype="auto", quantize="int8")
    assert matches_reference("llama", "Hello", run_request(create_engine(), "Hello").text)
