"""Contract tests for every engine: the `Engine` protocol, and valid tool calls through the public client.

The vLLM cases run only if vLLM is installed (`make test-vllm`).
"""

import json
import math
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest import mock

import jsonschema
import openai
import psutil
import pytest

from surecall import OpenAI, run_batch
from surecall.engines.base import CacheScope, DraftHints, EngineRequest, SamplingParams
from surecall.errors import EngineDown, GrammarError
from surecall.testing import ScriptedEngine, call
from tests.engines.vllm.real_server import (
    IN_PROCESS_OPTIONS,
    VLLM_ENVIRONMENT,
    VllmServer,
    kill_processes,
    requires_vllm,
)
from tests.tiny_models import SMOLLM2_MODEL_ID, build_tiny_model

GREEDY = SamplingParams(temperature=0)
LONG_OUTPUT_RULE = "/[a-z ]{1,100000}/ /[0-9]{3000}/"
DIGITS_RULE = "/[0-9]{24}/"


class EngineHarness:
    """An engine under test, with a client that uses it and that client's options."""

    def __init__(self, kind, options, server=None):
        self.kind = kind
        self.options = options
        self.server = server
        self.client = OpenAI(**options, max_retries=0)
        self.engine = self.client.model_registry.get_model().engine
        self.tokenizer = self.engine.model_config.tokenizer

    def make_request(self, rule=None, sampling_params=GREEDY, max_tokens=1500, prompt="Say something."):
        grammar = f"%llguidance {{}}\nstart: {rule}" if rule else None
        return EngineRequest(tuple(self.tokenizer.encode(prompt)), grammar, sampling_params, max_tokens)

    def generate_outputs(self, request):
        return list(self.engine.generate(request, threading.Event()))

    def generate_text(self, request):
        *content_token_ids, stop_token_id = collect_token_ids(self.generate_outputs(request))
        assert stop_token_id in self.tokenizer.stop_token_ids
        return b"".join(map(self.tokenizer.get_token_bytes, content_token_ids)).decode()

    def start_long_request(self, cancel_event):
        """Return the output generator of a long request, after its first token."""
        outputs = self.engine.generate(self.make_request(LONG_OUTPUT_RULE), cancel_event)
        next(output for output in outputs if output.token_ids)
        return outputs


def collect_token_ids(outputs):
    return [token_id for output in outputs for token_id in output.token_ids]


def get_scripted_reply(prompt):
    """Return a reply that satisfies the test's grammar, which `ScriptedEngine` does not enforce."""
    if match := re.search(r"Paint wall (\d+)", prompt):
        return call(f"paint_{match[1]}", {"wall": f"wall {match[1]}", "colour": "größer", "coats": 2})
    if "Rate it" in prompt:
        return '{"stars": 4}'
    if prompt.startswith("Repeat: "):
        return prompt.removeprefix("Repeat: ")
    return "word " * 400


@pytest.fixture(
    scope="module",
    params=[
        "scripted",
        "local",
        pytest.param("vllm", marks=requires_vllm),
        pytest.param("remote", marks=requires_vllm),
    ],
)
def harness(request):
    kind = request.param
    if kind == "scripted":
        yield EngineHarness(kind, {"engine": ScriptedEngine(get_scripted_reply)})
    elif kind == "local":
        yield EngineHarness(kind, {"model": build_tiny_model()})
    elif kind == "vllm":
        with mock.patch.dict(os.environ, VLLM_ENVIRONMENT):
            harness = EngineHarness(kind, {"model": SMOLLM2_MODEL_ID, **IN_PROCESS_OPTIONS})
            with closing(harness.engine):
                yield harness
    else:
        with VllmServer() as server:
            yield EngineHarness(kind, {"engine": server.url}, server)


@pytest.fixture
def model_harness(harness):
    """`harness`, for the engines that run a model."""
    if harness.kind == "scripted":
        pytest.skip("the scripted engine has no model")
    return harness


