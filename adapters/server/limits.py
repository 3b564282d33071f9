"""Limits on HTTP request bodies. The limits on tools and choices are in `generation/limits.py`."""

import asyncio
from array import array
from itertools import accumulate

from starlette.requests import Request

from ..errors import InvalidRequest, SurecallError

MAX_JSON_DEPTH = 160  # enough for the deepest schema that a tool may have
MAX_JSON_VALUES = 300_000
CLIENT_TIMEOUT_SECONDS = 60  # to send the request body, or to accept the next chunk of the response

_UTF8_BOM = b"\xef\xbb\xbf"
# Maps each structural character to its change in depth, as a signed byte: `[{` +1, `]}` -1, `,` 0.
_DEPTH_DELTA_TABLE = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[{]},"'))


class RequestTooLarge(SurecallError):
    status = 413
    code = "request_too_large"


class RequestTimeout(SurecallError):
    status = 408
    code = "request_timeout"


async def receive_body(request: Request, max_body_mib: int) -> bytes:
    """Read the body of `request`, within `max_body_mib` and `CLIENT_TIMEOUT_SECONDS`."""

    def check_size(byte_count: int) -> None:
        if byte_count > max_body_mib * 2**20:
            raise RequestTooLarge(
                f"The request body exceeds {max_body_mib} MiB. Send a smaller body, or raise --max-body-mib."
            )

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                check_size(len(body))
    except TimeoutError:
        raise RequestTimeout(
            f"The request body did not arrive within {CLIENT_TIMEOUT_SECONDS} seconds."
        ) from None
    # Windows tools save files with a byte-order mark, and `curl -d @file` sends it.
    return bytes(body).removeprefix(_UTF8_BOM)


def check_json_structure(body: bytes) -> None:
    """Enforce `MAX_JSON_DEPTH` and `MAX_JSON_VALUES` by counting brackets and commas, without parsing."""
    # Remove escaped backslashes and quotes, so that every remaining quote delimits a string.
    without_escapes = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    deltas_and_quotes = without_escapes.translate(_DEPTH_DELTA_TABLE, _NON_STRUCTURAL_BYTES)
    outside_strings = deltas_and_quotes.split(b'"')[::2]
    depth_deltas = array("b", b"".join(outside_strings))
    if max(accumulate(depth_deltas), default=0) > MAX_JSON_DEPTH:
        raise InvalidRequest(f"The request body is nested more than {MAX_JSON_DEPTH} levels deep.")
    # Each value follows a comma (delta 0) or an opening bracket (delta 1).
    value_count = depth_deltas.count(0) + depth_deltas.count(1)
    if value_count > MAX_JSON_VALUES:
        raise RequestTooLarge(
            f"The request body has more than {MAX_JSON_VALUES:,} JSON values. Send a smaller body."
        )
