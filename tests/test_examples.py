"""The programs in examples/, against a mock model."""

import datetime
import io

from examples import document_search, order_support, ticket_classification, weather_and_calculator
from tests.toolbox.mock_model import MockModel, make_call


def get_sent_tool_results(model):
    messages = model.requests[-1]["messages"]
    return [message["content"] for message in messages if message["role"] == "tool"]


def test_the_assistant_forecasts_and_calculates_but_runs_no_code():
    tomorrow = str(datetime.date.today() + datetime.timedelta(days=1))
    calculations = [make_call("calculate", expression=text) for text in ("-2^3 * (1 + 4)", "abs(1)", "9^9^9")]
    model = MockModel(
        [make_call("get_weather", city="Oslo", date=tomorrow, unit="fahrenheit"), *calculations]
    )
    weather_and_calculator.main(model.client, ["?"])
    weather, value, syntax_error, overflow_error = get_sent_tool_results(model)
    assert '"temperature": 21' in weather
    assert value == "-40.0"
    assert "Use only numbers" in syntax_error
    assert "Overflow" in overflow_error


def test_order_support_refunds_once_after_approval_and_only_the_users_own_order(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n是\ny\ny\ny\n"))
    model = MockModel(
        [
            make_call("refund", order_id=order_id)
            for order_id in ("A1001", "A1001", "A1001", "B2001", "' OR 1=1 --")
        ]
    )
    order_support.main(model.client, ["退款"])
    expected_texts = ["did not approve", '"状态": "已退款"', "订单已退款，不能退款", "没有找到", "没有找到"]
    assert all(
        text in result for text, result in zip(expected_texts, get_sent_tool_results(model), strict=True)
    )


def test_each_ticket_takes_one_request(capsys):
    model = MockModel(make_call("file_ticket", category="bug", priority="high"))
    ticket_classification.main(model.client, ["Crash"])
    assert (capsys.readouterr().out.split(), len(model.requests)) == (["bug", "high", "Crash"], 1)


def test_search_escapes_query_operators(capsys):
    model = MockModel(
        [make_call("search_handbook", query=query) for query in ('lost "laptops" NOT (', "?")], "Call IT."
    )
    document_search.main(model.client, ["?"])
    assert "4100" in get_sent_tool_results(model)[0]
    assert get_sent_tool_results(model)[1] == "[]"
    assert "Call IT." in capsys.readouterr().out
