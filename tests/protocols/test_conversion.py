"""Attachments, assistant prefill, context overflow and client metadata."""

import base64

import anthropic
import openai
import pytest

from surecall import OpenAI
from surecall.testing import ScriptedEngine, call
from tests.chat_requests import HELLO_MESSAGES, create_completion, create_scripted_client
from tests.grammar.grammar_checker import GrammarChecker
from tests.protocols.test_messages import (
    IMAGE_BLOCK,
    TOOLS,
    create_anthropic_client,
    create_message,
    create_scripted_anthropic_client,
    get_tool_uses,
    parametrize_stream,
)
from tests.protocols.test_responses import create_response

IMAGE_PART = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
TOOL_USE_MESSAGE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read"}]}


def encode_data_url(data, media_type="text/plain"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def test_image_and_pdf_in_an_anthropic_tool_result_become_notes():
    client, engine = create_scripted_anthropic_client("Hi.")
    source = {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}
    content = [{"type": "text", "text": "Two files."}, IMAGE_BLOCK, {"type": "document", "source": source}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": content}
    messages = [
        *HELLO_MESSAGES,
        TOOL_USE_MESSAGE,
        {"role": "user", "content": [result, {"type": "hologram"}]},
    ]
    assert create_message(client, messages=messages).surecall["omitted_content"] == [
        "image",
        "file",
        "hologram",
    ]
    assert "Two files.\n[Omitted: image. You can read only text.]\n[Omitted: file." in engine.prompts[0]


def test_image_in_an_openai_tool_result_or_a_later_turn_becomes_a_note():
    client, engine = create_scripted_client("Hi.", "Hi.")
    items = [
        {"role": "user", "content": [IMAGE_PART]},
        {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [IMAGE_PART]},
    ]
    assert create_response(client, input=items).surecall["omitted_content"] == ["input_image"] * 2
    result = {
        "role": "tool",
        "tool_call_id": "a",
        "content": [{"type": "image_url", "image_url": {"url": "x"}}],
    }
    assert create_completion(client, [*HELLO_MESSAGES, result]).surecall["omitted_content"] == ["image_url"]
    assert [prompt.count("[Omitted") for prompt in engine.prompts] == [2, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_file_is_read(encoding):
    client, engine = create_scripted_client("Hi.", "Hi.")
    file = {"filename": "menu.txt", "file_data": encode_data_url("café\r\nthé".encode(encoding))}
    create_response(client, input=[{"role": "user", "content": [{"type": "input_file", **file}]}])
    create_completion(client, [{"role": "user", "content": [{"type": "file", "file": file}]}])
    assert all('Document "menu.txt":\ncafé\r\nthé' in prompt for prompt in engine.prompts)


@pytest.mark.parametrize("data", [b"%PDF-1.4 text", b"\x89PNG\x00", b"a\x00b"])
def test_binary_file_in_the_first_turn_returns_400(data):
    client, _ = create_scripted_client()
    part = {"type": "input_file", "file_data": encode_data_url(data, "application/octet-stream")}
    with pytest.raises(openai.BadRequestError, match="reads only text"):
        create_response(client, input=[{"role": "user", "content": [part]}])


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Soup"}},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Soup"}]}},
        {"type": "search_result", "source": "wiki", "content": [{"type": "text", "text": "Soup"}]},
    ],
)
def test_anthropic_text_document_is_read(block):
    client, engine = create_scripted_anthropic_client("Hi.")
    create_message(client, messages=[{"role": "user", "content": [block | {"title": "Menu"}]}])
    assert engine.prompts[0].index('Document "Menu"') < engine.prompts[0].index("Soup")


@parametrize_stream
@pytest.mark.parametrize("template", [None, "qwen3_thinking_2507", "llama3_1"])
def test_prefill_is_continued(stream, template):
    client, engine = create_scripted_anthropic_client(' {"a": 1}', template=template)
    messages = [*HELLO_MESSAGES, {"role": "assistant", "content": "The answer is"}]
    message = create_message(client, stream, messages=messages, tools=TOOLS)
    assert [block.text for block in message.content] == [' {"a": 1}']
    assert engine.prompts[0].endswith("The answer is")


def test_prefill_may_be_followed_by_a_repaired_call():
    client, _ = create_scripted_anthropic_client([" check.", call("get_weather")], call("ring"))
    messages = [*HELLO_MESSAGES, {"role": "assistant", "content": "Let me"}]
    message = create_message(client, messages=messages, tools=TOOLS)
    assert (message.content[0].text, get_tool_uses(message)) == (" check.", [("ring", {})])


def test_grammar_lets_a_prefill_end_immediately():
    assert GrammarChecker({}, continues_text=True).accepts_text("")
    assert not GrammarChecker({}).accepts_text("")


def test_chat_continues_the_final_message_only_on_request():
    client, engine = create_scripted_client(" 4", "Hi.")
    messages = [*HELLO_MESSAGES, {"role": "assistant", "content": "2 + 2 ="}]
    extra_body = {"continue_final_message": True, "add_generation_prompt": False}
    assert create_completion(client, messages, extra_body=extra_body).choices[0].message.content == " 4"
    create_completion(client, messages)
    assert [prompt.endswith("2 + 2 =") for prompt in engine.prompts] == [True, False]


@pytest.mark.parametrize("character_count", [200, 100_000])
def test_context_overflow_has_each_protocols_wording(character_count):
    client = OpenAI(engine=ScriptedEngine([], context_length=100))
    messages = [{"role": "user", "content": "a" * character_count}]
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 100 maximum"):
        create_message(create_anthropic_client(client), messages=messages)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 100 tokens") as chat_info:
        create_completion(client, messages)
    with pytest.raises(openai.BadRequestError, match="exceeds the context window") as responses_info:
        create_response(client, input=messages)
    assert chat_info.value.code == responses_info.value.code == "context_length_exceeded"


@pytest.mark.parametrize("separator", ["\n", ""])
def test_billing_header_stays_out_of_the_prompt(separator):
    client, engine = create_scripted_client("Hi.", "Hi.", "Hi.")
    header = "x-anthropic-billing-header: cc_version=2.1.9.a1f; cc_entrypoint=cli; cch=7be01;"
    blocks = [{"type": "text", "text": text} for text in (header, "Be brief.")]
    create_message(create_anthropic_client(client), system=blocks)
    create_completion(
        client, [{"role": "system", "content": f"{header}{separator}Be brief."}, *HELLO_MESSAGES]
    )
    create_completion(client, [{"role": "system", "content": "Be brief."}, *HELLO_MESSAGES])
    assert len(set(engine.prompts)) == 1
