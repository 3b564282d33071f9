"""The relaxed grammar, and whitespace in JSON answers."""

import json

import pytest

from tests.grammar.grammar_checker import INTEGER, STRING, GrammarChecker, make_object_schema


@pytest.mark.parametrize("template", ["smollm2", "qwen3_coder", "lfm2_2_5_v2"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (INTEGER | {"maximum": 1000}, 2500),
        (INTEGER, 19.99),
        (INTEGER, "12B"),
        (STRING | {"maxLength": 6}, "123456789"),
        (STRING | {"format": "date"}, "June 31"),
        ({"anyOf": [{"enum": ["red", None]}, {"const": "blue"}]}, "purple"),
        ({"type": "array", "items": {"enum": [1, 2]}, "maxItems": 1}, [1, 3]),
    ],
)
def test_relaxed_grammar_accepts_a_forbidden_value(schema, value, template):
    tools = {"f": make_object_schema(schema)}
    full_checker = GrammarChecker(tools, template)
    call_text = full_checker.syntax.format_calls([("f", json.dumps({"v": value}))])
    # In a Python-style call, the full grammar enforces string keywords only between double quotes.
    assert not full_checker.accepts_text(call_text.replace("'", '"'))
    checker = GrammarChecker(tools, template, relaxed=True)
    assert checker.accepts_call({"v": value})
    assert not checker.accepts_call({"other": value})


def test_relaxed_grammar_keeps_discriminators_and_bounds_a_repetition():
    branches = [{"type": "object", "properties": {"kind": {"const": kind}}} for kind in ("cat", "dog")]
    schema = make_object_schema({"anyOf": [*branches, STRING | {"maxLength": 6}]})
    checker = GrammarChecker({"f": schema}, relaxed=True)
    assert checker.accepts_call({"v": {"kind": "dog"}})
    assert not checker.accepts_call({"v": {"kind": "fox"}})
    assert not checker.accepts_call({"v": "a" * 200})


@pytest.mark.parametrize(("indent", "is_accepted"), [(None, True), (2, True), ("\t", True), (40, False)])
def test_json_answer_may_have_bounded_indentation(indent, is_accepted):
    checker = GrammarChecker({}, answer_schema=make_object_schema({"type": "array", "items": INTEGER}))
    assert checker.accepts_text(json.dumps({"v": [1, 2]}, indent=indent)) == is_accepted
    assert not checker.accepts_text('{\n\n"v": []}')


def test_full_grammar_keeps_exponents_within_the_range_of_a_float():
    tools = {"f": make_object_schema({"type": "number"})}
    assert GrammarChecker(tools).accepts_call('{"v": 1e299}')
    assert not GrammarChecker(tools).accepts_call('{"v": 1e400}')
    assert GrammarChecker(tools, relaxed=True).accepts_call('{"v": 1e400}')
