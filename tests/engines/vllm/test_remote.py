"""The remote vLLM engine against a mock server. `test_contract.py` runs it against a real server."""

import threading
from contextlib import suppress
from dataclasses import replace

import pytest

from surecall import OpenAI
from surecall.engines.base import CacheScope, EngineRequest, SamplingParams, TokenLogprobs
from surecall.engines.options import Options
from surecall.engines.vllm.remote import RemoteVllmEngine
from surecall.errors import Busy, EngineDown, EngineError, GrammarError, InvalidRequest, NotFound
from tests.engines.vllm.mock_server import (
    MockVllmServer,
    drop_connection,
    encode_text,
    make_chunk_event,
    make_error_event,
)
from tests.tiny_models import SMOLLM2_MODEL_ID, build_tiny_model, load_tokenizer

UNCONSTRAINED_REQUEST = EngineRequest((1, 2, 3), None, SamplingParams(), 50)
CONSTRAINED_REQUEST = replace(UNCONSTRAINED_REQUEST, grammar='%llguidance {}\nstart: "yes please"')


@pytest.fixture
def server():
    mock_server = MockVllmServer()
    yield mock_server
    mock_server.stop()


@pytest.fixture(scope="module")
def server_and_engine():
    """A mock server and an engine connected to it, shared by the module's tests."""
    mock_server = MockVllmServer()
    yield mock_server, create_engine(mock_server)
    mock_server.stop()


def create_engine(server, model_name=None, **options):
    return RemoteVllmEngine(model_name, Options(**{"engine": server.url} | options))


def run_request(server_and_engine, reply, request=UNCONSTRAINED_REQUEST):
    """Make the server send `reply`, and return the engine's outputs for `request`."""
    server, engine = server_and_engine
    server.reply = lambda body: reply
    return list(engine.generate(request, threading.Event()))


def collect_token_ids(outputs):
    return [token_id for output in outputs for token_id in output.token_ids]


def test_client_uses_the_served_model_and_bypasses_the_proxy_for_loopback(server, monkeypatch):
    proxy = MockVllmServer()
    tokenizer_directory = build_tiny_model()  # a hub id would be resolved through the proxy
    for variable in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(variable, proxy.url)
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    client = OpenAI(engine=f"http://localhost:{server.port}/v1/", tokenizer=tokenizer_directory)
    reply = client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hi"}])
    proxy.stop()
    assert (reply.model, reply.choices[0].message.content) == (SMOLLM2_MODEL_ID, "Hello.")
    assert reply.usage.prompt_tokens_details.cached_tokens == 3
    assert (len(server.bodies), proxy.bodies) == (1, [])


def test_all_sampling_params_are_sent_explicitly(server_and_engine):
    server, _ = server_and_engine
    request = replace(CONSTRAINED_REQUEST, sampling_params=SamplingParams(seed=0, logit_bias=((5, 2.0),)))
    outputs = run_request(server_and_engine, "yes please", request)
    assert collect_token_ids(outputs) == [*encode_text("yes please"), load_tokenizer().eos_token_id]
    expected = {
        "prompt": [1, 2, 3],
        "structured_outputs": {"grammar": request.grammar},
        "max_tokens": 50,
        "temperature": 1,
        "top_p": 1,
        "top_k": 0,
        "repetition_penalty": 1,
        "seed": 0,
        "logit_bias": {"5": 2},
    }
    assert server.bodies[-1].items() >= expected.items()


def test_context_length_comes_from_the_server(server_and_engine):
    _, engine = server_and_engine
    assert engine.model_config.context_length == 2048


def test_logprobs_omit_masked_and_padding_tokens(server_and_engine):
    top_logprobs = {"token_id:9": -3.0, "token_id:8": -0.5, "token_id:999999": -1.0, "token_id:7": -9999.0}
    reply = [make_chunk_event([9, 999999], "length", logprobs={"top_logprobs": [top_logprobs] * 2})]
    request = replace(UNCONSTRAINED_REQUEST, sampling_params=SamplingParams(logprobs=4))
    last_output = run_request(server_and_engine, reply, request)[-1]
    assert last_output.token_ids == (9,)
    assert last_output.logprobs == (TokenLogprobs(-3.0, ((8, -0.5), (9, -3.0))),)


def test_first_event_may_echo_a_long_prompt(server_and_engine):
    event = make_chunk_event([9], "length", prompt_token_ids=[10_000] * 300_000)  # about 2 MB
    assert collect_token_ids(run_request(server_and_engine, [event])) == [9]


def test_grammar_violation_error_names_the_server_flag(server_and_engine):
    with pytest.raises(EngineError, match="--structured-outputs-config"):
        run_request(server_and_engine, "no thanks", CONSTRAINED_REQUEST)


@pytest.mark.parametrize("reply", ["yes", ""])
def test_stop_before_the_grammar_accepts_raises_grammar_error(server_and_engine, reply):
    with pytest.raises(GrammarError, match="before the output was complete"):
        run_request(server_and_engine, reply, CONSTRAINED_REQUEST)


