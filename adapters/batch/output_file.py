"""The output JSONL file, which is the only persistent state of a batch.

Each row id contains the format version, the model fingerprint and the digest of the input line.
"""

import codecs
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from ..errors import InvalidRequest
from ..output_lock import get_sidecar_path, lock_output_file
from .executor import LineResult, is_truncated
from .fingerprint import is_same_model
from .index import BatchIndex

_FORMAT_VERSION = 1
_ROW_PREFIX = b'{"id":"batch_req_surecall'
_ROW_ID = re.compile(r"batch_req_surecall(?P<version>\d+)_(?P<model_fingerprint>[^_]+)_(?P<line_digest>.+)")
_RESTART_HINT = "Choose another output file, or delete this one to restart the batch"


@dataclass(frozen=True)
class _StoredRow:
    model_fingerprint: str
    line_digest: str
    custom_id: object
    succeeded: bool
    truncated: bool


def format_row(result: LineResult, model_fingerprint: str) -> bytes:
    """Serialize one row. The response body is embedded without parsing, which preserves its numbers."""
    line = result.line
    response = b"null"
    if result.body:
        response_fields = result.status, line.digest.encode(), result.body
        response = b'{"status_code":%d,"request_id":"req_%s","body":%s}' % response_fields
    error = json.dumps(asdict(result.error) if result.error else None, separators=(",", ":"))
    id_suffix = f"{_FORMAT_VERSION}_{model_fingerprint}_{line.digest}"
    row_fields = id_suffix.encode(), line.custom_id.encode(), response, error.encode()
    return _ROW_PREFIX + b'%s","custom_id":%s,"response":%s,"error":%s}\n' % row_fields


@contextmanager
def lock_output(output_path: Path, input_path: Path) -> Iterator[None]:
    """Validate `output_path` and lock it."""
    if not output_path.resolve().parent.is_dir():
        raise InvalidRequest(f"Cannot write {output_path}: its directory does not exist.")
    if output_path.exists() and not output_path.is_file():
        raise InvalidRequest(f"The output must be a regular file, and {output_path} is not.")
    if output_path.exists() and output_path.samefile(input_path):
        raise InvalidRequest(f"{output_path} is both the input and the output. Choose another output file.")
    with lock_output_file(output_path):
        yield


def compact_output(path: Path, index: BatchIndex, model_fingerprint: str, *, keep_failed_rows: bool) -> int:
    """Record the rows of `path` in `index`, rewrite them in input order, and return how many were kept.

    Raises InvalidRequest before modifying the file if a row is from another model, input or program.
    """
    index.clear_rows()
    if not path.exists():
        return 0
    row_count = 0
    offset = 0
    with path.open("rb") as file:
        for line_number, raw_line in enumerate(file, 1):
            byte_range = (offset, len(raw_line))
            offset += len(raw_line)
            location = f"{path}, line {line_number}"
            row = _parse_row(raw_line, location)
            if row is None:
                continue
            if row.succeeded and not is_same_model(row.model_fingerprint, model_fingerprint):
                raise InvalidRequest(
                    f"{path} contains responses from another model, or from other values of revision, "
                    f"quantize, prompts, chat_template, tool_format or profile. {_RESTART_HINT}."
                )
            if not row.succeeded and not keep_failed_rows:
                continue
            if not index.add_row(row.line_digest, byte_range):
                if row.truncated and index.has_custom_id(json.dumps(row.custom_id)):
                    continue  # the line was edited, for example to raise its token limit
                raise InvalidRequest(
                    f"The input has changed: {location}, is the response to a request with the custom_id "
                    f"{row.custom_id!r} that was modified or removed. {_RESTART_HINT}."
                )
            row_count += 1
    _rewrite_in_input_order(path, index)
    return row_count


def _parse_row(raw_line: bytes, location: str) -> _StoredRow | None:
    """Parse an output row. Return None for a blank line, or for a last row that a crash truncated."""
    text = _strip_line(raw_line)
    if not text:
        return None
    try:
        row = json.loads(text)
        row_id = _ROW_ID.fullmatch(row["id"])
        if row_id:
            if int(row_id["version"]) > _FORMAT_VERSION:
                raise InvalidRequest(f"{location} was written by a later surecall. Upgrade to resume it.")
            response = row["response"] or {}
            succeeded = response.get("status_code") == 200
            truncated = succeeded and is_truncated(response.get("body") or {})
            return _StoredRow(
                row_id["model_fingerprint"], row_id["line_digest"], row["custom_id"], succeeded, truncated
            )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        starts_like_row = _ROW_PREFIX.startswith(text[: len(_ROW_PREFIX)])
        if starts_like_row and not raw_line.endswith(b"\n"):
            return None
    raise InvalidRequest(
        f"{location} is not a row that surecall batch wrote, so the file was not modified. {_RESTART_HINT}."
    )


def _rewrite_in_input_order(path: Path, index: BatchIndex) -> None:
    """Replace `path` atomically with the rows recorded in `index`."""
    temporary_path = get_sidecar_path(path, "draft")
    temporary_path.unlink(missing_ok=True)
    with path.open("rb") as old_file, temporary_path.open("xb") as new_file:
        shutil.copymode(path, temporary_path)
        for offset, size in index.iter_row_ranges():
            old_file.seek(offset)
            new_file.write(_strip_line(old_file.read(size)) + b"\n")
        new_file.flush()
        os.fsync(new_file.fileno())
    temporary_path.replace(path.resolve())


def _strip_line(raw_line: bytes) -> bytes:
    return raw_line.removeprefix(codecs.BOM_UTF8).strip()
