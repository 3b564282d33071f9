"""Summarization of the message history that exceeds the context length."""

import json

import httpx2
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surecall import Toolbox
from surecall.prompt_loader import PromptLoader
from surecall.toolbox import history
from surecall.toolbox.model_client import ModelClient
from surecall.toolbox.runtime import SyncRuntime, iterate_sync
from surecall.toolbox.summary import HistorySummarizer
from tests.toolbox.mock_model import MockModel


def build_conversation(call_counts):
    """Build a history with `call_counts[turn][round]` calls per round. The last turn has no answer."""
    messages = [{"role": "system", "content": "Be brief."}]
    for turn_index, round_call_counts in enumerate(call_counts):
        messages.append({"role": "user", "content": f"Question {turn_index}"})
        for round_index, call_count in enumerate(round_call_counts):
            call_ids = [f"{turn_index}-{round_index}-{call_index}" for call_index in range(call_count)]
            tool_calls = [
                {"id": call_id, "type": "function", "function": {"name": "get_data", "arguments": "{}"}}
                for call_id in call_ids
            ]
            messages.append({"role": "assistant", "content": None, "tool_calls": tool_calls})
            for call_id in call_ids:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": "word " * 40})
        if turn_index < len(call_counts) - 1:
            messages.append({"role": "assistant", "content": "Answer."})
    return messages


@given(st.lists(st.lists(st.integers(1, 3), max_size=3), min_size=1, max_size=5), st.integers(-10, 3000))
@settings(derandomize=True, deadline=None, database=None)
def test_truncation_never_separates_a_call_from_its_result(call_counts, max_tokens):
    messages = build_conversation(call_counts)
    truncated, dropped = history.split_history(messages, max_tokens)
    assert len(truncated) + len(dropped) == len(messages)
    call_ids = [tool_call["id"] for message in truncated for tool_call in message.get("tool_calls", ())]
    assert call_ids == [message["tool_call_id"] for message in truncated if message["role"] == "tool"]
    assert (truncated[0], truncated[1]["role"], truncated[-1]) == (messages[0], "user", messages[-1])
    assert {"role": "user", "content": f"Question {len(call_counts) - 1}"} in truncated
    minimal_history, _ = history.split_history(messages, 0)
    assert history.estimate_tokens(truncated) <= max_tokens or truncated == minimal_history


def test_history_is_truncated_in_steps_and_only_in_the_request():
    first_user_texts = []
    for turn_count in range(30, 40):
        messages = build_conversation([[1]] * turn_count + [[]])
        model = MockModel()
        result = Toolbox(context_length=4000).run(model.client, messages)
        assert result.messages[:-1] == messages
        first_user_texts.append(model.requests[-1]["messages"][1]["content"].rpartition("\n")[2])
    assert "Question 0" not in first_user_texts
    assert len(set(first_user_texts)) <= 4


def test_history_is_truncated_after_an_overflow_error_if_the_context_length_is_unknown():
    def reject_long_prompt(request):
        overflow_response = httpx2.Response(400, json={"error": {"code": "context_length_exceeded"}})
        return overflow_response if len(json.dumps(request)) > 3000 else "Fits."

    assert (
        Toolbox().run(MockModel(*[reject_long_prompt] * 99).client, build_conversation([[1]] * 20)).text
        == "Fits."
    )
    with pytest.raises(openai.BadRequestError):
        Toolbox().run(MockModel(*[reject_long_prompt] * 9).client, "word " * 1000)


def reply_with_notes(request):
    """Answer a request for a summary, which has no system message, with more text than fits."""
    if request["messages"][0]["role"] == "system":
        return "Done."
    prompt = request["messages"][0]["content"]
    return f"Notes {prompt.count('Question')} " + "and more " * 500


def test_omitted_messages_are_summarized_once_and_the_result_says_so(run_toolbox):
    messages = build_conversation([[1]] * 40 + [[]])
    messages[1]["content"] = "I am allergic to peanuts."
    toolbox = Toolbox(context_length=4000)
    model = MockModel(*[reply_with_notes] * 20)
    result = run_toolbox(toolbox, model, messages, stop=["x"], user="alice")

    *summary_requests, last_request = model.requests
    sent_text = json.dumps(model.requests)
    assert all(f"Question {index}" in sent_text for index in range(1, 41))
    assert "user: I am allergic to peanuts." in summary_requests[0]["messages"][0]["content"]
    assert "Notes " in summary_requests[1]["messages"][0]["content"]
    assert all("stop" not in request and request["user"] == "alice" for request in summary_requests)
    assert all(history.estimate_tokens(request["messages"]) < 3500 for request in model.requests)
    assert last_request["messages"][1]["content"].startswith(result.summary)
    assert all(text in result.summary for text in ("Notes ", "I am allergic to peanuts."))

    assert run_toolbox(toolbox, model, messages, user="alice").summary == result.summary
    assert len(model.requests) == len(summary_requests) + 2
    assert run_toolbox(toolbox, model, "Hello.").summary is None


def test_a_failed_summary_fails_the_run():
    with pytest.raises(openai.InternalServerError):
        Toolbox(context_length=1000).run(
            MockModel(httpx2.Response(500)).client, build_conversation([[1]] * 20)
        )


def test_an_unrelated_400_does_not_lower_the_prompt_limit():
    model = MockModel(httpx2.Response(400, json={"error": {"message": "Unknown field."}}))
    model_client = ModelClient(
        model.client, SyncRuntime(), HistorySummarizer(PromptLoader()), "m", None, False
    )
    messages = build_conversation([[1]] * 20)
    with pytest.raises(openai.BadRequestError):
        list(iterate_sync(model_client.generate_reply(messages, {})))
    list(iterate_sync(model_client.generate_reply(messages, {})))
    assert [request["messages"] for request in model.requests] == [messages, messages]


@pytest.mark.parametrize(("arguments", "expected"), [(None, "{}"), ([1], "{}"), ({"a": 1}, '{"a": 1}')])
def test_past_arguments_are_sent_as_the_text_of_an_object(arguments, expected):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
    assert history.replace_invalid_arguments(message)["tool_calls"][0]["function"]["arguments"] == expected
