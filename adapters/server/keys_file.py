"""Reads the file of named API keys that `--api-keys` takes."""

import json
import re
from pathlib import Path

from ..errors import InvalidRequest
from .settings import KEY_NAME_PATTERN

MAX_FILE_BYTES = 2**20
# As in a .env file, the key may be quoted and followed by a comment.
_LINE_PATTERN = re.compile(
    rf"""(?P<name>{KEY_NAME_PATTERN})\s*=\s*(?P<quote>["']?)(?P<key>[^\s"'#=][^\s"']*)(?P=quote)(\s+#.*)?"""
)


def read_api_keys(path: Path) -> dict[str, str]:
    """Return the keys of a file of `NAME=KEY` lines, by name. Errors never quote a line."""
    keys_by_name: dict[str, str] = {}
    for line_number, line in enumerate(map(str.strip, _read_text(path).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        match = _LINE_PATTERN.fullmatch(line)
        if match is None:
            raise InvalidRequest(f"Line {line_number} of {path} must have the form NAME=KEY.")
        if match["name"] in keys_by_name:
            raise InvalidRequest(f"Line {line_number} of {path} repeats the name {match['name']!r}.")
        keys_by_name[match["name"]] = match["key"]
    if not keys_by_name:  # the server would otherwise start without authentication
        raise InvalidRequest(f"{path} has no keys. Write one NAME=KEY on each line.")
    return keys_by_name


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InvalidRequest(f"The keys file {path} exceeds the limit of {MAX_FILE_BYTES:,} bytes.")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InvalidRequest(f"Cannot read the keys file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"The keys file {path} must be UTF-8 or UTF-16 text.") from None
