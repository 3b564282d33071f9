"""Real-world schemas and the JSON Schema Test Suite, against the grammar and the validator."""

import json

import openai
import pytest

from surecall.errors import InvalidRequest
from surecall.schema.variants import get_variants
from surecall.testing import call
from tests.chat_requests import create_completion, create_scripted_client, make_tool_with_schema
from tests.grammar.grammar_checker import GrammarChecker
from tests.tiny_models import SHARED_DATA_DIRECTORY, requires_shared_data

pytestmark = requires_shared_data


def load_real_schemas():
    return [
        json.loads(line) for line in (SHARED_DATA_DIRECTORY / "real-schemas.jsonl").read_text().splitlines()
    ]


def has_undeclared_key(value, schema_text):
    if isinstance(value, dict):
        return any(
            json.dumps(key) not in schema_text or has_undeclared_key(child, schema_text)
            for key, child in value.items()
        )
    return isinstance(value, list) and any(has_undeclared_key(child, schema_text) for child in value)


def declares_no_argument(schema):
    return not any(
        variant.properties or "object" not in variant.types for variant in get_variants(schema, [schema.root])
    )


def is_returned_to_client(schema, value):
    client, _ = create_scripted_client(call("f", json.dumps(value)), max_repairs=0)
    try:
        return bool(
            create_completion(client, tools=[make_tool_with_schema(schema)]).choices[0].message.tool_calls
        )
    except (openai.UnprocessableEntityError, openai.BadRequestError):
        return False


def test_grammar_accepts_valid_instances_of_real_schemas():
    instance_count = 0
    rejected_ids = []
    for row in load_real_schemas():
        checker = GrammarChecker({"f": row["schema"]}, must_call=True)
        schema = checker.schemas["f"]
        for value in (test["data"] for test in row["tests"] if test["valid"]):
            assert not schema.find_issues(value), row["id"]
            # The grammar rejects undeclared keys by design.
            if has_undeclared_key(value, json.dumps(row["schema"])) or declares_no_argument(schema):
                continue
            instance_count += 1
            if not checker.accepts_call(value):
                rejected_ids.append(row["id"])
    print(f"rejected {len(rejected_ids)} of {instance_count}")
    assert instance_count > 250
    assert len(rejected_ids) < instance_count / 100, rejected_ids


def test_only_valid_instances_of_real_schemas_are_returned():
    for row in load_real_schemas():
        for test in row["tests"]:
            assert is_returned_to_client(row["schema"], test["data"]) == test["valid"], row["id"]


@pytest.mark.parametrize(
    "path",
    sorted((SHARED_DATA_DIRECTORY / "json-schema-test-suite").glob("*.json")),
    ids=lambda path: path.stem,
)
def test_validator_agrees_with_the_json_schema_test_suite(path):
    for case in json.loads(path.read_text()):
        try:
            checker = GrammarChecker(
                {},
                answer_schema={"allOf": [case["schema"]]}
                if isinstance(case["schema"], bool)
                else case["schema"],
            )
        except InvalidRequest as error:
            assert "never fetched" in error.message or not any(test["valid"] for test in case["tests"])  # noqa: PT017
            continue
        for test in case["tests"]:
            is_valid = not checker.answer_schema.find_issues(test["data"])
            # The suite treats `format` as an annotation, but surecall asserts it.
            assert is_valid == test["valid"] or (path.stem == "format" and not is_valid), test["description"]
            if checker.grammar.answer_is_exact and not is_valid:
                assert not checker.accepts_text(json.dumps(test["data"], ensure_ascii=False)), test[
                    "description"
                ]
