"""A model that fails to load is reported with its real cause."""

import errno
import os

import pytest

from surecall.engines.sources.checkpoint import translate_load_errors
from surecall.errors import EngineError, NotFound

DISK_FULL_MESSAGE = os.strerror(errno.ENOSPC)


def wrap_error(cause):
    error = OSError("Can't load the model. Make sure that the name is correct.")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, DISK_FULL_MESSAGE),
        wrap_error(OSError(errno.ENOSPC, DISK_FULL_MESSAGE)),
        RuntimeError(f"Data processing error: IO Error: {DISK_FULL_MESSAGE} (os error 28)"),
    ],
    ids=["direct", "wrapped_by_transformers", "from_the_rust_downloader"],
)
def test_full_disk_is_not_reported_as_a_missing_model(error):
    with pytest.raises(EngineError, match=DISK_FULL_MESSAGE), translate_load_errors("org/model"):
        raise error


def test_missing_file_is_reported_as_a_missing_model():
    with pytest.raises(NotFound, match="spelling"), translate_load_errors("org/model"):
        raise wrap_error(FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)))
