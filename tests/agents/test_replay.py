"""Request bodies with the shapes that Codex CLI and Claude Code send, with made-up text."""

import json
from pathlib import Path

import pytest

from surecall.testing import ScriptedEngine, call
from tests.server.live_server import MESSAGES, RESPONSES, run_test_server

PATCH = "*** Begin Patch\n*** Delete File: old.txt\n*** End Patch"


def load_body(name):
    return json.loads(Path(__file__).with_name("requests").joinpath(f"{name}.json").read_bytes())


def send_bodies(path, bodies, replies):
    """Return the last response's stream events, and every prompt."""
    engine = ScriptedEngine(replies)
    with run_test_server(engine, api_key="key") as client:
        for body in bodies:
            response = client.post(path, json=body, headers={"x-api-key": "key"})
            assert response.status_code == 200, response.text
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return list(map(json.loads, lines)), engine.prompts


def assert_in_order(prompt, *texts):
    offsets = [prompt.index(text) for text in texts]
    assert offsets == sorted(offsets)


def test_codex_request():
    replies = [[call("apply_patch", {"input": "rm old.txt"}), call("get_goal")], PATCH]
    events, prompts = send_bodies(RESPONSES, [load_body("codex")], replies)
    response = events[-1]["response"]
    patch_item, goal_item = response["output"]
    assert (patch_item["type"], patch_item["input"]) == ("custom_tool_call", PATCH)
    assert (goal_item["namespace"], goal_item["name"]) == ("goals", "get_goal")
    assert response["surecall"]["omitted_tools"] == ["web_search"]
    assert_in_order(prompts[0], "Tidy up.", "[Omitted", "Returns the goal.", "Deleted a.txt", "Goal reached")
    assert "11111111" not in prompts[0]  # the ids in the metadata


def test_codex_request_with_its_tools_in_the_input():
    events, _ = send_bodies(RESPONSES, [load_body("codex-code-mode")], [call("exec", {"input": "text(1)"})])
    (item,) = events[-1]["response"]["output"]
    assert (item["namespace"], item["name"], item["input"]) == ("functions", "exec", "text(1)")


def test_claude_code_request():
    events, prompts = send_bodies(MESSAGES, [load_body("claude-code")], [call("CronList")])
    assert [event["content_block"]["name"] for event in events if "content_block" in event] == ["CronList"]
    assert_in_order(prompts[0], "You edit code.", "Tidy up.", "[Omitted", "Lists the jobs.")
    assert "Never call this." not in prompts[0]


@pytest.mark.parametrize("message_count", [2, 6])
def test_claude_code_prompt_is_stable_up_to_the_task(message_count):
    body = load_body("claude-code")
    body["messages"] = body["messages"][:message_count]
    other_text = json.dumps(body).replace("Tidy up.", "Add tests.").replace("361.a1f", "361.07c")
    _, prompts = send_bodies(MESSAGES, [body, json.loads(other_text)], ["Done."] * 2)
    prefix = prompts[0].partition("Tidy up.")[0]
    assert "The directory is /project." in prefix
    assert prompts[1].startswith(prefix)
