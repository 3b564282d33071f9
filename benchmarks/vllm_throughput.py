"""vLLM's throughput through surecall, beside its throughput alone on the same prompts and grammars.

    tests/engines/vllm/with-vllm.sh -m benchmarks.vllm_throughput [--in-process] [--new-tools]

Each round sends new requests through the public client, all at once. The token ids and grammars that
reach vLLM are recorded and sent again directly, not streamed. vLLM's prefix cache is emptied before each.
"""

import argparse
import asyncio
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx2

from surecall import OpenAI
from surecall.engines.options import Options
from surecall.engines.vllm.conversion import build_sampling_kwargs
from surecall.registry import ModelRegistry
from tests.engines.vllm.real_server import IN_PROCESS_OPTIONS, VLLM_ENVIRONMENT, VllmServer
from tests.tiny_models import SMOLLM2_MODEL_ID

CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Quito", "Accra", "Turin"]


def build_request(index, tools_version):
    text = {"type": "string"}
    properties_by_tool = {
        "get_weather": {"city": text, "unit": {"enum": ["celsius", "fahrenheit", f"scale {tools_version}"]}},
        "book_hotel": {"city": text, "nights": {"type": "integer", "minimum": 1, "maximum": 30}},
        "send_note": {"to": text, "subject": text},
    }
    parameters = {
        name: {"type": "object", "properties": properties, "required": [*properties]}
        for name, properties in properties_by_tool.items()
    }
    city = CITIES[index % len(CITIES)]
    return {
        "model": SMOLLM2_MODEL_ID,
        "messages": [{"role": "user", "content": f"Book {index % 9 + 1} nights in {city} (trip {index})."}],
        "tools": [
            {"type": "function", "function": {"name": k, "parameters": v}} for k, v in parameters.items()
        ],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 64,
    }


class HttpBaseline:
    def __init__(self, url):
        self._url = url

    def reset_prefix_cache(self):
        httpx2.post(f"{self._url}/reset_prefix_cache", trust_env=False).raise_for_status()

    def send_requests(self, engine_requests):
        async def send_request(http, engine_request, fields):
            body = {
                "model": SMOLLM2_MODEL_ID,
                "prompt": engine_request.prompt_token_ids,
                "structured_outputs": {"grammar": engine_request.grammar},
            }
            reply = await http.post("/v1/completions", json=body | fields)
            return reply.raise_for_status().json()["usage"]["completion_tokens"]

        async def send_all():
            limits = httpx2.Limits(max_connections=None)
            async with httpx2.AsyncClient(
                base_url=self._url, trust_env=False, timeout=600, limits=limits
            ) as http:
                return await asyncio.gather(*(send_request(http, *recorded) for recorded in engine_requests))

        return sum(asyncio.run(send_all()))


class InProcessBaseline:
    """Drives the AsyncLLM that surecall started, so that there is one vLLM in memory."""

    def __init__(self, engine):
        self._vllm, self._run = engine._async_llm, engine._bridge.run_coroutine

    def reset_prefix_cache(self):
        assert self._run(self._vllm.reset_prefix_cache())

    def send_requests(self, engine_requests):
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        async def send_request(engine_request, fields):
            grammar = StructuredOutputsParams(grammar=engine_request.grammar)
            params = SamplingParams(
                **fields, structured_outputs=grammar, output_kind=RequestOutputKind.FINAL_ONLY
            )
            outputs = self._vllm.generate(
                tokens_input(list(engine_request.prompt_token_ids)), params, uuid4().hex
            )
            return sum([len(output.outputs[0].token_ids) async for output in outputs])

        async def send_all():
            return await asyncio.gather(*(send_request(*recorded) for recorded in engine_requests))

        return sum(self._run(send_all()))


def compare_throughput(options, create_baseline, args):
    client, engine = OpenAI(**options), ModelRegistry(Options(**options)).get_model().engine
    baseline, engine_requests, generate = create_baseline(engine), [], engine.generate

    def record_request(engine_request, cancel_event):
        engine_requests.append(
            (engine_request, build_sampling_kwargs(engine_request, engine.model_config.tokenizer))
        )
        return generate(engine_request, cancel_event)

    def send_through_surecall(requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            replies = pool.map(lambda body: client.chat.completions.create(**body), requests)
            return sum(reply.usage.completion_tokens for reply in replies)

    def measure_throughput(send, requests):
        baseline.reset_prefix_cache()
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        tokens = send(requests)
        return tokens, tokens / (time.perf_counter() - start_time), time.process_time() - start_cpu_time

    engine.generate = record_request
    ratios = []
    for round_index in range(args.rounds + 1):  # round 0 is the warmup
        engine_requests.clear()
        indices = range(round_index * args.requests, (round_index + 1) * args.requests)
        surecall_result = measure_throughput(
            send_through_surecall, [build_request(n, n if args.new_tools else 0) for n in indices]
        )
        baseline_result = measure_throughput(baseline.send_requests, engine_requests)
        if round_index:
            ratios.append(surecall_result[1] / baseline_result[1])
            row_format = "{} tokens, {:.1f} a second, {:.2f} s of the caller's CPU"
            print(
                f"surecall: {row_format.format(*surecall_result)} | "
                f"vLLM alone: {row_format.format(*baseline_result)} | {ratios[-1]:.1%}"
            )
    print(f"Median: {statistics.median(ratios):.1%} of vLLM's own throughput")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--in-process", action="store_true", help='engine="vllm" in place of a server')
    parser.add_argument("--new-tools", action="store_true", help="a new grammar for every request")
    parser.add_argument("--requests", type=int, default=32, help="in each round, all at once")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ.update(VLLM_ENVIRONMENT, VLLM_SERVER_DEV_MODE="1")  # dev mode enables /reset_prefix_cache
    if args.in_process:
        compare_throughput({"model": SMOLLM2_MODEL_ID, **IN_PROCESS_OPTIONS}, InProcessBaseline, args)
    else:
        with VllmServer() as server:
            compare_throughput({"engine": server.url}, lambda engine: HttpBaseline(server.url), args)


if __name__ == "__main__":
    main()
