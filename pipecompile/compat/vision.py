"""Where the vision towers of transformers can be stepped into. `capture/vision_towers.py` says what for."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from pipecompile.utils.attributes import patched

_SEGMENTED = "pipecompile_flash_segments"
"""With "flash" in its name, an implementation is given all the segments at once, and not one after the other."""
_PLAIN_IMPLEMENTATIONS = (None, "eager", "sdpa", "flash_attention_2", "flash_attention_3")


def library_classes(model: nn.Module) -> list[type]:
    """The classes of transformers' models from which a model's modules inherit."""
    classes = dict.fromkeys(base for kind in dict.fromkeys(map(type, model.modules())) for base in kind.__mro__)
    return [kind for kind in classes if kind.__module__.startswith("transformers.models.")]


def source_of(kind: type) -> Any:
    """The Python module whose globals a class's methods read."""
    return sys.modules[kind.__module__]


def takes_segments(kind: type) -> bool:
    """Whether a class is an attention over packed sequences."""
    forward = vars(kind).get("forward")
    return "Attention" in kind.__name__ and callable(forward) and "cu_seqlens" in inspect.signature(forward).parameters


def has_plain_attention(module: Any) -> bool:
    return hasattr(module, "config") and module.config._attn_implementation in _PLAIN_IMPLEMENTATIONS


@contextmanager
def attending_with(module: Any, function: Callable[..., Any]) -> Iterator[None]:
    """Let one attention module call this function. Others share its config, so it gets a copy."""
    registry = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    config = copy.copy(module.config)
    config._attn_implementation_internal = _SEGMENTED
    registry[_SEGMENTED] = function
    try:
        with patched(module, {"config": config}):
            yield
    finally:
        del registry[_SEGMENTED]
