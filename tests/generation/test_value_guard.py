"""A value that the schema forbids is respelled or reported, and never replaced by another value."""

import json
from dataclasses import replace
from decimal import Decimal

import openai
import pytest

from surecall import OpenAI
from surecall.engines.base import EngineOutput, TokenLogprobs
from surecall.generation.number_words import extract_numbers
from surecall.testing import ScriptedEngine, call
from tests.chat_requests import create_completion, create_scripted_client, get_tool_calls, make_tool

AMOUNT = {"type": "number", "minimum": 0, "maximum": 1000}
INTEGER = {"type": "integer"}
DATE = {"type": "string", "format": "date"}
COLOURS = {"enum": ["red", "blue"]}
ORDER_ID = {"type": "string", "maxLength": 6}
FLIGHT = {"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"}
NOTE = {"type": "string", "maxLength": 30}
NAMES = {"type": "array", "items": {"type": "string"}, "maxItems": 2}
LONG_NOTE = "Call the plumber about the leaking kitchen tap"

# (request, schema, the requested value, a valid substitute, the violated rule)
SUBSTITUTIONS = [
    ("Transfer 2500 euros", AMOUNT, 2500, 250, "maximum"),
    ("Transfer 2,500 euros", AMOUNT, 2500, 1000, "maximum"),
    ("Transfer two thousand five hundred euros", AMOUNT, 2500, 1000, "maximum"),
    ("转账两千五百欧元", {"anyOf": [AMOUNT, {"type": "null"}]}, 2500, 250, "maximum"),
    ("Set the temperature to -5", AMOUNT, -5, 0, "minimum"),
    ("Refund 19.99", INTEGER, 19.99, 19, "type"),
    ("Refund 19.99", INTEGER, 19.99, 1999, "type"),
    ("Every 22 minutes", INTEGER | {"multipleOf": 5}, 22, 20, "multipleOf"),
    ("Cancel order 123456789", ORDER_ID, "123456789", "123456", "maxLength"),
    (f'Save the note "{LONG_NOTE}"', NOTE, LONG_NOTE, LONG_NOTE[:30], "maxLength"),
    ("Check flight LH4021", FLIGHT, "LH4021", "LH402", "pattern"),
    ("Book 2027-02-31", DATE, "2027-02-31", "2027-02-28", "format"),
    ("Invite Ana, Ben and Carl", NAMES, ["Ana", "Ben", "Carl"], ["Ana", "Ben"], "maxItems"),
]
# Substitutes that only the model's first value reveals.
MASKED_SUBSTITUTIONS = [
    ("Paint it purple", COLOURS, "purple", "blue", "enum"),
    ("Write it in java", {"enum": ["javascript", "go"]}, "java", "javascript", "enum"),
    ("Book room 12B", INTEGER, "12B", 12, "type"),
    ("Book 2027-13-01", DATE, "2027-13-01", "2027-01-13", "format"),
]


class MaskedEngine(ScriptedEngine):
    """Behaves like a real engine: it generates the first of `preferences` that the grammar accepts."""

    def __init__(self, *preferences, logprob=0.0, synonym_answer="No"):
        super().__init__([])
        self.model_config = replace(self.model_config, enforces_grammar=True)
        self._preferences = preferences
        self._logprob = logprob
        self._synonym_answer = synonym_answer

    def generate(self, request, cancel_event):
        tokenizer = self.model_config.tokenizer
        yield EngineOutput()
        if request.grammar is None:
            token_id = tokenizer.encode(self._synonym_answer)[0]
            yield EngineOutput((token_id,), (TokenLogprobs(0.0, ((token_id, 0.0), (0, -9.0))),), "length")
            return
        matcher = tokenizer.create_matcher(request.grammar)
        outputs = (tokenizer.encode(self._format_reply(reply)) for reply in self._preferences)
        for token_id in next(
            output for output in outputs if matcher.count_valid_tokens(output) == len(output)
        ):
            yield EngineOutput((token_id,), token_logprobs=(self._logprob,))
        yield EngineOutput(finish_reason="stop")


def request_value(client, text, schema, **fields):
    return create_completion(
        client, [{"role": "user", "content": text}], tools=[make_tool("act", v=schema)], **fields
    )


def request_answer(client, text, properties, **fields):
    schema = {"type": "object", "properties": properties}
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(
        model="gpt-4o", messages=messages, response_format=response_format, **fields
    )


def create_masked_client(*values, **options):
    return OpenAI(engine=MaskedEngine(*(call("act", {"v": value}) for value in values), **options))


def assert_refused(response, value, rule):
    assert not get_tool_calls(response)
    assert response.choices[0].finish_reason == "stop"
    assert f"(rule: {rule})" in response.choices[0].message.content
    assert str(value) in response.choices[0].message.content


