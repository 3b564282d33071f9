"""Measures surecall's overhead and its prefix cache hits on the requests of Codex CLI and Claude Code.

sh tests/agents/with-agents.sh .venv/bin/python -m benchmarks.agents overhead
sh tests/agents/with-agents.sh .venv/bin/python -m benchmarks.agents prefix-cache
"""

import argparse
import gc
import inspect
import json
import statistics
import tempfile
import textwrap
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from transformers import AutoTokenizer

from surecall.engines.options import Options
from surecall.registry import ModelRegistry
from surecall.testing import ScriptedEngine, call
from tests.agents.clients import AGENTS_DIRECTORY, API_KEY, AgentRunner
from tests.server.live_server import MESSAGES, RESPONSES, run_test_server

AGENTS = ("codex", "claude_code")
HISTORY_BYTES = 100_000
ROUND_COUNT = 50
TRIAL_COUNT = 15
MAX_OUTPUT_TOKENS = 8
SHELL_TOOLS = {"codex": ("exec_command", "cmd"), "claude_code": ("Bash", "command")}  # name and argument


def run_agent(runner, agent, task):
    return runner.run_codex("local", task) if agent == "codex" else runner.run_claude_code(task)


def record_opening_request(agent):
    """Return the agent's largest opening request. After a 400, Claude Code retries with every tool."""
    path = Path(AGENTS_DIRECTORY, f"{agent}-request.json")
    if path.exists():
        return json.loads(path.read_bytes())
    bodies = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_error(400)

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as server,
        tempfile.TemporaryDirectory() as home,
    ):
        Thread(target=server.serve_forever, daemon=True).start()
        run_agent(AgentRunner(f"http://127.0.0.1:{server.server_port}", home), agent, "Hello")
        server.shutdown()
    path.write_bytes(max(bodies, key=len))
    return json.loads(path.read_bytes())


def build_round(agent, call_id, output):
    """Return the history entries of one shell command and its `output`."""
    name, key = SHELL_TOOLS[agent]
    arguments = {key: f"cat {call_id}.py"}
    if agent == "codex":
        return [
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)},
            {"type": "function_call_output", "call_id": call_id, "output": output},
        ]
    return [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": call_id, "name": name, "input": arguments}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": output}]},
    ]


def build_body(agent, opening_request, round_ids):
    """Return the request with one round of Python source for each id. Different ids give different text."""
    source = inspect.getsource(argparse) + inspect.getsource(textwrap)
    length = HISTORY_BYTES // ROUND_COUNT
    history_key = "input" if agent == "codex" else "messages"
    history = list(opening_request[history_key])
    for index, round_id in enumerate(round_ids):
        history += build_round(agent, round_id, f"# {round_id}\n{source[index * length :][:length]}")
    return json.dumps(opening_request | {history_key: history}, ensure_ascii=False).encode()


def measure_overhead(model_name):
    """Print the time of whole HTTP requests to the scripted engine, with the model's tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    for agent in AGENTS:
        opening_request = record_opening_request(agent)
        name, key = SHELL_TOOLS[agent]
        engine = ScriptedEngine([call(name, {key: "ls"})] * (2 * TRIAL_COUNT + 2), tokenizer=tokenizer)
        with run_test_server(engine, api_key=API_KEY) as client:
            gc.freeze()  # as `surecall serve` does after loading
            for scenario, new_round_count in (("whole history new", ROUND_COUNT), ("last round new", 1)):
                durations = []
                for trial in range(TRIAL_COUNT + 1):  # the first trial fills the caches
                    round_ids = [f"old{index}" for index in range(ROUND_COUNT - new_round_count)]
                    round_ids += [f"new{trial}_{index}" for index in range(new_round_count)]
                    body = build_body(agent, opening_request, round_ids)
                    path = RESPONSES if agent == "codex" else MESSAGES
                    start_time = time.perf_counter()
                    response = client.post(path, content=body, headers={"x-api-key": API_KEY})
                    durations.append(1000 * (time.perf_counter() - start_time))
                    assert f'"name":"{name}"' in response.text, response.text
                print(
                    f"{agent}, {len(body) // 1000} kB, {scenario}: "
                    f"median {statistics.median(durations[1:]):.0f} ms, max {max(durations[1:]):.0f} ms"
                )


class RecordingEngine:
    """Limits the output of `engine`, and records each request's prompt length and cached tokens."""

    def __init__(self, engine):
        self._engine = engine
        self.model_config = engine.model_config
        self.records = []

    def generate(self, request, cancel_event):
        record = {"prompt_tokens": len(request.prompt_token_ids), "cached_tokens": 0}
        self.records.append(record)
        for output in self._engine.generate(replace(request, max_tokens=MAX_OUTPUT_TOKENS), cancel_event):
            record["cached_tokens"] += output.cached_tokens
            yield replace(output, finish_reason="stop") if output.finish_reason else output


def measure_prefix_cache(model_name, agents):
    """Run each agent twice in one directory, with different tasks, and print the opening prompts' hits."""
    engine = RecordingEngine(ModelRegistry(Options(model=model_name, quantize="int8")).get_model().engine)
    with run_test_server(engine, api_key=API_KEY) as client:
        for agent in agents:
            with tempfile.TemporaryDirectory() as directory:
                runner = AgentRunner(client.base_url, directory, timeout_seconds=3600)
                for task in ("Say hello.", "What is the capital of Peru?"):
                    engine.records.clear()
                    start_time = time.perf_counter()
                    process = run_agent(runner, agent, task)
                    # An unrelated request replaces the idle KV cache, so any hit is from the radix cache.
                    client.post(RESPONSES, json={"input": "Hi"}, headers={"x-api-key": API_KEY})
                    prompt_tokens, cached_tokens = engine.records[0].values()
                    print(
                        f"{agent}: {cached_tokens} of {prompt_tokens} tokens cached "
                        f"({cached_tokens / prompt_tokens:.1%}), {len(engine.records) - 1} requests, "
                        f"{time.perf_counter() - start_time:.0f} s, exit status {process.returncode}",
                        flush=True,
                    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=["overhead", "prefix-cache"])
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=AGENTS, help="for prefix-cache")
    arguments = parser.parse_args()
    if arguments.measurement == "overhead":
        measure_overhead(arguments.model)
    else:
        measure_prefix_cache(arguments.model, arguments.agents)


if __name__ == "__main__":
    main()
