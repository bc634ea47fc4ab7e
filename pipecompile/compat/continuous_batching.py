"""transformers' continuous batching, which is behind `generate_batch` and `cache_implementation="paged"`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

_LIBRARY = "transformers.generation.continuous_batching.continuous_api"


def check_before_starting(check: Callable[[nn.Module], None]) -> None:
    """From now on. It calls the model in a thread of its own, which only logs an error and returns the prompts."""
    mixin: Any = getattr(sys.modules.get(_LIBRARY), "ContinuousMixin", None)
    if mixin is not None:
        _wrap(mixin, check)


@cache
def _wrap(mixin: Any, check: Callable[[nn.Module], None]) -> None:
    start = mixin.init_continuous_batching

    @wraps(start)
    def checked(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        check(model)
        return start(model, *args, **kwargs)

    mixin.init_continuous_batching = checked
