import json
from collections import Counter
from pathlib import Path

import pytest

from surecall.errors import InvalidRequest
from surecall.evals import read_cases
from surecall.schema.validation import Schema
from tests.evals.sample_cases import (
    WEATHER_TOOL,
    load_case,
    make_case,
    make_city_cases,
    make_weather_call,
    write_jsonl,
)


def test_a_case_needs_only_a_question_tools_and_calls(tmp_path):
    write_jsonl(tmp_path / "tools.json", [[WEATHER_TOOL]])
    case = load_case(
        tmp_path, {"question": "Oslo?", "tools": "tools.json", "expected": make_weather_call("Oslo")}
    )
    assert case.id == "one-1"
    assert case.messages == [{"role": "user", "content": "Oslo?"}]
    assert case.tools == [{"type": "function", "function": WEATHER_TOOL}]
    assert [call.to_dict() for call in case.expected] == [make_weather_call("Oslo")]
    assert read_cases(tmp_path)[0].id == "one-1"


@pytest.mark.parametrize(
    "serialize",
    [
        lambda records: (
            "\ufeff" + "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
        ),
        lambda records: "\n".join(json.dumps(record, indent=2) for record in records),
        lambda records: json.dumps(records, indent=2),
    ],
)
def test_json_layout_does_not_affect_the_cases(tmp_path, serialize):
    records = make_city_cases("北京", "a\u2028b")
    (tmp_path / "cases.json").write_bytes(serialize(records).encode())
    assert [case.id for case in read_cases(tmp_path / "cases.json")] == ["北京", "a\u2028b"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "?", "tools": []}, '"expected" is missing'),
        ({"question": "?", "expected": []}, '"tools" is missing'),
        ({"tools": [], "expected": []}, 'needs a "question"'),
        (make_case("?", say="x"), "'say' is not a key"),
        (make_case("?", says=[18]), "phrase in quotes"),
        (make_case("?", {"name": "wether"}), "the tools are weather, clock"),
        (make_case("?", make_weather_call("Oslo", dyas=2)), "no argument 'dyas'"),
        (make_case("?", make_weather_call({"$oneof": [1]})), "is not a rule"),
        (make_case("?", tools=[{"name": "f", "Parameters": {}}]), 'Unknown key "Parameters"'),
        (
            make_case("?", messages=[{"role": "assistant", "tool_calls": [make_weather_call("Oslo")]}]),
            'a "function"',
        ),
        (make_case("\ud83d"), "surrogates"),
        (make_case("first"), "used twice"),
        ("text", "must be a JSON object"),
    ],
)
def test_an_invalid_case_is_reported_with_its_line_number(tmp_path, record, message):
    with pytest.raises(InvalidRequest, match=f"cases.jsonl, line 2: .*{message}"):
        read_cases(write_jsonl(tmp_path / "cases.jsonl", [make_case("first"), record]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "contains no cases"),
        (b'\n{"a": ', "line 2: not valid JSON"),
        (b'{"id": 1, "id": 2}', "appears more than once"),
        (b"[" * 100_000, "not valid JSON"),
        ("{}".encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=range(5),
)
def test_a_malformed_file_is_rejected(tmp_path, content, message):
    (tmp_path / "cases.jsonl").write_bytes(content)
    with pytest.raises(InvalidRequest, match=message):
        read_cases(tmp_path / "cases.jsonl")


def test_the_conversations_dataset_is_consistent():
    cases = read_cases(Path(__file__).parents[2] / "benchmarks" / "conversations.jsonl")
    tag_counts = Counter(tag for case in cases for tag in case.tags)
    assert tag_counts["zh"] * 3 == len(cases) == 60
    assert tag_counts.keys() == {"answer", "chain", "recover", "ask", "follow-up", "en", "zh"}
    for case in cases:
        assert case.expected or case.says, case.id
        for call in case.expected:
            assert call.arguments.keys() == set(case.schemas[call.name]["required"]), case.id
        for message in case.messages:
            for call in message.get("tool_calls", []):
                schema = Schema(case.schemas[call["function"]["name"]], case.id)
                assert not schema.find_issues(json.loads(call["function"]["arguments"]))
