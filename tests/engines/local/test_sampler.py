import functools
import threading
from collections import Counter
from dataclasses import replace

import numpy
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from surecall.engines.base import SamplingParams
from surecall.engines.local.sampler import Sampler
from surecall.engines.local.top_logits import fetch_top_logits
from surecall.errors import EngineError
from tests.engines.local.tiny_engines import (
    DEVICES,
    EXTRA_STOP_TOKEN_ID,
    GREEDY,
    TOKENIZER,
    compute_reference_logits,
    create_engine,
    make_request,
    run_request,
)

pytestmark = pytest.mark.parametrize("device", DEVICES)
get_cached_engine = functools.cache(create_engine)


@pytest.fixture
def engine(device):
    return get_cached_engine(device=device)


def compute_chi_squared(counts, probabilities):
    assert counts.keys() <= probabilities.keys()
    expected_counts = {key: counts.total() * probability for key, probability in probabilities.items()}
    return sum((counts[key] - expected) ** 2 / expected for key, expected in expected_counts.items())


def test_sampling_with_drafts_preserves_the_masked_distribution(engine):
    sampling_temperature = 2

    def compute_next_letter_probabilities(text):
        logits = compute_reference_logits("llama", text)[-1, TOKENIZER.encode("abc")]  # [3]
        return zip("abc", (logits / sampling_temperature).softmax(0).tolist(), strict=True)

    expected = {
        first_letter + second_letter: first_probability * second_probability
        for first_letter, first_probability in compute_next_letter_probabilities("Go")
        for second_letter, second_probability in compute_next_letter_probabilities("Go" + first_letter)
    }
    outputs = [
        run_request(
            engine, "Go", "/[abc]{2}/", SamplingParams(sampling_temperature, seed=seed), draft_texts=["ab"]
        )
        for seed in range(500)
    ]
    assert {output.forward_passes for output in outputs} == {1, 2}, "expected accepted and rejected drafts"
    counts = Counter(output.text for output in outputs)
    assert compute_chi_squared(counts, expected) < 26.1  # 8 degrees of freedom, p = 0.001


def test_a_seed_gives_the_same_output_with_and_without_drafts(engine, device):
    params = SamplingParams(0.9, top_p=0.9, seed=0, frequency_penalty=0.5)
    baseline = run_request(get_cached_engine(device=device, speculate=False), "Go", sampling_params=params)
    drafted = run_request(engine, "Go", sampling_params=params, draft_texts=[baseline.text[:12] + "zz"])
    assert drafted.text == baseline.text
    assert drafted.forward_passes < baseline.forward_passes
    assert run_request(engine, "Go", sampling_params=replace(params, seed=1)).text != baseline.text
    unseeded_texts = {run_request(engine, "Go", sampling_params=SamplingParams()).text for _ in range(2)}
    assert len(unseeded_texts) == 2


