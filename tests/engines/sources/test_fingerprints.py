"""A batch or an evaluation never resumes with other weights than it started with."""

import json
import shutil

import pytest

from surecall import run_batch
from surecall.errors import InvalidRequest
from surecall.evals.fingerprint import resolve_setup
from tests.engines.local.tiny_engines import TOKENIZER
from tests.engines.sources.tiny_adapters import save_base_model, train_adapter, train_model
from tests.engines.sources.tiny_gguf import create_client, write_gguf


def assert_change_is_detected(tmp_path, model, change_weights, **options):
    options |= {"device": "cpu", "speculate": False}
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    input_path, output_path = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    input_path.write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))

    def compute_eval_fingerprint():
        setup = resolve_setup(create_client(model, **options), None, {})
        assert setup.verifiable
        return json.dumps([setup.fingerprint, setup.settings])

    assert run_batch(input_path, output_path, model=model, **options).done == 1
    assert run_batch(input_path, output_path, model=model, **options).resumed == 1
    original_fingerprint = compute_eval_fingerprint()
    assert compute_eval_fingerprint() == original_fingerprint
    change_weights()
    assert compute_eval_fingerprint() != original_fingerprint
    with pytest.raises(InvalidRequest, match="model"):
        run_batch(input_path, output_path, model=model, **options)


def test_a_replaced_gguf_file_is_another_model(tmp_path):
    path = write_gguf(tmp_path / "model.gguf")
    assert_change_is_detected(tmp_path, path, lambda: write_gguf(tmp_path / "new", "granite").replace(path))


@pytest.mark.parametrize("changed_part", ["adapter", "base"])
def test_a_retrained_adapter_or_base_is_another_model(tmp_path, changed_part):
    base_directory = shutil.copytree(save_base_model(), tmp_path / "base")
    model = train_adapter(base_directory)
    model.save_pretrained(tmp_path / "adapter")

    def change_weights():
        changed_model = train_model(model) if changed_part == "adapter" else model.merge_and_unload()
        changed_model.save_pretrained(tmp_path / "new")
        for path in (tmp_path / "new").glob("*.safetensors"):
            path.replace(tmp_path / changed_part / path.name)

    assert_change_is_detected(tmp_path, tmp_path / "adapter", change_weights)


def test_a_loaded_model_is_another_model_after_training(tmp_path):
    model = train_adapter()
    assert_change_is_detected(tmp_path, model, lambda: train_model(model), tokenizer=TOKENIZER.hf_tokenizer)
