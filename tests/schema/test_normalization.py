"""Schema checks, and conversion to the normalized form."""

import json

import openai
import pytest

from surecall.schema.normalization import convert_nullable
from surecall.schema.validation import Schema
from surecall.schema.variants import get_variants
from tests.chat_requests import (
    create_completion,
    create_scripted_client,
    make_tool,
    make_tool_with_schema,
)
from tests.grammar.grammar_checker import (
    STRING,
    GrammarChecker,
    make_object_schema,
)


@pytest.mark.parametrize(
    ("schema", "expected_text"),
    [
        (make_object_schema({"type": "text"}), "#/properties/v/type"),
        (make_object_schema({"$ref": "#/$defs/Gone"}), "#/properties/v/$ref"),
        (make_object_schema({"$ref": "http://127.0.0.1:9/s.json"}), "never fetched"),
        (make_object_schema({"pattern": "("}), "#/properties/v"),
        (make_object_schema({"pattern": "((a{999}){999}){999}"}), "limit"),
        (make_object_schema({"minLength": -1}), "#/properties/v/minLength"),
        (make_object_schema("string"), "#/properties/v"),
        (make_object_schema(False), "no value can satisfy"),
        ({"properties": []}, "#/properties"),
        ({"required": "v"}, "#/required"),
        ({"$ref": "#"}, "cycle"),
        (make_object_schema({"$ref": "#"}), "no value can satisfy"),
        (
            make_object_schema({"type": "array", "minItems": 1, "items": {"$ref": "#"}}),
            "no value can satisfy",
        ),
        (make_object_schema({"anyOf": [{"$ref": "#"}, {"$ref": "#/properties/v/anyOf/0"}]}), "no value can"),
        (make_object_schema({"pattern": "^([a-z]x){40000}$"}), "limit"),
        (make_object_schema({"allOf": [{"pattern": f"({letter}x){{9000}}"} for letter in "abc"]}), "limit"),
        ({"$ref": 7}, "#/$ref"),
        (json.loads('{"items": ' * 70 + "{}" + "}" * 70), "deeper"),
    ],
)
def test_invalid_schema_returns_400_with_tool_name_and_path(schema, expected_text):
    client, _ = create_scripted_client("Fine")
    with pytest.raises(openai.BadRequestError) as exc_info:
        create_completion(
            client, tools=[make_tool("good"), make_tool_with_schema(schema, "faulty")], stream=True
        )
    assert "faulty" in exc_info.value.body["message"]
    assert expected_text in exc_info.value.body["message"]
    assert create_completion(client).choices[0].message.content == "Fine"


def test_nullable_is_ignored_when_the_schema_declares_a_draft():
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "string", "nullable": True}
    assert Schema(schema, "f").find_issues(None)


def test_unknown_format_is_ignored():
    assert GrammarChecker({}, answer_schema=STRING | {"format": "password"}).grammar.answer_is_exact


def test_default_and_description_are_kept_for_speculative_decoding():
    schema = Schema(STRING | {"default": "celsius", "description": "Such as 'kelvin'."}, "f")
    [variant] = get_variants(schema, [schema.root])
    assert variant.get_keyword_values("default") == ["celsius"]
    assert variant.get_keyword_values("description") == ["Such as 'kelvin'."]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "enum": ["a"]},
        {"enum": ["a"]},
        {"type": "string", "const": "a"},
        {"type": ["string", "boolean"]},
        {"allOf": [STRING]},
        {"$ref": "#/$defs/text"},
    ],
)
def test_nullable_accepts_null_alongside_other_keywords(schema):
    parameters = make_object_schema(schema | {"nullable": True}) | {"$defs": {"text": STRING}}
    checker = GrammarChecker({"f": parameters}, must_call=True)
    for value, is_valid in [(None, True), ("a", True), (1, False)]:
        assert checker.accepts_call({"v": value}) == is_valid
        assert (checker.schemas["f"].find_issues({"v": value}) == []) == is_valid


def test_nullable_type_error_names_the_expected_types():
    [issue] = Schema(STRING | {"nullable": True}, "f").find_issues(1)
    assert issue.message == "1 is not of type 'string', 'null'"


def test_convert_nullable_returns_a_union_by_default():
    assert convert_nullable(STRING | {"nullable": True}) == {"anyOf": [STRING, {"type": "null"}]}
    assert convert_nullable(STRING | {"nullable": False}) == STRING


def test_optional_property_without_a_finite_value_is_not_generated():
    endless = make_object_schema({"$ref": "#/$defs/Endless"})
    checker = GrammarChecker(
        {"f": {"properties": {"a": STRING, "b": endless}, "$defs": {"Endless": endless}}}
    )
    assert checker.accepts_call({"a": "x"})
    assert '"b' not in checker.grammar.text.replace("\\", "")


@pytest.mark.parametrize(
    "annotation",
    [{"description": "Write '$id': '#name'."}, {"default": {"$id": "#name"}}, {"examples": [{"$id": "#"}]}],
)
def test_text_that_mentions_id_does_not_change_the_dialect(annotation):
    # Draft 7 has no `$anchor`.
    document = make_object_schema({"$ref": "#name"}, **annotation) | {
        "$defs": {"N": {"$anchor": "name", **STRING}}
    }
    assert [issue.rule for issue in Schema(document, "f").find_issues({"v": 1})] == ["type"]
