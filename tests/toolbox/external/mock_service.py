"""A loopback HTTP server that records requests and returns queued responses."""

import threading
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

SHOP_DOCUMENT_PATH = Path(__file__).with_name("shop.yaml")
DEFAULT_RESPONSE = (200, {}, '{"ok": "\\u597d"}')
DEFAULT_HEADERS = {"Content-Type": "application/json", "Set-Cookie": "session=alice"}


class RecordedRequest(NamedTuple):
    method: str
    path: str
    headers: Message
    body: str


class RecordingHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requests.append(RecordedRequest(self.command, self.path, self.headers, body))
        status, headers, text = self.server.responses.pop(0) if self.server.responses else DEFAULT_RESPONSE
        if status is None:
            return
        self.send_response(status)
        for name, value in (DEFAULT_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_PUT = do_POST = handle_request

    def log_message(self, *_):
        pass


def run_mock_service():
    """Yield a running server, for use as a fixture.

    Its `responses` is a queue of (status, headers, body). A status of None closes the connection instead.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        server.requests = []
        server.responses = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()
