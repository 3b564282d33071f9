"""Adapters in a directory, and models that are already in memory, with or without an adapter."""

import copy
import json

import openai
import peft
import pytest
import torch

from surecall import OpenAI
from surecall.errors import EngineError, InvalidRequest, NotFound
from tests.engines.local.tiny_engines import TOKENIZER
from tests.engines.sources.tiny_adapters import save_base_model, train_adapter, train_model
from tests.engines.sources.tiny_gguf import (
    PROMPT,
    assert_matches_model,
    build_model,
    create_client,
    run_engine,
)

ADAPTER_CONFIGS = {
    "lora": {"target_modules": "all-linear"},
    "dora": {"target_modules": ["q_proj", "down_proj"], "use_dora": True, "rank_pattern": {"q_proj": 2}},
    "tied embedding": {"target_modules": ["embed_tokens", "v_proj"], "use_rslora": True},
    "saved modules": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]},
}


def edit_adapter_config(directory, **values):
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("config_name", ADAPTER_CONFIGS)
def test_an_adapter_gives_the_greedy_output_of_its_peft_model(tmp_path, config_name):
    model = train_adapter(**ADAPTER_CONFIGS[config_name])
    model.save_pretrained(tmp_path)
    client = create_client(tmp_path, dtype="float32")
    assert_matches_model(client, model)
    input_ids = torch.tensor([TOKENIZER.encode(PROMPT)])
    token_ids, _ = run_engine(client)

    def generate_token_ids():
        padding_ids = range(TOKENIZER.vocab_size, model.config.vocab_size)
        output = model.generate(input_ids=input_ids, max_new_tokens=12, suppress_tokens=list(padding_ids))
        return output[0, input_ids.shape[1] :].tolist()

    assert token_ids == generate_token_ids()
    with model.disable_adapter():
        assert token_ids != generate_token_ids()


def test_an_adapter_brings_its_own_tokens_and_chat_template(tmp_path):
    tokenizer = copy.deepcopy(TOKENIZER.hf_tokenizer)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|plan|>"]})
    tokenizer.chat_template += "<|plan|>"
    model = train_adapter(vocab_size=len(tokenizer), target_modules=["v_proj"])
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    client = create_client(tmp_path, dtype="float32")
    loaded_tokenizer = client.model_registry.get_model().tokenizer
    assert "<|plan|>" in loaded_tokenizer.special_tokens
    assert loaded_tokenizer.hf_tokenizer.chat_template == tokenizer.chat_template
    assert_matches_model(client, model, vocab_size=len(tokenizer))


def test_a_new_client_reloads_an_adapter_that_was_overwritten(tmp_path):
    model = train_adapter()
    model.save_pretrained(tmp_path)
    run_engine(create_client(tmp_path, dtype="float32"))
    train_model(model).save_pretrained(tmp_path)
    assert_matches_model(create_client(tmp_path, dtype="float32"), model)


def test_a_merged_model_beside_its_adapter_is_not_merged_twice(tmp_path):
    model = train_adapter()
    model.save_pretrained(tmp_path)
    merged_model = model.merge_and_unload()
    merged_model.save_pretrained(tmp_path)
    client = create_client(tmp_path, dtype="float32", tokenizer=save_base_model())
    assert_matches_model(client, merged_model)


def test_a_missing_base_model_is_named(tmp_path):
    train_adapter().save_pretrained(tmp_path)
    edit_adapter_config(tmp_path, base_model_name_or_path=str(tmp_path / "deleted"))
    with pytest.raises(
        openai.NotFoundError, match=r"needs the base model .*deleted.*base_model_name_or_path"
    ):
        create_client(tmp_path).responses.create(model="gpt-4o", input="a")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"r": 3}, "does not fit its base model.*size mismatch"),
        ({"target_modules": ["q_proj"]}, "does not fit its base model.*only one of them"),
        ({"task_type": "SEQ_CLS"}, "cannot be merged"),
        ({"peft_type": "UNKNOWN"}, "not a valid peft config"),
    ],
)
def test_an_unusable_adapter_is_refused(tmp_path, values, message):
    train_adapter().save_pretrained(tmp_path)
    edit_adapter_config(tmp_path, **values)
    with pytest.raises(EngineError, match=message):
        create_client(tmp_path).model_registry.get_model()


def test_missing_or_truncated_adapter_weights_are_reported(tmp_path):
    train_adapter().save_pretrained(tmp_path)
    weights_path = tmp_path / "adapter_model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-10])
    with pytest.raises(EngineError, match="Cannot load the weights"):
        create_client(tmp_path).model_registry.get_model()
    weights_path.unlink()
    with pytest.raises(NotFound, match=r"has no adapter_model\.safetensors"):
        create_client(tmp_path).model_registry.get_model()


def describe_state(model, tokenizer):
    return {
        "tensors": {name: (t.data_ptr(), t.dtype, t.tolist()) for name, t in model.state_dict().items()},
        "trainable": [parameter.requires_grad for parameter in model.parameters()],
        "modules": [(type(m), m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()],
        "config": (model.config.to_dict(), model.config._attn_implementation),
        "tokenizer": (tokenizer.backend_tokenizer.to_str(), tokenizer.padding_side, tokenizer.pad_token),
        "torch": (torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.get_num_threads()),
    }


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_loaded_model_is_copied_and_can_be_trained_further(has_adapter):
    model = train_adapter() if has_adapter else copy.deepcopy(build_model("granite")).requires_grad_()
    tokenizer = copy.deepcopy(TOKENIZER.hf_tokenizer)
    tokenizer.padding_side = "right"
    tokenizer.backend_tokenizer.enable_truncation(4)
    snapshot = copy.deepcopy(model).eval()
    original_state = describe_state(model.train(), tokenizer)

    client = create_client(model, tokenizer=tokenizer, dtype="float32", speculate=True)
    reply = client.chat.completions.create(
        model="org/any", messages=[{"role": "user", "content": "a"}], max_tokens=2
    )
    assert describe_state(model, tokenizer) == original_state

    train_model(model)
    assert_matches_model(client, snapshot)
    new_client = create_client(model, tokenizer=tokenizer, dtype="float32")
    assert_matches_model(new_client, model)
    assert new_client.model_registry.get_model().name != reply.model


def test_a_disabled_or_merged_adapter_is_not_applied_again():
    model = train_adapter()
    with model.disable_adapter():
        assert_matches_model(create_client(model, dtype="float32"), model)
    model.merge_adapter()
    assert_matches_model(create_client(model, dtype="float32"), model)


@pytest.mark.parametrize(
    ("get_options", "message"),
    [
        (lambda: {"model": 7}, "model must be a name, a path or a transformers model, not .*int"),
        (lambda: {"model": build_model()}, "tokenizer=tokenizer"),
        (lambda: {"model": build_model().model}, "not a causal language model"),
        (lambda: {"model": build_model(), "engine": "vllm"}, 'needs engine="local"'),
        (lambda: {"model": copy.deepcopy(build_model()).to("meta")}, "meta device"),
        (lambda: {"tokenizer": build_model()}, "tokenizer must be"),
        (
            lambda: {
                "model": peft.get_peft_model(
                    copy.deepcopy(build_model()),
                    peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
                )
            },
            "prompt-learning",
        ),
    ],
)
def test_an_unusable_object_is_refused(get_options, message):
    with pytest.raises(InvalidRequest, match=message):
        OpenAI(**get_options())
