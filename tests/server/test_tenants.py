"""Named API keys, and the cache scope that keeps their holders and their users apart."""

import json
from unittest import mock

import pytest

from surecall import OpenAI
from surecall.errors import InvalidRequest
from surecall.server.keys_file import read_api_keys
from surecall.server.settings import Settings
from surecall.testing import call
from tests.chat_requests import TEMPLATE_PER_CALL_SYNTAX, WEATHER_TOOL, create_completion
from tests.recording_engine import RecordingEngine
from tests.server.live_server import CHAT, MESSAGES, PATHS, build_request_body, get_metric, run_test_server
from tests.server.test_observability import capture_logs
from tests.tiny_models import build_tiny_model, load_tokenizer

API_KEYS = {"ann": "KEY-A", "bob": "KEY-B"}
ENGINE = RecordingEngine(lambda prompt: "Hello.")


@pytest.fixture(scope="module")
def client():
    with run_test_server(ENGINE, api_key="KEY-0", api_keys=API_KEYS) as client:
        yield client


def get_cache_salt(client, path, key="KEY-A", **fields):
    response = client.post(path, json=build_request_body(path, **fields), headers={"x-api-key": key})
    assert response.status_code == 200
    return ENGINE.requests[-1].cache_scope.cache_salt


@pytest.mark.parametrize("path", PATHS)
def test_each_key_and_user_has_its_own_cache_salt(client, path):
    salts = [get_cache_salt(client, path, key) for key in ("KEY-A", "KEY-B", "KEY-0")]
    for name in ("user", "safety_identifier", "cache_salt"):
        salts += [get_cache_salt(client, path, key, **{name: "x"}) for key in ("KEY-A", "KEY-B")]
    assert len(set(salts)) == len(salts)
    assert get_cache_salt(client, path) == salts[0]


def test_anthropic_user_id_is_a_tenant_but_its_session_is_not(client):
    def get_user_salt(device_id, session_digit):
        user_id = json.dumps({"device_id": device_id, "session_id": session_digit * 36})
        return get_cache_salt(client, MESSAGES, metadata={"user_id": user_id})

    assert get_user_salt("a", "1") == get_user_salt("a", "2") != get_user_salt("b", "1")


def test_logs_and_metrics_name_the_key_and_a_tenant_reads_only_its_own_metrics():
    with (
        capture_logs(log_content=False) as log_stream,
        run_test_server(ENGINE, api_key="KEY-0", api_keys=API_KEYS) as client,
    ):
        for key in ("KEY-A", "KEY-B", "KEY-B", "KEY-C"):
            client.post(CHAT, json=build_request_body(CHAT), headers={"x-api-key": key})
        client.headers["x-api-key"] = "KEY-0"
        assert get_metric(client, "surecall_requests_total", api_key="bob", status="200") == 2
        assert get_metric(client, "surecall_completion_tokens_total", api_key="ann") == 7
        tenant_metrics = client.get("/metrics", headers={"x-api-key": "KEY-A"}).text
    assert 'api_key="ann"' in tenant_metrics
    assert "bob" not in tenant_metrics
    assert [json.loads(line)["api_key"] for line in log_stream.getvalue().splitlines()] == [
        "ann",
        "bob",
        "bob",
        None,
    ]
    assert "KEY-" not in log_stream.getvalue()


@pytest.mark.parametrize("template", TEMPLATE_PER_CALL_SYNTAX)
@pytest.mark.parametrize("roles", [["user"], ["system", "user"], ["assistant", "user"]])
def test_shared_prefix_holds_tool_definitions_and_no_message(template, roles):
    engine = RecordingEngine(["Hello."], tokenizer=load_tokenizer(template))
    messages = [{"role": role, "content": "§§ PIN"} for role in roles]
    create_completion(OpenAI(engine=engine), messages, tools=[WEATHER_TOOL], user="ann")
    request = engine.requests[0]
    shared_text = engine.model_config.tokenizer.decode(
        request.prompt_token_ids[: request.cache_scope.shared_prefix_length]
    )
    public_text = engine.prompts[0].partition("§")[0]
    assert public_text.startswith(shared_text)
    if roles[0] != "assistant":
        assert ("get_weather" in shared_text) == ("get_weather" in public_text)


def test_repairs_keep_the_cache_salt():
    engine = RecordingEngine([call("get_weather", {"city": city}) for city in (7, "Oslo")])
    create_completion(OpenAI(engine=engine), tools=[WEATHER_TOOL], user="ann")
    first_scope, repair_scope = (request.cache_scope for request in engine.requests)
    assert first_scope.cache_salt == repair_scope.cache_salt != ""


def test_cached_tokens_do_not_tell_a_right_guess_from_a_wrong_one():
    client = OpenAI(model=build_tiny_model())

    def count_cached_tokens(user, text):
        messages = [{"role": "user", "content": text}]
        response = create_completion(client, messages, tools=[WEATHER_TOOL], user=user, max_tokens=1)
        return response.usage.prompt_tokens_details.cached_tokens

    count_cached_tokens("ann", "My PIN is 72")
    assert count_cached_tokens("eve", "My PIN is 72") == count_cached_tokens("mal", "No idea") > 50
    assert count_cached_tokens("ann", "My PIN is 72") > count_cached_tokens("bob", "My PIN is 72")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_file_is_read_in_each_encoding(tmp_path, encoding):
    path = tmp_path / "keys"
    path.write_bytes('ann=a+b/c==\r\n\r\n# Sales\r\n bob.j = "KEY#B"  # until May'.encode(encoding))
    assert read_api_keys(path) == {"ann": "a+b/c==", "bob.j": "KEY#B"}


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("# none yet", "has no keys"),
        ("ann=1\nSECRET", "Line 2"),
        ("SECRET==", "Line 1"),
        ("ann=", "Line 1"),
        ("ann=SECRET\nann=2", "repeats the name"),
        ("ann=SECRET\nbob=SECRET", "same API key"),
        ("default=SECRET", "reserved"),
        ("ann=SECRET" + " " * 2**20, "limit"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_keys_file_is_rejected_without_quoting_a_key(tmp_path, content, expected_error):
    path = tmp_path / "keys"
    path.write_text(content)
    with pytest.raises(InvalidRequest, match=expected_error) as exc_info:
        Settings(api_keys=read_api_keys(path))
    assert "SECRET" not in exc_info.value.message.replace(str(path), "")


@pytest.mark.parametrize("path", [CHAT, f"{MESSAGES}/count_tokens"])
def test_tokenized_messages_are_cached_for_each_key(client, path):
    encoder = ENGINE.model_config.tokenizer._prompt_encoder
    body = {"messages": [{"role": "user", "content": f"{path} PIN 72 " * 500}]}
    was_tokenized = []
    for key in ("KEY-A", "KEY-A", "KEY-B"):
        with mock.patch.object(encoder, "_encode_batch", wraps=encoder._encode_batch) as encode_batch:
            assert client.post(path, json=body, headers={"x-api-key": key}).status_code == 200
        was_tokenized.append("PIN 72" in str(encode_batch.call_args_list))
    assert was_tokenized == [True, False, True]
