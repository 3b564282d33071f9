"""Profile detection and prompt rendering, with each model family's real chat template and tokenizer."""

import json
import re

import pytest

from surecall.engines.options import Options
from surecall.generation.preprocessing import prepare_request
from surecall.protocols.chat_request import ChatRequest
from surecall.registry import ModelRegistry
from surecall.testing import ScriptedEngine, call
from tests import tiny_models
from tests.chat_requests import (
    HELLO_MESSAGES,
    MISTRAL_AND_LFM_TEMPLATES,
    QWEN_AND_LLAMA_TEMPLATES,
    TEMPLATE_PER_CALL_SYNTAX,
    WEATHER_TOOL,
    create_completion,
    create_scripted_client,
    make_tool,
    make_tool_with_schema,
)

parametrize_templates = pytest.mark.parametrize("template", [*TEMPLATE_PER_CALL_SYNTAX, "qwen3_5_think"])


def load_model(template):
    engine = ScriptedEngine([], tokenizer=tiny_models.load_tokenizer(template))
    return ModelRegistry(Options(engine=engine)).get_model()


def render_prompt(template, messages, **fields):
    model = load_model(template)
    request = ChatRequest(messages=messages, **fields).to_generation_request()
    return model.renderer.render(prepare_request(request, model).prompt_input)


def make_call_message(*arguments):
    calls = [
        {"id": f"call{index:05}", "type": "function", "function": {"name": "get_weather", "arguments": text}}
        for index, text in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def make_result_message(index, content):
    return {"role": "tool", "tool_call_id": f"call{index:05}", "content": content}


@pytest.mark.parametrize(
    ("template", "profile_name", "thinking"),
    [
        ("smollm2", "smollm2", "closed"),
        ("gemma", "generic", "closed"),
        ("phi3", "generic", "closed"),
        ("smollm3", "hermes", "optional"),
        ("qwen2_5", "hermes", "closed"),
        ("qwen3", "hermes", "optional"),
        ("qwen3_thinking_2507", "hermes", "open"),
        ("qwen3_coder", "qwen-xml", "closed"),
        ("qwen3_5_think", "qwen-xml", "open"),
        ("qwen3_5_nothink", "qwen-xml", "closed"),
        ("llama3_1", "llama3", "closed"),
        ("llama3_2", "llama3", "closed"),
        ("mistral_nemo", "mistral-list", "closed"),
        ("mistral_7b_v0_3", "mistral-list", "closed"),
        ("lfm2_2_5_v2", "python-list", "optional"),
    ],
)
def test_profile_is_detected_from_the_chat_template(template, profile_name, thinking):
    assert load_model(template).renderer.profile.name == profile_name
    assert render_prompt(template, HELLO_MESSAGES).thinking == thinking


@pytest.mark.parametrize(
    "template", [*QWEN_AND_LLAMA_TEMPLATES, *MISTRAL_AND_LFM_TEMPLATES, "smollm2", "gemma"]
)
def test_call_rendered_by_the_template_passes_grammar_and_parser(template):
    results = load_model(template).renderer.detected.round_trips
    assert "Paulo" in results[0].output
    assert all(result.passed for result in results)


@pytest.mark.parametrize("template", QWEN_AND_LLAMA_TEMPLATES)
def test_prompt_tokens_match_apply_chat_template(template):
    def build_messages(encode_arguments):
        system = {"role": "system", "content": "Be brief."}
        return [
            system,
            *HELLO_MESSAGES,
            make_call_message(encode_arguments({"city": "北京", "days": 2})),
            make_result_message(0, "Sunny"),
        ]

    expected_ids = tiny_models.load_tokenizer(template).apply_chat_template(
        build_messages(dict), tools=[WEATHER_TOOL], add_generation_prompt=True, return_dict=False
    )
    for tool_choice in ("required", "auto"):
        rendered = render_prompt(
            template, build_messages(json.dumps), tools=[WEATHER_TOOL], tool_choice=tool_choice
        )
        if template.startswith("llama") and tool_choice == "auto":
            assert "reply in plain words" in rendered.text
        else:
            assert list(rendered.token_ids) == expected_ids


@parametrize_templates
def test_user_text_never_becomes_a_special_token(template):
    tokenizer = load_model(template).tokenizer

    def get_special_token_ids(text):
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": f"Hi {text}"},
            make_call_message(json.dumps({text: text})),
            make_result_message(0, text),
        ]
        rendered = render_prompt(
            template, messages, tools=[make_tool("get_weather", **{text: {"description": text}})]
        )
        assert tokenizer.decode(rendered.token_ids) == rendered.text
        assert rendered.text.count(text) >= 6
        return [token for token in rendered.token_ids if token in tokenizer.special_tokens.values()]

    special_text = " ".join(tokenizer.special_tokens) + "\ufdd0\ufdd1" + "1\ufdd1"  # includes escape marks
    assert get_special_token_ids(special_text) == get_special_token_ids("harmless")