@pytest.mark.parametrize(
    ("params", "processors"),
    [
        ({"top_k": 4}, [TopKLogitsWarper(4)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        ({"top_k": 5, "top_p": 0.8}, [TopKLogitsWarper(5), TopPLogitsWarper(0.8)]),
        ({"repetition_penalty": 2.0}, [RepetitionPenaltyLogitsProcessor(2.0)]),
    ],
)
def test_each_sampling_parameter_matches_the_transformers_processor(params, processors, device):
    logits = torch.linspace(2, -1, 8)  # [vocab_size]
    prompt_token_ids = [0, 7]
    scores = logits[None].clone()  # [1, vocab_size]
    for processor in processors:
        scores = processor(torch.tensor([prompt_token_ids]), scores)
    probabilities = scores[0].softmax(0).tolist()
    expected = {token_id: probability for token_id, probability in enumerate(probabilities) if probability}
    sampler = Sampler(SamplingParams(seed=0, **params), prompt_token_ids, vocab_size=8)
    counts = Counter(sampler.sample_token(logits.to(device), None, position) for position in range(1000))
    assert compute_chi_squared(counts, expected) < 24.3  # at most 7 degrees of freedom, p = 0.001


def test_penalties_and_logit_bias_apply_to_greedy_decoding(engine):
    for penalty_name in ("frequency_penalty", "presence_penalty"):
        output = run_request(engine, "Go", sampling_params=replace(GREEDY, **{penalty_name: 99}))
        assert len(set(output.text)) == 24
    (token_id,) = TOKENIZER.encode("q")
    biased_params = replace(GREEDY, logit_bias=((token_id, 99.0),))
    assert run_request(engine, "Go", sampling_params=biased_params).text == "q" * 24


def test_padding_ids_are_never_sampled_even_without_a_grammar(engine):
    output = run_request(engine, "Go", None, SamplingParams(temperature=50, seed=2), max_tokens=100)
    assert len(output.token_ids) > 20
    assert max(output.token_ids) < TOKENIZER.vocab_size


def test_any_stop_token_ends_the_output_but_only_where_the_grammar_accepts(engine):
    biased_params = replace(GREEDY, logit_bias=((EXTRA_STOP_TOKEN_ID, 99.0),))
    output = run_request(engine, "Go", "/[a-z]{3,9}/", biased_params)
    assert len(output.token_ids) == 4
    assert output.token_ids[-1] == EXTRA_STOP_TOKEN_ID
    assert output.finish_reason == "stop"


def test_a_choice_between_stop_tokens_needs_no_forward_pass(engine):
    assert run_request(engine, "Go", f'"done" <[{EXTRA_STOP_TOKEN_ID}]>?').forward_passes == 0


@pytest.mark.parametrize("max_tokens", [1, 5, 8])
def test_max_tokens_truncates_forced_and_drafted_tokens(max_tokens, engine):
    start_rule = '"abc" /[a-z]{9}/'
    for params in (GREEDY, replace(GREEDY, logprobs=0)):
        complete = run_request(engine, "Go", start_rule, params)
        truncated = run_request(engine, "Go", start_rule, params, max_tokens, draft_texts=[complete.text])
        assert truncated.token_ids == complete.token_ids[:max_tokens]
        assert truncated.finish_reason == "length"


@pytest.mark.parametrize("params", [GREEDY, SamplingParams(temperature=50, seed=0)])
def test_token_logprobs_equal_the_reference_inside_and_outside_the_top_logits(params, engine):
    request = replace(make_request("Go", sampling_params=params), return_token_logprobs=True)
    outputs = list(engine.generate(request, threading.Event()))
    token_ids = [token_id for output in outputs for token_id in output.token_ids][:-1]  # EOS is forced
    actual = [logprob for output in outputs for logprob in output.token_logprobs][:-1]
    logits = compute_reference_logits("llama", "Go" + TOKENIZER.decode(token_ids))[1:-1]
    expected = logits.log_softmax(1)[range(len(token_ids)), token_ids]
    assert actual == pytest.approx(expected.tolist(), abs=1e-3)


def test_non_finite_logits_raise(device):
    sampler = Sampler(GREEDY, prompt_token_ids=[], vocab_size=2)
    with pytest.raises(EngineError, match="not finite"):
        sampler.sample_token(torch.tensor([0, torch.nan], device=device), mask=None, position=0)


@pytest.mark.parametrize(
    ("params", "min_host_count"),
    [
        (GREEDY, 100),
        (SamplingParams(0.7, top_p=0.8, top_k=20, seed=1), 100),
        (SamplingParams(0.6, top_p=0.9, seed=2), 25),
        (SamplingParams(1, min_p=0.05, seed=3), 50),
        (SamplingParams(1.5, top_k=5, seed=4), 50),
        (SamplingParams(1, seed=5), 0),
        (SamplingParams(0, logit_bias=((7, 100.0),)), 0),
    ],
)
def test_top_logits_give_the_same_token_and_can_avoid_the_device(params, min_host_count, device):
    generator = torch.Generator().manual_seed(0)
    # bfloat16 produces ties, and the last 48 logits are padding.
    logits = (4 * torch.randn(150, 2048, generator=generator)).bfloat16().to(device)
    sampler = Sampler(params, [], vocab_size=2000)
    host_count = 0
    for position, top_logits in enumerate(fetch_top_logits(logits)):
        is_allowed = torch.rand(2000, generator=generator) < (0.01, 0.3, 0.9)[position % 3]
        mask = bytearray(numpy.packbits(is_allowed.numpy(), bitorder="little"))
        expected = sampler.sample_token(logits[position], mask, position)
        assert sampler.sample_token(logits[position], mask, position, top_logits) == expected
        host_count += sampler._sample_from_top_logits(top_logits, mask, position) is not None
    assert host_count >= min_host_count
