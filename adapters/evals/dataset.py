"""Reads case files in surecall's format and in BFCL's."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest
from ..strict_json import reject_conflicting_keys, validate_json_value
from ..tools_file import parse_tool_definition, read_tool_definitions
from .bfcl import is_bfcl_record, parse_bfcl_case
from .matchers import compile_matcher, ensure_list, has_rules, parse_phrase_groups
from .types import Case, ExpectedCall, Extraction

MAX_FILE_BYTES = 256 * 2**20
_NON_WHITESPACE = re.compile(r"\S")
_CASE_KEYS = ("id", "question", "messages", "tools", "schema", "expected", "says", "tags", "note")
# With any of these keywords, a schema may accept arguments that its `properties` does not list.
_OPEN_SCHEMA_KEYWORDS = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "if", "$ref")

# Returns the tool definitions in a file, given its path relative to the case file.
ToolsFileReader = Callable[[str], list[dict[str, Any]]]


def read_cases(path: str | Path) -> list[Case]:
    """Read the cases of one file, or of every *.jsonl and BFCL*.json file in a directory."""
    path = Path(path)
    files = sorted([*path.glob("BFCL*.json"), *path.glob("*.jsonl")]) if path.is_dir() else [path]
    cases = [replace(case, source=path.stem) for file in files for case in _read_case_file(file)]
    if not cases:
        raise InvalidRequest(f"{path} contains no cases.")
    return cases


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield (location, record) for each top-level JSON value, or for each item of a top-level array.

    A record may span lines. `location` names the file and the record's first line, for error messages.
    """
    text = _read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=reject_conflicting_keys)
    line_number = 1
    previous_start = end = 0
    while first_character := _NON_WHITESPACE.search(text, end):
        start = first_character.start()
        line_number += text.count("\n", previous_start, start)
        previous_start = start
        location = f"{path}, line {line_number}"
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{location}: not valid JSON: {error}.") from None
        if isinstance(record, list):
            for item_number, item in enumerate(record, 1):
                yield f"{location}, item {item_number}", item
        else:
            yield location, record


def _validate_file_size(path: Path) -> None:
    # os.path.isfile returns False for an inaccessible path, which the subsequent read reports.
    if os.path.isfile(path) and path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidRequest(f"{path} exceeds {MAX_FILE_BYTES >> 20} MB. Split it into several files.")


