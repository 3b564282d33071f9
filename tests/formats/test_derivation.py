"""Formats derived from chat templates that the derivation has no entry for."""

import json

import openai
import pytest

from surecall import OpenAI
from surecall.engines.local.spec_decode.template_matcher import TemplateMatcher
from surecall.formats.overrides import dump_tool_format
from surecall.testing import ScriptedEngine
from tests.chat_requests import HELLO_MESSAGES, create_completion, get_tool_calls, make_tool
from tests.formats.invented_templates import END, TEMPLATES, build_template, build_tokenizer
from tests.recording_engine import RecordingEngine
from tests.tiny_models import read_chat_template

STRING = {"type": "string"}
STOP = {"type": "object", "properties": {"city": STRING, "paid": {"type": ["boolean", "null"]}}}
TOOLS = [
    make_tool(
        "plan.trip",
        ["code"],
        code=STRING,
        days={"type": "integer"},
        mode={"enum": ["rail", "sea"]},
        stops={"type": "array", "items": STOP},
    ),
    make_tool("you_ring"),
]
CALLS = [
    ("plan.trip", {"days": 12, "code": "0420", "stops": [{"paid": True, "city": "Łódź"}, {"paid": None}]}),
    ("you_ring", {}),
    ("plan.trip", {"code": 'a "b", c\n\tnull', "mode": "sea"}),
]
REASONING = "The user wants a trip."
ALL_TAGS_PATTERN = r"<[|/\w]+>|\[/?[A-Z]+\]"


def build_message(name, calls=(), content="", reasoning=""):
    """Return an assistant message in the dialect of the template `name`."""
    encode = (lambda values: json.dumps(values, ensure_ascii=False)) if name == "string-arguments" else dict
    tool_calls = [
        {"id": f"call{index:05}", "type": "function", "function": {"name": tool, "arguments": encode(values)}}
        for index, (tool, values) in enumerate(calls)
    ]
    if name == "null-content" and calls:
        content = None
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls}
    return message | {"reasoning_content": reasoning, "thinking": reasoning}


def render_chat(tokenizer, messages, is_prompt):
    return tokenizer.apply_chat_template(
        messages, tools=TOOLS, tokenize=False, add_generation_prompt=is_prompt
    )


