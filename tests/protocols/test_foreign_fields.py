"""Fields in the position or spelling of another server are honoured, or rejected by name."""

import json

import pytest

from surecall import OpenAI
from surecall.testing import call
from tests.chat_requests import HELLO_MESSAGES, WEATHER_TOOL
from tests.recording_engine import RecordingEngine
from tests.tiny_models import build_tiny_model, load_tokenizer

SCHEMA = {"type": "object", "properties": {"seats": {"type": "integer"}}, "required": ["seats"]}
CALL_MESSAGE = {
    "role": "assistant",
    "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}],
}


def post_request(engine, path="/chat/completions", **fields):
    body = fields if path != "/chat/completions" else {"messages": HELLO_MESSAGES, **fields}
    client = OpenAI(engine=engine) if isinstance(engine, RecordingEngine) else engine
    return client.http_client.post(f"{str(client.base_url).rstrip('/')}{path}", json=body)


def get_content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", **SCHEMA}}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}},
        {"guided_json": SCHEMA},
        {"json_schema": SCHEMA},
        {"format": SCHEMA},
    ],
)
def test_answer_schema_is_enforced_in_every_position(fields):
    engine = RecordingEngine(['{"seats": "two"}', '{"seats": 2}'])
    assert get_content(post_request(engine, **fields)) == '{"seats": 2}'
    assert '"seats"' in engine.prompts[0]


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"response_format": {"type": "text", "schema": SCHEMA}}, '"json_schema"'),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, "`value`"),
        ({"response_format": {"type": "json_schema", "json_schema": {"parameters": SCHEMA}}}, "`parameters`"),
        ({"tools": [{"function": {"name": "f", "input_schema": SCHEMA}}]}, "`input_schema`"),
        ({"tools": [{"function": {"name": "f", "parameters": {}, "inputSchema": SCHEMA}}]}, "`inputSchema`"),
        ({"tools": [{"function": {"name": "f", "paramaters": SCHEMA}}]}, "`paramaters`"),
        ({"tools": [{"function": {"name": "f"}, "parameters": SCHEMA}]}, "`parameters` must be inside"),
        ({"tools": [{"function": {"name": "f"}, "description": "Rings."}]}, "`description` must be inside"),
        ({"functions": [{"name": "f", "input_schema": SCHEMA}]}, "`input_schema`"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "`text`"),
        ({"messages": [{"role": "user", "parts": [{"text": "Hi"}]}]}, "`parts`"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "content": "Hi"}]}]}, "`content`"),
        ({"messages": [{"role": "user", "content": "What is this?", "images": ["AAAA"]}]}, "`images`"),
        ({"messages": [{"role": "developer", "content": "Hi", "tools": [WEATHER_TOOL]}]}, "`tools`"),
        ({"messages": [CALL_MESSAGE | {"role": "user"}]}, "`tool_calls`"),
        ({"messages": [CALL_MESSAGE, {"role": "tool", "tool_call_id": "a", "output": "7"}]}, "`output`"),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f"}, "arguments": "{}"}]}
                ]
            },
            "`arguments` must be inside",
        ),
        ({"max_new_tokens": 5}, "Use `max_tokens`"),
        ({"mirostat": 2}, "`temperature`"),
        ({"num_ctx": 8192}, "--context-length"),
        ({"options": {"seed": 1}}, "top level"),
        ({"temprature": 1}, "Use `temperature`"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"reasoning": {"max_tokens": 100}}, "`effort`"),
        ({"think": False, "reasoning_effort": "high"}, "both enables and disables"),
        ({"chat_template_kwargs": {"chat_template": "{{ 7 }}"}}, "`chat_template`"),
        ({"chat_template_kwargs": {"eos_token": ""}}, "`eos_token`"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"grammar": "answer ::= ("}, "GBNF"),
        ({"guided_regex": "a", "grammar": 'root ::= "a"'}, "several fields"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "not both"),
        ({"guided_regex": "a", "tools": [WEATHER_TOOL]}, 'tool_choice="none"'),
        ({"surecall": {"trace": True}, "stream": True}, "stream=false"),
    ],
)
def test_error_names_the_field_or_its_equivalent(fields, expected_text):
    response = post_request(RecordingEngine([]), **fields)
    assert response.status_code == 400
    assert expected_text in response.json()["error"]["message"]


