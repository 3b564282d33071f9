"""Validation results and time limits."""

import json

import pytest

from surecall.schema.validation import Schema
from tests.grammar.grammar_checker import (
    STRING,
    GrammarChecker,
    make_tagged_union_schema,
)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "^(a|aa)+$"}, "a" * 80 + "!"),
        ({"pattern": "^(a|aa)+$", "enum": ["a" * count + "!" for count in range(80, 999)]}, "b"),
        (json.loads('{"unevaluatedProperties": false, "anyOf": [' * 30 + "{}" + "]}" * 30), {"a": 1}),
        ({"format": "iri"}, "http://é.example/" + "aé" * 10_000 + " "),
        ({"format": "duration"}, "P1E1000000D"),
        ({"format": "regex"}, "a{99999999999999999999}"),
        ({"patternProperties": {"^(a|aa)+$": True}, "unevaluatedProperties": False}, {"a" * 80 + "!": 1}),
        (
            {
                "$ref": "#/$defs/0",
                "$defs": {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
                | {"40": STRING},
            },
            1,
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_pathological_schema_does_not_hang(schema, value, monkeypatch):
    monkeypatch.setattr("surecall.schema.validation.VALIDATION_TIMEOUT_SECONDS", 0.1)
    assert GrammarChecker({}, answer_schema=schema).answer_schema.find_issues(value)


def test_multiple_of_uses_exact_decimal_arithmetic():
    schema = Schema({"multipleOf": 0.01}, "price")
    assert not schema.find_issues(19.99)
    assert schema.find_issues(19.995)


def test_issue_comes_from_the_matching_union_branch():
    [issue] = Schema(make_tagged_union_schema(5, 2), "f").find_issues({"v": {"kind": "k3", "f3_1": [1, 1]}})
    assert (issue.path, issue.rule) == ("v.f3_1", "uniqueItems")


def test_deep_value_of_recursive_union_validates_within_the_timeout():
    branches = [{"properties": {"of": {"$ref": "#"}, "op": {"const": op}}} for op in "abcdefghijkl"]
    value = {}
    for _ in range(20):
        value = {"of": value, "op": "l"}
    assert not Schema({"anyOf": branches}, "f").find_issues(value)
