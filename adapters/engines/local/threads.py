"""Divides the CPU's cores between torch's threads, ONNX Runtime's threads and the weight loader's."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

_MAX_ONNX_THREADS = 8  # every linear layer has a thread pool of its own
_OMP_PAUSE_SOFT = 1

_default_count_lock = threading.RLock()


def get_onnx_thread_count() -> int:
    return min(_get_default_thread_count(), _MAX_ONNX_THREADS)


def get_spare_thread_count() -> int:
    """Return how many threads torch can run beside ONNX Runtime's.

    torch's workers spin for milliseconds after each operation, which doubles the latency of a kernel that
    runs on the same cores.
    """
    num_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    num_spare_cores = max(num_cores - get_onnx_thread_count(), 0)
    return min(1 + num_spare_cores, torch.get_num_threads())


@contextmanager
def limit_torch_threads(thread_count: int | None) -> Iterator[None]:
    """Run the calling thread's torch operations on `thread_count` threads. None changes nothing."""
    previous_count = torch.get_num_threads()
    if thread_count is None or thread_count == previous_count:
        yield
        return
    set_local_thread_count(thread_count)
    try:
        yield
    finally:
        with suppress(RuntimeError):  # no thread can start while the interpreter exits
            set_local_thread_count(previous_count)


def set_local_thread_count(thread_count: int) -> None:
    """Unlike `torch.set_num_threads`, leave the default count for new threads unchanged."""
    with _default_count_lock:
        torch.get_num_threads()  # initializes this thread, which would otherwise reset its count later
        default_count = _get_default_thread_count()
        torch.set_num_threads(thread_count)
        _run_in_new_thread(lambda: torch.set_num_threads(default_count))


def release_openmp_workers() -> None:
    """End the calling thread's OpenMP workers. Its next parallel torch operation starts new ones.

    Each thread that calls torch has its own workers. While there are more of them than cores, even idle ones,
    GNU OpenMP sleeps between operations instead of spinning, which slows a small model's decode pass by 15%.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)


def _get_default_thread_count() -> int:
    counts: list[int] = []
    with _default_count_lock:
        _run_in_new_thread(lambda: counts.append(torch.get_num_threads()))
    return counts[0]


def _run_in_new_thread(function: Callable[[], None]) -> None:
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