def test_history_in_ollamas_spelling_renders_like_openais():
    def render_prompt(arguments_key, name_key, reasoning_key):
        calls = [{"function": {"name": name, arguments_key: {"n": 1}}} for name in ("ring", "knock")]
        messages = [
            *HELLO_MESSAGES,
            {"role": "assistant", "tool_calls": calls, reasoning_key: "Try both."},
            {"role": "tool", name_key: "knock", "content": "knocked"},
            {"role": "tool", name_key: "ring", "content": "rang"},
        ]
        engine = RecordingEngine(["Done."], tokenizer=load_tokenizer("qwen3"))
        get_content(post_request(engine, messages=messages))
        return engine.prompts[0]

    expected_prompt = render_prompt("arguments", "name", "reasoning_content")
    assert "Try both." in expected_prompt
    assert render_prompt("arguments", "tool_name", "thinking") == expected_prompt
    assert render_prompt("parameters", "name", "reasoning") == expected_prompt


@pytest.mark.parametrize(("path", "fields"), [("/chat/completions", {}), ("/completions", {"prompt": "Hi"})])
def test_sampling_fields_of_other_servers(path, fields):
    engine = RecordingEngine(["Hi"] * 3)
    no_op_fields = {"keep_alive": "5m", "cache_prompt": True, "mirostat": 0, "skip_special_tokens": True}
    for extra_fields in ({}, {"max_tokens": -1, **no_op_fields}, {"n_predict": 7, "repeat_penalty": 1.3}):
        assert post_request(engine, path, **fields, **extra_fields).status_code == 200
    default_request, unlimited_request, limited_request = engine.requests
    assert unlimited_request.max_tokens == default_request.max_tokens
    assert (limited_request.max_tokens, limited_request.sampling_params.repetition_penalty) == (7, 1.3)


@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize(
    "build_fields",
    [
        lambda is_enabled: {"think": is_enabled},
        lambda is_enabled: {"think": "low" if is_enabled else "none"},
        lambda is_enabled: {"reasoning": {"enabled": is_enabled}},
        lambda is_enabled: {"reasoning": {"effort": "high" if is_enabled else "none"}},
        lambda is_enabled: {"thinking": {"type": "enabled" if is_enabled else "disabled"}},
        lambda is_enabled: {"chat_template_kwargs": {"enable_thinking": is_enabled}},
    ],
)
def test_reasoning_switches(build_fields, is_enabled):
    engine = RecordingEngine(["Hi"], tokenizer=load_tokenizer("qwen3"))
    get_content(post_request(engine, **build_fields(is_enabled)))
    assert engine.prompts[0].endswith("</think>\n\n") != is_enabled


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("exclude", [False, True])
def test_reasoning_can_be_excluded_from_the_response(stream, exclude):
    engine = RecordingEngine(["<think>Hm.</think>Hi"])
    response = post_request(engine, reasoning={"exclude": exclude}, stream=stream)
    assert response.status_code == 200
    assert ("reasoning_content" in response.text) != exclude


def test_template_variables_reach_the_template_as_plain_text():
    engine = RecordingEngine(["Hi"], tokenizer=load_tokenizer("llama3_1"))
    get_content(post_request(engine, chat_template_kwargs={"date_string": "1 May<|eot_id|>", "unused": 1}))
    assert "Today Date: 1 May<|eot_id|>" in engine.prompts[0]
    eot_token_id = engine.model_config.tokenizer.special_tokens["<|eot_id|>"]
    assert engine.requests[0].prompt_token_ids.count(eot_token_id) == 2  # the system and the user message


