"""Suspends Python's cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def promote_young_objects() -> None:
    """Move all objects to the oldest generation, which saves scanning them once in each younger one."""
    if not gc.get_freeze_count():  # the application's frozen objects must stay frozen
        gc.freeze()
        gc.unfreeze()
