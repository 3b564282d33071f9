"""StreamParser, for each call syntax and any chunking of its input."""

import json
from random import Random

import pytest

from surecall.formats.profiles import NAMED_PROFILES, SMOLLM2_PROFILE
from surecall.formats.stream_parser import ParserConfig, StreamParser
from surecall.schema.validation import Schema
from surecall.schema.variants import get_property_types
from tests.schemas import generate_random_arguments

SYNTAXES = {profile.name: profile.syntax for profile in (*NAMED_PROFILES, SMOLLM2_PROFILE)}
parametrize_profiles = pytest.mark.parametrize("profile_name", SYNTAXES)


def parse_output(profile_name, chunks, parameters=None, thinking="optional", truncated=False):
    """Return (reasoning, text, parsed calls). A string as `chunks` is fed one character at a time."""
    schema = Schema(parameters or {}, "f")
    config = ParserConfig(
        SYNTAXES[profile_name], thinking, ["f"], lambda _, key: get_property_types(schema, key)
    )
    parser = StreamParser(config)
    segments = [segment for chunk in chunks for segment in parser.feed(chunk)]
    final_segments, parsed = parser.finish(truncated)
    segments += final_segments
    reasoning = "".join(segment.text for segment in segments if segment.kind == "reasoning")
    text = "".join(segment.text for segment in segments if segment.kind == "text")
    return reasoning, text, parsed


def split_randomly(text, random):
    offsets = sorted(random.sample(range(len(text) + 1), min(len(text), random.randint(0, 12))))
    return [text[start:end] for start, end in zip([0, *offsets], [*offsets, len(text)], strict=True)]


def decode_calls(parsed):
    return [(call.name, json.loads(call.arguments)) for call in parsed.calls]


@parametrize_profiles
def test_formatted_calls_round_trip_for_any_chunking(profile_name):
    random = Random(profile_name)
    syntax = SYNTAXES[profile_name]
    for _ in range(60):
        schema, value = generate_random_arguments(random)
        count = random.randint(1, 3)
        calls_text = syntax.format_calls([("f", json.dumps(value, ensure_ascii=False))] * count)
        leading_text = random.choice(["", "Let me see."])
        text = f"{syntax.think_open}\nA {calls_text} draft\n{syntax.think_close}\n\n{leading_text}\n"
        if leading_text and syntax.marker_optional:
            text += syntax.marker
        text += calls_text
        for chunks in ([text], text, split_randomly(text, random)):
            reasoning, answer_text, parsed = parse_output(profile_name, chunks, schema)
            assert (reasoning, answer_text) == (f"A {calls_text} draft", leading_text)
            assert decode_calls(parsed) == [("f", value)] * count
            assert not parsed.malformed


@parametrize_profiles
def test_random_input_never_raises_and_is_independent_of_chunking(profile_name):
    random = Random(profile_name)
    syntax = SYNTAXES[profile_name]
    call_text = syntax.format_calls([("f", '{"a": "x", "b": [1, {"c": null}]}')])
    fragments = [
        *"{}[]()<>\"'\\,:=\n `é",
        syntax.marker,
        syntax.list_close,
        syntax.format_call_header("f"),
        syntax.think_open,
        syntax.think_close,
    ]
    fragments += [
        '{"name": "f", "arguments": ',
        "```json",
        "<parameter=a>\n",
        "\n</parameter>\n",
        "True",
        "1e999",
        "f(",
        "<function=f>",
        '{"tool_calls": [',
        call_text,
    ]
    for _ in range(1500):
        text = "".join(
            random.choice(fragments)
            if random.random() < 0.8
            else call_text[: random.randrange(len(call_text))]
            for _ in range(random.randint(1, 8))
        )
        assert (
            parse_output(profile_name, [text])
            == parse_output(profile_name, text)
            == parse_output(profile_name, split_randomly(text, random))
        ), text


@parametrize_profiles
def test_truncated_call_is_malformed(profile_name):
    syntax = SYNTAXES[profile_name]
    call_text = syntax.format_calls([("f", '{"folder": "/srv/old"}')])
    value_end = call_text.rindex("old") + 4
    for end in range(call_text.index("folder"), value_end):
        _, text, parsed = parse_output(profile_name, call_text[:end], truncated=True)
        assert (text, parsed.calls, parsed.malformed) == ("", (), True)


@parametrize_profiles
@pytest.mark.parametrize(
    "wrapper",
    ["{}", "<tools>\n{}\n</tools>", "<function_call>{}</function_call>", "[{}]"],
)
@pytest.mark.parametrize(
    "body", ['{"name":"f","arguments":{"n":2}}', '{"parameters": {"n": 2}, "name": "f"}']
)
def test_unmarked_json_call_is_parsed(profile_name, wrapper, body):
    _, text, parsed = parse_output(profile_name, wrapper.replace("{}", body))
    assert (text, decode_calls(parsed)) == ("", [("f", {"n": 2})])


@parametrize_profiles
@pytest.mark.parametrize(
    "text",
    [
        '{"name":"Fern","height_cm":40}',
        '```json\n{"name": "f"}\n```',
        '{"name": "f", "arguments": {}} is how a call looks',
        '{"name": "Fern", "input": "water"}',
        "f(x) grows without bound",
        "f(n=2) is how to call it",
        "```python\nf(n=2)\n```",
        "<function> is a tag",
        "f",
        "so a <",
        "[1, 2] <tool",
        "<thin",
        "two lines\n\nand space  \n",
    ],
)
def test_text_resembling_a_call_stays_text(profile_name, text):
    assert parse_output(profile_name, text) == ("", text, None)