@pytest.fixture
def vllm_harness(harness):
    if harness.kind not in ("vllm", "remote"):
        pytest.skip("requires a vLLM engine")
    return harness


def test_output_ends_with_a_stop_token_and_one_finish_reason(harness):
    request = harness.make_request('"größer 鱻🦩"', prompt="Repeat: größer 鱻🦩")
    assert harness.generate_text(request) == "größer 鱻🦩"
    finish_reasons = [output.finish_reason for output in harness.generate_outputs(request)]
    assert finish_reasons[-1] == "stop"
    assert not any(finish_reasons[:-1])


@pytest.mark.parametrize("max_tokens", [1, 7])
def test_max_tokens_is_exact(harness, max_tokens):
    outputs = harness.generate_outputs(harness.make_request(LONG_OUTPUT_RULE, max_tokens=max_tokens))
    assert (len(collect_token_ids(outputs)), outputs[-1].finish_reason) == (max_tokens, "length")


def test_request_can_fill_the_context(model_harness):
    prompt_token_ids = (100,) * (model_harness.engine.model_config.context_length - 3)
    request = model_harness.make_request(DIGITS_RULE, max_tokens=3)
    outputs = model_harness.generate_outputs(replace(request, prompt_token_ids=prompt_token_ids))
    assert (len(collect_token_ids(outputs)), outputs[-1].finish_reason) == (3, "length")


def test_concurrent_requests_get_their_own_outputs(harness):
    expected = [f"reply {index} of sixteen" for index in range(16)]
    requests = [harness.make_request(f'"{text}"', prompt=f"Repeat: {text}") for text in expected]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(harness.generate_text, requests)) == expected


def test_cancelled_request_has_no_finish_reason(harness):
    cancel_event = threading.Event()
    outputs = harness.start_long_request(cancel_event)
    cancel_event.set()
    assert not any(output.finish_reason for output in outputs)


def test_engine_serves_requests_after_generators_are_closed(harness):
    for _ in range(3):
        harness.start_long_request(threading.Event()).close()
    assert harness.generate_text(harness.make_request('"next"', prompt="Repeat: next")) == "next"


def test_closing_the_generator_aborts_the_request_in_vllm(vllm_harness):
    if vllm_harness.server:
        count_running_requests = vllm_harness.server.count_running_requests
    else:
        count_running_requests = vllm_harness.engine._async_llm.get_num_unfinished_requests
    outputs = vllm_harness.start_long_request(threading.Event())
    assert count_running_requests() == 1
    outputs.close()
    deadline = time.monotonic() + 5  # the request would take minutes to finish
    while count_running_requests() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert count_running_requests() == 0


def test_grammar_is_enforced_at_high_temperature(model_harness):
    for seed in range(3):
        request = model_harness.make_request('"<" /[a-c]{2,9}/ ">"', SamplingParams(temperature=2, seed=seed))
        assert re.fullmatch("<[a-c]{2,9}>", model_harness.generate_text(request))


@pytest.mark.parametrize("rule", ["undefined", "<[999999]>"])
def test_invalid_grammar_raises_grammar_error(model_harness, rule):
    with pytest.raises(GrammarError):
        model_harness.generate_outputs(model_harness.make_request(rule))
    assert model_harness.generate_text(model_harness.make_request('"fine"')) == "fine"


def test_seed_determines_the_sample(model_harness):
    def sample_text(seed):
        request = model_harness.make_request(DIGITS_RULE, SamplingParams(temperature=2, seed=seed))
        return model_harness.generate_text(request)

    first, other_seed, same_seed = map(sample_text, (0, 1, 0))
    assert first == same_seed != other_seed


@pytest.mark.parametrize("truncation", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}])
def test_truncation_to_one_token_equals_greedy_decoding(model_harness, truncation):
    truncated_request = model_harness.make_request(DIGITS_RULE, SamplingParams(**truncation))
    greedy_request = model_harness.make_request(DIGITS_RULE)
    assert model_harness.generate_text(truncated_request) == model_harness.generate_text(greedy_request)


