"""The wrapper that PyTorch puts around each optimizer class's `step`, to run hooks and name it for the profiler."""

from __future__ import annotations

from types import FunctionType
from typing import Any


def unhooked_step(value: Any) -> Any:
    """The function that the class defined, if `value` is such a wrapper; otherwise None."""
    if isinstance(value, FunctionType) and "hooked" in vars(value):
        return vars(value).get("__wrapped__")
    return None
