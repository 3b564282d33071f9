"""Third-party client libraries, against the live server and in process."""

import socket

import openai
import pytest

import surecall
from surecall.testing import ScriptedEngine, call
from tests.server.flows import (
    EXTRACTION_PROMPT,
    FLOWS,
    OFFLINE_ENVIRONMENT,
    WEATHER_QUESTION,
    WEATHER_RESULT,
    City,
    FlowContext,
)
from tests.server.live_server import run_test_server

LIMA = City(name="Lima", country="Peru")
FINAL_ANSWER = "It is foggy in Oslo."


def generate_reply(prompt):
    """Derive the reply only from `prompt`, so that data lost in protocol conversion fails the test."""
    if EXTRACTION_PROMPT in prompt:
        # Some libraries implement structured output as a tool.
        for tool_name in ("final_result", "City"):
            if f'"name": "{tool_name}"' in prompt:
                return call(tool_name, LIMA.model_dump())
        return LIMA.model_dump_json()
    assert WEATHER_QUESTION in prompt
    if WEATHER_RESULT in prompt:
        assert '{"city": "Oslo"}' in prompt
        return FINAL_ANSWER
    tool_name = "get_weather" if "get_weather" in prompt else "Place"  # Instructor uses the class name
    return ["<think>Look it up.</think>", call(tool_name, {"city": "Oslo"})]


@pytest.fixture(autouse=True)
def _block_external_hosts(monkeypatch):
    for name, value in OFFLINE_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    blocked_hosts = []
    real_getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            blocked_hosts.append(host)
            raise OSError(f"{host} is not the server under test")
        return real_getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    yield
    assert not blocked_hosts


@pytest.fixture(scope="module")
def connection_options():
    with run_test_server(ScriptedEngine(generate_reply), api_key="secret") as client:
        yield {"base_url": f"{client.base_url}/v1", "api_key": "secret"}


@pytest.mark.parametrize("in_process", [False, True], ids=["http", "in-process"])
@pytest.mark.parametrize("flow_name", FLOWS)
def test_library_completes_a_tool_call_and_a_structured_output(flow_name, in_process, connection_options):
    sdk = surecall if in_process else openai
    options = {"engine": ScriptedEngine(generate_reply)} if in_process else connection_options
    context = FlowContext(sdk.OpenAI(**options), sdk.AsyncOpenAI(**options), in_process)
    answer, city = FLOWS[flow_name](context)
    assert context.requested_cities == ["Oslo"]
    assert answer == FINAL_ANSWER
    assert city.model_dump() == LIMA.model_dump()


def test_llamaindex_works_with_its_default_endpoint():
    from llama_index.llms.openai_like import OpenAILike

    with run_test_server(ScriptedEngine(lambda prompt: prompt.upper())) as client:
        llm = OpenAILike(model="local-model", api_base=f"{client.base_url}/v1", api_key="none")
        assert llm.complete("once upon").text == "ONCE UPON"
        assert list(llm.stream_complete("a time"))[-1].text == "A TIME"
