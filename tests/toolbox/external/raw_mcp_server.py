"""An MCP server without the SDK, which controls the exact text of its messages. As a script it uses stdio."""

import gzip
import json
import sys
from http.server import BaseHTTPRequestHandler

# Maps a cursor to the tool on its page and the next cursor.
PAGES = {None: ("echo", ""), "": ("reply", None)}


def build_result_text(method, params, request_text):
    if method == "initialize":
        server_info = {"name": "raw", "version": "1"}
        return json.dumps(
            {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server_info}
        )
    if method == "tools/list":
        name, next_cursor = PAGES[params.get("cursor")]
        tool = {"name": name, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
        return json.dumps({"tools": [tool], "nextCursor": next_cursor})
    if method == "tools/call" and params["name"] == "echo":
        return json.dumps({"content": [{"type": "text", "text": request_text}]})
    return params["arguments"]["result"] if method == "tools/call" else None


def handle_message(request_text):
    """Return the response's text. `echo` returns the request's text, and `reply` its `result` argument."""
    request = json.loads(request_text)
    if "id" not in request:
        return ""
    result_text = build_result_text(request["method"], request.get("params") or {}, request_text)
    member = f'"result": {result_text}' if result_text else '"error": {"code": -32601, "message": "Unknown"}'
    return f'{{"jsonrpc": "2.0", "id": {json.dumps(request["id"])},\r{member}}}'


class RawMcpHandler(BaseHTTPRequestHandler):
    """Responds with a multi-line event at /sse, and with compressed JSON at any other path."""

    def do_POST(self):
        text = handle_message(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(200 if text else 202)
        if self.path.startswith("/sse"):
            self.send_header("Content-Type", "text/event-stream")
            data_lines = "".join(f"data: {line}\r\n" for line in text.split("\r"))
            body = f"event: message\r\n{data_lines}\r\n".encode()
        else:
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Encoding", "gzip")
            body = gzip.compress(text.encode())
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    for line in sys.stdin:
        if response_text := handle_message(line):
            print(response_text.replace("\r", " "), flush=True)