@pytest.mark.parametrize("special_pattern", [r"<\|[^<>]+\|>", ALL_TAGS_PATTERN], ids=["plain", "special"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_own_rendering_passes_grammar_parser_and_draft(name, special_pattern):
    tokenizer = build_tokenizer(TEMPLATES[name], special_pattern)
    outputs = []
    engine = RecordingEngine(lambda _: outputs[-1], tokenizer=tokenizer)
    client = OpenAI(engine=engine)
    assert client.model_registry.get_model().renderer.detected.error is None
    prompt = render_chat(tokenizer, HELLO_MESSAGES, is_prompt=True)
    for calls, text, reasoning in [
        (CALLS[:1], "", REASONING),
        (CALLS, "", ""),
        (CALLS[1:], "On it.", ""),
        ([], "Hi.", REASONING),
    ]:
        turn = render_chat(tokenizer, [*HELLO_MESSAGES, build_message(name, calls, text, reasoning)], False)
        outputs.append(turn.removeprefix(prompt).removesuffix(f"{END}\n"))
        completion = create_completion(client, tools=TOOLS)
        message = completion.choices[0].message
        assert get_tool_calls(completion) == calls
        assert (message.content or "") == (text if text in turn else "")
        assert (getattr(message, "reasoning_content", None) or "") == (reasoning if reasoning in turn else "")
        assert completion.surecall["repairs"] == 0

        matcher = engine.model_config.tokenizer.create_matcher(engine.requests[-1].grammar)
        token_ids = tokenizer.encode(outputs[-1] + END)
        assert matcher.count_valid_tokens(token_ids) == len(token_ids), outputs[-1]
        if calls and not text:
            # The draft template still follows the output just before its last value ends.
            draft_matcher = TemplateMatcher(engine.requests[-1].draft_hints, earlier_outputs=b"")
            last_value = "sea" if "sea" in outputs[-1] else "Łódź"
            draft_matcher.consume_text(outputs[-1].partition(last_value)[0].encode())
            assert not draft_matcher.is_in_prose(), outputs[-1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_history_is_rendered_by_the_template(name):
    tokenizer = build_tokenizer(TEMPLATES[name])
    engine = ScriptedEngine("[/PONDER]Done.", tokenizer=tokenizer)
    result = {"role": "tool", "tool_call_id": "call00000", "content": "Booked."}
    request_message = build_message("string-arguments", CALLS[:1])
    create_completion(OpenAI(engine=engine), [*HELLO_MESSAGES, request_message, result], tools=TOOLS)
    expected = render_chat(tokenizer, [*HELLO_MESSAGES, build_message(name, CALLS[:1]), result], True)
    if name == "no-tool-list":
        assert engine.prompts[0].endswith(expected)
        assert "<|call|>tool_name\n~~~" in engine.prompts[0]
        assert "Does you_ring." in engine.prompts[0]
    else:
        assert engine.prompts[0] == expected


def request_completion(template, output, messages=HELLO_MESSAGES, **options):
    """Return the completion for the scripted `output`, and the engine."""
    engine = RecordingEngine(output, tokenizer=build_tokenizer(template))
    return create_completion(OpenAI(engine=engine, **options), messages, tools=TOOLS), engine


def is_accepted(engine, output):
    tokenizer = engine.model_config.tokenizer
    token_ids = tokenizer.encode(output + END)
    return tokenizer.create_matcher(engine.requests[-1].grammar).count_valid_tokens(token_ids) == len(
        token_ids
    )


RING_HISTORY = [
    *HELLO_MESSAGES,
    build_message("string-arguments", [("you_ring", {})]),
    {"role": "tool", "tool_call_id": "call00000", "content": "Rung."},
]
PLAIN_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|turn|>assistant\n\n"
)
TOOL_LIST = "{{ tools | tojson if tools }}"
RING_JSON = '{"name": "you_ring", "arguments": {}}'


@pytest.mark.parametrize(
    ("template", "output"),
    [
        (
            TOOL_LIST + 'Reply <act>{"tool": NAME, "args": ARGS}</act>.' + PLAIN_TEMPLATE,
            '<act>{"tool": "you_ring", "args": {}}</act>',
        ),
        (TOOL_LIST + "Reply with <|tool_call|> and a list." + PLAIN_TEMPLATE, f"<|tool_call|>[{RING_JSON}]"),
        ("{{ messages[0].tools }}" + PLAIN_TEMPLATE, f"<tool_call>\n{RING_JSON}\n</tool_call>"),
        (
            TOOL_LIST + PLAIN_TEMPLATE.replace("m.content", "m.content[0]['text']"),
            f"<tool_call>\n{RING_JSON}\n</tool_call>",
        ),
        (
            build_template(
                "{% if m.content is none %}<|call|>{{ f.name }} {{ f.arguments | tojson }}{% endif %}"
            ),
            "<|call|>you_ring {}",
        ),
        (
            build_template("<|call|>{{ c.id }}<|args|>{{ f.arguments | tojson }}"),
            "<|call|>functions.you_ring:0<|args|>{}",
        ),
    ],
    ids=["example", "special token", "tools in a message", "content parts", "null content", "name in the id"],
)
def test_template_keeps_its_tool_list_and_past_calls_use_its_syntax(template, output):
    completion, engine = request_completion(template, output, RING_HISTORY)
    assert get_tool_calls(completion) == [("you_ring", {})]
    assert is_accepted(engine, output)
    assert f"{output}{END}" in engine.prompts[0]
    assert engine.prompts[0].count("Does you_ring.") == 1
    assert "The tools, with JSON Schemas" not in engine.prompts[0]


def test_model_can_decline_with_an_empty_list():
    template = TOOL_LIST + "Reply with <|tool_call|> and a list." + PLAIN_TEMPLATE
    _, engine = request_completion(template, f"<|tool_call|>[{RING_JSON}]", RING_HISTORY)
    assert is_accepted(engine, "<|tool_call|>[]")


def test_result_is_marked_where_the_template_would_render_it_as_user_text():
    template = TOOL_LIST + "Reply with <|tool_call|> and a list." + PLAIN_TEMPLATE
    template = template.replace("m.role", "m.role.replace('tool', 'user')")
    _, engine = request_completion(template, "Done.", RING_HISTORY)
    assert f"<tool_response>\n{RING_HISTORY[-1]['content']}\n</tool_response>" in engine.prompts[0]


def test_response_template_supplies_what_the_chat_template_omits():
    tokenizer = build_tokenizer(TOOL_LIST + "Declared. " + PLAIN_TEMPLATE)
    calls_field = {
        "open_pattern": r"<run (?P<name>[\w.]+)>\s*",
        "close": "</run>",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<set (?P<key>\w+)>(?P<value>.*?)</set>"},
    }
    tokenizer.response_template = {
        "fields": {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls_field}
    }
    output = "<hm>Easy.</hm><run plan.trip><set code>7</set></run>"
    completion, engine = request_completion(tokenizer.chat_template, output)
    assert get_tool_calls(completion) == [("plan.trip", {"code": "7"})]
    assert completion.choices[0].message.reasoning_content == "Easy."
    assert is_accepted(engine, output)


def test_channel_may_precede_the_recipient():
    output = "<|lane|>work at=api.you_ring json<|body|>{}"
    completion, engine = request_completion(TEMPLATES["channel-header"], output)
    assert get_tool_calls(completion) == [("you_ring", {})]
    assert is_accepted(engine, output)


@pytest.mark.parametrize("ending", ["", "\n", "\n\n"])
def test_turn_can_end_after_any_complete_call(ending):
    output = f"<tool_call>\n{RING_JSON}\n</tool_call>{ending}"
    assert is_accepted(request_completion(PLAIN_TEMPLATE, output)[1], output)


def test_underivable_format_is_reported_and_a_template_override_corrects_it(tmp_path, caplog):
    # The name is written backwards, which no description can express.
    template = build_template("<|call|>{{ f.name }}{{ f.name[::-1] }}{{ f.arguments | tojson }}")
    engine = ScriptedEngine([], tokenizer=build_tokenizer(template))
    assert "cannot be derived" in OpenAI(engine=engine).model_registry.get_model().renderer.detected.error
    assert "surecall check" in caplog.text
    path = tmp_path / "template.jinja"
    path.write_text("\ufeff" + TEMPLATES["id-first"].replace("<|", "<!"), encoding="utf-8")
    detected = OpenAI(engine=engine, chat_template=path).model_registry.get_model().renderer.detected
    assert detected.profile.syntax.marker == "<!call|>"


@pytest.mark.parametrize("name", ["type-before-key", "own-quoting", "channels", "json-indented"])
def test_printed_format_loads_as_an_override(name, tmp_path):
    engine = ScriptedEngine([], tokenizer=build_tokenizer(TEMPLATES[name]))
    syntax = OpenAI(engine=engine).model_registry.get_model().syntax
    path = tmp_path / "format.json"
    path.write_bytes(b"\xef\xbb\xbf" + dump_tool_format(syntax).replace("\n", "\r\n").encode())
    model = OpenAI(engine=engine, tool_format=path).model_registry.get_model()
    assert (model.syntax, model.renderer.detected.error) == (syntax, None)
    assert (
        "disagrees"
        in OpenAI(engine=engine, tool_format="hermes").model_registry.get_model().renderer.detected.error
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "Invalid JSON"),
        ('{"marker": "<a>"}', "call_open: Field required"),
        ('{"marker": "<a>", "call_open": "<a>${name}", "call_close": "", "markr": ""}', "markr"),
        ('{"marker": "<a>", "call_open": "<a>", "call_close": ""}', "call_open must contain"),
        ('{"marker": "<b>", "call_open": "<a>${name}", "call_close": ""}', "must start with marker"),
    ],
)
def test_invalid_format_file_is_rejected(text, message, tmp_path):
    (tmp_path / "format.json").write_text(text)
    with pytest.raises(openai.BadRequestError, match=message):
        request_completion(PLAIN_TEMPLATE, "Hi.", tool_format=tmp_path / "format.json")


