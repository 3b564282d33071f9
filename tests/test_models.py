"""End-to-end tests with model weights: random weights for each family, and the real SmolLM2-135M."""

import json
from unittest.mock import patch

import pytest

from benchmarks.validity import count_outcomes
from surecall import OpenAI
from surecall.generation.repair import RepairPlanner
from tests.chat_requests import (
    MISTRAL_AND_LFM_TEMPLATES,
    QWEN_AND_LLAMA_TEMPLATES,
    WEATHER_TOOL,
    create_completion,
    get_tool_calls,
    make_tool,
)
from tests.tiny_models import SMOLLM2_MODEL_ID, build_tiny_model

WEATHER_MESSAGES = [{"role": "user", "content": "What is the weather in Paris?"}]


@pytest.fixture(scope="module")
def client():
    return OpenAI(model=SMOLLM2_MODEL_ID)


@pytest.mark.parametrize(
    "template", ["smollm2", "gemma", *QWEN_AND_LLAMA_TEMPLATES, *MISTRAL_AND_LFM_TEMPLATES]
)
def test_random_weights_produce_only_valid_calls(template):
    outcome_counts = count_outcomes(template, 40 if template == "smollm2" else 4)
    assert outcome_counts["valid calls"] >= 2
    assert not outcome_counts["invalid calls"]


def test_required_call_is_made_even_if_the_model_never_stops_thinking():
    client = OpenAI(model=build_tiny_model("qwen3_thinking_2507"))
    reply = create_completion(
        client,
        tools=[make_tool("ping")],
        tool_choice="required",
        parallel_tool_calls=False,
        max_tokens=60,
        temperature=1,
    )
    assert reply.choices[0].message.reasoning_content
    assert get_tool_calls(reply) == [("ping", {})]


def test_real_model_makes_a_forced_call_in_few_forward_passes(client):
    reply = create_completion(
        client,
        WEATHER_MESSAGES,
        tools=[WEATHER_TOOL],
        tool_choice={"type": "function", "function": {"name": "get_weather"}},
    )
    [(name, arguments)] = get_tool_calls(reply)
    assert (name, arguments["city"]) == ("get_weather", "Paris")
    assert reply.surecall["forward_passes"] * 2 < reply.usage.completion_tokens


def test_real_model_streams_structured_output_before_it_is_validated(client):
    """The first 16 tokens are buffered, so the answer must be longer than that."""
    person = {"name": "Ines Okafor", "city": "Porto", "country": "Portugal", "job": "ferry pilot"}
    schema = {
        "type": "object",
        "properties": {key: {"type": "string"} for key in person},
        "required": [*person],
    }
    validate_output = RepairPlanner.validate_output
    with patch.object(RepairPlanner, "validate_output", autospec=True, side_effect=validate_output) as spy:
        stream = client.chat.completions.create(
            model="gpt-4o",
            messages=[{"role": "user", "content": f"Repeat this: {json.dumps(person)}"}],
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
            stream=True,
        )
        contents = filter(None, (chunk.choices[0].delta.content for chunk in stream))
        first_content = next(contents)
        assert not spy.called
        assert json.loads(first_content + "".join(contents)) == person
        assert spy.called


def test_seed_determines_the_sample_including_seed_zero(client):
    def generate_text(**fields):
        messages = [{"role": "user", "content": "Invent a name."}]
        return create_completion(client, messages, max_tokens=12, **fields).choices[0].message.content

    first, other_seed, same_seed = (generate_text(seed=seed, temperature=1.5) for seed in (0, 1, 0))
    assert first == same_seed != other_seed
    assert generate_text(seed=0, temperature=0) == generate_text(seed=1, temperature=0) != first


def test_logprobs_and_logit_bias(client):
    entries = (
        create_completion(client, WEATHER_MESSAGES, logprobs=True, top_logprobs=2, max_tokens=3)
        .choices[0]
        .logprobs.content
    )
    assert [entry.token for entry in entries] == [entry.top_logprobs[0].token for entry in entries]
    assert all(entry.top_logprobs[1].logprob < entry.logprob <= 0 for entry in entries)
    biased_reply = create_completion(
        client, WEATHER_MESSAGES, logit_bias={"28120": 100}, max_tokens=2
    )  # 28120 is "hello"
    assert biased_reply.choices[0].message.content == "hellohello"
