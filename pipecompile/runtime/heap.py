"""Make freed tensors lower a CPU rank's resident memory. glibc would keep their pages, a third more at the peak."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_FRUGAL_BYTES, _USUAL_BYTES = 2**16, 2**25
"""Blocks from this size on get pages of their own. Left alone, glibc raises its threshold to the second figure."""


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """It costs a page fault for each page that is allocated. Other C libraries do this by themselves."""
    library = ctypes.CDLL(None)
    if not hasattr(library, "malloc_trim"):
        yield
        return
    library.mallopt(_MMAP_THRESHOLD, _FRUGAL_BYTES)
    library.malloc_trim(0)
    try:
        yield
    finally:
        library.mallopt(_MMAP_THRESHOLD, _USUAL_BYTES)
        library.mallopt(_TRIM_THRESHOLD, 2 * _USUAL_BYTES)
