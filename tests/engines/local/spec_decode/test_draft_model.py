import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from surecall.engines.base import SamplingParams
from surecall.engines.local.spec_decode.cost_model import DraftBudget, ForwardCostModel
from surecall.engines.local.spec_decode.draft_model import _select_parents
from surecall.engines.options import Options
from surecall.errors import InvalidRequest
from tests.engines.local.tiny_engines import GREEDY, create_engine, run_request, save_model

PROMPT = "A prompt that is longer than any draft"


def create_drafting_engine(architecture, draft_architecture):
    engine = create_engine(architecture, draft_model=save_model(draft_architecture))
    engine._draft_model.cost_model._latencies = [0.01, 0.01]  # a pass of the target model costs 1.0
    return engine


@pytest.mark.parametrize(
    "params", [GREEDY, SamplingParams(seed=3), SamplingParams(temperature=0, logprobs=1)], ids=str
)
@pytest.mark.parametrize("architecture", ["llama", "convolution"])
def test_a_perfect_draft_model_saves_passes_and_keeps_the_output(architecture, params):
    expected = run_request(create_engine(architecture, speculate=False), PROMPT, None, params, 24)
    output = run_request(create_drafting_engine(architecture, architecture), PROMPT, None, params, 24)
    assert output.token_ids == expected.token_ids
    assert output.forward_passes <= expected.forward_passes / 2


def test_an_unrelated_draft_model_keeps_concurrent_constrained_outputs():
    prompts = [PROMPT + suffix for suffix in ("", "!", " or two")]
    plain_engine, engine = create_engine(speculate=False), create_drafting_engine("llama", "qwen3")
    with ThreadPoolExecutor() as pool:
        texts = list(pool.map(lambda prompt: run_request(engine, prompt).text, prompts))
    assert texts == [run_request(plain_engine, prompt).text for prompt in prompts]


def test_a_leaf_is_expanded_only_if_its_children_save_more_than_the_pass_costs():
    budget = DraftBudget(ForwardCostModel((1, 2), (1.0, 1.1), True), 1, seconds_saved_per_token=1.0)
    leaves = {(5,): 0.8, (6,): 0.12}
    assert _select_parents(leaves, leaves, budget, pass_seconds=0.2) == [(5,)]
    assert _select_parents(leaves, leaves, budget, pass_seconds=0.6) == []


def test_a_draft_model_with_another_vocabulary_is_rejected(tmp_path):
    tokenizer_path = shutil.copytree(save_model("llama"), tmp_path / "draft") / "tokenizer.json"
    document = json.loads(tokenizer_path.read_bytes())
    vocabulary = document["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    tokenizer_path.write_text(json.dumps(document))
    with pytest.raises(InvalidRequest, match=r"has another vocabulary.*b'b'.*b'a'") as error:
        create_engine(draft_model=tmp_path / "draft")
    assert error.value.param == "draft_model"


def test_a_draft_model_requires_speculation():
    with pytest.raises(InvalidRequest, match="speculate must be True if draft_model is set"):
        Options(draft_model="org/name", speculate=False)
