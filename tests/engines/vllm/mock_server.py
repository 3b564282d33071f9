"""A mock vLLM server: the real wire format, with scripted replies instead of a model."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.tiny_models import SMOLLM2_MODEL_ID, load_tokenizer


class MockVllmServer:
    """Serves `reply(request_body)` for each completion request, and records the request in `bodies`.

    `reply` returns text, an HTTP error status, or a list of events. An event is a dict to send, or a
    function to call with the connection's socket. `cards` is the model list at /v1/models.
    """

    def __init__(self, reply=lambda body: "Hello."):
        self.reply = reply
        self.cards = [
            {"id": SMOLLM2_MODEL_ID, "root": SMOLLM2_MODEL_ID, "parent": None, "max_model_len": 2048}
        ]
        self.api_key = None
        self.bodies = []
        self.port = 0
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        self._http_server = _HttpServer(("127.0.0.1", self.port), _RequestHandler)
        self._http_server.mock = self
        self.port = self._http_server.server_port
        threading.Thread(
            target=self._http_server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        ).start()

    def stop(self):
        self._http_server.shutdown()
        self._http_server.server_close()


def encode_text(text):
    return load_tokenizer().backend_tokenizer.encode(text, add_special_tokens=False).ids


def make_chunk_event(token_ids, finish_reason=None, **extra_fields):
    # U+2028 is a line break for `str.splitlines` but not for server-sent events.
    choice = {"index": 0, "text": "\u2028", "token_ids": token_ids, "finish_reason": finish_reason}
    return {"choices": [choice | extra_fields]}


def make_error_event(status, message):
    return {"error": {"message": message, "type": "Error", "param": None, "code": status}}


def drop_connection(connection):
    connection.shutdown(socket.SHUT_RDWR)


def _generate_text_events(text):
    for token_id in encode_text(text):
        yield make_chunk_event([token_id])
    yield make_chunk_event([load_tokenizer().eos_token_id], "stop")
    yield {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 3}}}


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 512


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        mock = self.server.mock
        if mock.api_key and self.headers["Authorization"] != f"Bearer {mock.api_key}":
            self._send_json(401, {"error": "Unauthorized"})
        elif self.path == "/v1/models":
            self._send_json(200, {"object": "list", "data": mock.cards})
        else:
            self._send_json(404, {"detail": "Not Found"})

    def do_POST(self):
        mock = self.server.mock
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self._send_json(200, {"tokens": encode_text(body["prompt"])})
            return
        mock.bodies.append(body)
        reply = mock.reply(body)
        if isinstance(reply, int):
            self._send_json(reply, make_error_event(reply, "No good"))
            return
        events = _generate_text_events(reply) if isinstance(reply, str) else reply
        self._send_headers(
            200, {"Content-Type": "text/event-stream; charset=utf-8", "Transfer-Encoding": "chunked"}
        )
        with suppress(OSError):
            for event in events:
                if callable(event):
                    event(self.connection)
                else:
                    self._send_chunk(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())
            self._send_chunk(b"data: [DONE]\n\n")
            self._send_chunk(b"")

    def _send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()

    def _send_json(self, status, value):
        data = json.dumps(value).encode()
        self._send_headers(status, {"Content-Length": len(data)})
        self.wfile.write(data)

    def _send_chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *args):
        pass
