"""The client libraries against the server with a real model: a tool flow and a structured output in each.

    python -m benchmarks.libraries [--model M] [--quantize int8] [FLOW ...]

The flows are those that the tests run on the scripted engine. Exits with 1 if one did not finish.
"""

import argparse
import os
import sys
import time

import openai

from surecall.engines.options import Options
from tests.server.flows import FLOWS, OFFLINE_ENVIRONMENT, FlowContext
from tests.server.live_server import get_metric, run_test_server


def run_flow(name, http):
    # Each flow runs an event loop of its own, which an async client cannot outlive.
    client_options = {"base_url": f"{http.base_url}/v1", "api_key": "key", "max_retries": 0}
    context = FlowContext(openai.OpenAI(**client_options), openai.AsyncOpenAI(**client_options))
    start_time, repairs = time.perf_counter(), get_metric(http, "surecall_repairs_total")
    try:
        answer, city = FLOWS[name](context)
        passed, outcome = bool(context.requested_cities and answer and city), f"{answer!r:.120}, {city!r}"
    except Exception as error:
        passed, outcome = False, f"{error!r:.300}"
    repairs = get_metric(http, "surecall_repairs_total") - repairs
    print(
        f"{name:20} {'ok' if passed else 'FAILED':6} {time.perf_counter() - start_time:5.0f} s, "
        f"{repairs:.0f} repairs, tool run for {context.requested_cities}: {outcome}",
        flush=True,
    )
    return passed


def run_flows(options, names):
    os.environ.update(OFFLINE_ENVIRONMENT)
    with run_test_server(options, api_key="key") as http:
        http.headers["x-api-key"] = "key"
        results = [run_flow(name, http) for name in names or FLOWS]
    print(f"{sum(results)} of {len(results)} flows finished")
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flow_names = list(FLOWS)
    parser.add_argument("flows", nargs="*", help=f"by default all of {', '.join(flow_names)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--engine", default="local")
    parser.add_argument("--quantize")
    options = vars(parser.parse_args())
    names = options.pop("flows")
    if unknown := set(names) - set(flow_names):
        parser.error(f"unknown flow: {', '.join(sorted(unknown))}")
    sys.exit(0 if run_flows(Options(**options), names) else 1)


if __name__ == "__main__":
    main()
