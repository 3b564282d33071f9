"""Memory allocation: huge pages for large tensors, and the release of free heap pages."""

import ctypes
import mmap
import platform
from contextlib import suppress

import torch
from torch import Tensor

_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_HUGE_PAGE_BYTES = 2**21


def trim_heap() -> None:
    """Return free heap pages to the operating system: glibc retains those that lie between live blocks."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def allocate_huge_pages(num_elements: int, dtype: torch.dtype) -> Tensor:
    """Return zeros [num_elements], backed by transparent huge pages where Linux allows.

    Huge pages need 512 times fewer page faults to fill, and fewer TLB misses to read. They become resident
    only when they are first used.
    """
    num_bytes = num_elements * dtype.itemsize
    if num_bytes < _HUGE_PAGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(num_elements, dtype=dtype)
    mapping = mmap.mmap(-1, num_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    data = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -data.data_ptr() % _HUGE_PAGE_BYTES  # the offset of the first huge-page boundary
    with suppress(OSError):  # raised by a Linux kernel without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, num_bytes)
    return data[start : start + num_bytes].view(dtype)
