"""Truncation and paging of long tool results."""

import json

import pytest

from surecall import OpenAI, Toolbox, testing, tool
from tests.toolbox.mock_model import MockModel, get_outcomes, get_tool_results, make_call

ROWS = [{"id": n, "name": f"商品{n}"} for n in range(300)]


def make_constant_tool(value):
    return tool(lambda: value, name="get_data")


def request_next_page(request):
    next_page = json.loads(request["messages"][-1]["content"])["next"]
    return make_call("read_more", next_page) if next_page else "Done."


@pytest.mark.parametrize(
    ("value", "join_pages"),
    [
        (ROWS, lambda pages: [row for page in pages for row in page]),
        (
            {"total": 300, "data": {"rows": ROWS}},
            lambda pages: {
                **pages[-1],
                "data": {"rows": [row for page in pages for row in page["data"]["rows"]]},
            },
        ),
        ('天"\n' * 2000, "".join),
        ([{"text": "x" * 3000}, 1], lambda pages: json.loads("".join(pages))),
        ({str(n): n for n in range(500)}, lambda pages: json.loads("".join(pages))),
    ],
    ids=["list", "nested", "text", "huge item", "wide object"],
)
def test_long_result_is_truncated_to_valid_json_and_can_be_paged_to_its_end(value, join_pages):
    model = MockModel(make_call("get_data"), *[request_next_page] * 30)
    result = Toolbox([make_constant_tool(value)], max_result_chars=2000).run(
        model.client, "Go.", max_rounds=30
    )
    pages = [json.loads(content) for content in get_tool_results(result)]
    assert join_pages([page["result"] for page in pages]) == value
    assert all(len(content) < 2000 and "\\u" not in content for content in get_tool_results(result))
    assert "left out" in pages[0]["note"]
    assert (model.get_offered_tools(0), model.get_offered_tools(1)) == (
        ["get_data"],
        ["get_data", "read_more"],
    )
    assert result.calls[0].result is value


def test_pages_outlive_a_run_but_are_readable_only_by_their_user():
    toolbox = Toolbox([make_constant_tool("x" * 100_000)])
    first_page = get_tool_results(toolbox.run(MockModel(make_call("get_data")).client, "Go.", user="alice"))[
        0
    ]
    assert len(first_page) < 40_000
    for user, expected_outcome in (("alice", "ok"), ("bob", "tool_error")):
        model = MockModel(make_call("read_more", json.loads(first_page)["next"]))
        assert get_outcomes(toolbox.run(model.client, "More.", user=user)) == [expected_outcome]


@pytest.mark.parametrize(("call_count", "divisor"), [(1, 4), (4, 8)])
def test_results_are_limited_to_a_fraction_of_the_reported_context_length(call_count, divisor):
    engine = testing.ScriptedEngine([[testing.call("get_data")] * call_count, "Done."], context_length=8000)
    result = Toolbox([make_constant_tool(ROWS)]).run(OpenAI(engine=engine), "Go.")
    assert all(
        8000 / divisor / 2 < len(content.encode()) < 8000 / divisor for content in get_tool_results(result)
    )
    assert result.status == "done"
