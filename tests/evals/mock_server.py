"""A mock of an OpenAI-compatible server, and builders for its (status, body) responses."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


def make_completion(*calls, text=None, finish_reason="stop"):
    """Build a chat completion from (name, arguments) pairs. String arguments are sent unchanged."""
    functions = [
        {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
        for name, arguments in calls
    ]
    message = {"content": text, "tool_calls": [{"function": function} for function in functions]}
    usage = {"prompt_tokens": 50, "completion_tokens": 7}
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def make_error(status, message):
    return status, {"error": {"message": message}}


def echo_city(body):
    """Call `weather` with the last message as the city."""
    return make_completion(("weather", {"city": body["messages"][-1]["content"]}))


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send_json(200, {"data": [{"id": model_id} for model_id in self.server.model_ids]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.request_bodies.append(body)
        self._send_json(*self.server.respond(body))

    def _send_json(self, status, body):
        self.server.request_log.append(f"{self.path}\n{self.headers}")
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("x-should-retry", "false")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def run_mock_server():
    """Yield a running server. Assign `server.respond` to change how it responds to a request body."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler) as server:
        server.respond = echo_city
        server.model_ids = ["remote-model"]
        server.request_bodies = []
        server.request_log = []  # the path and headers of each request
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
