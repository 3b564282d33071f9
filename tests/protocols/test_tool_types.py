"""Namespace, deferred, built-in and hosted tools, in every protocol."""

import json

import anthropic
import openai
import pytest

from surecall.testing import call
from tests.chat_requests import HELLO_MESSAGES, WEATHER_TOOL, create_completion, create_scripted_client
from tests.protocols.test_messages import create_message, create_scripted_anthropic_client, get_tool_uses
from tests.protocols.test_responses import create_response, parametrize_stream

RING_TOOL = {"type": "function", "name": "ring"}
FAX_TOOL = {"type": "function", "name": "fax", "description": "Sends a fax.", "defer_loading": True}
CLIENT_SEARCH_TOOL = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
ANTHROPIC_RING_TOOL = {"name": "ring", "input_schema": {"type": "object"}}
ANTHROPIC_FAX_TOOL = {"name": "fax", "description": "Sends a fax.", "defer_loading": True}
ANTHROPIC_WEB_SEARCH_TOOL = {"type": "web_search_20250305", "name": "web_search"}


def make_namespace(name, *tool_names):
    tools = [{"type": "function", "name": tool_name} for tool_name in tool_names]
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": tools}


NAMESPACES = [make_namespace("crm", "find", "merge"), make_namespace("billing", "find"), RING_TOOL]


@parametrize_stream
def test_calls_have_their_namespace_and_return_to_the_same_function(stream):
    names = ["billing__find", "crm__find", "merge", "ring"]
    client, engine = create_scripted_client([call(name) for name in names], "Done.")
    output = create_response(client, stream, tools=NAMESPACES).output
    expected = [("billing", "find"), ("crm", "find"), ("crm", "merge"), (None, "ring")]
    assert [(item.namespace, item.name) for item in output] == expected
    assert engine.prompts[0].count("All about crm.") == 1
    create_response(client, tools=NAMESPACES, input=[*HELLO_MESSAGES, *output])
    assert all(f'"name": "{name}", "arguments"' in engine.prompts[1] for name in names)


@pytest.mark.parametrize(
    "selector",
    [{"type": "function", "namespace": "billing", "name": "find"}, {"type": "namespace", "name": "billing"}],
)
def test_tool_choice_selects_within_a_namespace(selector):
    client, _ = create_scripted_client(call("crm__find"), call("billing__find"))
    (item,) = create_response(
        client,
        tools=NAMESPACES,
        tool_choice={"type": "allowed_tools", "mode": "required", "tools": [selector]},
    ).output
    assert (item.namespace, item.name) == ("billing", "find")


@parametrize_stream
def test_client_search_loads_a_deferred_tool_without_changing_the_prefix(stream):
    client, engine = create_scripted_client(call("fax"), call("tool_search", {"query": "fax"}), call("fax"))
    tools = [CLIENT_SEARCH_TOOL, FAX_TOOL]
    (search,) = create_response(client, stream, tools=tools).output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "fax"})
    result = {"type": "tool_search_output", "call_id": search.call_id, "tools": [FAX_TOOL]}
    (item,) = create_response(
        client, stream, tools=tools, input=[{"role": "user", "content": "Hi"}, search, result]
    ).output
    assert item.name == "fax"
    assert ["Sends a fax." in prompt for prompt in engine.prompts] == [False, False, True]
    assert engine.prompts[2].startswith(engine.prompts[0])


def test_tool_reference_loads_a_deferred_tool_without_changing_the_prefix():
    client, engine = create_scripted_anthropic_client(call("ring"), call("fax"))
    tools = [ANTHROPIC_RING_TOOL, ANTHROPIC_FAX_TOOL]
    content = create_message(client, tools=tools).content
    reference = {"type": "tool_reference", "tool_name": "fax"}
    result = {"type": "tool_result", "tool_use_id": content[0].id, "content": [reference] * 3}
    messages = [
        *HELLO_MESSAGES,
        {"role": "assistant", "content": content},
        {"role": "user", "content": [result]},
    ]
    assert get_tool_uses(create_message(client, tools=tools, messages=messages)) == [("fax", {})]
    assert [prompt.count("Sends a fax.") for prompt in engine.prompts] == [0, 1]
    assert engine.prompts[1].startswith(engine.prompts[0])


def test_tool_addition_and_removal_change_the_callable_tools():
    client, _ = create_scripted_anthropic_client(call("ring"), call("fax"))
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ANTHROPIC_FAX_TOOL}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "ring"}},
    ]
    messages = [*HELLO_MESSAGES, {"role": "system", "content": changes}]
    message = create_message(client, tools=[ANTHROPIC_RING_TOOL], messages=messages)
    assert get_tool_uses(message) == [("fax", {})]


