import gc
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from surecall.engines.base import DraftHints
from surecall.engines.local.batched_runner import BatchedRunner
from surecall.engines.local.spec_decode.proposer import DraftProposer
from surecall.errors import Busy, EngineError, GrammarError
from tests.engines.local.tiny_engines import (
    MergedOutput,
    create_engine,
    make_request,
    matches_reference,
    run_request,
    save_model,
)

TIMEOUT_SECONDS = 60


@dataclass
class ForwardSpy:
    batches: list = field(default_factory=list)  # for each completed forward pass, each input's token count
    entered: threading.Event = field(default_factory=threading.Event)  # set when a forward pass starts
    unblocked: threading.Event = field(default_factory=threading.Event)  # clear it to block forward passes


@pytest.fixture
def forward_spy(monkeypatch):
    spy = ForwardSpy()
    original_forward = BatchedRunner.forward

    def forward(runner, inputs, is_aborted=None):
        spy.entered.set()
        assert spy.unblocked.wait(TIMEOUT_SECONDS)
        logits = original_forward(runner, inputs, is_aborted)
        spy.batches.append([len(sequence_input.token_ids) for sequence_input in inputs])
        return logits

    spy.unblocked.set()
    monkeypatch.setattr(BatchedRunner, "forward", forward)
    yield spy
    spy.unblocked.set()


def submit_request(engine, *args, cancel_event=None, **kwargs):
    """Queue `make_request(*args, **kwargs)`, and return its output stream after the first output."""
    stream = engine.generate(make_request(*args, **kwargs), cancel_event or threading.Event())
    next(stream)
    return stream