def test_template_strips_the_reasoning_in_past_content():
    template = PLAIN_TEMPLATE.replace("m.content", "m.content.split('<|/think|>')[-1]") + "{# <|think|> #}"
    past_answer = {"role": "assistant", "content": "<|think|>Secret<|/think|>Hi <|turn|>."}
    _, engine = request_completion(template, "Hi.", [*HELLO_MESSAGES, past_answer, *HELLO_MESSAGES])
    assert "assistant\nHi <|turn|>." in engine.prompts[0]
    turn_token_id = engine.model_config.tokenizer.special_tokens["<|turn|>"]
    assert engine.requests[0].prompt_token_ids.count(turn_token_id) == 5


@pytest.mark.parametrize(
    "name",
    [
        *("deepseek_r1_distill", "deepseekv3", "gemma4", "glm4moe", "gptoss", "inkling", "laguna"),
        *("lfm3", "minicpm5", "muse_spark", "nemotron_3_nano", "olmo3_instruct"),
    ],
)
def test_published_template_round_trips_in_its_own_format(name):
    engine = ScriptedEngine(
        [], tokenizer=build_tokenizer(read_chat_template(name), r"<[|｜][^\s<>]+>|<\w+\|>")
    )
    detected = OpenAI(engine=engine).model_registry.get_model().renderer.detected
    assert detected.error is None
    assert detected.round_trips[0].is_rendered_by_template