@pytest.mark.parametrize("key", ["think", "tool_call", "|im_end|", "x><|im_end|"])
def test_key_rendered_as_a_tag_never_becomes_a_special_token(key):
    tokenizer = load_model("qwen3_coder").tokenizer

    def get_special_token_ids(key):
        messages = [*HELLO_MESSAGES, make_call_message(json.dumps({key: 1})), make_result_message(0, "ok")]
        rendered = render_prompt("qwen3_coder", messages, tools=[make_tool("get_weather", city={key: "x"})])
        assert f"<{key}>x</{key}>" in rendered.text
        return [token for token in rendered.token_ids if token in tokenizer.special_tokens.values()]

    assert get_special_token_ids(key) == get_special_token_ids("harmless")


@parametrize_templates
def test_parallel_calls_and_results_keep_call_order(template):
    messages = [
        *HELLO_MESSAGES,
        make_call_message('{"city": "Oslo"}', '{"city": "Lima"}'),
        make_result_message(1, "warm"),
        make_result_message(0, "chilly"),
    ]
    for tools in ([WEATHER_TOOL], None):
        text = render_prompt(template, messages, tools=tools).text
        assert text.index("Oslo") < text.index("Lima") < text.index("warm")
        assert text.index("Oslo") < text.index("chilly") < text.index("warm")
        assert '\\"city' not in text
        assert "None" not in text


@parametrize_templates
def test_system_text_is_never_dropped(template):
    messages = [
        {"role": "developer", "content": "Answer in Dutch."},
        {
            "role": "system",
            "content": [{"type": "text", "text": "First."}, {"type": "text", "text": "Second."}],
        },
        *HELLO_MESSAGES,
        {"role": "assistant", "content": "Hallo"},
        {"role": "developer", "content": "Now be formal."},
        {"role": "user", "content": "Weather?"},
        {"role": "user", "content": "Please."},
        make_call_message("{}"),
        make_result_message(0, "Sunny"),
    ]
    text = render_prompt(template, messages, tools=[WEATHER_TOOL]).text
    for expected in ("Answer in Dutch.", "First.\nSecond.", "Now be formal.", "Weather?", "Please.", "Sunny"):
        assert expected in text
    assert (
        "Alone."
        in render_prompt(template, [{"role": "system", "content": "Alone."}], tools=[WEATHER_TOOL]).text
    )


@parametrize_templates
@pytest.mark.parametrize(
    "arguments",
    ['{"city": "att', "", "null", "not json", "[1]", '"{\\"city\\": \\"att\\"}"', "[" * 600 + "]" * 600],
    ids=lambda text: text[:20],
)
def test_malformed_arguments_in_history_are_rendered(template, arguments):
    text = render_prompt(
        template,
        [*HELLO_MESSAGES, make_call_message(arguments), make_result_message(0, "It failed")],
        tools=[WEATHER_TOOL],
    ).text
    assert "It failed" in text
    assert "None" not in text
    assert "att" in text or "att" not in arguments


@parametrize_templates
def test_numbers_in_history_keep_their_text(template):
    numbers = ["72057594037927937", "0.10", "3e25", "0.1234567890123456789012"]
    arguments = "{" + ", ".join(f'"n{index}": {text}' for index, text in enumerate(numbers)) + "}"
    text = render_prompt(
        template, [*HELLO_MESSAGES, make_call_message(arguments), make_result_message(0, "ok")]
    ).text
    assert all(number in text and f'"{number}' not in text and f"'{number}" not in text for number in numbers)