@pytest.mark.parametrize(
    ("reply", "error_class", "message_pattern"),
    [
        (400, InvalidRequest, "No good"),
        (401, EngineError, "engine_api_key"),
        (429, Busy, "429"),
        (502, EngineDown, "502"),
        ([make_error_event(400, "Grammar error: bad\nthe schema")], GrammarError, "bad$"),
        ([make_error_event(500, "Internal server error")], EngineError, '"backend":"guidance"'),
        (
            [make_chunk_event([9]), make_error_event(500, "EngineCore encountered an issue.")],
            EngineDown,
            "EngineCore",
        ),
        ([make_chunk_event([9]), drop_connection], EngineDown, "stopped responding"),
        ([make_chunk_event([9])], EngineDown, "closed the stream without a finish_reason"),
        ([make_chunk_event([], "abort")], EngineError, "abort"),
        ([make_chunk_event(None)], EngineError, "no token ids"),
    ],
)
def test_server_error_is_converted_and_the_next_request_succeeds(
    server_and_engine, reply, error_class, message_pattern
):
    with pytest.raises(error_class, match=message_pattern) as raised:
        run_request(server_and_engine, reply)
    assert raised.type is error_class
    assert run_request(server_and_engine, "Hello.")[-1].finish_reason == "stop"


def test_unreachable_server_fails_before_the_first_output_and_recovers_with_the_same_model(server_and_engine):
    server, engine = server_and_engine
    server.stop()
    with pytest.raises(EngineDown, match=f"{server.url} cannot be reached"):
        next(engine.generate(UNCONSTRAINED_REQUEST, threading.Event()))
    server.start()
    server.cards[0]["root"] = "another/model"
    with pytest.raises(EngineError, match="restarted with 'another/model'"):
        run_request(server_and_engine, "Hello.")
    server.cards[0]["root"] = SMOLLM2_MODEL_ID
    assert run_request(server_and_engine, "Hello.")[-1].finish_reason == "stop"


@pytest.mark.parametrize("abort_method", ["cancel", "close"])
def test_aborting_an_idle_request_closes_its_connection(server_and_engine, abort_method):
    server, engine = server_and_engine
    connection_closed = threading.Event()
    cancel_event = threading.Event()

    def wait_for_disconnect(connection):
        with suppress(ConnectionResetError):
            connection.recv(1)
        connection_closed.set()

    server.reply = lambda body: [wait_for_disconnect]
    outputs = engine.generate(UNCONSTRAINED_REQUEST, cancel_event)
    next(outputs)
    if abort_method == "close":
        outputs.close()
    else:
        threading.Timer(0.05, cancel_event.set).start()
    assert not any(output.finish_reason for output in outputs)
    assert connection_closed.wait(10)


def test_unknown_model_error_lists_the_served_models(server):
    with pytest.raises(NotFound, match=f"does not serve 'other/model', but {SMOLLM2_MODEL_ID}"):
        create_engine(server, "other/model")


def test_model_alias_api_key_and_cache_salt_are_sent(server):
    server.api_key = "secret"
    server.cards[0]["id"] = "default"
    with pytest.raises(EngineError, match="engine_api_key"):
        create_engine(server)
    engine = create_engine(server, SMOLLM2_MODEL_ID, engine_api_key="secret\n", prefix_cache=False)
    for _ in range(2):
        run_request((server, engine), "Hello.")
    assert [body["model"] for body in server.bodies] == ["default"] * 2
    assert len({body["cache_salt"] for body in server.bodies}) == 2


def test_server_only_model_directory_requires_the_tokenizer_option(server, tmp_path):
    server.cards[0] |= {"id": "default", "root": str(tmp_path / "absent")}
    with pytest.raises(NotFound, match="Set the tokenizer option"):
        create_engine(server)
    engine = create_engine(server, tokenizer=build_tiny_model())
    assert run_request((server, engine), "Hello.")[-1].finish_reason == "stop"


def test_mismatched_tokenizer_is_rejected(server):
    with pytest.raises(InvalidRequest, match="tokenizes text differently"):
        create_engine(server, tokenizer=build_tiny_model("qwen3"))


def test_wrong_url_error_omits_the_password(server):
    with pytest.raises(EngineError, match="Check the URL") as raised:
        create_engine(server, engine=f"http://me:hunter2@127.0.0.1:{server.port}/elsewhere")
    assert "hunter2" not in str(raised.value)


def test_server_side_option_is_rejected(server):
    with pytest.raises(InvalidRequest, match="server's command line"):
        create_engine(server, quantize="int8")


def test_values_that_would_crash_the_gpu_runner_never_reach_the_server(server_and_engine):
    server, _ = server_and_engine
    largest_params = SamplingParams(
        top_k=2**40, logit_bias=tuple((token_id, 1.0) for token_id in range(1024))
    )
    run_request(server_and_engine, "Hi", replace(UNCONSTRAINED_REQUEST, sampling_params=largest_params))
    oversized_params = SamplingParams(logit_bias=(*largest_params.logit_bias, (1024, 1.0)))
    with pytest.raises(InvalidRequest, match="1,025 entries"):
        run_request(server_and_engine, "Hi", replace(UNCONSTRAINED_REQUEST, sampling_params=oversized_params))
    assert (len(server.bodies[-1]["logit_bias"]), server.bodies[-1]["top_k"]) == (1024, 0)


def test_cache_salt_reaches_the_server(server_and_engine):
    server, _ = server_and_engine
    for cache_salt in ("ann", ""):
        run_request(
            server_and_engine, "Hi", replace(UNCONSTRAINED_REQUEST, cache_scope=CacheScope(cache_salt))
        )
    assert [body["cache_salt"] for body in server.bodies[-2:]] == ["ann", None]
