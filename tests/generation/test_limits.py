"""An oversized prompt is rejected without being tokenized whole."""

import threading
from unittest import mock

import openai
import pytest

from surecall import OpenAI
from surecall.testing import ScriptedEngine
from tests.chat_requests import HELLO_MESSAGES, create_completion

CONTEXT_LENGTH = 40_000
LONG_TEXT = "word " * 190_000


@pytest.mark.parametrize(
    "send_request",
    [
        lambda client: create_completion(client, [{"role": "user", "content": LONG_TEXT}]),
        lambda client: create_completion(
            client,
            HELLO_MESSAGES,
            response_format={"type": "json_schema", "json_schema": {"schema": {"description": LONG_TEXT}}},
        ),
        lambda client: client.post("/completions", body={"prompt": LONG_TEXT}, cast_to=object),
    ],
    ids=["message", "response_format", "completion"],
)
def test_only_a_bounded_part_of_an_oversized_prompt_is_tokenized(send_request):
    engine = ScriptedEngine([], context_length=CONTEXT_LENGTH)
    tokenizer = engine.model_config.tokenizer
    with (
        mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode,
        pytest.raises(openai.BadRequestError, match="maximum context length"),
    ):
        send_request(OpenAI(engine=engine))
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 3 * CONTEXT_LENGTH


def test_other_threads_run_while_a_long_text_is_tokenized():
    tokenizer = ScriptedEngine([]).model_config.tokenizer
    thread = threading.Thread(target=tokenizer.encode, args=(LONG_TEXT,))
    wakeup_count = 0
    thread.start()
    while thread.is_alive():
        thread.join(0.0001)
        wakeup_count += 1
    assert wakeup_count > 10  # at most 3 if the tokenizer holds the GIL
