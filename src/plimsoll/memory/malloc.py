"""glibc's allocator, which decides whether a CPU run is predictable or fast.

Handing each freed tensor back to the kernel makes resident memory equal live memory, so it can be measured and held to
a limit. It also makes every new tensor fault its pages in again, which costs a large part of a step.
"""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LIBC = ctypes.CDLL(None)


def return_freed_memory() -> None:
    _configure({_M_MMAP_MAX: 1 << 20, _M_MMAP_THRESHOLD: 64 << 10, _M_TRIM_THRESHOLD: 128 << 10})
    trim()


def reuse_freed_memory() -> None:
    _configure({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def prefer_huge_pages() -> None:
    """Have torch ask for 2 MiB pages for large tensors, which saves most page faults. It reads this only once."""
    with suppress(OSError):
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def trim() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def _configure(options: dict[int, int]) -> None:
    # musl has no such options, and already returns large blocks at once.
    if hasattr(_LIBC, "mallopt"):
        for option, value in options.items():
            _LIBC.mallopt(option, value)
