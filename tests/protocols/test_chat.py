"""Chat Completions: request fields, response fields and stream chunks."""

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from surecall import OpenAI
from surecall.testing import ScriptedEngine, call
from tests.chat_requests import (
    HELLO_MESSAGES,
    WEATHER_TOOL,
    create_completion,
    create_scripted_client,
    make_tool,
)

PARALLEL_CALLS = [call("get_weather", {"city": "Oslo"}), call("get_weather", {"city": "Lima"})]


def collect_chunks(client, **fields):
    stream = client.chat.completions.create(model="gpt-4o", messages=HELLO_MESSAGES, stream=True, **fields)
    return list(stream)


def test_completions_and_chunks_validate_against_sdk_types():
    client, _ = create_scripted_client(PARALLEL_CALLS, PARALLEL_CALLS)
    ChatCompletion.model_validate(create_completion(client, tools=[WEATHER_TOOL]).to_dict())
    for chunk in collect_chunks(client, tools=[WEATHER_TOOL], stream_options={"include_usage": True}):
        ChatCompletionChunk.model_validate(chunk.to_dict())


def test_stream_sends_each_call_once_after_keep_alives_and_without_content():
    client, _ = create_scripted_client(["\n\n", *PARALLEL_CALLS])
    deltas = [chunk.choices[0].delta for chunk in collect_chunks(client, tools=[WEATHER_TOOL])]
    tool_calls = [tool_call for delta in deltas for tool_call in delta.tool_calls or ()]
    assert [tool_call.index for tool_call in tool_calls] == [0, 1]
    assert len({tool_call.id for tool_call in tool_calls}) == 2
    assert not any(delta.content for delta in deltas)
    assert deltas[1].to_dict() == {}


@pytest.mark.parametrize("include_usage", [True, False])
def test_usage_chunk_is_last_and_requires_include_usage(include_usage):
    client, _ = create_scripted_client("Hi")
    chunks = collect_chunks(client, stream_options={"include_usage": include_usage})
    usage_chunks = [chunk for chunk in chunks if not chunk.choices]
    if include_usage:
        assert usage_chunks == [chunks[-1]]
        assert chunks[-1].usage.completion_tokens == 3
    else:
        assert usage_chunks == []
        assert not chunks[-1].usage


@pytest.mark.parametrize("stream", [False, True])
def test_n_returns_indexed_choices(stream):
    client, _ = create_scripted_client("One", "Two")
    choices = create_completion(client, n=2, stream=stream).choices
    assert [(choice.index, choice.message.content) for choice in choices] == [(0, "One"), (1, "Two")]


def test_usage_counts_the_prompt_once_for_n_choices():
    client, _ = create_scripted_client("a", "b", "a")
    assert create_completion(client, n=2).usage.prompt_tokens == create_completion(client).usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "expected_content"),
    [
        ("END", "one EN two "),
        (["two", "x"], "one EN "),
        (None, "one EN two END E"),
        ("E!", "one EN two END E"),
    ],
)
def test_stop_string_truncates_content(stop, expected_content, stream):
    client, _ = create_scripted_client("one EN two END E")
    choice = create_completion(client, stop=stop, stream=stream).choices[0]
    assert (choice.message.content, choice.finish_reason) == (expected_content, "stop")


def test_stop_string_does_not_truncate_a_tool_call():
    client, _ = create_scripted_client(PARALLEL_CALLS)
    completion = create_completion(client, tools=[WEATHER_TOOL], stop=["Oslo", "\n"])
    assert completion.choices[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("field_name", ["max_tokens", "max_completion_tokens"])
def test_token_limit_truncates_content(field_name):
    client, _ = create_scripted_client("abcdefgh")
    choice = create_completion(client, **{field_name: 3}).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("abc", "length")


@pytest.mark.parametrize("stream", [False, True])
def test_logprob_bytes_concatenate_to_the_content(stream):
    client, _ = create_scripted_client("a é")
    completion = create_completion(client, logprobs=True, top_logprobs=1, stream=stream)
    entries = completion.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "a é"
    assert all(len(entry.top_logprobs) == 1 for entry in entries)


@pytest.mark.parametrize(
    ("field_name", "value"),
    [
        ("audio", {"voice": "alloy", "format": "wav"}),
        ("modalities", ["text", "audio"]),
        ("mirostat", 2),
        ("temperature", 3),
        ("max_tokens", 0),
        ("n", 129),
        ("top_logprobs", 2),
        ("logit_bias", {"999999": 1}),
        ("response_format", {"type": "grammar"}),
        ("tools", [{"type": "custom", "name": "x"}]),
        ("tools", [WEATHER_TOOL, WEATHER_TOOL]),
        ("tools", [make_tool('a"b')]),
        ("tools", [make_tool(f"t{index}") for index in range(513)]),
        ("tool_choice", "required"),
        ("messages", []),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]),
    ],
)
def test_unsupported_field_returns_400_with_its_name(field_name, value):
    client, _ = create_scripted_client()
    with pytest.raises(openai.BadRequestError) as exc_info:
        create_completion(client, stream=True, extra_body={field_name: value})
    assert exc_info.value.param.startswith(field_name)


def test_null_and_ignored_fields_are_accepted():
    client, _ = create_scripted_client("Hi")
    null_fields = dict.fromkeys(["stop", "seed", "tools", "audio", "n", "temperature", "response_format"])
    completion = create_completion(
        client, user="u", store=False, metadata={"a": "b"}, tool_choice="none", extra_body=null_fields
    )
    assert completion.choices[0].message.content == "Hi"


def test_prompt_over_context_length_is_rejected_with_both_token_counts():
    client = OpenAI(engine=ScriptedEngine([], context_length=4096))
    with pytest.raises(openai.BadRequestError, match=r"4096 tokens.* 90\d\d tokens") as exc_info:
        create_completion(client, [{"role": "user", "content": "a" * 9000}], stream=True)
    assert exc_info.value.code == "context_length_exceeded"


def test_mid_stream_error_raises_in_the_client():
    client, _ = create_scripted_client("One", RuntimeError("simulated failure"))
    with pytest.raises(openai.APIError, match="simulated failure"):
        collect_chunks(client, n=2)
