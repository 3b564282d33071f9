"""The decision policy, through the public client."""

import json

import pytest

from surecall import OpenAI
from surecall.testing import ScriptedEngine, call
from tests.chat_requests import get_tool_calls
from tests.generation.decision.scripted_model import (
    REFUND_TOOL,
    WEATHER_TOOL,
    LogprobEngine,
    make_tool,
    make_tool_round,
    request_completion,
    write_profile,
)
from tests.tiny_models import load_tokenizer

OSLO_CALL = call("get_weather", {"city": "Oslo"})
ROME_CALL = call("get_weather", {"city": "Rome"})
REFUND_CALL = call("refund_order", {"order_id": "A1001"})
NEVER_REQUESTED = {"requested": {"bias": -9}}
UNMENTIONED_IS_WRONG = {"bias": 5, "unmentioned": -10}


def get_text(response):
    return response.choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_value_from_the_schema_is_asked_for_by_default(stream):
    engine = LogprobEngine([REFUND_CALL], {"A1001": 0.7})
    response = request_completion(engine, "I want a refund", stream=stream)
    assert (get_text(response), get_tool_calls(response)) == ("Could you tell me the order id?", [])
    assert response.choices[0].finish_reason == "stop"
    assert engine.request_count == 1


def test_withheld_call_is_reported():
    response = request_completion(LogprobEngine([REFUND_CALL], {"A1001": 0.7}), "I want a refund")
    (withheld,) = response.surecall["withheld_calls"]
    assert (withheld["name"], withheld["arguments"]) == (REFUND_CALL.name, REFUND_CALL.arguments)
    assert (withheld["reason"], withheld["missing_arguments"]) == ("missing_value", ["order_id"])
    assert withheld["confidence"] < 0.5


@pytest.mark.parametrize(
    ("question", "options"),
    [
        ("Please refund order A1001", {}),
        ("I want a refund", {"tool_choice": "required"}),
        ("I want a refund", {"tool_choice": {"type": "function", "function": {"name": "refund_order"}}}),
        ("I want a refund", {"profile": "off"}),
    ],
)
def test_call_is_sent_with_its_confidence(question, options):
    response = request_completion(LogprobEngine([REFUND_CALL], {"A1001": 0.7}), question, **options)
    (scored,) = response.surecall["calls"]
    assert scored["id"] == response.choices[0].message.tool_calls[0].id
    assert (scored["argument_confidence"]["order_id"] > 0.5) == ("A1001" in question)


@pytest.mark.parametrize(
    ("question", "key", "value", "is_sent"),
    [
        ("Text (415) 555-0188 that I am late", "phone", "+14155550188", True),
        ("Look up order a 7731", "order_id", "A-7731", True),
        ("Which branch am I on?", "command", "git branch --show-current", True),
        ("查一下北京", "city", "Beijing", True),
        ("Remove her from the workspace", "email", "jane@example.com", False),
    ],
)
def test_default_profile_sends_a_reformatted_or_composed_value(question, key, value, is_sent):
    engine = LogprobEngine([call("run", {key: value})], {value: 0.3}, tokenizer=load_tokenizer("qwen2_5"))
    response = request_completion(engine, question, [make_tool("run", "Run it.", {key: ""})])
    assert bool(get_tool_calls(response)) == is_sent


def test_scripted_call_is_not_withheld():
    assert get_tool_calls(request_completion(ScriptedEngine([REFUND_CALL]), "Hi"))


@pytest.mark.parametrize("uncertain_text", ["<tool_call>", "Oslo"])
def test_uncertain_token_lowers_the_confidence(uncertain_text):
    def get_confidence(probability):
        engine = LogprobEngine([OSLO_CALL], {uncertain_text: probability})
        response = request_completion(engine, "What is the weather in Oslo?", profile="off")
        return response.surecall["calls"][0]["confidence"]

    assert get_confidence(0.3) < get_confidence(0.9) < get_confidence(1)


