"""Cases of the Berkeley Function Calling Leaderboard (BFCL), and its rules for matching argument values.

The rules reproduce the reference scorer, edge cases included, so that scores are comparable with
published ones. An "answer" is one of the values that BFCL's ground truth lists for an argument.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from .types import Case, ExpectedCall, ValueMatcher

_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
_PYTHON_TYPES: dict[str, type] = {
    "string": str,
    "any": str,
    "integer": int,
    "float": float,
    "number": float,
    "boolean": bool,
    "array": list,
    "tuple": list,
    "dict": dict,
    "object": dict,
}
# Converts single quotes to double quotes, and deletes the characters of the third argument.
_NORMALIZATION_TABLE = str.maketrans("'", '"', " ,./-_*^")
# An argument may be omitted if its answers include this value.
_OMITTED = ""
_MAX_FLOAT_BITS = 1023  # float() can overflow on a longer integer


def is_bfcl_record(record: dict[str, Any]) -> bool:
    return isinstance(record.get("question"), list) and record.keys().isdisjoint({"tools", "expected"})


def parse_bfcl_case(record: dict[str, Any], get_ground_truth: Callable[[str], list[dict[str, Any]]]) -> Case:
    """Convert a BFCL record. `get_ground_truth` returns the expected calls for a case id."""
    category = re.sub(r"_[\d-]+$", "", record["id"])
    if "function" not in record or len(record["question"]) != 1 or "java" in category:
        raise ValueError(f"BFCL's {category} cases are not supported, only its single-turn Python ones")
    functions = record["function"]
    # Reversed, so that the first of several functions with the same name takes precedence.
    parameters_by_name = {function["name"]: function["parameters"] for function in reversed(functions)}
    # The relevance and irrelevance categories only test whether a call is made, and have no ground truth.
    tests_relevance = category.endswith("relevance")
    ground_truth = [] if tests_relevance else get_ground_truth(record["id"])
    return Case(
        id=record["id"],
        messages=record["question"][0],
        tools=[_convert_function(function) for function in functions],
        expected=tuple(
            _build_expected_call(name, answers_by_key, parameters_by_name[name])
            for call in ground_truth
            for name, answers_by_key in call.items()
        ),
        tags=(category,),
        any_call=tests_relevance and not category.endswith("irrelevance"),
        bfcl=True,
    )


def _convert_function(function: dict[str, Any]) -> dict[str, Any]:
    parameters = _convert_schema(function["parameters"])
    return {"type": "function", "function": {**function, "parameters": parameters}}


def _convert_schema(bfcl_schema: dict[str, Any]) -> dict[str, Any]:
    """Convert a schema with BFCL's Python type names to JSON Schema."""
    schema = dict(bfcl_schema)
    if schema.get("type") == "any":
        del schema["type"]
    elif "type" in schema:
        schema["type"] = _JSON_TYPES.get(schema["type"], schema["type"])
    if "enum" in schema:
        _reconcile_enum(schema)
    if "properties" in schema:
        schema["properties"] = {key: _convert_schema(child) for key, child in schema["properties"].items()}
    if isinstance(schema.get("items"), dict):
        schema["items"] = _convert_schema(schema["items"])
    return schema


def _reconcile_enum(schema: dict[str, Any]) -> None:
    """Make `schema` satisfiable if its enum contradicts its type, such as an integer in ["1", "dontcare"]."""
    json_type = schema.get("type")
    members = schema["enum"]
    if json_type == "array" and not any(isinstance(member, list) for member in members):
        schema["items"] = {**schema.get("items", {}), "enum": schema.pop("enum")}
    elif json_type == "string":
        schema["enum"] = [str(member) if isinstance(member, int | float) else member for member in members]
    elif json_type in ("integer", "number", "boolean"):
        schema["enum"] = [_unquote_scalar(member) for member in members]
        if any(isinstance(member, str) for member in schema["enum"]):
            schema["type"] = [json_type, "string"]


