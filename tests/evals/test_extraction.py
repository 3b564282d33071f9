"""Cases that have a schema and an expected object."""

import json

import pytest

from surecall import OpenAI
from surecall.errors import InvalidRequest
from surecall.evals import Cause, compare, connect, evaluate, load_run, score, summarize, write_report
from surecall.testing import ScriptedEngine
from tests.evals.mock_server import make_completion
from tests.evals.sample_cases import WEATHER_TOOL, load_case, make_case, write_jsonl

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {}, "pets": {"type": "array"}},
    "required": ["name"],
}
PETS = [{"kind": {"$one_of": ["cat", "kitten"]}, "age": {"$optional": True}}]
ANN = {"name": "Ann", "pets": [{"kind": "cat"}]}


def make_extraction_case(**fields):
    return {
        "question": "Ann has a cat.",
        "schema": SCHEMA,
        "expected": {"name": "Ann", "pets": PETS},
    } | fields


@pytest.mark.parametrize(
    ("value", "cause", "detail"),
    [
        ({"pets": [{"kind": "Kitten", "age": 1, "toy": None}], "name": "ann", "age": None}, None, ""),
        (ANN | {"name": "Bo"}, Cause.WRONG_VALUE, 'name is "Bo", not "Ann".'),
        (ANN | {"pets": [{"kind": "dog"}]}, Cause.WRONG_VALUE, 'pets[0].kind is "dog", not'),
        (ANN | {"pets": []}, Cause.WRONG_VALUE, "pets is [], not"),
        (ANN | {"pets": [{}]}, Cause.MISSING_FIELD, "pets[0].kind is missing."),
        (ANN | {"name": None}, Cause.MISSING_FIELD, "name is null."),
        (ANN | {"age": 0}, Cause.UNEXPECTED_FIELD, "age is 0, but should be omitted."),
        ([ANN], Cause.INVALID_OBJECT, "The text is not a JSON object."),
    ],
)
def test_the_verdict_names_the_field(tmp_path, value, cause, detail):
    verdict = score(load_case(tmp_path, make_extraction_case()), [], json.dumps(value))
    assert verdict.cause == cause
    assert verdict.detail.startswith(detail)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [WEATHER_TOOL]}, "not both"),
        ({"expected": []}, "must be the JSON object"),
        ({"expected": {"nmae": "Ann"}}, "no field 'nmae'"),
        ({"expected": {"pets": [{"$oneof": [1]}]}}, "is not a rule"),
        ({"expected": {"age": float("nan")}}, "Out of range float"),
        ({"schema": [SCHEMA]}, "must be a JSON Schema"),
        ({"schema": "absent.json"}, "Cannot read .*absent.json"),
    ],
)
def test_an_invalid_case_is_rejected_with_its_line(tmp_path, fields, message):
    with pytest.raises(InvalidRequest, match=f"line 1: .*{message}"):
        load_case(tmp_path, make_extraction_case(**fields))


def test_an_invalid_schema_is_rejected_before_any_request(tmp_path):
    case = load_case(tmp_path, make_extraction_case(schema={"type": "objekt"}))
    with pytest.raises(InvalidRequest, match="Case one-1"):
        evaluate([case], OpenAI(engine=ScriptedEngine([])))


def test_the_schema_is_sent_as_response_format_and_checked(tmp_path, server):
    (tmp_path / "person.json").write_text(json.dumps(SCHEMA, indent=2), encoding="utf-8-sig")
    case = load_case(tmp_path, make_extraction_case(schema="person.json", expected={"name": {"$any": True}}))
    server.respond = lambda body: make_completion(text='{"name": "Ann of Cleves"}')
    (result,) = evaluate([case], connect(server.url)).results
    assert server.request_bodies[0]["response_format"]["json_schema"]["schema"] == SCHEMA
    assert "tools" not in server.request_bodies[0]
    assert result.cause == Cause.INVALID_OBJECT
    assert "name" in result.detail


def test_a_mixed_run_counts_stores_and_reports_extraction_separately(tmp_path):
    path = write_jsonl(tmp_path / "cases.jsonl", [make_extraction_case(), make_case("Hello")])
    client = OpenAI(engine=ScriptedEngine([json.dumps(ANN | {"name": "<b>Bo"}), "Hi."]))
    run = evaluate(path, client, out=tmp_path / "run.jsonl")
    metrics = {name: (estimate.value, estimate.count) for name, estimate in summarize(run).items()}
    assert (metrics["extraction"], metrics["no_calls"], metrics["needless_calls"]) == ((0, 1), (1, 1), (0, 1))
    assert load_run(run.path) == run
    write_report(run, tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert "kitten" in html
    assert "&lt;b&gt;Bo" in html


@pytest.mark.parametrize(
    "change", [{"schema": SCHEMA | {"required": []}}, {"expected": ANN}], ids=["schema", "expected"]
)
def test_a_changed_case_is_not_compared(tmp_path, change):
    client = OpenAI(engine=ScriptedEngine(lambda prompt: json.dumps(ANN)))
    before = evaluate([load_case(tmp_path, make_extraction_case())], client)
    after = evaluate([load_case(tmp_path, make_extraction_case(**change))], client)
    with pytest.raises(InvalidRequest, match="no case in common"):
        compare(before, after)