def test_question_uses_the_language_of_the_user_and_lists_options(tmp_path):
    tool = make_tool("ship", "寄快递。", {"address": "收件地址，例如北京"})
    tool["function"]["parameters"]["properties"]["speed"] = {"enum": ["fast", "slow"]}
    tool["function"]["parameters"]["required"].append("speed")
    profile = write_profile(tmp_path, {"provided": UNMENTIONED_IS_WRONG}, min_provided=0.5)
    replies = [call("ship", {"address": "北京", "speed": "fast"})]
    assert [
        get_text(request_completion(LogprobEngine(replies), text, [tool], profile))
        for text in ("寄个快递", "Ship it")
    ] == [
        "请问收件地址和speed（fast、slow）是什么？",
        "Could you tell me the address and the speed (fast, slow)?",
    ]


def test_only_the_incomplete_one_of_parallel_calls_is_withheld(tmp_path):
    profile = write_profile(tmp_path, {"provided": UNMENTIONED_IS_WRONG}, min_provided=0.5)
    response = request_completion(
        LogprobEngine([[REFUND_CALL, OSLO_CALL]]), "Refund, and Oslo?", profile=profile
    )
    assert get_tool_calls(response) == [("get_weather", {"city": "Oslo"})]
    assert [withheld["name"] for withheld in response.surecall["withheld_calls"]] == ["refund_order"]


def test_invalid_call_that_is_withheld_is_not_repaired(tmp_path):
    profile = write_profile(tmp_path, NEVER_REQUESTED, min_requested=0.5)
    engine = LogprobEngine([call("get_weather", {}), "Hello."])
    response = request_completion(engine, "Hi", profile=profile)
    assert (get_text(response), response.surecall["repairs"]) == ("Hello.", 0)
    assert ["get_weather" in prompt for prompt in engine.prompts] == [True, False]


def test_withheld_call_leads_to_the_json_answer(tmp_path):
    profile = write_profile(tmp_path, {"provided": UNMENTIONED_IS_WRONG}, min_provided=0.5)
    engine = LogprobEngine([REFUND_CALL, '{"a": 1}'])
    response = request_completion(
        engine, "Refund, in JSON", profile=profile, response_format={"type": "json_object"}
    )
    assert json.loads(get_text(response)) == {"a": 1}


@pytest.mark.parametrize(
    ("question", "calls", "expected"),
    [
        ("Oslo?", ['{"days": 3, "city": "Oslo"}'], ['{"city": "Oslo"}']),
        ("Oslo, for three?", ['{"days": 3, "city": "Oslo"}'], None),
        ("Oslo?", ['{"city": "Oslo"}', '{"city": "Oslo", "days": 3}'], None),  # would be a duplicate
    ],
)
def test_invented_optional_argument_is_omitted_and_reported(tmp_path, question, calls, expected):
    profile = write_profile(tmp_path, {"argument": UNMENTIONED_IS_WRONG}, min_optional=0.5)
    engine = LogprobEngine([[call("get_weather", arguments) for arguments in calls]])
    response = request_completion(engine, question, profile=profile)
    assert [item.function.arguments for item in response.choices[0].message.tool_calls] == (expected or calls)
    assert response.surecall["calls"][-1].get("withheld_arguments") == (["days"] if expected else None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "kept_text"),
    [
        ("Sure. Your order has been refunded. Anything else?", "Sure. "),
        ("I've refunded it.", ""),
        ("Done! Goodbye.", ""),
        ("No problem, the refund was successfully processed.", ""),
        ("I have issued the refund, is there anything else?", ""),
        ("Sorry to hear that.\nYour money is now sent.", "Sorry to hear that. "),
        ("好的。已为您退款。", "好的。 "),
        ("订单退款成功，请您查收。", ""),
    ],
)
def test_text_after_a_withheld_call_stops_before_a_claim(tmp_path, text, kept_text, stream):
    profile = write_profile(tmp_path, NEVER_REQUESTED, min_requested=0.5)
    response = request_completion(LogprobEngine([REFUND_CALL, text]), "Hm", profile=profile, stream=stream)
    assert get_text(response).startswith(f"{kept_text}I have not carried out this action.")


@pytest.mark.parametrize(
    "text",
    [
        "The tower was built in 1889, and has been painted often.",
        "I have not refunded it. Has the order been delivered?",
        "Once it is refunded, you get an email.",
        "你好！有什么可以帮你？",
    ],
)
def test_text_without_a_claim_is_unchanged(tmp_path, text):
    profile = write_profile(tmp_path, NEVER_REQUESTED, min_requested=0.5)
    assert (
        get_text(request_completion(LogprobEngine([REFUND_CALL, text]), "Hm", profile=profile, stream=True))
        == text
    )