def test_deferred_tools_are_listed_if_only_a_hosted_search_could_load_them():
    client, engine = create_scripted_client("Hi.")
    create_response(client, tools=[{"type": "tool_search"}, RING_TOOL, FAX_TOOL])
    assert "Sends a fax." in engine.prompts[0]
    client, engine = create_scripted_anthropic_client("Hi.")
    search_tool = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    create_message(client, tools=[search_tool, ANTHROPIC_RING_TOOL, ANTHROPIC_FAX_TOOL])
    assert "Sends a fax." in engine.prompts[0]


@parametrize_stream
@pytest.mark.parametrize(
    ("tool_type", "invalid_arguments", "arguments", "output"),
    [
        (
            "shell",
            {"commands": []},
            {"commands": ["ls"]},
            [{"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}],
        ),
        ("local_shell", {"command": "ls"}, {"command": ["ls"]}, "a.txt"),
        (
            "apply_patch",
            {"type": "create_file", "path": "b"},
            {"type": "create_file", "path": "b", "diff": "+1"},
            "a.txt",
        ),
    ],
)
def test_openai_builtin_tool_round_trips(stream, tool_type, invalid_arguments, arguments, output):
    replies = [call(tool_type, invalid_arguments), call(tool_type, arguments), "Done."]
    client, engine = create_scripted_client(*replies)
    tools = [{"type": tool_type}]
    (item,) = create_response(client, stream, tools=tools, tool_choice="required").output
    assert item.type == f"{tool_type}_call"
    assert arguments.items() <= (getattr(item, "action", None) or item.operation).to_dict().items()
    result = {"type": f"{item.type}_output", "call_id": item.call_id, "output": output}
    create_response(client, tools=tools, input=[*HELLO_MESSAGES, item, result])
    history_call = engine.prompts[-1].partition("a.txt")[0].rpartition('"arguments": ')[2]
    assert json.JSONDecoder().raw_decode(history_call)[0] == arguments


@pytest.mark.parametrize(
    ("tool_type", "invalid_arguments", "arguments"),
    [
        ("bash_20250124", {}, {"command": "ls"}),
        ("text_editor_20250728", {"command": "create", "path": "a"}, {"command": "view", "path": "a"}),
        ("memory_20250818", {"command": "rename", "path": "a"}, {"command": "delete", "path": "a"}),
    ],
)
def test_anthropic_builtin_tool_has_its_schema(tool_type, invalid_arguments, arguments):
    client, _ = create_scripted_anthropic_client(call("tool", invalid_arguments), call("tool", arguments))
    message = create_message(client, tools=[{"type": tool_type, "name": "tool"}])
    assert get_tool_uses(message) == [("tool", arguments)]


@parametrize_stream
def test_hosted_tools_are_omitted_and_named(stream):
    client, engine = create_scripted_client("Hi.", "Hi.")
    mcp_tool = {"type": "mcp", "server_label": "wiki", "authorization": "secret"}
    history = [*HELLO_MESSAGES, {"type": "web_search_call", "id": "ws_1", "action": {"type": "search"}}]
    response = create_response(
        client, stream, tools=[{"type": "web_search"}, mcp_tool, RING_TOOL], input=history
    )
    assert response.surecall["omitted_tools"] == ["web_search", "mcp"]
    assert "secret" not in response.to_json()
    completion = create_completion(client, stream=stream, tools=[WEATHER_TOOL], web_search_options={})
    assert completion.surecall["omitted_tools"] == ["web_search"]
    assert not any("web_search" in prompt for prompt in engine.prompts)


def test_anthropic_hosted_tool_and_its_history_are_omitted():
    client, engine = create_scripted_anthropic_client("Hi.")
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "unavailable"}},
        {"type": "text", "text": "No luck."},
    ]
    messages = [*HELLO_MESSAGES, {"role": "assistant", "content": blocks}, *HELLO_MESSAGES]
    message = create_message(client, tools=[ANTHROPIC_WEB_SEARCH_TOOL], messages=messages)
    assert message.surecall["omitted_tools"] == ["web_search"]
    assert "web_search" not in engine.prompts[0]
    assert "No luck." in engine.prompts[0]


@pytest.mark.parametrize(
    ("tools", "tool_choice"),
    [
        ([], "required"),
        ([RING_TOOL], {"type": "web_search"}),
        ([RING_TOOL], {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]}),
    ],
)
def test_tool_choice_that_demands_a_hosted_tool_returns_400(tools, tool_choice):
    client, _ = create_scripted_client()
    with pytest.raises(openai.BadRequestError, match="hosted tool 'web_search'"):
        create_response(client, tools=[*tools, {"type": "web_search"}], tool_choice=tool_choice)


@pytest.mark.parametrize("tool_choice", [{"type": "any"}, {"type": "tool", "name": "web_search"}])
def test_anthropic_tool_choice_that_demands_a_hosted_tool_returns_400(tool_choice):
    client, _ = create_scripted_anthropic_client()
    with pytest.raises(anthropic.BadRequestError, match="hosted tool 'web_search'"):
        create_message(client, tools=[ANTHROPIC_WEB_SEARCH_TOOL], tool_choice=tool_choice)
