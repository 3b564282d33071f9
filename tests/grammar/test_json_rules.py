"""Which schema keywords the grammar enforces, and which it leaves to the validator."""

import json
from random import Random

import pytest

from surecall.testing import call
from tests.chat_requests import (
    TEMPLATE_PER_CALL_SYNTAX,
    create_completion,
    create_scripted_client,
    get_tool_calls,
    make_tool_with_schema,
)
from tests.grammar.grammar_checker import (
    INTEGER,
    STRING,
    GrammarChecker,
    make_object_schema,
    make_tagged_union_schema,
)
from tests.schemas import generate_random_arguments


@pytest.mark.parametrize("template", TEMPLATE_PER_CALL_SYNTAX)
def test_valid_values_are_accepted_with_keys_in_any_order(template):
    random = Random(template)
    for _ in range(40):
        schema, value = generate_random_arguments(random)
        checker = GrammarChecker({"f": schema}, template, must_call=True)
        text = checker.syntax.format_calls([("f", json.dumps(value, ensure_ascii=False))])
        # Skip values that contain a marker: `encode` would turn it into a special token.
        tokens = checker.tokenizer.encode(text) if "</tool_call>" not in json.dumps(value) else None
        assert not checker.schemas["f"].find_issues(value)
        assert tokens is None or checker.accepts_tokens(tokens), text


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "integer", "minimum": 2, "exclusiveMinimum": True}, 3, 2),
        ({"type": "array", "items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [1, 2, 3], [1]),
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "string", "pattern": "b+"}, "abbc", "ac"),
        ({"properties": {"a": {"type": "string", "required": True}}, "type": "object"}, {"a": ""}, {}),
        (
            {"allOf": [make_object_schema(INTEGER), {"properties": {"b": STRING}}]},
            {"b": "", "v": 1},
            {"b": ""},
        ),
        ({"type": "object"}, {"shelf": "B2", "n": [{}]}, []),
        ({"type": "object", "properties": {}}, {"shelf": "B2"}, 1),
        ({"type": "object", "additionalProperties": INTEGER}, {"a": 1}, {"a": "1"}),
        ({"type": "object", "propertyNames": {"enum": ["a"]}}, {"a": 1}, {"b": 1}),
        (make_object_schema(INTEGER, additionalProperties=STRING), {"x": "", "v": 1}, {"v": ""}),
        ({"type": "object", "patternProperties": {"^x": INTEGER}}, {"x1": 1}, {"x1": ""}),
        ({"enum": ["a", "bbb", 1], "type": "string", "minLength": 2}, "bbb", "a"),
        ({"type": "string", "maxLength": 2}, "é🦩", "abc"),
        ({"anyOf": [make_object_schema(INTEGER), {"type": "array", "items": STRING}]}, ["a"], [1]),
        ({"anyOf": [{"not": {}}, STRING]}, "as Zod writes an optional string", 1),
        ({"oneOf": [{"const": f"c{index}", "title": "A choice"} for index in range(400)]}, "c7", "d"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, 1e-07, -1e-07),
        ({"type": "number", "minimum": -1e15}, 3e25, -3e25),
        ({"type": "integer", "divisibleBy": 2, "extends": {"minimum": 0}}, 4, 3),
        ({"$id": "#/properties/v", "type": "array", "items": {"$ref": "#/properties/v"}}, [[]], [1]),
        ({"type": "string", "definitions": {"unused": {"$ref": "#/gone"}}}, "a", 1),
    ],
)
def test_grammar_and_validator_both_enforce_keyword(schema, valid, invalid):
    checker = GrammarChecker({"f": make_object_schema(schema)}, must_call=True)
    assert checker.accepts_call({"v": valid})
    assert not checker.schemas["f"].find_issues({"v": valid})
    assert not checker.accepts_call({"v": invalid})
    assert checker.schemas["f"].find_issues({"v": invalid})


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "rejected_by_grammar"),
    [
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], [1, 1], ["a"]),
        ({"type": "string", "pattern": "^(?=.*1)", "maxLength": 3}, "a1", "ab", "1234"),
        ({"type": "integer", "minimum": 0, "not": {"const": 3}}, 2, 3, -1),
        ({"type": "integer", "minimum": 0, "maximum": 10**30}, 10**29, 10**31, -1),
        (
            make_object_schema(INTEGER, properties={"v": INTEGER, "w": INTEGER}, dependencies={"v": ["w"]}),
            {"v": 1, "w": 1},
            {"v": 1},
            {},
        ),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, 1, 3, "x"),
    ],
)
def test_only_the_unsupported_keyword_is_left_to_the_validator(schema, valid, invalid, rejected_by_grammar):
    checker = GrammarChecker({"f": make_object_schema(schema)}, must_call=True)
    assert checker.accepts_call({"v": valid})
    assert checker.accepts_call({"v": invalid})
    assert not checker.accepts_call({"v": rejected_by_grammar})
    client, _ = create_scripted_client(call("f", {"v": invalid}), call("f", {"v": valid}))
    assert get_tool_calls(
        create_completion(client, tools=[make_tool_with_schema(make_object_schema(schema))])
    ) == [("f", {"v": valid})]


@pytest.mark.parametrize("template", TEMPLATE_PER_CALL_SYNTAX)
def test_duplicate_and_undeclared_keys_are_rejected(template):
    checker = GrammarChecker(
        {"f": {"properties": {"colour": STRING, "size": INTEGER}}}, template, must_call=True
    )
    assert checker.accepts_call({"size": 1, "colour": "red"})
    assert not checker.accepts_call({"size": 1, "other": 2})
    duplicate_key_call = checker.syntax.format_calls([("f", '{"size": 1, "twin": 2}')]).replace(
        "twin", "size"
    )
    assert not checker.accepts_text(duplicate_key_call)


