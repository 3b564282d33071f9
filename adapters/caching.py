"""An LRU cache bounded in bytes, for results whose size depends on a request."""

from collections.abc import Callable
from functools import wraps
from operator import itemgetter
from threading import Lock
from typing import ParamSpec, TypeVar

from cachetools import LRUCache, cached

MIB = 2**20
_MAX_ENTRIES = 1024  # a small entry costs more than its estimate, in the objects around it

P = ParamSpec("P")
T = TypeVar("T")


def cache_by_size(
    max_bytes: int, estimate_bytes: Callable[..., int]
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a thread-safe memoizing decorator that retains about `max_bytes` at most.

    `estimate_bytes` receives a call's result and then its arguments, and returns the memory that they keep
    alive. A result larger than `max_bytes` is not cached.
    """

    def decorate_function(function: Callable[P, T]) -> Callable[P, T]:
        @cached(LRUCache(max_bytes, getsizeof=itemgetter(1)), lock=Lock())
        def compute_entry(*args: P.args, **kwargs: P.kwargs) -> tuple[T, int]:
            result = function(*args, **kwargs)
            return result, max(max_bytes // _MAX_ENTRIES, estimate_bytes(result, *args, **kwargs))

        @wraps(function)
        def get_result(*args: P.args, **kwargs: P.kwargs) -> T:
            return compute_entry(*args, **kwargs)[0]

        return get_result

    return decorate_function
