"""Recall and latency of tool retrieval, and the agent loop's overhead per round.

python -m benchmarks.toolbox [BFCL_FILE ...]
"""

import asyncio
import random
import statistics
import sys
import time
from types import SimpleNamespace

from openai.types.chat import ChatCompletion

from surecall import Toolbox
from surecall.evals.dataset import read_cases
from surecall.toolbox import schema_tool

TOOL_COUNT, SAMPLE_COUNT, ROUND_COUNT = 200, 5, 8


def measure_retrieval(paths):
    """Sample toolboxes of 200 tools from the cases, and query each with the sampled cases' questions."""
    cases = [case for path in paths for case in read_cases(path) if case.expected]
    hits, seconds = [], []
    for seed in range(SAMPLE_COUNT):
        tools, sampled_cases = {}, []
        for case in random.Random(seed).sample(cases, len(cases)):
            case_tools = {item["function"]["name"]: item for item in case.tools}
            # BFCL gives one name to different tools, and a toolbox cannot hold both.
            if len(tools | case_tools) <= TOOL_COUNT and all(
                tools.get(name, item) == item for name, item in case_tools.items()
            ):
                tools |= case_tools
                sampled_cases.append(case)
        toolbox = Toolbox([schema_tool(item, dict) for item in tools.values()])
        toolbox.definitions("The first question builds the index.")
        for case in sampled_cases:
            start_time = time.perf_counter()
            retrieved = toolbox.definitions(case.messages)
            seconds.append(time.perf_counter() - start_time)
            hits.append(
                {item.name for item in case.expected} <= {item["function"]["name"] for item in retrieved}
            )
    recall = statistics.mean(hits)
    print(f"retrieving 10 of {len(tools)}: every needed tool for {recall:.1%} of {len(hits)} questions")
    print_latency("retrieval", seconds)


def create_stub_client(calls, method_name):
    """Return a client with prebuilt completions, so that only the agent loop is timed."""

    def build_completion(round_index):
        function = {"name": "add", "arguments": f'{{"a": {round_index}, "b": 1}}'}
        tool_calls = [
            {"id": f"c{round_index}-{index}", "type": "function", "function": function}
            for index in range(calls)
        ]
        choice = {
            "index": 0,
            "finish_reason": "tool_calls",
            "message": {"role": "assistant", "tool_calls": tool_calls},
        }
        return ChatCompletion(id="r", created=0, model="m", object="chat.completion", choices=[choice])

    replies = [build_completion(round_index) for round_index in range(ROUND_COUNT)]

    def create_completion(messages, **_):
        return replies[len(messages) // (calls + 1) % ROUND_COUNT]

    async def create_async_completion(**request):
        return create_completion(**request)

    return SimpleNamespace(
        chat=SimpleNamespace(
            completions=SimpleNamespace(
                create=create_completion if method_name == "run" else create_async_completion
            )
        )
    )


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


async def measure_rounds(calls, method_name):
    toolbox, client, seconds = Toolbox([add]), create_stub_client(calls, method_name), []
    for _ in range(100):
        start_time = time.perf_counter()
        result = (
            toolbox.run(client, "Count.") if method_name == "run" else await toolbox.arun(client, "Count.")
        )
        seconds.append((time.perf_counter() - start_time) / ROUND_COUNT)
        assert [item.outcome for item in result.calls] == ["ok"] * calls * ROUND_COUNT
    print_latency(f"a round of {method_name} with {calls} call(s)", seconds)


def print_latency(label, seconds):
    quantiles = statistics.quantiles(seconds, n=20)
    print(f"{label}: median {quantiles[9] * 1000:.2f} ms, 95th percentile {quantiles[18] * 1000:.2f} ms")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_retrieval(sys.argv[1:])
    for method_name in ("run", "arun"):
        for calls in (1, 3):
            asyncio.run(measure_rounds(calls, method_name))
