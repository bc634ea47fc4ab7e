"""PyTorch's `associative_scan`, which Mamba's mixers call only while they are compiled."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from pipecompile.utils.attributes import patched


@contextmanager
def refusing_scans(error: Callable[[str, str], Exception]) -> Iterator[None]:
    """Raise `error(cause, way_out)` as soon as a scan begins.

    Its recursion takes seconds to trace for each layer, and then fixes the number of rows.
    """
    module = importlib.import_module("torch._higher_order_ops.associative_scan")

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise error("associative_scan cannot be traced", "Write the scan with cumsum or cumprod, or as a loop")

    with patched(module, {"generic_associative_scan": refuse}):
        yield
