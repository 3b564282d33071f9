"""Parses a response or stream of any protocol, and validates it against the SDK's types."""

import json
from typing import NamedTuple

from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.live_server import CHAT, COMPLETIONS, MESSAGES, RESPONSES

_MESSAGES_EVENT_ADAPTER = TypeAdapter(RawMessageStreamEvent)
_RESPONSES_EVENT_ADAPTER = TypeAdapter(ResponseStreamEvent)


class ModelOutput(NamedTuple):
    text: str
    calls: list  # of (name, arguments)


def parse_output(response):
    """Return the `ModelOutput` in the HTTP `response`, which must have status 200."""
    assert response.status_code == 200, response.text
    parsers = {
        CHAT: _parse_chat,
        RESPONSES: _parse_responses,
        MESSAGES: _parse_messages,
        COMPLETIONS: _parse_completions,
    }
    is_stream = response.headers["content-type"].startswith("text/event-stream")
    data = _parse_sse_events(response) if is_stream else response.json()
    return parsers[response.url.path](data, is_stream)


def _parse_sse_events(response):
    data_lines = [line for line in response.text.split("\n") if line.startswith("data: ")]
    return [json.loads(line.removeprefix("data: ")) for line in data_lines if line != "data: [DONE]"]


def _parse_chat(data, is_stream):
    if is_stream:
        chunks = [ChatCompletionChunk.model_validate(chunk) for chunk in data]
        messages = [choice.delta for chunk in chunks for choice in chunk.choices]
    else:
        messages = [ChatCompletion.model_validate(data).choices[0].message]
    functions = [call.function for message in messages for call in message.tool_calls or ()]
    return ModelOutput(
        "".join(message.content or "" for message in messages),
        [(function.name, json.loads(function.arguments)) for function in functions],
    )


def _parse_responses(data, is_stream):
    if is_stream:
        events = [_RESPONSES_EVENT_ADAPTER.validate_python(event) for event in data]
        response = events[-1].response
    else:
        response = Response(**data)
    call_items = [item for item in response.output if item.type == "function_call"]
    return ModelOutput(response.output_text, [(item.name, json.loads(item.arguments)) for item in call_items])


def _parse_messages(data, is_stream):
    if not is_stream:
        blocks = Message.model_validate(data).content
        text = "".join(block.text for block in blocks if block.type == "text")
        return ModelOutput(text, [(block.name, block.input) for block in blocks if block.type == "tool_use"])
    events = [_MESSAGES_EVENT_ADAPTER.validate_python(event) for event in data if event["type"] != "ping"]
    assert events[-1].type == "message_stop"
    blocks = [event.content_block for event in events if event.type == "content_block_start"]
    deltas = [event.delta for event in events if event.type == "content_block_delta"]
    names = [block.name for block in blocks if block.type == "tool_use"]
    inputs = [json.loads(delta.partial_json) for delta in deltas if delta.type == "input_json_delta"]
    text = "".join(delta.text for delta in deltas if delta.type == "text_delta")
    return ModelOutput(text, list(zip(names, inputs, strict=True)))


def _parse_completions(data, is_stream):
    chunks = data if is_stream else [data]
    return ModelOutput("".join(choice["text"] for chunk in chunks for choice in chunk["choices"]), [])