def test_logit_bias_applies(model_harness):
    (seven_token_id,) = model_harness.tokenizer.encode("7")
    request = model_harness.make_request(DIGITS_RULE, replace(GREEDY, logit_bias=((seven_token_id, 100.0),)))
    assert model_harness.generate_text(request) == "7" * 24


def test_draft_hints_do_not_change_the_output(model_harness):
    request = model_harness.make_request(DIGITS_RULE)
    hinted_request = replace(request, draft_hints=DraftHints("1234", ("31415926535",)))
    assert model_harness.generate_text(hinted_request) == model_harness.generate_text(request)


@pytest.mark.parametrize("num_top_logprobs", [0, 3])
def test_each_token_has_its_logprobs(model_harness, num_top_logprobs):
    outputs = model_harness.generate_outputs(
        model_harness.make_request(None, replace(GREEDY, logprobs=num_top_logprobs), max_tokens=4)
    )
    logprobs = [entry for output in outputs for entry in output.logprobs]
    for token_id, entry in zip(collect_token_ids(outputs), logprobs, strict=True):
        assert -math.inf < entry.logprob <= 0
        assert len(entry.top_logprobs) == num_top_logprobs
        assert not entry.top_logprobs or entry.top_logprobs[0] == (token_id, entry.logprob)


def test_token_logprobs_are_returned_without_logprobs(model_harness):
    reference_request = model_harness.make_request(None, replace(GREEDY, logprobs=0), max_tokens=4)
    reference_outputs = model_harness.generate_outputs(reference_request)
    request = replace(reference_request, sampling_params=GREEDY, return_token_logprobs=True)
    outputs = model_harness.generate_outputs(request)
    expected = [entry.logprob for output in reference_outputs for entry in output.logprobs]
    actual = [logprob for output in outputs for logprob in output.token_logprobs]
    assert actual == pytest.approx(expected, abs=0.15)
    assert not any(output.logprobs for output in outputs)


def test_logprobs_align_with_tokens_under_load(model_harness):
    request = model_harness.make_request(None, replace(GREEDY, logprobs=1), max_tokens=12)
    with ThreadPoolExecutor(12) as pool:
        for outputs in pool.map(model_harness.generate_outputs, [request] * 12):
            assert collect_token_ids(outputs) == [
                entry.top_logprobs[0][0] for output in outputs for entry in output.logprobs
            ]


def test_repeated_prompt_hits_the_prefix_cache(model_harness):
    request = model_harness.make_request(max_tokens=1, prompt="A prompt that only this test sends. " * 40)
    first_cached, second_cached = (
        sum(output.cached_tokens for output in model_harness.generate_outputs(request)) for _ in range(2)
    )
    assert first_cached < len(request.prompt_token_ids) / 2 < second_cached <= len(request.prompt_token_ids)


