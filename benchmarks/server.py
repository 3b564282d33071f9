"""The server's overhead per request, and its memory when every request has a new schema.

    python -m benchmarks.server [REQUESTS]

The server is a process of its own, with its key, logs and metrics on, over the scripted engine.
"""

import http.client
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from surecall.engines.options import Options
from surecall.protocols.http import Request
from surecall.protocols.routes import handle_request
from surecall.registry import ModelRegistry
from surecall.testing import ScriptedEngine, call
from tests.server.live_server import CHAT, MESSAGES, RESPONSES, build_request_body

PATHS = (CHAT, RESPONSES, MESSAGES)
CLIENT_COUNT = 64


def create_options():
    def reply_with_call(prompt):
        return call("ring", {"guest": re.search(r"guest-\d+", prompt)[0]})

    return Options(engine=ScriptedEngine(reply_with_call))


def encode_body(path, index, stream):
    guest = {"enum": [f"guest-{index}", "nobody"]}
    schema = {
        "type": "object",
        "properties": {"guest": guest, "times": {"type": "integer", "maximum": index}},
    }
    return json.dumps(
        build_request_body(path, "Ring for the guest.", {"ring": schema}, stream=stream)
    ).encode()


@contextmanager
def start_server():
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([sys.executable, "-m", "benchmarks.server", "serve"], stderr=log)
        try:
            while not (address_match := re.search(r"127.0.0.1:(\d+)", Path(log.name).read_text())):
                assert process.poll() is None, Path(log.name).read_text()
                time.sleep(0.1)
            yield (
                psutil.Process(process.pid),
                lambda: http.client.HTTPConnection("127.0.0.1", int(address_match[1])),
            )
        finally:
            process.terminate()
            process.wait()


def post_request(connection, path, data):
    connection.request("POST", path, data, {"x-api-key": "key"})
    reply = connection.getresponse()
    text = reply.read()
    assert reply.status == 200, text
    return text


def measure_http_overhead(connection):
    registry = ModelRegistry(create_options())

    def call_handler(path, data):
        reply = handle_request(Request("POST", path, data), registry.get_model).body
        return reply if isinstance(reply, bytes) else b"".join(reply)

    print("median ms: the handler alone, over HTTP, added (95th percentile of added)")
    for path in PATHS:
        for stream in (False, True):
            data, pairs = encode_body(path, 1, stream), []
            for _ in range(300):
                start = time.perf_counter()
                call_handler(path, data)
                handler_end_time = time.perf_counter()
                post_request(connection, path, data)
                pairs.append(
                    (1000 * (handler_end_time - start), 1000 * (time.perf_counter() - handler_end_time))
                )
            handler_ms, http_ms = map(statistics.median, zip(*pairs, strict=True))
            p95_ms = statistics.quantiles([http - direct for direct, http in pairs], n=20)[-1]
            figures = f"{handler_ms:5.2f} {http_ms:5.2f} {http_ms - handler_ms:5.2f} ({p95_ms:.2f})"
            print(f"  {path:21} stream={stream!s:5} {figures}")


def measure_memory(process, connect, requests):
    def run_client(indices):
        with closing(connect()) as connection:
            for index in indices:
                path = PATHS[index % 3]
                # A Responses reply repeats its tools, so look at the call's own arguments.
                reply = post_request(connection, path, encode_body(path, index, index % 2 == 1)).replace(
                    b"\\", b""
                )
                assert b'{"guest": "guest-%d"}' % index in reply, reply

    print(
        f"{CLIENT_COUNT} clients, a new schema in each request: requests, resident MiB, requests per second"
    )
    batch_size = requests // 10
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        for offset in range(0, requests, batch_size):
            start = time.perf_counter()
            list(
                pool.map(
                    run_client,
                    [
                        range(offset + index, offset + batch_size, CLIENT_COUNT)
                        for index in range(CLIENT_COUNT)
                    ],
                )
            )
            rate = batch_size / (time.perf_counter() - start)
            print(
                f"  {offset + batch_size:6} {process.memory_info().rss / 2**20:6.1f} {rate:5.0f}", flush=True
            )


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        from surecall.server.launcher import run_server
        from surecall.server.settings import Settings

        run_server(create_options(), Settings(port=0, api_key="key"))
    else:
        with start_server() as (process, connect):
            with closing(connect()) as connection:
                measure_http_overhead(connection)
            measure_memory(process, connect, int(sys.argv[1]) if sys.argv[1:] else 10_000)
