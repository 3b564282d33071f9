"""An exclusive lock on an output file, so that two runs cannot overwrite each other's results."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import InvalidRequest


@contextmanager
def lock_output_file(path: Path) -> Iterator[None]:
    """Lock `path` or raise `InvalidRequest`. The operating system releases the lock if the process dies."""
    lock = FileLock(get_sidecar_path(path, "lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InvalidRequest(
            f"Another run is writing {path}. Wait for it, or choose another output file."
        ) from None
    try:
        yield
    finally:
        lock.release()


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return the path of a hidden file next to `path`, after resolving symbolic links."""
    resolved_path = path.resolve()
    return resolved_path.with_name(f".{resolved_path.name}.surecall-{suffix}")
