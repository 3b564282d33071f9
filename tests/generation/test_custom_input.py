"""Custom tools: free text, and input that must match the tool's own grammar."""

import re

import openai
import pytest

from surecall import OpenAI
from surecall.testing import ScriptedEngine, call
from tests.chat_requests import HELLO_MESSAGES, create_completion, create_scripted_client
from tests.protocols.test_responses import create_response, parametrize_stream
from tests.tiny_models import build_tiny_model, load_tokenizer

EDIT_GRAMMAR = 'start: "BEGIN" LF line+ "END"\nline: ("+" | "-") /.*/ LF\n%import common.LF\n'
VALID_EDIT = 'BEGIN\n+ print("é\\n")\n-\nEND'
INVALID_EDIT = "BEGIN\nprint(1)\nEND"


def make_custom_tool(definition=EDIT_GRAMMAR, syntax="lark"):
    input_format = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "edit", "format": input_format}


def call_edit(text):
    return call("edit", {"input": text})


@parametrize_stream
@pytest.mark.parametrize("template", [None, "qwen3_coder", "lfm2_2_5_v2"])
def test_input_that_does_not_parse_is_generated_again(stream, template):
    client, engine = create_scripted_client(call_edit(INVALID_EDIT), VALID_EDIT, template=template)
    response = create_response(client, stream, tools=[make_custom_tool()])
    assert [(item.type, item.input) for item in response.output] == [("custom_tool_call", VALID_EDIT)]
    assert response.surecall["repairs"] == 1
    assert "in line 2" in engine.prompts[1]


def test_regeneration_is_constrained_by_the_tools_grammar(monkeypatch):
    grammars = []
    generate = ScriptedEngine.generate

    def record_grammar(engine, request, cancel_event):
        grammars.append(request.grammar)
        return generate(engine, request, cancel_event)

    monkeypatch.setattr(ScriptedEngine, "generate", record_grammar)
    client, engine = create_scripted_client(call_edit(INVALID_EDIT), VALID_EDIT)
    create_response(client, tools=[make_custom_tool()])
    tokenizer = engine.model_config.tokenizer
    for text, expected in ((VALID_EDIT, True), (INVALID_EDIT, False), ("BEGIN\n+<|im_start|>", False)):
        token_ids = tokenizer.encode(text)
        valid_count = tokenizer.create_matcher(grammars[1]).count_valid_tokens(token_ids)
        assert (valid_count == len(token_ids)) is expected


def test_random_model_writes_input_that_matches_the_grammar(monkeypatch):
    client = OpenAI(model=build_tiny_model(), device="cpu", speculate=False)
    model = client.model_registry.get_model()
    invalid_call = ScriptedEngine([call_edit("?")], tokenizer=load_tokenizer())
    generators = iter([invalid_call.generate, model.engine.generate])
    monkeypatch.setattr(model.engine, "generate", lambda *arguments: next(generators)(*arguments))
    tools = [make_custom_tool('start: "BEGIN " /[a-c]{3}/ " END"')]
    (item,) = create_response(client, tools=tools, tool_choice="required").output
    assert re.fullmatch("BEGIN [a-c]{3} END", item.input)


def test_input_that_never_parses_returns_422():
    client, _ = create_scripted_client(call_edit("1"), "12", "12345")
    with pytest.raises(openai.UnprocessableEntityError, match="unexpected '5'"):
        create_response(client, tools=[make_custom_tool(r"\d{4}", "regex")])


def test_truncated_regeneration_keeps_only_the_complete_calls():
    client, _ = create_scripted_client([call_edit("1"), call_edit("x")], "1" * 300)
    response = create_response(client, tools=[make_custom_tool(r"\d+", "regex")], max_output_tokens=200)
    assert (response.status, [item.input for item in response.output]) == ("incomplete", ["1"])


def test_free_text_input_round_trips_in_responses():
    text = ' "quoted"\n'
    client, engine = create_scripted_client(call_edit(text), "Done.")
    tools = [{"type": "custom", "name": "edit"}]
    (item,) = create_response(client, tools=tools, tool_choice=tools[0]).output
    assert item.input == text
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Saved."}
    create_response(client, tools=tools, input=[*HELLO_MESSAGES, item, result])
    assert engine.prompts[1].index(call_edit(text).arguments) < engine.prompts[1].index("Saved.")


def test_custom_tool_round_trips_in_chat():
    client, engine = create_scripted_client(call_edit("abc"), "2031", "Done.", call_edit("1999"))
    input_format = {"type": "grammar", "grammar": {"syntax": "regex", "definition": r"\d{4}"}}
    tools = [{"type": "custom", "custom": {"name": "edit", "format": input_format}}]
    message = create_completion(client, tools=tools, tool_choice=tools[0]).choices[0].message
    (tool_call,) = message.tool_calls
    assert (tool_call.type, tool_call.custom.name, tool_call.custom.input) == ("custom", "edit", "2031")
    result = {"role": "tool", "tool_call_id": tool_call.id, "content": "Saved."}
    create_completion(client, [*HELLO_MESSAGES, message, result], tools=tools)
    assert engine.prompts[-1].index("2031") < engine.prompts[-1].index("Saved.")
    chunks = client.chat.completions.create(model="any", messages=HELLO_MESSAGES, tools=tools, stream=True)
    deltas = [delta for chunk in chunks for delta in chunk.choices[0].delta.tool_calls or ()]
    assert [delta.custom for delta in deltas] == [{"name": "edit", "input": "1999"}]


@pytest.mark.parametrize(
    ("syntax", "definition", "expected_message"),
    [
        ("lark", "start: missing", "missing"),
        ("lark", "start: start", "no text matches"),
        ("lark", "start: <|im_start|>", "special token"),
        ("lark", 'start: "a" <[256]>', "special token"),
        ("lark", 'start: A\nA: ~"a"', "negation"),
        ("lark", '%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "%llguidance"),
        ("lark", '{"grammars": []}', "start with a rule"),
        ("lark", 'start: "a"\n}\nother: %lark {start: "b"', "expecting rule"),
        ("regex", "(?=a)b", "look-around"),
        pytest.param("regex", "a" * 100_001, "limit is 100,000", id="too_long"),
    ],
)
def test_invalid_grammar_returns_400(syntax, definition, expected_message):
    client, engine = create_scripted_client()
    with pytest.raises(openai.BadRequestError, match=f"tools.edit.*{expected_message}"):
        create_response(client, tools=[make_custom_tool(definition, syntax)])
    assert not engine.prompts


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("regex", "<a/@~>"), ("lark", '\ufeff// <b>\r\nstart: "<a/" /@~>/ "!" ~ 0..1\r\n')],
)
def test_reserved_characters_are_allowed_in_literals_and_comments(syntax, definition):
    client, _ = create_scripted_client(call_edit("<a/@~>"))
    (item,) = create_response(client, tools=[make_custom_tool(definition, syntax)]).output
    assert item.input == "<a/@~>"
