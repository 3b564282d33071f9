"""The client: SDK compatibility, options, cancellation and model selection."""

import asyncio
import gc
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx2
import openai
import pydantic
import pytest

import surecall
from surecall import AsyncOpenAI, OpenAI
from surecall.engines.options import Options
from surecall.errors import InvalidRequest
from surecall.registry import ModelRegistry
from surecall.schema.validation import Schema
from surecall.testing import ScriptedEngine, call
from tests.chat_requests import (
    HELLO_MESSAGES,
    create_completion,
    create_scripted_client,
    get_tool_calls,
    make_tool,
)
from tests.tiny_models import build_tiny_model


class City(pydantic.BaseModel):
    name: str


class SlowEngine(ScriptedEngine):
    """Generates a long reply slowly, and signals when generation starts and stops."""

    def __init__(self):
        super().__init__(lambda prompt: "word " * 10_000, delay=0.005)
        self.started = Event()
        self.stopped = Event()

    def generate(self, request, cancel_event):
        self.started.set()
        try:
            yield from super().generate(request, cancel_event)
        finally:
            self.stopped.set()


@pytest.fixture
def unused_url():
    """The URL of a loopback port that the test holds and on which nothing listens."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


def test_sdk_helpers_work_without_opening_a_socket(monkeypatch, unused_url):
    for name in ("HTTP_PROXY", "ALL_PROXY", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, unused_url)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a socket was opened"))
    client, _ = create_scripted_client(
        '{"name": "Oslo"}', call("City", {"name": "Lima"}), "Hi", api_key="ignored"
    )
    assert isinstance(client, openai.OpenAI)
    reply = client.chat.completions.parse(model="gpt-4o", messages=HELLO_MESSAGES, response_format=City)
    assert reply.choices[0].message.parsed == City(name="Oslo")
    with client.chat.completions.stream(
        model="x", messages=HELLO_MESSAGES, tools=[openai.pydantic_function_tool(City)]
    ) as stream:
        [tool_call] = stream.get_final_completion().choices[0].message.tool_calls
        assert tool_call.function.parsed_arguments.name == "Lima"
    assert create_completion(client.with_options(timeout=30, max_retries=2)).model == "scripted"
    assert [model.id for model in client.models.list()] == ["scripted"]
    assert client.models.retrieve("gpt-4o").id == "scripted"


def test_async_client_completes_and_streams():
    async def main():
        async with AsyncOpenAI(engine=ScriptedEngine(["One", "Two"])) as client:
            assert isinstance(client, openai.AsyncOpenAI)
            first = await client.with_options(timeout=30).chat.completions.create(
                model="x", messages=HELLO_MESSAGES
            )
            async with client.chat.completions.stream(model="x", messages=HELLO_MESSAGES) as stream:
                second = await stream.get_final_completion()
        return [reply.choices[0].message.content for reply in (first, second)]

    assert asyncio.run(main()) == ["One", "Two"]


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"http_client": httpx2.Client()}, "http_client"),
        ({"engine": "tgi"}, "engine"),
        ({"quantize": "int3"}, "quantize"),
        ({"prompts": "no-such-directory"}, "prompts"),
    ],
)
def test_invalid_option_error_names_the_option(options, message_pattern):
    with pytest.raises(InvalidRequest, match=message_pattern):
        OpenAI(**options)


def test_base_url_error_points_to_the_engine_option(unused_url):
    with pytest.raises(InvalidRequest, match="engine="):
        OpenAI(base_url=f"{unused_url}/v1")


@pytest.mark.parametrize("client_class", [OpenAI, AsyncOpenAI])
def test_model_registry_exposes_options_and_is_shared_by_copies(client_class):
    engine = ScriptedEngine([])
    client = client_class(engine=engine, max_repairs=5)
    assert client.model_registry.options.max_repairs == 5
    assert client.model_registry.get_model().engine is engine
    assert client.with_options(timeout=30).model_registry is client.model_registry


def test_model_registry_wraps_each_engine_once():
    engine = ScriptedEngine([])
    wrapper = ScriptedEngine([])
    wrapped_engines = []

    def wrap_engine(inner_engine):
        wrapped_engines.append(inner_engine)
        return wrapper

    registry = ModelRegistry(Options(engine=engine), wrap_engine=wrap_engine)
    assert registry.get_model().engine is wrapper
    assert registry.get_model("gpt-4o").engine is wrapper
    assert wrapped_engines == [engine]


def test_exhausted_script_error_states_both_counts():
    client, _ = create_scripted_client("One", "Two")
    create_completion(client)
    create_completion(client)
    with pytest.raises(openai.InternalServerError, match="request 3, but `replies` has only 2 items"):
        create_completion(client)


def test_unknown_endpoint_returns_404():
    with pytest.raises(surecall.NotFoundError, match="embeddings"):
        create_scripted_client()[0].embeddings.create(model="x", input="y")


def test_engine_failure_is_not_retried():
    client, engine = create_scripted_client(RuntimeError("broken"), "unused", max_retries=2)
    with pytest.raises(openai.InternalServerError, match="broken"):
        create_completion(client)
    assert len(engine.prompts) == 1


def test_timeout_stops_the_engine():
    engine = SlowEngine()
    with pytest.raises(openai.APITimeoutError):
        create_completion(OpenAI(engine=engine, timeout=0.2))
    assert engine.stopped.wait(10)


@pytest.mark.parametrize("close_explicitly", [True, False])
def test_closing_or_dropping_a_stream_stops_the_engine(close_explicitly):
    engine = SlowEngine()
    stream = OpenAI(engine=engine).chat.completions.create(model="x", messages=HELLO_MESSAGES, stream=True)
    next(stream)
    if close_explicitly:
        stream.close()
    else:
        del stream
        gc.collect()
    assert engine.stopped.wait(10)


def test_cancelling_a_task_stops_the_engine():
    engine = SlowEngine()

    async def main():
        task = asyncio.create_task(
            AsyncOpenAI(engine=engine).chat.completions.create(model="x", messages=HELLO_MESSAGES)
        )
        await asyncio.to_thread(engine.started.wait, 10)
        task.cancel()

    asyncio.run(main())
    assert engine.stopped.wait(10)


def test_concurrent_requests_use_their_own_tools():
    client = OpenAI(model=build_tiny_model())

    def request_own_tool(index):
        tool = make_tool(f"t{index}", ["v"], v={"enum": [f"a{index}", f"b{index}"]})
        return get_tool_calls(
            create_completion(client, tools=[tool], tool_choice="required", parallel_tool_calls=False)
        )

    with ThreadPoolExecutor(8) as pool:
        for index, [(name, arguments)] in enumerate(pool.map(request_own_tool, range(32))):
            assert (name, arguments["v"][1:]) == (f"t{index}", str(index))


def test_model_selection_precedence(monkeypatch):
    model_directory = build_tiny_model()

    def get_serving_model(client, model):
        return client.chat.completions.create(model=model, messages=HELLO_MESSAGES, max_tokens=1).model

    assert (
        get_serving_model(OpenAI(), model_directory)
        == get_serving_model(OpenAI(model=model_directory), "gpt-4o")
        == model_directory
    )
    monkeypatch.setenv("SURECALL_MODEL", model_directory)
    assert get_serving_model(OpenAI(), "gpt-4o") == model_directory
    with pytest.raises(openai.NotFoundError) as raised:
        get_serving_model(OpenAI(), "Other/Model")
    assert raised.value.code == "model_not_found"


def test_clients_share_a_loaded_model():
    messages = [{"role": "user", "content": "A question that only this test asks, twice over."}]
    replies = [create_completion(OpenAI(model=build_tiny_model()), messages, max_tokens=1) for _ in range(2)]
    assert replies[1].usage.prompt_tokens_details.cached_tokens >= replies[1].usage.prompt_tokens - 1


def test_importing_and_help_load_neither_torch_nor_transformers():
    program = (
        "import sys, surecall, surecall.cli\n"
        "surecall.OpenAI(model='a/b')\n"
        "surecall.cli.app(['--help'], standalone_mode=False)\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_schema_cache_is_bounded():
    client = OpenAI(engine=ScriptedEngine(lambda prompt: "Hi"))

    def count_live_schemas_after(request_indices):
        for index in request_indices:
            create_completion(client, tools=[make_tool("f", v={"enum": [index]})])
        gc.collect()
        return sum(type(instance) is Schema for instance in gc.get_objects())

    assert count_live_schemas_after(range(1100)) >= count_live_schemas_after(range(1100, 1200))


def test_network_client_classes_are_not_reexported():
    assert (surecall.Client, surecall.AsyncClient) == (surecall.OpenAI, surecall.AsyncOpenAI)
    assert not hasattr(surecall, "AzureOpenAI")
    assert not hasattr(surecall, "AsyncAzureOpenAI")