@pytest.mark.parametrize(
    ("text", "schema", "value", "substitute", "rule"), SUBSTITUTIONS + MASKED_SUBSTITUTIONS
)
def test_mask_and_repair_do_not_substitute_a_requested_value(text, schema, value, substitute, rule):
    client = create_masked_client(value, substitute)
    assert_refused(request_value(client, text, schema, stream=True), value, rule)
    with pytest.raises(openai.UnprocessableEntityError, match=f"rule: {rule}"):
        request_value(client, text, schema, tool_choice="required")

    client, _ = create_scripted_client(call("act", {"v": value}), call("act", {"v": substitute}))
    assert_refused(request_value(client, text, schema), value, rule)


@pytest.mark.parametrize(("text", "schema", "value", "substitute", "rule"), SUBSTITUTIONS)
def test_substitute_in_the_first_attempt_is_detected(text, schema, value, substitute, rule):
    client, _ = create_scripted_client(call("act", {"v": substitute}))
    assert_refused(request_value(client, text, schema), value, rule)


def test_splitting_an_amount_over_calls_is_a_substitution():
    client, _ = create_scripted_client([call("act", {"v": amount}) for amount in (1000, 1000, 500)])
    assert_refused(request_value(client, "Transfer 2500 euros", AMOUNT), 2500, "maximum")


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("Transfer 1000 of my 2500 euros", AMOUNT, 1000),
        ("I have 2500 euros. Transfer the maximum.", AMOUNT, 1000),
        ("Turn it on, in power-saving mode", {"enum": ["POWER_ON", "POWER_OFF"]}, "POWER_ON"),
        ("Refund 19.99", INTEGER | {"description": "In cents."}, 1999),
        ("Ship 2500 grams", AMOUNT, 2.5),
        ("Wait 2.5 minutes", INTEGER, 150),
        ("Best films of 1999", INTEGER | {"maximum": 5}, 5),
        ("Cancel order ORD-123456", ORDER_ID, "123456"),
        (f'Shorten "{LONG_NOTE}"', NOTE, "Call plumber about kitchen tap"),
        ("Book February 28, 2027, since February 29 does not exist", DATE, "2027-02-28"),
        ("Invite Ana and Ben, and tell Carl", NAMES, ["Ana", "Ben"]),
    ],
)
def test_valid_value_near_an_unused_one_is_delivered(text, schema, value):
    client, _ = create_scripted_client(call("act", {"v": value}))
    assert get_tool_calls(request_value(client, text, schema)) == [("act", {"v": value})]


@pytest.mark.parametrize("repair", [call("act"), "Done, it is purple now."])
def test_dropping_the_value_is_an_alteration(repair):
    client, _ = create_scripted_client(call("act", {"v": "purple"}), repair)
    response = request_value(client, "Paint it purple", COLOURS)
    assert_refused(response, "purple", "enum")
    assert "Done" not in response.choices[0].message.content


@pytest.mark.parametrize(
    ("schema", "value", "respelled"),
    [
        (COLOURS, "Blue", "blue"),
        (INTEGER, "5", 5),
        (INTEGER, "twelve", 12),
        ({"type": "boolean"}, "yes", True),
        (FLIGHT, "lh 402", "LH402"),
        (DATE, "March 5, 2027", "2027-03-05"),
        (DATE, "2027年3月5日", "2027-03-05"),
        ({"type": "string", "format": "date-time"}, "2027-03-05 15:00", "2027-03-05T15:00:00Z"),
        ({"type": "string", "pattern": r"^\d\d:\d\d$"}, "3:30 pm", "15:30"),
        ({"type": "number", "maximum": 1}, 15, 0.15),
    ],
)
def test_respelling_is_delivered_without_a_repair_prompt(schema, value, respelled):
    client = create_masked_client(value, respelled)
    response = request_value(client, f"Use {value}% please", schema)
    assert get_tool_calls(response) == [("act", {"v": respelled})]
    assert response.surecall["repairs"] == 0


@pytest.mark.parametrize(
    ("value", "member"), [("Ukraine", "UK"), ("extra large", "large"), ("http", "https")]
)
def test_similar_enum_member_needs_the_agreement_of_the_model(value, member):
    response = request_value(create_masked_client(value, member), f"Use {value}", {"enum": [member]})
    assert_refused(response, value, "enum")


def test_model_decides_whether_an_enum_member_is_a_translation():
    response = request_value(create_masked_client("蓝色", "blue", synonym_answer="Yes"), "刷成蓝色", COLOURS)
    assert get_tool_calls(response) == [("act", {"v": "blue"})]
    assert_refused(request_value(create_masked_client("紫色", "blue"), "刷成紫色", COLOURS), "紫色", "enum")


def test_unrelated_enum_member_is_refused_even_if_the_model_calls_it_a_synonym():
    client = create_masked_client("CNY", "USD", synonym_answer="Yes")
    assert_refused(request_value(client, "Show it in CNY", {"enum": ["USD", "EUR"]}), "CNY", "enum")


@pytest.mark.parametrize("text", ["Überweise zweitausendfünfhundert Euro", "Send half of my 5000 euros"])
def test_confident_translated_or_computed_value_counts_as_requested(text):
    assert_refused(request_value(create_masked_client(2500, 250), text, AMOUNT), 2500, "maximum")


