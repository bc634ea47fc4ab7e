"""The arguments of `compile`, checked."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from pipecompile.planner import SCHEDULES

MAX_RANKS = 1024
MAX_MICROBATCHES = 4096
MAX_TIMEOUT = 7 * 24 * 3600


@dataclass(frozen=True)
class Options:
    ranks: int
    microbatches: int | None
    schedule: str
    split_at: tuple[str, ...]
    timeout: float


def checked_options(
    model: nn.Module, gpus: Any, microbatches: Any, schedule: Any, split_at: Any, timeout: Any
) -> Options:
    ranks = _count("gpus", gpus, MAX_RANKS)
    if microbatches is not None:
        microbatches = _count("microbatches", microbatches, MAX_MICROBATCHES)
    if not isinstance(schedule, str) or schedule not in ("auto", *SCHEDULES):
        raise ValueError(f"schedule={schedule!r} is not one of {', '.join(map(repr, ('auto', *SCHEDULES)))}")
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if math.isnan(timeout) or not 0 < float(timeout) <= MAX_TIMEOUT:
        raise ValueError(f"timeout must be above 0 and at most {MAX_TIMEOUT} seconds, not {timeout}")
    return Options(ranks, microbatches, schedule, _module_names(model, split_at, ranks), float(timeout))


def _count(name: str, value: Any, limit: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not 1 <= int(value) <= limit:
        raise ValueError(f"{name} must be from 1 to {limit}, not {value}")
    return int(value)


def _module_names(model: nn.Module, split_at: Any, ranks: int) -> tuple[str, ...]:
    if split_at is None:
        return ()
    names = tuple(split_at) if isinstance(split_at, Iterable) and not isinstance(split_at, str) else (split_at,)
    known = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"split_at takes names from model.named_modules(), not a {type(name).__name__}")
        if name not in known:
            close = [each for each in known if each.endswith(f".{name}")] or difflib.get_close_matches(name, known)
            hint = f"did you mean {close[0]!r}?" if close else "take the names from model.named_modules()"
            raise ValueError(f"split_at names {name!r}, which is not a submodule of the model; {hint}")
        if names.count(name) > 1:
            raise ValueError(f"split_at names {name!r} twice; list each module once")
    return names
