"""Sizes and times as people write them."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

_SIZE = re.compile(r"\s*([0-9]+\.?[0-9]*(?:e[+-]?[0-9]+)?|\.[0-9]+)\s*(?:([kmgt])(i?)b|b|bytes)?\s*", re.IGNORECASE)


def parse_bytes(value: Any, name: str) -> float:
    """A number, or text such as "40GiB" (powers of 1024) or "40 gb" (powers of 1000)."""
    if isinstance(value, str):
        if (match := _SIZE.fullmatch(value)) is None:
            raise ValueError(f'{name}={value!r} is not a size; write it as in "40GiB", "40 GB" or "512MiB"')
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    else:
        raise TypeError(f'{name} must be a number of bytes or text such as "40GiB", not {value!r}')
    if not size > 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return size


def format_bytes(size: float, round_up: bool = False) -> str:
    if math.isinf(size):
        return f"{size:g} B"
    power = min(4, int(math.log(max(size, 1), 1024)))
    number = size / 1024**power
    digits = 1 if number >= 10 else 2
    if power == 0:
        digits = 3
    if round_up:
        number = math.ceil(number * 10**digits - 1e-9) / 10**digits
    return f"{number:.{digits}f} {'KMGT'[power - 1]}iB" if power else f"{number:.7g} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    digits = 1 if seconds >= 0.01 else 2
    return f"{seconds * 1e3:.{digits}f} ms"
