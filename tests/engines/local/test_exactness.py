"""Drafts, prefix caching, batching and layer conversion do not change the reference model's output."""

import string
from dataclasses import replace

import pytest
import torch

from tests.engines.local.tiny_engines import (
    ARCHITECTURES,
    DEVICES,
    GREEDY,
    LONG_ROPE_THRESHOLD,
    TOKENIZER,
    build_reference_model,
    compute_reference_logits,
    create_engine,
    matches_reference,
    run_concurrently,
    run_request,
)

pytestmark = pytest.mark.parametrize("device", DEVICES)
SYSTEM_PROMPT = "A system prompt that many requests share. "


def corrupt_character(text, index):
    replacement = "b" if text[index] == "a" else "a"
    return text[:index] + replacement + text[index + 1 :]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_drafts_and_cached_prefixes_do_not_change_greedy_output(architecture, device):
    baseline_engine = create_engine(architecture, device=device, speculate=False, prefix_cache=False)
    engine = create_engine(architecture, device=device)
    prompt = SYSTEM_PROMPT + "One."
    baseline = run_request(baseline_engine, prompt)
    assert matches_reference(architecture, prompt, baseline.text)
    assert baseline.forward_passes == 24
    assert run_request(baseline_engine, prompt).cached_tokens == 0

    fully_drafted = run_request(engine, prompt, draft_texts=[baseline.text])
    assert fully_drafted.text == baseline.text
    assert fully_drafted.forward_passes <= 2
    # The accepted branch is the last in the tree, so its keys and values must be compacted.
    corrupted_texts = [corrupt_character(baseline.text, index) for index in (3, 3, 9, 17)]
    partly_drafted = run_request(engine, prompt, draft_texts=corrupted_texts)
    assert partly_drafted.text == baseline.text
    assert partly_drafted.forward_passes < 16

    for next_prompt, min_cached_tokens in [
        (SYSTEM_PROMPT + "Two.", 0),  # a recurrent model has no saved state at this position yet
        ("Nothing shared.", 0),
        (SYSTEM_PROMPT + "Three.", len(SYSTEM_PROMPT)),
        (prompt + baseline.text + " And then?", len(SYSTEM_PROMPT)),
    ]:
        output = run_request(engine, next_prompt)
        assert matches_reference(architecture, next_prompt, output.text)
        assert output.cached_tokens >= min_cached_tokens


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampled_forced_and_drafted_tokens_have_the_reference_logprobs(architecture, device):
    engine = create_engine(architecture, device=device)
    start_rule = '"say " /[a-z]{4}/ " or " /[a-z]{4}/ "!"'
    baseline = run_request(engine, SYSTEM_PROMPT, start_rule)
    draft_texts = [corrupt_character(baseline.text, 13)]
    output = run_request(
        engine, SYSTEM_PROMPT, start_rule, replace(GREEDY, logprobs=2), draft_texts=draft_texts
    )
    assert output.token_ids == baseline.token_ids
    logits = compute_reference_logits(architecture, SYSTEM_PROMPT + output.text)
    expected_logprobs = logits[len(SYSTEM_PROMPT) - 1 :].log_softmax(1)  # [num_outputs, vocab_size]
    for token_id, actual, expected in zip(output.token_ids, output.logprobs, expected_logprobs, strict=True):
        assert actual.logprob == pytest.approx(expected[token_id].item(), abs=2e-3)
        assert [top_id for top_id, _ in actual.top_logprobs] == expected.topk(2).indices.tolist()


@pytest.mark.parametrize("architecture", ["qwen3", "sliding", "linear", "stock"])
def test_batching_does_not_change_greedy_output(architecture, device):
    engine = create_engine(architecture, device=device, engine_options={"max_batch": 3})
    prompts = [f"{SYSTEM_PROMPT * (1 + index % 4)}Request {index}." for index in range(6)]
    for prompt, output in zip(prompts, run_concurrently(engine, prompts, ["/[a-z]{24}/"] * 6), strict=True):
        assert matches_reference(architecture, prompt, output.text)


def test_long_rope_switches_frequencies_at_the_threshold_as_generate_does(device):
    engine = create_engine("long-rope", device=device)
    text = SYSTEM_PROMPT * 30
    # Below the threshold, crossing it while decoding, and beyond it with several prefill chunks.
    prompts = [text[:300], text[: LONG_ROPE_THRESHOLD - 5], text, text[:300] + "?"]
    outputs = run_concurrently(engine, prompts, ["/[a-z]{12}/"] * 4)
    outputs += [run_request(engine, prompt, "/[a-z]{12}/") for prompt in prompts]
    letter_ids = TOKENIZER.encode(string.ascii_lowercase)
    expected_texts = []
    for prompt in prompts:
        token_ids = build_reference_model("long-rope").generate(
            torch.tensor([TOKENIZER.encode(prompt)]),
            max_new_tokens=12,
            do_sample=False,
            use_cache=False,  # with a cache, older releases lose the context at the threshold
            prefix_allowed_tokens_fn=lambda batch_index, token_ids: letter_ids,
        )
        expected_texts.append(TOKENIZER.decode(token_ids[0, -12:].tolist()))
    assert [output.text for output in outputs] == expected_texts * 2
    assert outputs[6].cached_tokens > LONG_ROPE_THRESHOLD  # the second run of the longest prompt


@pytest.mark.parametrize("architecture", ["qwen3", "half-sliding"])
def test_growing_the_kv_cache_does_not_change_greedy_output(architecture, device):
    engine = create_engine(architecture, device=device)
    long_prompt = SYSTEM_PROMPT * (97 if device == "cuda" else 27)
    assert matches_reference(architecture, SYSTEM_PROMPT, run_request(engine, SYSTEM_PROMPT).text)
    assert matches_reference(architecture, long_prompt, run_request(engine, long_prompt, "/[a-z]{200}/").text)


@pytest.mark.parametrize("architecture", ["qwen3", "half-sliding", "linear", "experts"])
def test_16_bit_logprobs_are_close_to_float32(architecture, device):
    engine = create_engine(architecture, device=device, dtype="auto")
    output = run_request(engine, "Hi", f'"{SYSTEM_PROMPT}"', replace(GREEDY, logprobs=0))
    logits = compute_reference_logits(architecture, "Hi" + SYSTEM_PROMPT)
    expected_logprobs = logits[1:].log_softmax(1)  # [num_outputs, vocab_size]
    errors = [
        abs(actual.logprob - expected[token_id])
        for token_id, actual, expected in zip(
            output.token_ids, output.logprobs, expected_logprobs, strict=True
        )
    ]
    assert sum(errors) / len(errors) < 0.1


def test_forced_tokens_and_a_forced_eos_need_no_forward_pass(device):
    engine = create_engine(device=device, speculate=False)
    output = run_request(engine, SYSTEM_PROMPT, '"a long opening " /[a-z]/ " and a long close"')
    assert output.forward_passes == 1
    assert output.finish_reason == "stop"
    assert output.token_ids[-1] == TOKENIZER.eos_token_id
    assert run_request(engine, SYSTEM_PROMPT, '"all of it is forced"').forward_passes == 0
