"""The record of resumed pauses, which ensures that an approval is executed only once."""

import os
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

from platformdirs import user_state_path

from ..errors import SurecallError

# Atomically records a pause id, and returns True only if it was not recorded before.
ClaimFunction = Callable[[str], bool | Awaitable[bool]]

_BUSY_TIMEOUT_SECONDS = 30


def claim_on_host(pause_id: str) -> bool:
    """Claim `pause_id` in a SQLite database that all of this user's processes on the host share."""
    state_directory = Path(os.environ.get("SURECALL_STATE_DIR") or user_state_path("surecall"))
    path = state_directory / "claims.sqlite3"
    try:
        state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Autocommit: the row is on disk before any tool runs.
        with closing(sqlite3.connect(path, _BUSY_TIMEOUT_SECONDS, isolation_level=None)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS claim (pause_id TEXT PRIMARY KEY) WITHOUT ROWID")
            return database.execute("INSERT OR IGNORE INTO claim VALUES (?)", [pause_id]).rowcount == 1
    except (OSError, sqlite3.Error) as error:
        raise SurecallError(
            f"Cannot record the resume in {path} ({error}). Set SURECALL_STATE_DIR to a writable directory, "
            "or pass Toolbox(claim=...). Nothing was run.",
            code="claim_failed",
        ) from error