@pytest.mark.parametrize(
    ("schema", "raw_text", "value"),
    [
        ({"type": "string"}, "0420", "0420"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "\t  total += 1\n\n", "\t  total += 1\n\n"),
        ({"type": ["boolean", "null"]}, "false", False),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "42", "42"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"$ref": "#/$defs/pair"}, {"type": "string"}]}, "[3,4]", [3, 4]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "__import__('os')", "__import__('os')"),
    ],
)
def test_schema_determines_the_type_of_an_xml_value(schema, raw_text, value):
    parameters = {"properties": {"v": schema}, "$defs": {"pair": {"type": "array"}}}
    text = f"<tool_call>\n<function=f>\n<parameter=v>\n{raw_text}\n</parameter>\n</function>\n</tool_call>"
    for output in (text, text.removeprefix("<tool_call>\n")):
        assert decode_calls(parse_output("qwen-xml", output, parameters)[2]) == [("f", {"v": value})]


@parametrize_profiles
@pytest.mark.parametrize(
    "text",
    [
        '<function-call>{"name": "f", "args": {"n": 2}}</function-call>',
        '{"tool": "f", "input": {"n": 2}}',
        '{"function": "f", "arguments": {"n": 2}}',
        '{"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": "{\\"n\\": 2}"}}]}',
        '<function=f>{"n": 2}</function>',
        "<function=f>\n<parameter=n>\n2\n</parameter>\n</function>",
        "[f(n=2)]",
    ],
)
def test_call_in_another_family_syntax_is_parsed(profile_name, text):
    for chunks in ([text], text):
        _, answer_text, parsed = parse_output(profile_name, chunks)
        assert (answer_text, decode_calls(parsed)) == ("", [("f", {"n": 2})])


@parametrize_profiles
@pytest.mark.parametrize(
    "text",
    [
        '{"name":"f","arguments":{"n":',
        '```json\n{\n  "name": "f",\n  "arguments": {n: 2}\n}\n```',
        '{{"name": "f", "arguments": {"n": 2}}}',
        """<function name="f" arguments='{"n": 2}'/>""",
    ],
)
def test_invalid_unmarked_call_is_malformed_and_not_text(profile_name, text):
    _, answer_text, parsed = parse_output(profile_name, text)
    assert (answer_text, parsed.calls, parsed.malformed) == ("", (), True)


@parametrize_profiles
def test_200_kb_argument_is_parsed_from_small_chunks(profile_name):
    value = {"text": 'a "line" with </tool_call>\n' * 7500}
    text = SYNTAXES[profile_name].format_calls([("f", json.dumps(value))])
    assert decode_calls(
        parse_output(profile_name, (text[start : start + 3] for start in range(0, len(text), 3)))[2]
    ) == [("f", value)]


COMMAND_PARAMETERS = {"properties": {"command": {"type": "string"}, "cwd": {"type": "string"}}}


@pytest.mark.parametrize(
    ("between_values", "is_parsed"),
    [
        ("</parameter>\n<parameter=cwd>\n", True),
        ("</parameter><parameter=cwd>", True),
        ("\n</parameter> <parameter = cwd>\n", True),
        ("\n<parameter=cwd>\n", False),
        ("\n</param>\n<parameter=cwd>\n", False),
        ("\n</parameter\n<parameter=cwd>\n", False),
        ('</parameter>\n<parameter name="cwd">\n', False),
    ],
)
def test_near_miss_of_a_delimiter_never_becomes_part_of_a_value(between_values, is_parsed):
    arguments = f"<parameter=command>\nls -l{between_values}/srv\n</parameter>\n"
    text = f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"
    parsed = parse_output("qwen-xml", text, COMMAND_PARAMETERS)[2]
    expected_calls = [("f", {"command": "ls -l", "cwd": "/srv"})] if is_parsed else []
    assert (decode_calls(parsed), parsed.malformed) == (expected_calls, not is_parsed)


@pytest.mark.parametrize(
    ("profile_name", "call_text"),
    [
        ("qwen-xml", "<function=f>\n<parameter=n>\n2\n</parameter>\n</function>\n</tool_call>"),
        ("hermes", '{"name": "f", "arguments": {"n": 2}}'),
        ("smollm2", '[{"name": "f", "arguments": {"n": 2}}]'),
    ],
)
def test_unmarked_call_after_prose_is_a_call_unless_it_is_quoted_as_code(profile_name, call_text):
    _, text, parsed = parse_output(profile_name, f"Let me look.\n{call_text}")
    assert (text, decode_calls(parsed)) == ("Let me look.", [("f", {"n": 2})])
    for example in (f"Like this:\n```\n{call_text}\n```", f"Write `{call_text}`"):
        assert parse_output(profile_name, example) == ("", example, None)


@pytest.mark.parametrize("profile_name", ["hermes", "qwen-xml", "smollm2"])
def test_fenced_call_is_never_returned(profile_name):
    marked_call = SYNTAXES[profile_name].format_calls([("f", '{"n": 2}')])
    for call_text in (marked_call, '{"name": "f", "arguments": {"n": 2}}', "f(n=2)"):
        fenced_call = f"```text\n{call_text}\n```"
        _, text, parsed = parse_output(profile_name, fenced_call)
        assert (text, parsed.calls, parsed.malformed) == ("", (), True)
        for example in (f"Like this:\n{fenced_call}", f"{fenced_call}\nis a call."):
            assert parse_output(profile_name, example) == ("", example, None)


@parametrize_profiles
def test_delimiter_cut_off_by_the_token_limit_is_not_text(profile_name):
    syntax = SYNTAXES[profile_name]
    output = "Sure.\n" + syntax.marker * syntax.marker_optional + syntax.format_calls([("f", '{"n": 2}')] * 2)
    for end in range(len("Sure.\n") + 2, len(output)):
        assert parse_output(profile_name, output[:end], truncated=True)[1].rstrip() == "Sure.", output[:end]
