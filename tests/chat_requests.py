"""Tool definitions, chat template names and request helpers that many tests share."""

import json

from openai.lib.streaming.chat import ChatCompletionStreamState

from surecall import OpenAI
from surecall.testing import ScriptedEngine
from tests.tiny_models import load_tokenizer

QWEN_AND_LLAMA_TEMPLATES = [
    "qwen2_5",
    "qwen3",
    "qwen3_instruct_2507",
    "qwen3_thinking_2507",
    "qwen3_coder",
    "qwen3_5_think",
    "qwen3_5_nothink",
    "llama3_1",
    "llama3_2",
]
MISTRAL_AND_LFM_TEMPLATES = ["mistral_nemo", "mistral_medium_3_5", "lfm2_2_5_v2"]
# Gemma stands for the chat templates that have no tool support.
TEMPLATE_PER_CALL_SYNTAX = [
    "smollm2",
    "gemma",
    "qwen2_5",
    "qwen3_coder",
    "llama3_1",
    *MISTRAL_AND_LFM_TEMPLATES,
]
HELLO_MESSAGES = [{"role": "user", "content": "Hello"}]


def make_tool(name, required=(), /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Does {name}.", "parameters": parameters},
    }


def make_tool_with_schema(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER_TOOL = make_tool(
    "get_weather", ["city"], city={"type": "string"}, days={"type": "integer", "minimum": 1}
)


def create_scripted_client(*replies, template=None, **options):
    """Return a client and its `ScriptedEngine`. `template` is a chat template name for `load_tokenizer`."""
    tokenizer = load_tokenizer(template) if template else None
    engine = ScriptedEngine(replies, tokenizer=tokenizer)
    return OpenAI(engine=engine, **options), engine


def create_completion(client, messages=HELLO_MESSAGES, stream=False, **fields):
    """Return a chat completion. With `stream`, assemble it from the streamed chunks."""
    if not stream:
        return client.chat.completions.create(model="gpt-4o", messages=messages, **fields)
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="gpt-4o", messages=messages, stream=True, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def get_tool_calls(completion, index=0):
    """Return (name, parsed arguments) for each tool call in the choice at `index`."""
    tool_calls = completion.choices[index].message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in tool_calls]
