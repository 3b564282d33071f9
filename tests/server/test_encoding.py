"""Text that is not ASCII, in requests and in streams that plain HTTP clients read."""

import json

import pytest

from surecall.testing import ScriptedEngine
from tests.server.live_server import PATHS, build_request_body, run_test_server
from tests.server.response_parsing import parse_output

# `str.splitlines`, which `iter_lines` of requests and httpx resembles, splits at U+2028 and U+0085.
REPLY = "größer\u2028晴れ\x85🦩"
ENGINE = ScriptedEngine(lambda prompt: REPLY)


@pytest.fixture(scope="module")
def client():
    with run_test_server(ENGINE) as client:
        yield client


@pytest.mark.parametrize("path", PATHS)
def test_stream_survives_any_charset_and_line_splitting(client, path):
    response = client.post(path, json=build_request_body(path, stream=True))
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert response.content.isascii()
    assert parse_output(response).text == REPLY


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("cut \ud83c", "cut \ufffd"),
        ("\udf19\ud83c\U0001f319\udf19", "\ufffd\ufffd\U0001f319\ufffd"),
        ("\\ud83c\udf19 \\\ud83c", "\\ud83c\ufffd \\\ufffd"),
    ],
    ids=["high_surrogate", "around_a_surrogate_pair", "after_backslashes"],
)
def test_lone_surrogates_become_replacement_characters(client, path, text, expected_text):
    assert client.post(path, content=json.dumps(build_request_body(path, text))).status_code == 200
    assert expected_text in ENGINE.prompts[-1]
