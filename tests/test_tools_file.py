"""The tool file parser that the commands and the evals share."""

import json

import pytest

from surecall.errors import InvalidRequest
from surecall.evals import read_cases
from surecall.messages import ToolDefinition
from surecall.tools_file import load_tools, parse_tool_definition, read_tool_definitions

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "天气", "parameters": SCHEMA}
CLOCK = {"name": "clock"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "documents",
    [
        [[WEATHER, CLOCK]],
        [WEATHER, CLOCK],
        [{"tools": [WEATHER, CLOCK]}],
        [[{"type": "function", "function": WEATHER}], {"type": "function", **CLOCK}],
        [{"name": "weather", "description": "天气", "input_schema": SCHEMA}, CLOCK],
        [{"name": "weather", "description": "天气", "inputSchema": SCHEMA, "_meta": {}}, CLOCK],
    ],
    ids=["list", "json_lines", "tools_object", "openai", "anthropic", "mcp"],
)
def test_commands_and_evals_accept_the_same_formats(tmp_path, documents, encoding):
    path = tmp_path / "tools.json"
    text = "\n".join(json.dumps(document, ensure_ascii=False) for document in documents)
    path.write_text(text, encoding=encoding)
    assert read_tool_definitions(path) == [
        {"type": "function", "function": WEATHER},
        {"type": "function", "function": CLOCK},
    ]
    assert load_tools(path) == (
        ToolDefinition("weather", "天气", SCHEMA),
        ToolDefinition("clock", None, None),
    )


def test_parsing_keeps_strict_and_the_key_order():
    function = {"parameters": SCHEMA, "strict": True, "name": "weather"}
    assert json.dumps(parse_tool_definition(function, "tool 1")["function"]) == json.dumps(function)


def test_a_misspelled_description_is_rejected():
    with pytest.raises(InvalidRequest, match='Unknown key "Description" in tool 1'):
        parse_tool_definition({"name": "weather", "Description": "x", "parameters": SCHEMA}, "tool 1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("prefix", ["", "tools:\n"])
def test_a_yaml_file_has_the_values_of_its_json_form(tmp_path, prefix, encoding):
    path = tmp_path / "tools.YML"
    text = (
        "- name: weather\n  description: 天气\n  parameters: {properties: {country: {enum: [NO, 12:30]}}}\n"
    )
    path.write_text(prefix + text, encoding=encoding, newline="\r\n")
    schema = {"properties": {"country": {"enum": ["NO", "12:30"]}}}
    assert load_tools(path) == (ToolDefinition("weather", "天气", schema),)

    case = {"question": "Weather?", "tools": path.name, "expected": []}
    (tmp_path / "cases.jsonl").write_text(json.dumps(case))
    assert read_cases(tmp_path / "cases.jsonl")[0].schemas == {"weather": schema}


@pytest.mark.parametrize(
    ("name", "text", "expected_error"),
    [
        ("tools.json", '{"name": "a", "name": "b"}', "'name' appears more than once"),
        ("tools.json", '{"name": "a", "parameters": {"default": NaN}}', "NaN is not a finite number"),
        ("tools.json", '{"function": {"name": "a"}, "parameters": {}}', "must go inside"),
        ("tools.yaml", "name: a\nname: b", "'name' appears again at line 2"),
        ("tools.yaml", "name: [", "not valid YAML"),
        ("tools.yaml", "name: !!binary YQ==", "not valid YAML"),
        ("tools.yaml", "&a [*a]", "not valid YAML"),
        (
            "tools.yaml",
            "- &a0 [1]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "expands",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_an_ambiguous_or_malformed_file_is_rejected(tmp_path, monkeypatch, name, text, expected_error):
    monkeypatch.setattr("surecall.tools_file._MAX_YAML_JSON_TOKENS", 1000)
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(InvalidRequest, match=expected_error):
        read_tool_definitions(tmp_path / name)
