"""Parses each line of the input JSONL file into a request or an error."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..protocols import messages
from ..strict_json import dump_lossless_json, parse_lossless_json

MAX_LINE_CHARACTERS = 32 * 2**20
_EXAMPLE_LINE = '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
# Request fields that precede the conversation, in the order in which they appear in a prompt.
_PREAMBLE_FIELDS = ("model", "tools", "functions", "response_format", "text", "system", "instructions")
_CONVERSATION_FIELDS = ("messages", "input", "prompt")
_PREFIX_BLOCK_BYTES = 128
# Azure's batch files omit /v1, and some programs write an absolute URL.
_URL_PREFIX = re.compile(r"^(https?://[^/]+)?/?(v1/)?")


@dataclass(frozen=True)
class InputLine:
    number: int
    custom_id: str = "null"  # JSON text, so that the output row preserves its type and value
    url: str = ""
    body: bytes = b""
    error: str | None = None  # why the line is invalid, phrased to follow "Line N"
    prefix_key: bytes = b""  # a sort key that makes requests with a common prompt prefix adjacent

    @property
    def digest(self) -> str:
        """The hash stored in the row id. For a valid line, it does not depend on the line number."""
        discriminator = self.number if self.error else self.url
        return hashlib.sha256(f"{self.custom_id}\n{discriminator}\n".encode() + self.body).hexdigest()[:24]


def read_input_lines(path: Path) -> Iterator[InputLine]:
    """Yield an `InputLine` for each non-blank line."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(text) == MAX_LINE_CHARACTERS and not text.endswith("\n"):
                while text and not text.endswith("\n"):  # discard the rest of the line
                    text = file.readline(MAX_LINE_CHARACTERS)
                yield InputLine(number, error=f"is longer than {MAX_LINE_CHARACTERS:,} characters")
                continue
            # Concatenated files can have a byte-order mark on any line.
            text = text.lstrip("\ufeff").strip()
            if text:
                yield _parse_line(number, text)


def _parse_line(number: int, text: str) -> InputLine:
    try:
        text.encode()  # raises for the surrogates that represent undecodable bytes
        return _parse_request(number, text)
    except UnicodeError:
        reason = "is not UTF-8 text. Save the file as UTF-8"
    except json.JSONDecodeError as error:
        reason = (
            f"is not JSON ({error.msg}: column {error.colno}). Each line must contain one complete request"
        )
    except (RecursionError, ValueError):
        reason = "is nested too deeply, or contains a number with too many digits"
    return InputLine(number, error=reason)


def _parse_request(number: int, text: str) -> InputLine:
    record = json.loads(text)
    if not isinstance(record, dict):
        return InputLine(number, error=f"must be a JSON object such as {_EXAMPLE_LINE}")
    if type(record.get("custom_id")) not in (str, int) or record["custom_id"] == "":
        return InputLine(number, error=f"needs a custom_id that is a string, as in {_EXAMPLE_LINE}")
    custom_id = json.dumps(record["custom_id"])
    body = record.get("body")
    if not isinstance(body, dict):
        return InputLine(number, custom_id, error=f"needs a body that is an object, as in {_EXAMPLE_LINE}")
    method = record.get("method") or "POST"
    if str(method).strip().upper() != "POST":
        return InputLine(number, custom_id, error=f"must have the method POST, not {method!r:.40}")
    url = record.get("url") or "/v1/chat/completions"
    if not isinstance(url, str) or not url.isascii():
        return InputLine(number, custom_id, error="needs a url such as /v1/chat/completions")
    url = _URL_PREFIX.sub("/v1/", url.strip())

    if url.startswith(messages.PATH):
        # Only this protocol sends earlier tool arguments as JSON objects rather than strings. Their
        # numbers must reach the prompt unchanged, without a round trip through float.
        lossless_body = _remove_stream_fields(parse_lossless_json(text)["body"])
        encoded_body = dump_lossless_json(lossless_body, ensure_ascii=True).encode()
    else:
        encoded_body = _encode_compact_json(_remove_stream_fields(body))
    return InputLine(number, custom_id, url, encoded_body, prefix_key=_compute_prefix_key(body))


def _remove_stream_fields(body: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in body.items() if key not in ("stream", "stream_options")}


def _compute_prefix_key(body: dict[str, Any]) -> bytes:
    """Concatenate a CRC-32 per block of the prompt, so that prompts with a common prefix sort together."""
    prompt_parts = [body.get(name) for name in _PREAMBLE_FIELDS]
    for name in _CONVERSATION_FIELDS:
        conversation = body.get(name)
        if conversation:
            prompt_parts += conversation if isinstance(conversation, list) else [conversation]
    encoded_parts = [_encode_compact_json(part) for part in prompt_parts if part is not None]
    if not encoded_parts:
        return b""
    # The final partial block is usually unique. Dropping it keeps similar requests in file order.
    full_block_count = len(encoded_parts[-1]) // _PREFIX_BLOCK_BYTES
    encoded_parts[-1] = encoded_parts[-1][: full_block_count * _PREFIX_BLOCK_BYTES]
    return b"".join(
        zlib.crc32(part[start : start + _PREFIX_BLOCK_BYTES]).to_bytes(4)
        for part in encoded_parts
        for start in range(0, len(part), _PREFIX_BLOCK_BYTES)
    )


def _encode_compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
