"""Stored responses: `previous_response_id`, `item_reference`, retrieval, deletion and the store's bounds."""

import openai
import pytest

from surecall.errors import NotFound
from surecall.protocols.responses_store import ResponseStore, StoredResponse
from surecall.testing import ScriptedEngine
from tests.chat_requests import create_scripted_client
from tests.protocols.test_responses import OSLO_CALL, TOOLS, create_response, parametrize_stream
from tests.server.live_server import RESPONSES, run_test_server

QUESTION = {"role": "user", "content": "Oslo?"}


def make_stored_response(response_id, byte_count=10_000):
    return StoredResponse(response_id, b" " * byte_count, b"[]", {f"item_{response_id}": b"{}"})


@parametrize_stream
def test_stored_history_renders_the_same_prompt_as_a_resent_one(stream):
    client, engine = create_scripted_client(["<think>Hm.</think>Checking.", OSLO_CALL], *["Cold."] * 3)
    first = create_response(client, stream, input="Oslo?", tools=TOOLS, instructions="Only in turn one.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "-3"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    create_response(client, tools=TOOLS, input=[QUESTION, *first.output, result])
    create_response(client, tools=TOOLS, input=[QUESTION, *references, result])
    second = create_response(client, tools=TOOLS, input=[result], previous_response_id=first.id)
    assert (second.previous_response_id, second.store) == (first.id, True)
    assert len(set(engine.prompts[1:])) == 1


def test_response_can_be_retrieved_until_it_is_deleted_and_its_successor_keeps_the_history():
    client, engine = create_scripted_client("One.", "Two.", "Three.")
    first = client.responses.create(model="any", input="First?")
    second = client.responses.create(model="any", input="Second?", previous_response_id=first.id)
    assert client.responses.retrieve(first.id) == first
    client.responses.delete(first.id)
    for send_request in (
        lambda: client.responses.retrieve(first.id),
        lambda: client.responses.delete(first.id),
        lambda: create_response(client, stream=True, previous_response_id=first.id),
        lambda: create_response(client, input=[{"id": first.output[0].id}]),
    ):
        with pytest.raises(openai.NotFoundError, match="may have expired"):
            send_request()
    create_response(client, input="Third?", previous_response_id=second.id)
    offsets = [engine.prompts[-1].index(text) for text in ("First?", "One.", "Second?", "Two.", "Third?")]
    assert offsets == sorted(offsets)


def test_store_false_stores_nothing():
    client, _ = create_scripted_client("Hi.")
    response = create_response(client, store=False)
    assert response.store is False
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)
    with pytest.raises(openai.NotFoundError):
        create_response(client, input=[{"id": response.output[0].id}])


@pytest.mark.parametrize(("store_mib", "expected_status"), [(1, 200), (0, 404)])
def test_server_stores_responses_unless_disabled(store_mib, expected_status):
    with run_test_server(ScriptedEngine(["Hi."]), store_mib=store_mib) as client:
        response = client.post(RESPONSES, json={"input": "Hi"}).json()
        assert response["store"] is bool(store_mib)
        assert client.get(f"{RESPONSES}/{response['id']}").status_code == expected_status
        assert client.delete(f"{RESPONSES}/{response['id']}").status_code == expected_status


def test_server_keeps_api_keys_apart():
    with run_test_server(ScriptedEngine(["Hi."]), api_keys={"ada": "key1", "bob": "key2"}) as client:
        response = client.post(RESPONSES, json={"input": "Hi"}, headers={"x-api-key": "key1"}).json()
        path = f"{RESPONSES}/{response['id']}"
        assert [client.get(path, headers={"x-api-key": key}).status_code for key in ("key2", "key1")] == [
            404,
            200,
        ]


def test_caller_cannot_read_or_delete_another_callers_response():
    store = ResponseStore()
    store.save_response("ada", make_stored_response("a"))
    for method, object_id in (
        (store.get_response, "a"),
        (store.get_item, "item_a"),
        (store.delete_response, "a"),
    ):
        with pytest.raises(NotFound):
            method("bob", object_id)
    assert store.get_item("ada", "item_a") == b"{}"


def test_response_expires_after_its_last_use():
    clock = [0]
    store = ResponseStore(ttl_seconds=10, get_time=lambda: clock[0])
    store.save_response("ada", make_stored_response("used"))
    store.save_response("ada", make_stored_response("unused"))
    clock[0] = 9
    store.get_item("ada", "item_used")
    clock[0] = 18
    assert store.get_response("ada", "used").id == "used"
    with pytest.raises(NotFound, match="10 seconds"):
        store.get_response("ada", "unused")


def test_full_store_evicts_from_the_largest_caller():
    store = ResponseStore(max_bytes=50_000)
    store.save_response("ada", make_stored_response("oldest"))
    for index in range(10):
        assert store.save_response("bob", make_stored_response(str(index)))
    assert not store.save_response("bob", make_stored_response("huge", 50_000))
    assert [store.get_response(*key).id for key in (("ada", "oldest"), ("bob", "7"))] == ["oldest", "7"]
    with pytest.raises(NotFound):
        store.get_item("bob", "item_6")
