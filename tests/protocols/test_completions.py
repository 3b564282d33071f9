"""Completions: continuation of raw text."""

import copy

import openai
import pytest
from tokenizers import processors

from surecall import OpenAI
from surecall.testing import ScriptedEngine
from tests.chat_requests import create_scripted_client
from tests.tiny_models import load_tokenizer

parametrize_stream = pytest.mark.parametrize("stream", [False, True])


def complete_text(client, stream=False, prompt="Once", **fields):
    """Return `(text, finish_reason)` for each choice."""
    response = client.completions.create(model="any", prompt=prompt, stream=stream, **fields)
    chunks = response if stream else [response]
    texts = {}
    finish_reasons = {}
    for chunk in chunks:
        for choice in chunk.choices:
            texts[choice.index] = texts.get(choice.index, "") + choice.text
            finish_reasons[choice.index] = choice.finish_reason
    return [(text, finish_reasons[index]) for index, text in texts.items()]


@parametrize_stream
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (" 鱻🦩 <tool_call> END, so a E", "stop")),
        ({"stop": "END"}, (" 鱻🦩 <tool_call> ", "stop")),
        ({"stop": ["EX"]}, (" 鱻🦩 <tool_call> END, so a E", "stop")),
        ({"max_tokens": 6}, (" 鱻", "length")),
        ({"max_tokens": 4, "echo": True}, ("Once 鱻", "length")),
    ],
)
def test_raw_text_is_continued(stream, fields, expected):
    client, engine = create_scripted_client(" 鱻🦩 <tool_call> END, so a E")
    assert complete_text(client, stream, **fields) == [expected]
    assert engine.prompts == ["Once"]


@parametrize_stream
def test_each_prompt_gets_n_choices(stream):
    engine = ScriptedEngine(str.upper)
    token_id_prompts = [engine.model_config.tokenizer.encode(text) for text in ("ab", "cd")]
    for prompt in (["ab", "cd"], token_id_prompts):
        choices = complete_text(OpenAI(engine=engine), stream, prompt, n=2)
        assert [text for text, _ in choices] == ["AB", "AB", "CD", "CD"]
    assert complete_text(OpenAI(engine=engine), stream, token_id_prompts[0]) == [("AB", "stop")]


def test_include_usage_adds_a_final_usage_chunk():
    client, _ = create_scripted_client("ab")
    *_, last_chunk = client.completions.create(
        model="any", prompt="Once", stream=True, stream_options={"include_usage": True}
    )
    assert last_chunk.choices == []
    assert (last_chunk.usage.prompt_tokens, last_chunk.usage.completion_tokens) == (4, 3)


def test_logprobs_use_the_legacy_format():
    client, _ = create_scripted_client("aéb")
    logprobs = client.completions.create(model="any", prompt="Once", logprobs=1).choices[0].logprobs
    assert (logprobs.text_offset, logprobs.top_logprobs[0]) == ([4, 5, 6, 6], {"a": 0.0})


def test_prompt_has_exactly_one_bos_token():
    tokenizer = copy.deepcopy(load_tokenizer())
    bos_token = tokenizer.bos_token
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos_token} $A", None, [(bos_token, tokenizer.bos_token_id)]
    )
    engine = ScriptedEngine(["a", "b"], tokenizer=tokenizer)
    complete_text(OpenAI(engine=engine), prompt=["Once", f"{bos_token}Once"])
    assert engine.prompts == [f"{bos_token}Once"] * 2


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"echo": True, "logprobs": 0}, "echo"),
        ({"prompt": [10**9]}, "token ids"),
        ({"prompt": []}, "token ids"),
        ({"prompt": ["a"] * 65, "n": 2}, "130 choices"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
    ],
)
def test_unsupported_field_returns_400_with_its_name(fields, expected_message):
    client, _ = create_scripted_client("Hi.")
    with pytest.raises(openai.BadRequestError, match=expected_message):
        complete_text(client, **fields)


def test_best_of_equal_to_n_is_accepted():
    client, _ = create_scripted_client("One", "Two")
    assert complete_text(client, n=2, best_of=2) == [("One", "stop"), ("Two", "stop")]
