"""Selection of the relevant tools from a large toolbox."""

import pytest

from surecall import Toolbox, tool
from surecall.evals.dataset import read_cases
from surecall.toolbox import schema_tool
from tests.tiny_models import SHARED_DATA_DIRECTORY, requires_shared_data
from tests.toolbox.mock_model import MockModel, get_outcomes, get_tool_results, make_call


def build_large_tool_list():
    descriptions = {f"filler_{n}": f"Handles record type {n}." for n in range(30)}
    descriptions |= {
        "getWeather": "Forecast for a city.",
        "track": "查询快递物流进度",
        "refund": "为订单办理退款",
    }
    return [tool(lambda: 1, name=name, description=text) for name, text in descriptions.items()]


@pytest.mark.parametrize(
    ("question", "expected_tool"),
    [
        ("Weather in Oslo?", "getWeather"),
        ("any forecasts", "getWeather"),
        ("我的快递到哪了", "track"),
        ("我要退款！", "refund"),
    ],
)
def test_relevant_tools_are_selected_and_stay_the_same_for_the_run(question, expected_tool):
    model = MockModel(make_call(expected_tool))
    Toolbox(build_large_tool_list()).run(model.client, question)
    assert model.get_offered_tools(0)[10:] == ["find_tools"]
    assert expected_tool in model.get_offered_tools(0)
    assert model.get_offered_tools(0) == model.get_offered_tools(1)


def test_selection_keeps_forced_and_recently_used_tools_and_respects_permissions():
    *other_tools, refund = build_large_tool_list()
    toolbox = Toolbox([*other_tools, tool(refund, permission="write")], max_tools=3)
    model = MockModel(make_call("filler_29"))
    messages = [*toolbox.run(model.client, "?").messages, {"role": "user", "content": "退款快递"}]
    toolbox.run(model.client, messages, tool_choice={"type": "function", "function": {"name": "filler_7"}})
    assert model.get_offered_tools() == ["filler_7", "filler_29", "track", "find_tools"]


@pytest.mark.parametrize(("context_length", "expected_count"), [(None, 33), (2000, 11)])
def test_all_tools_are_offered_if_the_question_matches_none_and_they_fit(context_length, expected_count):
    model = MockModel()
    Toolbox(build_large_tool_list(), context_length=context_length).run(
        model.client, "Is it raining in Oslo?"
    )
    assert len(model.get_offered_tools()) == expected_count


@pytest.mark.parametrize("query", ["getWeather", "weather forecast"])
def test_the_model_can_load_a_tool_that_retrieval_missed(run_toolbox, query):
    model = MockModel(make_call("find_tools", query=query), make_call("getWeather"))
    result = run_toolbox(
        Toolbox(build_large_tool_list(), max_tools=10),
        model,
        "Is it raining in Oslo?",
        tool_choice="required",
    )
    assert ["getWeather" in model.get_offered_tools(index) for index in range(3)] == [False, True, True]
    assert "getWeather" in model.requests[0]["tools"][-1]["function"]["description"]
    assert [request.get("tool_choice") for request in model.requests] == ["required", "required", None]
    assert get_outcomes(result) == ["ok", "ok"]


def test_a_search_lists_every_permitted_tool_and_no_other():
    *other_tools, refund = build_large_tool_list()
    model = MockModel(make_call("find_tools", query="refund"))
    result = Toolbox([*other_tools, tool(refund, permission="write")]).run(model.client, "record")
    visible_text = get_tool_results(result)[0] + str(model.requests[1]["tools"])
    assert all(permitted.name in visible_text for permitted in Toolbox(other_tools).tools)
    assert "refund" not in visible_text


def test_found_tools_stay_offered_after_a_resume_and_the_search_tool_avoids_a_used_name():
    toolbox = Toolbox([tool(lambda: 1, name="find_tools", confirm=True), *build_large_tool_list()])
    model = MockModel(make_call("find_tools_", query="track"), make_call("find_tools"))
    paused = toolbox.run(model.client, "record", user="alice")
    toolbox.resume(model.client, paused.state, approve=[], user="alice")
    assert model.get_offered_tools(2)[10:] == ["track", "find_tools_"]


@requires_shared_data
def test_recall_at_10_of_200_bfcl_tools_is_at_least_95_percent():
    cases = read_cases(SHARED_DATA_DIRECTORY / "bfcl" / "BFCL_v4_multiple.json")
    tools = dict(
        list(
            {
                definition["function"]["name"]: definition for case in cases for definition in case.tools
            }.items()
        )[:200]
    )
    toolbox = Toolbox([schema_tool(definition, dict) for definition in tools.values()])
    hits = [
        case.expected[0].name
        in {definition["function"]["name"] for definition in toolbox.definitions(case.messages)}
        for case in cases
        if case.expected[0].name in tools
    ]
    assert len(tools) == 200
    assert sum(hits) / len(hits) >= 0.95
