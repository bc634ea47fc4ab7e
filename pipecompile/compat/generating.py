"""The conventions of transformers' `generate`. The library is not imported unless the script has done so."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

_LOOP = "transformers.generation.utils"
_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
"""Under these a model may also take a cache of a class of its own."""
_GUESSED_LENGTH = 16


def is_generating() -> bool:
    """Whether the caller runs within `generate`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != _LOOP:
        frame = frame.f_back
    return frame is not None


def is_cache(keyword: object, value: Any) -> bool:
    library = sys.modules.get("transformers.cache_utils")
    if library is None or isinstance(value, Tensor):
        return False
    return isinstance(value, library.Cache) or (keyword in _CACHE_KEYWORDS and hasattr(value, "__dict__"))


def is_offloaded(cache: Any) -> bool:
    return any(getattr(each, "offloading", False) for each in (cache, getattr(cache, "self_attention_cache", None)))


def generators_in(model: nn.Module) -> dict[str, Any]:
    """The modules that have transformers' `generate`, by name."""
    library = sys.modules.get(_LOOP)
    return {name: each for name, each in model.named_modules() if library and isinstance(each, library.GenerationMixin)}


def called_by_generate(model: nn.Module) -> Iterator[nn.Module]:
    for generator in generators_in(model).values():
        yield generator
        if generator.config.is_encoder_decoder and hasattr(generator, "get_encoder"):
            yield generator.get_encoder()


def guessed_inputs(generator: Any, seen: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """For a call that uses all the layers. `seen` are the keywords of a call of the generator or of its encoder."""
    tokens = torch.ones(rows, _GUESSED_LENGTH, dtype=torch.long, device="cpu")
    if not generator.config.is_encoder_decoder:
        return {"input_ids": tokens, "use_cache": False}
    name = generator.main_input_name
    source = seen[name][[0] * rows] if name != "input_ids" and seen.get(name) is not None else tokens.clone()
    return {name: source, "decoder_input_ids": tokens, "use_cache": False}
