"""Numbers that a float would round, in arguments, confirmations, results and paused states."""

import json
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from surecall import Toolbox, tool
from surecall.toolbox import schema_tool
from tests.toolbox.mock_model import MockModel, get_outcomes, get_tool_results, make_call

LONG_NUMBER = "1.000000000000000099"


class Order(BaseModel):
    amounts: list[Decimal]


def run_echo_tool(number_text, **keywords):
    parameters = {"properties": {"amount": {"type": "number", **keywords}}}
    echo = schema_tool({"name": "echo", "parameters": parameters}, dict)
    return Toolbox([echo]).run(MockModel(make_call("echo", f'{{"amount": {number_text}}}')).client, "Go.")


@pytest.mark.parametrize(("text", "expected"), [(LONG_NUMBER, Decimal(LONG_NUMBER)), ("19.99", 19.99)])
def test_schema_tool_receives_and_returns_the_exact_number(text, expected):
    result = run_echo_tool(text)
    assert result.calls[0].result == {"amount": expected}
    assert get_tool_results(result) == [f'{{"amount": {text}}}']


def test_the_exact_number_is_validated():
    assert get_outcomes(run_echo_tool(LONG_NUMBER, maximum=1)) == ["bad_arguments"]
    assert get_outcomes(run_echo_tool("1e-999999999", multipleOf=0.01)) == ["bad_arguments"]


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (Decimal, LONG_NUMBER, Decimal(LONG_NUMBER)),
        (float, LONG_NUMBER, 1.0),
        (int, "9007199254740993.0", 9007199254740993),
        (bool, '"no"', False),
        (Annotated[int, AfterValidator(abs)], "-5", 5),
    ],
)
def test_confirm_sees_the_value_that_the_tool_receives(annotation, text, expected):
    def pay(amount: annotation):
        return amount

    confirmed_calls = []

    def record_and_approve(call):
        confirmed_calls.append(call)
        return True

    result = Toolbox([tool(pay, confirm=True)]).run(
        MockModel(make_call("pay", f'{{"amount": {text}}}')).client,
        "Go.",
        confirm=record_and_approve,
    )
    assert confirmed_calls[0].arguments["amount"] == result.calls[0].result == expected


def test_a_paused_state_keeps_the_digits():
    @tool(confirm=True)
    def pay(order: Order):
        return order.amounts

    toolbox = Toolbox([pay])
    model = MockModel(make_call("pay", f'{{"order": {{"amounts": [{LONG_NUMBER}]}}}}'))
    paused = toolbox.run(model.client, "Go.", user="alice")
    assert paused.pending[0].arguments == {"order": {"amounts": [Decimal(LONG_NUMBER)]}}
    assert paused.state["pending"][0]["arguments"] == {"order": {"amounts": [LONG_NUMBER]}}
    result = toolbox.resume(model.client, json.dumps(paused.state), approve=paused.pending, user="alice")
    assert result.calls[0].result == [Decimal(LONG_NUMBER)]


def test_a_page_of_a_long_result_keeps_the_digits():
    get_rates = tool(lambda: f"[{', '.join([LONG_NUMBER] * 100)}]", name="get_rates")
    result = Toolbox([get_rates], max_result_chars=500).run(MockModel(make_call("get_rates")).client, "Go.")
    assert f'"result": [{LONG_NUMBER}, ' in get_tool_results(result)[0]