@parametrize_templates
def test_prompt_contains_the_full_schema(template):
    nested = {
        "type": "object",
        "properties": {"階": {"minimum": 17, "default": 42, "description": "Which floor"}},
    }
    response_format = {
        "type": "json_schema",
        "json_schema": {"schema": {"properties": {"verdict": {"description": "Say so"}}}},
    }
    text = render_prompt(
        template, HELLO_MESSAGES, tools=[make_tool("go", place=nested)], response_format=response_format
    ).text
    assert all(part in text for part in ("階", "17", "42", "Which floor", "verdict", "Say so"))


def test_prompt_has_one_bos_token():
    assert (
        render_prompt("llama3_1", HELLO_MESSAGES).token_ids.count(
            tiny_models.load_tokenizer("llama3_1").bos_token_id
        )
        == 1
    )


@pytest.mark.parametrize("template", ["smollm2", "gemma", "qwen2_5", "qwen3", "qwen3_coder", "llama3_2"])
def test_next_prompt_extends_the_previous_prompt_and_call(template):
    client, engine = create_scripted_client(
        call("get_weather", {"days": 2, "city": "Oslo"}), "Sunny", template=template
    )
    message = create_completion(client, tools=[WEATHER_TOOL]).choices[0].message
    tool_result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    create_completion(client, [*HELLO_MESSAGES, message, tool_result], tools=[WEATHER_TOOL])
    call_text = load_model(template).syntax.format_calls(
        [("get_weather", message.tool_calls[0].function.arguments)]
    )
    assert engine.prompts[1].startswith(engine.prompts[0] + call_text)


def test_prompts_can_be_overridden(tmp_path):
    (tmp_path / "generic_tools.jinja").write_text("\ufeffUse {{ tools[0].name }}.\r\n", encoding="utf-8")
    client, engine = create_scripted_client("Hi", prompts=tmp_path)
    create_completion(client, tools=[WEATHER_TOOL])
    assert "\n\nUse get_weather.<|im_end|>" in engine.prompts[0]


def make_message(role, content):
    return {"role": role, "content": content}


CALL_AND_RESULT = [make_call_message('{"city": "word1"}'), make_result_message(0, "word2")]


@parametrize_templates
@pytest.mark.parametrize(
    "messages",
    [
        [*CALL_AND_RESULT, make_message("user", "word3")],
        [make_message("assistant", "word1"), make_message("user", "word2")],
        [*HELLO_MESSAGES, *CALL_AND_RESULT, make_message("user", "word3")],
        [*HELLO_MESSAGES, *CALL_AND_RESULT, make_message("system", "word3")],
        [
            *HELLO_MESSAGES,
            CALL_AND_RESULT[0] | {"content": "word0"},
            CALL_AND_RESULT[1],
            make_message("assistant", "word3"),
            *HELLO_MESSAGES,
        ],
        [make_message("user", "word1"), make_message("assistant", ""), make_message("user", "word2")],
        [make_message("user", "word1"), make_result_message(0, "word2")],
    ],
    ids=[
        "leading call",
        "leading assistant",
        "user after result",
        "system after result",
        "text with call",
        "empty assistant",
        "orphan result",
    ],
)
def test_unusual_history_loses_no_content(template, messages):
    text = render_prompt(template, messages, tools=[WEATHER_TOOL]).text
    for word in re.findall(r"word\d", json.dumps(messages)):
        assert word in text


def test_smollm2_tool_list_keeps_every_keyword():
    schema = {
        "type": "object",
        "title": "Arguments",
        "properties": {
            "to_city": {"type": "string", "title": "To City", "description": "Where to."},
            "seats": {"type": ["integer", "null"], "minimum": 1},
            "bag": {"$ref": "#/$defs/Bag"},
            "note": True,
        },
        "required": ["to_city"],
        "additionalProperties": False,
        "$defs": {"Bag": {"enum": ["小"]}},
    }
    tools = [
        make_tool_with_schema(schema, "book"),
        make_tool("ring"),
        make_tool_with_schema({"required": ["key"]}, "open"),
    ]
    assert render_prompt("smollm2", HELLO_MESSAGES, tools=tools).text.split("tools>")[1].splitlines()[
        1:-1
    ] == [
        "book",
        "- to_city (string): Where to.",
        '- seats (integer or null, optional): {"minimum": 1}',
        '- bag (any, optional): {"$ref": "#/$defs/Bag"}',
        "- note (any, optional)",
        'Schema: {"$defs": {"Bag": {"enum": ["小"]}}}',
        "",
        "ring: Does ring.",
        "",
        "open",
        'Schema: {"required": ["key"]}',
    ]