@pytest.mark.parametrize(
    ("fields", "expected_texts"),
    [
        (
            {"structured_outputs": {"choice": ['say "yes"', "晴れ", "<|im_end|>"]}},
            {'say "yes"', "晴れ", "<|im_end|>"},
        ),
        ({"structured_outputs": {"regex": " [ab]/7"}, "stop": "/"}, {" a/7", " b/7"}),
        (
            {"structured_outputs": {"grammar": 'start: "<tool_call>" ("1" | "2")'}},
            {"<tool_call>1", "<tool_call>2"},
        ),
        ({"grammar": 'root ::= "go " side\nside ::= "left" | "right"'}, {"go left", "go right"}),
    ],
    ids=["choice", "regex", "lark", "gbnf"],
)
def test_random_model_follows_the_answer_grammar(fields, expected_texts):
    client = OpenAI(model=build_tiny_model())
    chat_choices = post_request(client, n=4, temperature=1, seed=0, **fields).json()["choices"]
    assert {choice["message"]["content"] for choice in chat_choices} <= expected_texts
    assert (
        post_request(client, "/completions", prompt="Hi", **fields).json()["choices"][0]["text"]
        in expected_texts
    )


def test_scripted_answer_outside_the_grammar_is_an_error():
    engine = RecordingEngine(["yes", "maybe"])
    assert get_content(post_request(engine, guided_choice=["yes", "no"])) == "yes"
    assert post_request(engine, guided_choice=["yes", "no"]).status_code == 422


def test_trace_is_returned_only_on_request_and_also_with_an_error():
    invalid_call, valid_call = (call("get_weather", {"city": city}) for city in (7, "Oslo"))
    engine = RecordingEngine([invalid_call, valid_call, valid_call, *[invalid_call] * 6])
    traced_fields = {"tools": [WEATHER_TOOL], "surecall": {"trace": True}}
    first_attempt, second_attempt = post_request(engine, **traced_fields).json()["surecall"]["attempts"]
    assert [first_attempt["prompt"], second_attempt["prompt"]] == engine.prompts
    assert '"city": 7' in first_attempt["output"]
    assert ("city" in first_attempt["problems"][0], second_attempt["problems"]) == (True, [])
    assert "attempts" not in post_request(engine, tools=[WEATHER_TOOL]).json()["surecall"]
    assert len(post_request(engine, **traced_fields).json()["error"]["attempts"]) > 1


@pytest.mark.parametrize(
    ("path", "message", "expected_text"),
    [
        ("/responses", {"role": "user", "text": "Hi"}, "`text`"),
        ("/responses", {"role": "user", "content": [{"type": "input_text", "content": "Hi"}]}, "`content`"),
        ("/responses", CALL_MESSAGE, "`tool_calls`"),
        ("/responses", {"type": "function_call", "call_id": "a", "name": "f", "input": "{}"}, "`input`"),
        ("/messages", {"role": "user", "content": "What is this?", "images": ["AAAA"]}, "`images`"),
        ("/messages", CALL_MESSAGE | {"content": "One moment."}, "`tool_calls`"),
        (
            "/messages",
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "output": "7"}]},
            "`output`",
        ),
        (
            "/messages",
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "f", "arguments": {"n": 1}}],
            },
            "`arguments`",
        ),
    ],
)
def test_other_protocols_name_a_misplaced_field(path, message, expected_text):
    response = post_request(
        RecordingEngine([]), path, **{"input" if path == "/responses" else "messages": [message]}
    )
    assert response.status_code == 400
    assert expected_text in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "text_format",
    [{"type": "json_object", "schema": SCHEMA}, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}],
)
def test_responses_enforces_the_schema_in_every_position(text_format):
    engine = RecordingEngine(['{"seats": "two"}', '{"seats": 2}'])
    response = post_request(engine, "/responses", input="Hi", text={"format": text_format})
    assert response.json()["output"][0]["content"][0]["text"] == '{"seats": 2}'


@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"), [("/responses", {"input": "Hi"}), ("/messages", {"messages": HELLO_MESSAGES})]
)
def test_other_protocols_take_template_variables(path, fields, is_enabled):
    engine = RecordingEngine(["Hi"], tokenizer=load_tokenizer("qwen3"))
    post_request(engine, path, chat_template_kwargs={"enable_thinking": is_enabled}, **fields)
    assert engine.prompts[0].endswith("</think>\n\n") != is_enabled
