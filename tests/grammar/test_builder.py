"""The output grammar for each `tool_choice`, with each model family's real tokenizer."""

import pytest

from tests.chat_requests import TEMPLATE_PER_CALL_SYNTAX
from tests.grammar.grammar_checker import GrammarChecker

TOOLS = {
    "shelf.find": {"properties": {"mode": {"enum": ["slow"]}}},
    "shelf.find-book": {},
    "depot:count": {"type": "object", "properties": {}},
}
ANSWER_SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
parametrize_templates = pytest.mark.parametrize("template", TEMPLATE_PER_CALL_SYNTAX)


@parametrize_templates
def test_auto_accepts_text_or_valid_calls(template):
    checker = GrammarChecker(TOOLS, template, max_calls=2)
    call = checker.syntax.format_calls([("shelf.find", '{"mode": "slow"}')])
    for text in ["Good evening.", "so a <", '{"name": "Fern", "height_cm": 40}', call]:
        assert checker.accepts_text(text), text
    assert all(checker.accepts_call({}, name) for name in TOOLS)
    assert not checker.accepts_text("")
    assert not checker.accepts_text(call.replace("slow", "turbo"))
    assert checker.syntax.marker_optional or not checker.accepts_call({}, "ring_gong")
    omitted_marker = checker.syntax.marker if checker.syntax.marker_optional else ""
    assert checker.accepts_text("Let me look.\n" + omitted_marker + call)


@parametrize_templates
def test_required_accepts_only_calls_up_to_max_calls(template):
    checker = GrammarChecker(TOOLS, template, must_call=True, max_calls=3)
    outputs = [checker.syntax.format_calls([("depot:count", "{}")] * count) for count in range(5)]
    assert [checker.accepts_text(text) for text in outputs] == [False, True, True, True, False]
    assert not checker.accepts_text("Good evening.")
    assert not checker.accepts_text("Sure. " + outputs[1])


@parametrize_templates
def test_none_rejects_the_marker_as_special_token_or_plain_text(template):
    checker = GrammarChecker({}, template)
    assert checker.accepts_text("I cannot ring it.")
    assert not checker.accepts_text(f"Now {checker.syntax.marker}")
    assert not checker.accepts_tokens(checker.tokenizer.encode_plain(f"Now {checker.syntax.marker}"))


@parametrize_templates
def test_answer_schema_accepts_calls_or_json(template):
    checker = GrammarChecker(TOOLS, template, answer_schema=ANSWER_SCHEMA)
    assert checker.accepts_call({}, "depot:count")
    assert checker.accepts_text('{"name": "Fern"}')
    assert checker.accepts_text('{"name": "depot:count"}')
    assert not checker.accepts_text("Fern")


@pytest.mark.parametrize("template", ["qwen3", "smollm2"])
@pytest.mark.parametrize("must_call", [True, False])
def test_thinking_is_unconstrained_and_the_answer_is_constrained(template, must_call):
    open_checker = GrammarChecker(TOOLS, template, must_call=must_call, thinking="open")
    optional_checker = GrammarChecker(TOOLS, template, must_call=must_call, thinking="optional")
    call = open_checker.syntax.format_calls([("depot:count", "{}")])
    reasoning = "Perhaps <tool_call>{broken</tool_call> will do.\n</think>\n\n"
    assert open_checker.accepts_text(reasoning + call)
    assert optional_checker.accepts_text("<think>\n" + reasoning + call)
    assert optional_checker.accepts_text(call)
    assert not open_checker.accepts_text(reasoning)
    assert not open_checker.accepts_text(reasoning + call.replace("depot", "store"))
    assert open_checker.accepts_text(reasoning + "Hello") != must_call


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder"])
def test_closing_tags_are_accepted_as_plain_text_inside_a_string(template):
    checker = GrammarChecker({"f": {"properties": {"text": {"type": "string"}}}}, template, must_call=True)
    before, after = checker.syntax.format_calls([("f", '{"text": "@"}')]).split("@")
    string_tokens = checker.tokenizer.encode_plain("end with </parameter> then </tool_call>")
    assert checker.accepts_tokens(
        checker.tokenizer.encode(before) + string_tokens + checker.tokenizer.encode(after)
    )
