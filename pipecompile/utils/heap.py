"""Make glibc treat a CPU rank's tensors as a GPU's allocator would. Other C libraries are left as they are."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_FRUGAL_BYTES, _USUAL_BYTES = 2**16, 2**25
"""Blocks from this size on get pages of their own. Left alone, glibc raises its threshold to the second figure."""
_USUAL_MAPPINGS, _KEPT_BYTES = 2**16, 2**31 - 1


@contextmanager
def heap_for_step(is_frugal: bool) -> Iterator[None]:
    """Keep freed memory for the next step, which spares a fault for each page that is allocated.

    Where memory is short, give it back at once instead: kept pages add a third to the peak.
    """
    if (library := _glibc()) is None:
        yield
        return
    if is_frugal:
        library.mallopt(_MMAP_THRESHOLD, _FRUGAL_BYTES)
        release_heap()
    else:
        library.mallopt(_MMAP_MAX, 0)
        library.mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
    try:
        yield
    finally:
        library.mallopt(_MMAP_THRESHOLD, _USUAL_BYTES)
        library.mallopt(_MMAP_MAX, _USUAL_MAPPINGS)


def release_heap() -> None:
    if (library := _glibc()) is not None:
        library.mallopt(_TRIM_THRESHOLD, 2 * _USUAL_BYTES)
        library.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None)
    return library if hasattr(library, "malloc_trim") else None
