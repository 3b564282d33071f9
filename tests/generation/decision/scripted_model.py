"""A scripted engine with token logprobs, and requests for the decision policy's tests."""

import json
import math
from dataclasses import replace

from surecall import OpenAI
from surecall.testing import ScriptedEngine
from tests.chat_requests import create_completion


def make_tool(name, description, required, **optional):
    properties = {key: {"type": "string", "description": text} for key, text in required.items()} | optional
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


WEATHER_TOOL = make_tool(
    "get_weather", "Get the weather forecast.", {"city": "A city"}, days={"type": "integer"}
)
REFUND_TOOL = make_tool("refund_order", "Refund an order.", {"order_id": "The order's id, e.g. A1001"})


class LogprobEngine(ScriptedEngine):
    """Poses as a real model. `probabilities` maps a piece of output to its first token's probability."""

    def __init__(self, replies, probabilities=None, name="org/model", weights_digest=None, **options):
        super().__init__(replies, **options)
        self.model_config = replace(
            self.model_config, name=name, enforces_grammar=True, weights_digest=weights_digest
        )
        self.probabilities = probabilities or {}
        self.request_count = 0
        self.grammars = []

    def generate(self, request, cancel_event):
        self.request_count += 1
        self.grammars.append(request.grammar)
        outputs = list(super().generate(request, cancel_event))
        pieces = [
            b"".join(map(self.model_config.tokenizer.get_token_bytes, output.token_ids)) for output in outputs
        ]
        text = b"".join(pieces)
        logprob_by_offset = {
            text.find(key.encode()): math.log(value) for key, value in self.probabilities.items()
        }
        offset = 0
        for output, piece in zip(outputs, pieces, strict=True):
            logprob = sum(logprob_by_offset.get(offset + index, 0) for index in range(len(piece)))
            offset += len(piece)
            yield replace(output, token_logprobs=(logprob,) * len(output.token_ids))


def write_profile(directory, classifiers=None, **thresholds):
    path = directory / "profile.json"
    path.write_text(
        json.dumps({"format_version": 1, "thresholds": thresholds, "classifiers": classifiers or {}})
    )
    return path


def make_tool_round(text, previous_call, result):
    tool_call = {"id": "1", "function": {"name": previous_call.name, "arguments": previous_call.arguments}}
    return [
        {"role": "user", "content": text},
        {"role": "assistant", "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]


def request_completion(engine, messages, tools=(WEATHER_TOOL, REFUND_TOOL), profile=None, **fields):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return create_completion(OpenAI(engine=engine, profile=profile), messages, tools=list(tools), **fields)
