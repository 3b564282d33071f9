"""A real server on a free loopback port in this process, and request builders for it."""

import threading
import time
from contextlib import contextmanager

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from surecall.engines.options import Options
from surecall.server.app import create_app
from surecall.server.launcher import bind_socket, create_uvicorn_server
from surecall.server.settings import Settings

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COMPLETIONS = "/v1/completions"
PATHS = [CHAT, RESPONSES, MESSAGES, COMPLETIONS]

_WAIT_TIMEOUT_SECONDS = 20


@contextmanager
def run_test_server(engine_or_options, **settings_fields):
    """Run a server on a background thread, and yield an HTTP client with the server's base URL."""
    if isinstance(engine_or_options, Options):
        options = engine_or_options
    else:
        options = Options(engine=engine_or_options)
    settings = Settings(port=0, **settings_fields)
    server = create_uvicorn_server(create_app(options, settings))
    with bind_socket(settings) as listener:
        listener.listen()
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            limits = httpx2.Limits(max_connections=None)
            with httpx2.Client(
                base_url=base_url, trust_env=False, timeout=60, limits=limits, verify=False
            ) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(30)


def build_request_body(path, text="Hi", tools=None, **fields):
    """Return a request body for the protocol at `path`. `tools` maps tool names to parameter schemas."""
    if path == COMPLETIONS:
        return {"prompt": text, **fields}
    tool_definitions = [_build_tool(path, name, schema) for name, schema in (tools or {}).items()]
    if path == RESPONSES:
        return {"input": text, "tools": tool_definitions, **fields}
    return {"messages": [{"role": "user", "content": text}], "tools": tool_definitions, **fields}


def _build_tool(path, name, schema):
    if path == RESPONSES:
        return {"type": "function", "name": name, "parameters": schema}
    if path == MESSAGES:
        return {"name": name, "input_schema": schema}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def get_metric(client, name, **labels):
    """Return the sum of the samples of metric `name` that have all of `labels`."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {_WAIT_TIMEOUT_SECONDS} s"
        time.sleep(0.01)