def test_object_with_more_than_64_keys():
    keys = [f"k{index}" for index in range(100)]
    checker = GrammarChecker(
        {"f": {"properties": dict.fromkeys(keys, INTEGER), "required": keys[:70]}}, must_call=True
    )
    assert checker.accepts_call(dict.fromkeys(reversed(keys), 1))
    assert not checker.accepts_call({"k0": 1})


def test_extra_whitespace_is_rejected():
    checker = GrammarChecker({"f": make_object_schema(INTEGER)}, must_call=True)
    assert checker.accepts_call('{"v": 1}')
    assert not checker.accepts_call('{"v": \n\n1}')
    assert not checker.accepts_call('{"v":   1}')


def test_references_resolve_within_each_tool():
    def make_reference_schema(schema):
        return make_object_schema({"$ref": "#/$defs/Item"}) | {"$defs": {"Item": schema}}

    tools = {
        "a": make_reference_schema(INTEGER),
        "b": make_reference_schema(STRING),
        "c": {"properties": {"next": {"$ref": "#"}}, "type": "object"},
    }
    checker = GrammarChecker(tools, must_call=True)
    assert checker.accepts_call({"v": 1}, "a")
    assert checker.accepts_call({"v": "x"}, "b")
    assert not checker.accepts_call({"v": "x"}, "a")
    assert checker.accepts_call({"next": {"next": {}}}, "c")
    assert not checker.accepts_call({"next": {"next": 1}}, "c")


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder"])
def test_forced_constant_containing_the_marker_is_escaped(template):
    checker = GrammarChecker(
        {"f": make_object_schema({"const": "a <tool_call> b"})}, template, must_call=True
    )
    matcher = checker.initial_matcher.copy()
    forced_tokens = []
    while tokens := matcher.compute_forced_tokens():
        matcher.consume_tokens(tokens)
        forced_tokens += tokens
    assert forced_tokens.count(checker.tokenizer.special_tokens["<tool_call>"]) == 1
    assert any(matcher.compute_bitmask())


def test_declared_keys_that_match_a_pattern_are_unambiguous():
    keys = [f"k{index}" for index in range(60)]
    schema = {"properties": dict.fromkeys(keys, INTEGER), "patternProperties": {"^k": INTEGER}}
    assert GrammarChecker({"f": schema}, must_call=True).accepts_call(dict.fromkeys(keys, 1))


@pytest.mark.parametrize(("branch_count", "key_count"), [(3, 2), (25, 4), (70, 10), (250, 10), (300, 1)])
@pytest.mark.parametrize("simplified", [False, True])
def test_union_of_many_objects_fits_the_matcher_limits(branch_count, key_count, simplified):
    checker = GrammarChecker(
        {"f": make_tagged_union_schema(branch_count, key_count)}, must_call=True, simplified=simplified
    )
    assert checker.accepts_call({"v": {"f2_0": [1], "kind": "k2"}})
    if branch_count < 100:
        assert not checker.accepts_call({"v": {"kind": "other"}})


def test_recursive_union_is_enforced_at_every_depth():
    reference = {"$ref": "#/$defs/term"}
    branches = [
        {"type": "object", "properties": {key: reference}, "required": [key]} for key in ("not", "abs")
    ]
    schema = {
        "properties": {"v": reference, "z": INTEGER},
        "$defs": {"term": {"anyOf": [*branches, INTEGER]}},
    }
    checker = GrammarChecker({}, answer_schema=schema)
    assert checker.grammar.answer_is_exact
    assert checker.accepts_text('{"v": {"not": {"abs": 1}}, "z": 1}')
    assert not checker.accepts_text('{"v": {"not": {"abs": "x"}}}')


def test_object_with_thousands_of_keys_is_accepted():
    schema = {"properties": {f"k{index}": INTEGER for index in range(3000)}}
    assert GrammarChecker({"f": schema}, must_call=True).accepts_call({"k2999": 1, "k0": 1})


def test_if_keyword_does_not_constrain_the_tested_property():
    schema = {"required": ["k"], "if": {"properties": {"k": {"const": "a"}}}, "then": {"required": ["x"]}}
    assert GrammarChecker({"f": schema}, must_call=True).accepts_call({"k": "b"})


@pytest.mark.parametrize("keyword", [{"minProperties": 1}, {"propertyNames": {"pattern": "^s"}}])
def test_tool_that_expects_undeclared_keys_accepts_them(keyword):
    assert GrammarChecker({"f": {"type": "object", **keyword}}, must_call=True).accepts_call({"shelf": "B2"})


@pytest.mark.parametrize(
    "keywords",
    [{"maxLength": 100}, {"minLength": 20, "maxLength": 2000}, {"pattern": r"^[\s\S]{1,255}$"}],
)
def test_length_limited_xml_string_is_accepted_token_by_token(keywords):
    checker = GrammarChecker({"f": make_object_schema(STRING | keywords)}, "qwen3_coder", must_call=True)
    matcher = checker.initial_matcher.copy()
    arguments = json.dumps({"v": "two lines\nwith </parameter> inside"})
    for token in checker.tokenizer.encode(checker.syntax.format_calls([("f", arguments)])):
        byte_index, bit_index = divmod(token, 8)
        assert matcher.compute_bitmask()[byte_index] & (1 << bit_index)
        matcher.consume_tokens([token])
    assert matcher.is_accepting
    assert not checker.accepts_call({"v": "word " * 500})