def test_concurrent_threads_each_receive_their_own_output():
    engine = create_engine()
    prompts = [f"Thread {index} asks." for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda prompt: run_request(engine, prompt), prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert matches_reference("llama", prompt, output.text)


def test_requests_are_batched_and_a_shared_prompt_is_prefilled_once(forward_spy):
    engine = create_engine(speculate=False)
    forward_spy.unblocked.clear()
    streams = [submit_request(engine, "The same long prompt. " * 5) for _ in range(4)]
    forward_spy.unblocked.set()
    assert [MergedOutput(stream).cached_tokens for stream in streams] == [0, 109, 109, 109]
    assert len(forward_spy.batches) < 30


def test_a_full_queue_raises_busy_immediately_and_is_served_in_order(forward_spy):
    engine = create_engine(speculate=False, engine_options={"max_waiting": 2, "max_batch": 1})
    forward_spy.unblocked.clear()
    streams = [submit_request(engine, "a" * 10, "/[a-z]/")]
    assert forward_spy.entered.wait(TIMEOUT_SECONDS)
    streams += [submit_request(engine, "b" * 30, "/[a-z]/"), submit_request(engine, "c" * 20, "/[a-z]/")]
    with pytest.raises(Busy):
        submit_request(engine, "One too many")
    forward_spy.unblocked.set()
    assert [MergedOutput(stream).finish_reason for stream in streams] == ["stop"] * 3
    assert forward_spy.batches == [[10], [30], [20]]


@pytest.mark.parametrize("abort_method", ["cancel", "close"])
def test_a_request_can_be_aborted_during_prefill(abort_method, forward_spy):
    engine = create_engine(speculate=False)
    cancel_event = threading.Event()
    forward_spy.unblocked.clear()
    stream = submit_request(engine, "long " * 1000, cancel_event=cancel_event)
    assert forward_spy.entered.wait(TIMEOUT_SECONDS)
    if abort_method == "cancel":
        cancel_event.set()
    else:
        stream.close()
    forward_spy.unblocked.set()
    assert not any(output.finish_reason or output.token_ids for output in stream)
    assert matches_reference("llama", "Next", run_request(engine, "Next").text)
    assert max(max(batch) for batch in forward_spy.batches) == len("Next")


def test_an_unread_request_is_preempted_and_resumes_when_read(forward_spy):
    engine = create_engine(speculate=False, engine_options={"max_batch": 1})
    unread_stream = submit_request(engine, "First", "/[a-z]{100}/")
    assert matches_reference("llama", "Second", run_request(engine, "Second").text)
    assert len(forward_spy.batches) < 100
    assert matches_reference("llama", "First", MergedOutput(unread_stream).text)


def test_a_failed_forward_pass_raises_and_the_next_request_is_served(monkeypatch):
    engine = create_engine()
    with monkeypatch.context() as patch:
        patch.setattr(BatchedRunner, "forward", lambda *_: 1 / 0)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            run_request(engine, "First")
    with pytest.raises(GrammarError):
        run_request(engine, "Second", "undefined")
    assert matches_reference("llama", "Third", run_request(engine, "Third").text)


@pytest.mark.parametrize("method_name", ["propose_draft", "append_tokens", "record_acceptance"])
def test_a_proposer_exception_fails_only_its_own_request(method_name, forward_spy, monkeypatch):
    original_method = getattr(DraftProposer, method_name)

    def raise_if_batched(proposer, *args):
        # Only the failing request has draft hints. It fails once it has shared a forward pass.
        if proposer._hints != DraftHints() and any(len(batch) == 2 for batch in forward_spy.batches):
            raise ValueError("injected failure")
        return original_method(proposer, *args)

    monkeypatch.setattr(DraftProposer, method_name, raise_if_batched)
    engine = create_engine()
    cached_prompt = "A prompt from before the failure."
    run_request(engine, cached_prompt)
    forward_spy.unblocked.clear()
    healthy_stream = submit_request(engine, "Healthy")
    failing_stream = submit_request(engine, "Failing", draft_texts=["abc"])
    forward_spy.unblocked.set()

    with pytest.raises(EngineError, match="draft proposer failed: ValueError: injected failure"):
        MergedOutput(failing_stream)
    healthy_output = MergedOutput(healthy_stream)
    assert healthy_output.finish_reason == "stop"
    assert matches_reference("llama", "Healthy", healthy_output.text)
    assert run_request(engine, cached_prompt).cached_tokens == len(cached_prompt) - 1


def test_the_radix_cache_holds_several_prompts_and_evicts_the_least_recently_used():
    kv_bytes_per_token = 2 * 2 * 2 * 16 * 4  # layers * (key, value) * KV heads * head_dim * float32
    budget_tokens = 256 + 400  # one request's KV cache, and 400 tokens in the radix cache
    engine = create_engine(engine_options={"cache_gb": budget_tokens * kv_bytes_per_token / 1e9})
    prompts = ["Shared by all. " * 4 + letter * 80 for letter in "abcdef"]
    assert [run_request(engine, prompt, "/[a-z]/").cached_tokens for prompt in prompts] == [0] + [60] * 5
    outputs = {prompt: run_request(engine, prompt, "/[a-z]/") for prompt in reversed(prompts)}
    assert [output.cached_tokens for output in outputs.values()] == [139] * 4 + [60] * 2
    assert all(matches_reference("llama", prompt, output.text) for prompt, output in outputs.items())


def test_the_default_budget_grows_to_cache_a_long_prompt(monkeypatch):
    monkeypatch.setattr("surecall.engines.local.config._compute_default_cache_bytes", lambda *arguments: 1)
    engine = create_engine()
    prompts = ["a" * 300, "Another conversation", "a" * 300]
    assert [run_request(engine, prompt, "/[a-z]/").cached_tokens for prompt in prompts] == [0, 0, 299]


def test_a_16_bit_kv_cache_under_a_small_budget_does_not_change_the_output():
    default_engine = create_engine(dtype="float16")
    zero_budget_engine = create_engine(dtype="float16", engine_options={"cache_gb": 0})
    expected_text = run_request(default_engine, "Some prompt").text
    assert run_request(zero_budget_engine, "Some prompt").text == expected_text


def test_an_unreferenced_model_is_garbage_collected():
    engine = create_engine()
    run_request(engine, "Hello")
    runner_ref = weakref.ref(engine._scheduler._runner)
    del engine
    for _ in range(200):
        gc.collect()
        if runner_ref() is None:
            break
        time.sleep(0.02)
    assert runner_ref() is None


def test_the_interpreter_exits_cleanly_while_a_request_is_running():
    program = f"""
import threading
from surecall.engines.base import EngineRequest, SamplingParams
from surecall.engines.local.engine import LocalEngine
from surecall.engines.options import Options
engine = LocalEngine({save_model("llama")!r}, Options())
stream = engine.generate(EngineRequest((70,) * 8000, None, SamplingParams(), 100), threading.Event())
next(stream)
next(stream)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=240)
    assert process.returncode == 0
    assert "Traceback" not in process.stderr