@pytest.mark.parametrize(
    ("previous_call", "text", "is_kept"),
    [
        (REFUND_CALL, "Your order has been refunded.", True),
        (call("get_order", {}), "Your order has been shipped.", True),
        (call("get_order", {}), "Your order has been refunded.", False),
    ],
)
def test_text_after_a_result_may_report_only_what_ran(tmp_path, previous_call, text, is_kept):
    profile = write_profile(tmp_path, NEVER_REQUESTED, min_requested_after_result=0.5)
    messages = make_tool_round("Order A1001", previous_call, "OK")
    response = request_completion(LogprobEngine([REFUND_CALL, text]), messages, profile=profile)
    assert (get_text(response) == text) == is_kept


@pytest.mark.parametrize(
    ("result", "is_error"),
    [
        ('{"error": null, "sky": "clear"}', False),
        ('{"errors": []}', False),
        ('{"error": "no such city"}', True),
    ],
)
def test_empty_error_field_is_no_failure(tmp_path, result, is_error):
    classifiers = {"requested": {"bias": -5, "corrects_after_error": 10}}
    profile = write_profile(tmp_path, classifiers, min_requested_after_result=0.5)
    engine = LogprobEngine([call("get_weather", {"city": "Rome"}), "Clear."])
    response = request_completion(engine, make_tool_round("Oslo?", OSLO_CALL, result), profile=profile)
    assert bool(get_tool_calls(response)) == is_error


def test_question_is_the_reply_on_the_responses_protocol():
    client = OpenAI(engine=LogprobEngine([REFUND_CALL], {"A1001": 0.7}))
    tools = [{"type": "function", **tool["function"]} for tool in (WEATHER_TOOL, REFUND_TOOL)]
    response = client.responses.create(model="gpt-4o", input="I want a refund", tools=tools)
    assert response.output_text == "Could you tell me the order id?"
    assert response.surecall["withheld_calls"][0]["reason"] == "missing_value"


@pytest.mark.parametrize(
    ("question", "second_arguments", "expected"),
    [
        ("Oslo, for 3 days?", {"days": 3, "city": "Rome"}, {"city": "Oslo", "days": 3}),
        ("Oslo, these days?", {"city": "Oslo", "days": 3}, {"city": "Oslo"}),
        ("Oslo, for 3 days?", {"city": "Oslo", "days": "3"}, {"city": "Oslo"}),
        ("Oslo?", None, {"city": "Oslo"}),
    ],
)
def test_argument_that_the_request_names_is_added_and_changes_no_other(
    tmp_path, question, second_arguments, expected
):
    profile = write_profile(tmp_path, {"argument": UNMENTIONED_IS_WRONG}, min_added=0.5)
    engine = LogprobEngine([OSLO_CALL, call("get_weather", second_arguments)])
    response = request_completion(engine, question, profile=profile)
    assert get_tool_calls(response) == [("get_weather", expected)]
    assert response.surecall["calls"][0]["argument_confidence"].keys() == expected.keys()
    assert engine.request_count == (2 if second_arguments else 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("refusal", ["[]", "The query cannot be answered."])
def test_stock_refusal_is_replaced_by_an_answer_without_tools(refusal, stream):
    engine = LogprobEngine([refusal, "You are welcome."], tokenizer=load_tokenizer("smollm2"))
    assert get_text(request_completion(engine, "Thanks.", stream=stream)) == "You are welcome."
    assert ["get_weather" in prompt for prompt in engine.prompts] == [True, False]


def test_repair_of_an_imitated_call_must_start_with_prose(tmp_path):
    engine = LogprobEngine([OSLO_CALL, ROME_CALL, "Hello."])
    profile = write_profile(tmp_path, NEVER_REQUESTED, min_requested=0.5)
    assert get_text(request_completion(engine, "Hi", profile=profile)) == "Hello."
    tokenizer = engine.model_config.tokenizer
    token_ids = tokenizer.encode("[calls]")
    valid_counts = [
        tokenizer.create_matcher(grammar).count_valid_tokens(token_ids) for grammar in engine.grammars[1:]
    ]
    assert valid_counts == [len(token_ids), 0]
