"""Time spent outside the model, as the tools, an enum, the history or an argument grow.

The scripted engine replaces the model. Grammar compilation and token masks are included in the time.
"""

import time

from surecall import OpenAI
from surecall.testing import ScriptedEngine, call
from tests import tiny_models
from tests.chat_requests import HELLO_MESSAGES, create_completion, make_tool


class GrammarCheckingEngine(ScriptedEngine):
    def generate(self, request, cancel_event):
        matcher = self.model_config.tokenizer.create_matcher(request.grammar)
        for output in super().generate(request, cancel_event):
            if output.token_ids:
                matcher.compute_bitmask()
                matcher.consume_tokens(output.token_ids)
            yield output


def build_tools_case(size, prefix):
    fields = {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1},
        "unit": {"enum": ["c", "f"]},
    }
    return (
        HELLO_MESSAGES,
        [make_tool(f"{prefix}{index}", **fields) for index in range(size)],
        call(f"{prefix}0", {"city": "Oslo"}),
    )


def build_enum_case(size, prefix):
    return (
        HELLO_MESSAGES,
        [make_tool("f", v={"enum": [f"{prefix}{index}" for index in range(size)]})],
        call("f", {"v": f"{prefix}7"}),
    )


def build_history_case(size, prefix):
    messages = []
    for index in range(size):
        tool_call = {
            "id": str(index),
            "type": "function",
            "function": {"name": prefix, "arguments": f'{{"v": {index}}}'},
        }
        messages += [*HELLO_MESSAGES, {"role": "assistant", "tool_calls": [tool_call]}]
        messages.append({"role": "tool", "tool_call_id": str(index), "content": "Done."})
    return messages, [make_tool(prefix, v={"type": "integer"})], call(prefix, {"v": 1})


def build_argument_case(size, prefix):
    return (
        HELLO_MESSAGES,
        [make_tool(prefix, v={"type": "string"})],
        call(prefix, {"v": "lorem ipsum dolor s\n" * (size // 20)}),
    )


def time_request(build_case, size, prefix):
    messages, tools, reply = build_case(size, prefix)
    client = OpenAI(engine=GrammarCheckingEngine([reply], tokenizer=tiny_models.load_tokenizer("qwen2_5")))
    client.models.list()
    start_time = time.perf_counter()
    assert create_completion(client, messages, tools=tools).choices[0].finish_reason == "tool_calls"
    return time.perf_counter() - start_time


if __name__ == "__main__":
    for build_case, sizes in [
        (build_tools_case, (13, 128, 512)),
        (build_enum_case, (100, 1000, 10_000)),
        (build_history_case, (20, 200, 2000)),
        (build_argument_case, (20_000, 200_000, 2_000_000)),
    ]:
        # Each of the two repetitions uses a different name prefix, so that it misses the caches.
        best_seconds = [
            min(time_request(build_case, size, f"{prefix}_{size}_") for prefix in "ab") for size in sizes
        ]
        columns = [
            f"{size:,}: {1000 * seconds:.0f} ms" for size, seconds in zip(sizes, best_seconds, strict=True)
        ]
        print(build_case.__name__, *columns, sep=" | ")