def _unquote_scalar(member: Any) -> Any:
    """Convert a string such as "1" or "True" to the value that it spells."""
    if not isinstance(member, str):
        return member
    try:
        return json.loads(member.lower())
    except ValueError:
        return member


def _build_expected_call(
    name: str, answers_by_key: dict[str, list[Any]], parameters: dict[str, Any]
) -> ExpectedCall:
    required = parameters.get("required", [])
    matchers = {}
    for key in dict.fromkeys([*answers_by_key, *required]):
        answers = answers_by_key.get(key, [])
        optional = _OMITTED in answers and key not in required
        accepts = partial(_match_argument, parameters.get("properties", {}).get(key), answers)
        matchers[key] = ValueMatcher(_convert_answers(answers, optional), accepts, optional)
    return ExpectedCall(name, matchers)


def _convert_answers(answers: list[Any], optional: bool) -> Any:
    """Convert an argument's answers to the notation of surecall's case files."""
    alternatives = [_convert_answer(answer) for answer in answers if answer != _OMITTED]
    if optional:
        return {"$one_of": alternatives, "$optional": True}
    return alternatives[0] if len(alternatives) == 1 else {"$one_of": alternatives}


def _convert_answer(answer: Any) -> Any:
    if isinstance(answer, list):
        return [_convert_answer(item) for item in answer]
    if isinstance(answer, dict):
        # Each property of an object has its own list of answers.
        return {
            key: _convert_answers(value, _OMITTED in value) if isinstance(value, list) else value
            for key, value in answer.items()
        }
    return answer


def _match_argument(bfcl_schema: dict[str, Any] | None, answers: list[Any], value: Any) -> bool:
    if bfcl_schema is None:
        return False
    declared_type = _PYTHON_TYPES.get(bfcl_schema.get("type", "any"))
    item_type = _PYTHON_TYPES.get(bfcl_schema.get("items", {}).get("type", "any"))
    answer_type = _get_answer_type(answers) or declared_type
    if declared_type is float and type(value) is int and value.bit_length() <= _MAX_FLOAT_BITS:
        value = float(value)

    if type(value) not in (declared_type, answer_type):
        return False
    is_declared_list = declared_type is list and type(value) is list
    if is_declared_list and not any(_match_item_types(value, item_type, answer) for answer in answers):
        return False

    if answer_type is not declared_type:
        # An answer that is not of the declared type, such as a variable name, must match exactly.
        return value in answers
    if declared_type is dict:
        return any(_match_object(value, answer) for answer in answers)
    if declared_type is list:
        return any(_match_list(value, item_type, answer) for answer in answers)
    return any(_match_normalized(value, answer) for answer in answers)


def _get_answer_type(answers: list[Any]) -> type | None:
    return next((type(answer) for answer in answers if answer != _OMITTED), None)


def _match_item_types(items: list[Any], item_type: type | None, answer: Any) -> bool:
    if not isinstance(answer, list):
        return True
    return all(type(item) in (item_type, _get_answer_type(answer)) for item in items)


def _match_list(items: list[Any], item_type: type | None, answer: Any) -> bool:
    # Strings are included so that the empty list matches `_OMITTED`, as in the reference scorer.
    if not isinstance(answer, list | str) or len(items) != len(answer):
        return False
    match_item = _match_object if item_type is dict else _match_normalized
    return all(map(match_item, items, answer))


def _match_object(value: Any, answer: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(answer, dict) and value.keys() <= answer.keys()):
        return False
    for key, property_answers in answer.items():
        if not isinstance(property_answers, list | str):
            property_answers = [property_answers]
        if key in value:
            if not any(_match_normalized(value[key], candidate) for candidate in property_answers):
                return False
        elif _OMITTED not in property_answers:
            return False
    return True


def _match_normalized(value: Any, answer: Any) -> bool:
    return bool(_normalize_value(value) == _normalize_value(answer))


def _normalize_value(value: Any) -> Any:
    return value.translate(_NORMALIZATION_TABLE).lower() if isinstance(value, str) else value