@pytest.mark.parametrize(("text", "value"), [("List the newest issues", 2500), ("List 2 folders", -1)])
def test_confident_value_that_nothing_implies_is_repaired(text, value):
    assert get_tool_calls(request_value(create_masked_client(value, 40), text, AMOUNT)) == [
        ("act", {"v": 40})
    ]


@pytest.mark.parametrize(("logprob", "repair_count"), [(-1.0, 2), (-10.0, 0)])
def test_unconfident_or_incoherent_model_ends_under_the_full_grammar(logprob, repair_count):
    response = request_value(create_masked_client(2500, 40, logprob=logprob), "Pick a number", AMOUNT)
    assert get_tool_calls(response) == [("act", {"v": 40})]
    assert response.surecall["repairs"] == repair_count


def test_composed_text_is_rewritten_and_never_cut():
    client, _ = create_scripted_client(call("act", {"v": LONG_NOTE}), call("act", {"v": "Call the plumber"}))
    assert get_tool_calls(request_value(client, "Write a reminder", NOTE)) == [
        ("act", {"v": "Call the plumber"})
    ]
    client = create_masked_client(LONG_NOTE, LONG_NOTE[:30])
    assert_refused(request_value(client, "Write a reminder", NOTE), LONG_NOTE, "maxLength")


def test_value_is_refused_if_the_full_grammar_runs_to_the_token_limit():
    client, engine = create_scripted_client(call("act", {"v": "anna"}), call("act", {"v": "anna" * 50}))
    object.__setattr__(engine.model_config, "enforces_grammar", True)
    response = request_value(client, "Invite anna", {"type": "string", "format": "email"}, max_tokens=100)
    assert "'anna' is not a 'email'" in response.choices[0].message.content


def test_partly_copied_value_may_be_completed_from_the_request():
    response = request_value(create_masked_client("UA", "UA193"), "Has UA193 landed?", FLIGHT)
    assert get_tool_calls(response) == [("act", {"v": "UA193"})]


def test_valid_call_is_delivered_beside_the_refusal():
    client, _ = create_scripted_client([call("act", {"v": 2500}), call("act", {"v": 30})])
    response = request_value(client, "Transfer 2500 euros, then 30", AMOUNT)
    assert get_tool_calls(response) == [("act", {"v": 30})]
    assert "2500 is greater than the maximum of 1000" in response.choices[0].message.content


def make_answer(value):
    return json.dumps({"reason": "the rent of the flat in the old town for the month of May", "v": value})


@pytest.mark.parametrize("stream", [False, True])
def test_json_answer_with_a_forbidden_value_is_an_error(stream):
    client = OpenAI(engine=MaskedEngine(make_answer(2500), make_answer(250)))
    parts = []

    def read_answer():
        for chunk in request_answer(client, "Pay 2500", {"reason": {}, "v": AMOUNT}, stream=stream):
            parts.append(chunk.choices[0].delta.content or "")

    with pytest.raises(openai.APIError, match="2500 is greater than the maximum of 1000"):
        read_answer()
    content = "".join(parts)
    assert ("the rent" in content) == stream
    assert "25" not in content


def test_streamed_json_answer_continues_after_a_respelling():
    client = OpenAI(engine=MaskedEngine(make_answer("Blue"), make_answer("blue")))
    chunks = request_answer(client, "Blue", {"reason": {}, "v": COLOURS}, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == make_answer("blue")


def test_streamed_json_answer_fails_if_its_repair_has_another_beginning():
    client = OpenAI(engine=MaskedEngine(make_answer("Blue"), '{"v": "blue"}'))
    with pytest.raises(openai.APIError, match="another beginning"):
        list(request_answer(client, "Blue", {"reason": {}, "v": COLOURS}, stream=True))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1,200.50 or -3, pages 4-6", "1200.5 -3 4 6"),
        ("two hundred and fifty-one thousand, three dozen, minus ten", "251000 36 -10"),
        ("five and six, twelve point five, 2.5k, 3 million", "5 6 12.5 2500 3000000"),
        (
            "两千五，一万零五，十三，零下五度，九点九，1.5万，二〇二七年，两千万",
            "2500 10005 13 -5 9.9 15000 2027 20000000",
        ),
    ],
)
def test_numbers_are_read_from_digits_and_words(text, expected):
    assert extract_numbers(text) == list(map(Decimal, expected.split()))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "boolean"}, True),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, True),
        ({"type": "array", "items": INTEGER}, [3]),
    ],
)
def test_text_in_place_of_a_boolean_or_a_container_is_repaired(schema, value):
    client, _ = create_scripted_client(call("f", {"v": "I love this"}), call("f", {"v": value}))
    messages = [{"role": "user", "content": "I love this"}]
    reply = create_completion(client, messages, tools=[make_tool("f", ["v"], v=schema)])
    assert get_tool_calls(reply) == [("f", {"v": value})]