def _read_text(path: Path) -> str:
    _validate_file_size(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _read_case_file(path: Path) -> list[Case]:
    ground_truth_path = path.parent / "possible_answer" / path.name

    @cache
    def read_ground_truth_file() -> dict[str, Any]:
        if not ground_truth_path.is_file():
            raise ValueError(f"a BFCL case needs its ground truth, but {ground_truth_path} does not exist")
        return {record["id"]: record["ground_truth"] for _, record in read_records(ground_truth_path)}

    def get_ground_truth(case_id: str) -> Any:
        ground_truth_by_id = read_ground_truth_file()
        if case_id not in ground_truth_by_id:
            raise ValueError(f"{ground_truth_path} has no ground truth for {case_id}")
        return ground_truth_by_id[case_id]

    @cache
    def read_tools_file(relative_path: str) -> list[dict[str, Any]]:
        tools_path = path.parent / relative_path
        _validate_file_size(tools_path)
        return read_tool_definitions(tools_path)

    @cache
    def read_schema_file(relative_path: str) -> Any:
        schemas = [schema for _, schema in read_records(path.parent / relative_path)]
        if len(schemas) != 1:
            raise ValueError(f"{relative_path} must contain one JSON Schema, not {len(schemas)} values")
        return schemas[0]

    cases_by_id: dict[str, Case] = {}
    for case_number, (location, record) in enumerate(read_records(path), 1):
        try:
            if not isinstance(record, dict):
                raise ValueError("a case must be a JSON object")
            validate_json_value(record)
            if is_bfcl_record(record):
                case = parse_bfcl_case(record, get_ground_truth)
            else:
                case = _parse_case(record, f"{path.stem}-{case_number}", read_tools_file, read_schema_file)
            if case.id in cases_by_id:
                raise ValueError(f"the id {case.id!r} is used twice")
            cases_by_id[case.id] = case
        except InvalidRequest as error:
            raise InvalidRequest(f"{location}: {error.message}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{location}: {error}.") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise InvalidRequest(f"{location}: malformed case ({error!r}).") from None
    return list(cases_by_id.values())


def _parse_case(
    record: dict[str, Any],
    default_id: str,
    read_tools_file: ToolsFileReader,
    read_schema_file: Callable[[str], Any],
) -> Case:
    record = {key: value for key, value in record.items() if value is not None}
    for key in record:
        if key not in _CASE_KEYS:
            raise ValueError(f"{key!r} is not a key of a case. The keys are {', '.join(_CASE_KEYS)}")
    extraction = _parse_extraction(record, read_schema_file) if "schema" in record else None
    tools, expected_calls = ([], ()) if extraction else _parse_tool_use(record, read_tools_file)
    return Case(
        id=str(record.get("id", default_id)),
        messages=_parse_messages(record),
        tools=tools,
        expected=expected_calls,
        says=parse_phrase_groups(record.get("says", []), '"says"'),
        tags=tuple(dict.fromkeys(str(tag) for tag in ensure_list(record.get("tags", [])))),
        extraction=extraction,
    )


def _parse_tool_use(
    record: dict[str, Any], read_tools_file: ToolsFileReader
) -> tuple[list[dict[str, Any]], tuple[ExpectedCall, ...]]:
    """Return the record's tools and its expected calls."""
    if "expected" not in record:
        raise ValueError('"expected" is missing. Set it to a list of calls, or to [] if no call is expected')
    if "tools" not in record:
        raise ValueError(
            '"tools" is missing. Set it to a list of tools, or to the path of a tools file. '
            'An extraction case has "schema" instead'
        )
    tools = _parse_tools(record["tools"], read_tools_file)
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    return tools, tuple(_parse_expected_call(spec, functions) for spec in ensure_list(record["expected"]))


def _parse_extraction(record: dict[str, Any], read_schema_file: Callable[[str], Any]) -> Extraction:
    if record.get("tools"):
        raise ValueError('a case has either "tools" or "schema", not both')
    schema = read_schema_file(record["schema"]) if isinstance(record["schema"], str) else record["schema"]
    if not isinstance(schema, dict):
        raise ValueError(f'"schema" must be a JSON Schema or the path of a file with one, not {schema!r:.60}')
    expected = record.get("expected")
    if not isinstance(expected, dict):
        raise ValueError('with "schema", "expected" must be the JSON object that the reply should contain')
    compile_matcher(expected)  # raises for an invalid rule
    if _is_closed_schema(schema) and not has_rules(expected):
        for key in expected:
            if key not in schema["properties"]:
                raise ValueError(
                    f"the schema has no field {key!r}. Its fields are {', '.join(schema['properties'])}"
                )
    return Extraction(schema, expected)


def _is_closed_schema(schema: dict[str, Any]) -> bool:
    return bool(schema.get("properties")) and schema.keys().isdisjoint(_OPEN_SCHEMA_KEYWORDS)


def _parse_tools(spec: Any, read_tools_file: ToolsFileReader) -> list[dict[str, Any]]:
    if isinstance(spec, str):
        return list(read_tools_file(spec))  # a copy, because cases share the cached list
    return [
        parse_tool_definition(entry, f"tool {number}") for number, entry in enumerate(ensure_list(spec), 1)
    ]


def _parse_messages(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the record's "messages", followed by its "question" as a user message."""
    messages = record.get("messages", [])
    if not isinstance(messages, list) or not all(_is_chat_message(message) for message in messages):
        raise ValueError('"messages" must be a list of chat messages, each with a "role"')
    for message in messages:
        for call in message.get("tool_calls") or ():
            if not isinstance(call.get("function"), dict) or "name" not in call["function"]:
                raise ValueError('a message\'s "tool_calls" must each have a "function" with a "name"')
    if "question" in record:
        if not isinstance(record["question"], str):
            raise ValueError('"question" must be a string. Use "messages" for a conversation')
        messages = [*messages, {"role": "user", "content": record["question"]}]
    if not messages:
        raise ValueError('a case needs a "question" or "messages"')
    return messages


def _is_chat_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value


def _parse_expected_call(spec: Any, functions: dict[str, Any]) -> ExpectedCall:
    if not isinstance(spec, dict) or "name" not in spec or spec.keys() - {"name", "arguments"}:
        raise ValueError('"expected" must be a list of calls, each {"name": ..., "arguments": {...}}, or []')
    name = spec["name"]
    arguments = spec.get("arguments", {})
    if name not in functions:
        raise ValueError(f"{name!r} is expected, but the tools are {', '.join(functions) or 'none'}")
    if not isinstance(arguments, dict):
        raise ValueError(f'the "arguments" of {name} must be a JSON object, not {arguments!r}')

    parameters = functions[name].get("parameters") or {}
    properties = parameters.get("properties", {})
    defaults = {key: schema.get("default") for key, schema in properties.items() if isinstance(schema, dict)}
    # In strict mode a model emits every argument, and uses null for one that it would omit.
    no_op_arguments = {
        key: compile_matcher({"$one_of": [None, {"$exactly": default}]}) for key, default in defaults.items()
    }
    matchers = {key: compile_matcher(value) for key, value in arguments.items()}
    for key, matcher in matchers.items():
        if _is_closed_schema(parameters) and key not in properties:
            raise ValueError(f"{name} has no argument {key!r}. Its arguments are {', '.join(properties)}")
        has_default = key in defaults and "default" in properties[key]
        if has_default and matcher.accepts(defaults[key]):
            matchers[key] = replace(matcher, optional=True)
    return ExpectedCall(name, matchers, no_op_arguments)