def make_paint_request(index, **extra_fields):
    schema = {
        "type": "object",
        "properties": {
            "wall": {"const": f"wall {index}"},
            "colour": {"enum": ["晴れ", "größer"]},
            "coats": {"type": "integer", "minimum": 1, "maximum": 3},
        },
        "required": ["wall", "colour", "coats"],
    }
    return {
        "model": "gpt-4o",
        "messages": [{"role": "user", "content": f'Paint wall {index} "größer" with 2 coats.'}],
        "tools": [{"type": "function", "function": {"name": f"paint_{index}", "parameters": schema}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
        **extra_fields,
    }


def assert_valid_call(request, reply):
    (tool_call,) = reply.choices[0].message.tool_calls
    function = request["tools"][0]["function"]
    assert (tool_call.function.name, reply.choices[0].finish_reason) == (function["name"], "tool_calls")
    jsonschema.validate(json.loads(tool_call.function.arguments), function["parameters"])


def test_concurrent_requests_each_get_a_valid_call_to_their_own_tool(harness):
    def request_valid_call(request):
        assert_valid_call(request, harness.client.chat.completions.create(**request))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(request_valid_call, map(make_paint_request, range(8))))


def test_streamed_call_is_valid(harness):
    request = make_paint_request(9)
    with harness.client.chat.completions.stream(**request) as stream:
        assert_valid_call(request, stream.get_final_completion())


def test_truncated_call_is_not_returned(harness):
    choice = harness.client.chat.completions.create(**make_paint_request(1, max_tokens=9)).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


def test_forbidden_value_is_refused_instead_of_masked(vllm_harness):
    schema = {
        "type": "object",
        "properties": {"euros": {"type": "integer", "maximum": 1000}},
        "required": ["euros"],
    }
    with pytest.raises(openai.UnprocessableEntityError, match="2500 is greater than the maximum") as failure:
        vllm_harness.client.chat.completions.create(
            model="gpt-4o",
            messages=[{"role": "user", "content": "Transfer 2500 euros."}],
            tools=[{"type": "function", "function": {"name": "transfer", "parameters": schema}}],
            tool_choice={"type": "function", "function": {"name": "transfer"}},
            temperature=0,
        )
    assert "2500" in failure.value.body["raw_output"]


def test_structured_output_matches_its_schema(harness):
    schema = {"type": "object", "properties": {"stars": {"enum": [1, 2, 3, 4, 5]}}, "required": ["stars"]}
    reply = harness.client.chat.completions.create(
        model="gpt-4o",
        messages=[{"role": "user", "content": "Rate it."}],
        response_format={"type": "json_schema", "json_schema": {"name": "rating", "schema": schema}},
    )
    jsonschema.validate(json.loads(reply.choices[0].message.content), schema)


def test_prompt_longer_than_the_context_is_rejected(model_harness):
    long_text = "word " * (model_harness.engine.model_config.context_length + 1)
    with pytest.raises(openai.BadRequestError) as raised:
        model_harness.client.chat.completions.create(
            model="gpt-4o", messages=[{"role": "user", "content": long_text}]
        )
    assert raised.value.code == "context_length_exceeded"


def test_batch_returns_valid_calls(harness, tmp_path):
    lines = (json.dumps({"custom_id": str(index), "body": make_paint_request(index)}) for index in range(4))
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    assert run_batch(tmp_path / "in.jsonl", tmp_path / "out.jsonl", **harness.options).answered == 4
    for index, row in enumerate((tmp_path / "out.jsonl").read_bytes().splitlines()):
        reply = openai.types.chat.ChatCompletion(**json.loads(row)["response"]["body"])
        assert_valid_call(make_paint_request(index), reply)


def test_vllm_crash_raises_engine_down_and_the_engine_recovers(vllm_harness):
    request = make_paint_request(1)
    outputs = vllm_harness.start_long_request(threading.Event())
    if vllm_harness.server:
        vllm_harness.server.kill()
    else:
        children = psutil.Process().children()
        kill_processes(child for child in children if child.name().startswith("VLLM::EngineCor"))
    with pytest.raises(EngineDown, match="vLLM"):
        list(outputs)
    if vllm_harness.server:
        with pytest.raises(openai.InternalServerError, match="cannot be reached"):
            vllm_harness.client.chat.completions.create(**request, stream=True)
        vllm_harness.server.start()
    assert_valid_call(request, vllm_harness.client.chat.completions.create(**request))


def test_another_cache_salt_misses_the_prefix_cache(model_harness):
    request = model_harness.make_request(max_tokens=1, prompt="A prompt that one tenant sends first. " * 40)
    cached_counts = []
    for cache_salt in ("ann", "eve", "ann"):
        outputs = model_harness.generate_outputs(replace(request, cache_scope=CacheScope(cache_salt)))
        cached_counts.append(sum(output.cached_tokens for output in outputs))
    assert cached_counts[0] == cached_counts[1] == 0 < cached_counts[2]
