"""Loading and scoring BFCL cases. benchmarks/scorer_agreement.py compares the scores with bfcl-eval's."""

import pytest

from surecall.errors import InvalidRequest
from surecall.evals import read_cases, score
from surecall.schema.validation import Schema
from tests.evals.sample_cases import write_jsonl
from tests.tiny_models import SHARED_DATA_DIRECTORY, requires_shared_data


def load_bfcl_case(directory, bfcl_schema, answers, case_id="simple_python_0"):
    function = {
        "name": "a.f",
        "parameters": {"type": "dict", "properties": {"x": bfcl_schema}, "required": []},
    }
    if answers is not None:
        ground_truth = {"id": case_id, "ground_truth": [{"a.f": {"x": answers}}]}
        write_jsonl(directory / "possible_answer" / "BFCL.json", [ground_truth])
    record = {"id": case_id, "question": [[{"role": "user", "content": "?"}]], "function": [function]}
    return read_cases(write_jsonl(directory / "BFCL.json", [record]))[0]


@pytest.mark.parametrize(
    ("bfcl_schema", "answers", "matching", "mismatching"),
    [
        ({"type": "string"}, ["New York, NY"], ["new-york ny"], ["New York", 1]),
        ({"type": "integer"}, [5], [5], [5.0, "5"]),
        ({"type": "float"}, [5.0], [5, 5.0], [5.1, 10**400]),
        ({"type": "integer"}, ["my_count"], ["my_count"], ["my count"]),
        ({"type": "array", "items": {"type": "float"}}, [[1.0, 2.0]], [[1.0, 2.0]], [[1, 2], [2.0, 1.0]]),
        ({"type": "dict"}, [{"a": ["B"], "c": ["", 1]}], [{"a": "b"}], [{"c": 1}, {"a": "b", "d": 1}]),
        ({"type": "array", "items": {"type": "dict"}}, [[{"a": [1]}]], [[{"a": 1}]], [[], [1], [{"a": 2}]]),
    ],
)
def test_values_match_by_bfcl_rules(tmp_path, bfcl_schema, answers, matching, mismatching):
    case = load_bfcl_case(tmp_path, bfcl_schema, answers)
    accepted = [value for value in matching + mismatching if score(case, [("a.f", {"x": value})]).right]
    assert repr(accepted) == repr(matching)  # `repr` distinguishes 5 from 5.0


@pytest.mark.parametrize(("answers", "is_correct"), [([1, ""], True), ([1], False)])
def test_an_empty_answer_makes_an_argument_optional(tmp_path, answers, is_correct):
    assert score(load_bfcl_case(tmp_path, {"type": "integer"}, answers), [("a.f", {})]).right is is_correct


@pytest.mark.parametrize(
    ("bfcl_schema", "schema"),
    [
        ({"type": "tuple", "items": {"type": "float"}}, {"type": "array", "items": {"type": "number"}}),
        ({"type": "any"}, {}),
        (
            {"type": "boolean", "enum": ["True", "either"]},
            {"type": ["boolean", "string"], "enum": [True, "either"]},
        ),
        ({"type": "array", "enum": ["a"]}, {"type": "array", "items": {"enum": ["a"]}}),
    ],
)
def test_types_are_converted_to_a_satisfiable_json_schema(tmp_path, bfcl_schema, schema):
    assert load_bfcl_case(tmp_path, bfcl_schema, [1]).schemas["a.f"]["properties"]["x"] == schema


@pytest.mark.parametrize(
    ("case_id", "expects_call"), [("live_irrelevance_1-0-0", False), ("live_relevance_1", True)]
)
def test_relevance_categories_need_no_ground_truth(tmp_path, case_id, expects_call):
    case = load_bfcl_case(tmp_path, {"type": "string"}, None, case_id)
    assert score(case, [("a.f", {})]).right == expects_call
    assert score(case, []).right == (not expects_call)


@pytest.mark.parametrize(
    ("case_id", "message"), [("multiple_0", "possible_answer"), ("simple_java_0", "Python")]
)
def test_a_case_that_cannot_be_scored_is_rejected(tmp_path, case_id, message):
    with pytest.raises(InvalidRequest, match=message):
        load_bfcl_case(tmp_path, {"type": "string"}, None, case_id)


@requires_shared_data
def test_the_published_files_load_unmodified():
    cases = read_cases(SHARED_DATA_DIRECTORY / "bfcl")
    assert (len(cases), sum(case.wants_call for case in cases)) == (800, 600)
    for case in cases[::10]:
        for name, schema in case.schemas.items():
            assert Schema(schema, name).find_issues([])
