"""Rewrites MCP messages at the wire, because the SDK converts every non-integer number to a float.

Outgoing arguments pass through the SDK as `quote_numbers` strings and are unquoted here. An incoming
result whose structured content has an `ExactNumber` gets a copy of it as text, under `_meta`.
"""

import codecs
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx2

from ..exact_json import dump_json, parse_exact_json, unquote_numbers
from .http_logs import suppress_http_logs

EXACT_CONTENT_KEY = "surecall/structuredContent"
# The SDK's stdio transport has no hook for raw messages, but it takes the name of a codec.
STDIO_ENCODING = "surecall_mcp_utf8"

# A float holds any number with at most 15 digits and an exponent of two digits.
_LONG_NUMBER_PATTERN = re.compile(r"[\d.]{16}|\d[eE][-+]?\d{3}")
_SSE_EVENT_END_PATTERN = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_SSE_DATA_PREFIX = b"data:"


def _add_exact_content(message_text: str) -> str:
    """Return a JSON-RPC message with `EXACT_CONTENT_KEY` in its result, or unchanged if it needs none."""
    if "structuredContent" not in message_text or not _LONG_NUMBER_PATTERN.search(message_text):
        return message_text
    with suppress(ValueError, LookupError, TypeError, RecursionError):  # the SDK reports a malformed message
        message = parse_exact_json(message_text)
        result = message["result"]
        exact_text = dump_json(result["structuredContent"])
        result["_meta"] = {**(result.get("_meta") or {}), EXACT_CONTENT_KEY: exact_text}
        return dump_json(message)
    return message_text


def _rewrite_message(content: bytes) -> bytes:
    text = _add_exact_content(content.decode(errors="surrogateescape"))
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # the message has half a surrogate pair, which the SDK rejects
        return content


class _LineDecoder(codecs.IncrementalDecoder):
    """Decodes UTF-8 one complete line, and therefore one message, at a time."""

    def __init__(self, errors: str = "strict") -> None:
        super().__init__(errors)
        self._buffer = bytearray()

    def decode(self, input: Any, final: bool = False) -> str:
        self._buffer += input
        if b"\n" not in input:
            return ""
        *lines, self._buffer = self._buffer.split(b"\n")
        return "".join(_rewrite_message(bytes(line)).decode(errors=self.errors) + "\n" for line in lines)


def _encode_message(text: str, errors: str = "strict") -> tuple[bytes, int]:
    return unquote_numbers(text).encode(errors=errors), len(text)


_STDIO_CODEC = codecs.CodecInfo(
    _encode_message, codecs.lookup("utf-8").decode, incrementaldecoder=_LineDecoder, name=STDIO_ENCODING
)
codecs.register({STDIO_ENCODING: _STDIO_CODEC}.get)


class ExactNumberClient(httpx2.AsyncClient):
    """The HTTP client of the Streamable HTTP transport."""

    def build_request(self, method: str, url: httpx2.URL | str, **kwargs: Any) -> httpx2.Request:
        if kwargs.get("json") is not None:
            kwargs["content"], _ = _encode_message(dump_json(kwargs.pop("json")))
            kwargs["headers"] = httpx2.Headers(kwargs.get("headers"))
            kwargs["headers"]["Content-Type"] = "application/json"
        return super().build_request(method, url, **kwargs)

    async def send(self, request: httpx2.Request, **kwargs: Any) -> httpx2.Response:
        suppress_http_logs()
        response = await super().send(request, **kwargs)
        if not (kwargs.get("stream") and response.is_success):
            return response
        headers = response.headers.copy()
        for name in ("Content-Encoding", "Content-Length"):  # `_RewrittenBody` is decompressed
            headers.pop(name, None)
        return httpx2.Response(
            response.status_code,
            headers=headers,
            stream=_RewrittenBody(response),
            request=response.request,
            extensions=response.extensions,
        )


class _RewrittenBody(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if not self._response.headers.get("Content-Type", "").lower().startswith("text/event-stream"):
            yield _rewrite_message(await self._response.aread())
            return
        buffer = bytearray()
        async for chunk in self._response.aiter_bytes():
            search_start = max(len(buffer) - 3, 0)  # a delimiter can span two chunks
            buffer += chunk
            while event_end := _SSE_EVENT_END_PATTERN.search(buffer, search_start):
                yield _rewrite_event(bytes(buffer[: event_end.start()]))
                del buffer[: event_end.end()]
                search_start = 0
        yield bytes(buffer)

    async def aclose(self) -> None:
        await self._response.aclose()


def _rewrite_event(event: bytes) -> bytes:
    lines = event.splitlines()
    data = b"\n".join(line[len(_SSE_DATA_PREFIX) :] for line in lines if line.startswith(_SSE_DATA_PREFIX))
    new_data = _rewrite_message(data)
    if new_data != data:
        lines = [line for line in lines if not line.startswith(_SSE_DATA_PREFIX)]
        lines.append(_SSE_DATA_PREFIX + new_data)
    return b"\n".join(lines) + b"\n\n"
