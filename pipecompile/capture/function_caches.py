"""Empty the `functools` caches that a trace has put fake tensors into.

    @lru_cache
    def causal_mask(length): return create_block_mask(...)

Such a cache outlives the trace. It would hand those tensors to the next trace, and to the model when it runs eagerly.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from pipecompile.compat import tracing

_CACHED_FUNCTION = type(functools.cache(len))
MOST_STEPS = 3
"""How far into a cached result to look for tensors."""


def clear_traced_caches(objects: Iterable[Any]) -> None:
    """Objects other than cached functions are passed over."""
    for cache in filter(lambda value: type(value) is _CACHED_FUNCTION, objects):
        # A cache has no way to list its results, but it shows them to the garbage collector.
        if any(_holds_traced(held, MOST_STEPS) for held in gc.get_referents(cache)):
            cache.cache_clear()


def _holds_traced(value: Any, steps: int) -> bool:
    if isinstance(value, Tensor):
        return tracing.is_wrapped(value)
    if isinstance(value, tracing.SYMBOLIC):
        return True
    if not steps or callable(value):
        return False
    container = value if isinstance(value, (tuple, list, dict)) else getattr(value, "__dict__", None)
    return any(_holds_traced(item, steps - 1) for item in gc.get_referents(container))
