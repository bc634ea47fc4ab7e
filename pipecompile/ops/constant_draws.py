"""Hold a module's random tensors constant, so that its runs on different rows can be compared.

Which number of a random tensor a row gets depends on the rows before it. With the same number everywhere it does not:
dropout keeps every element, and noise is a fixed offset.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipecompile.compat.dispatcher import TorchDispatchMode, schema

_TYPICAL: dict[str, Callable[[dict[str, Any]], Any]] = {
    "bernoulli": lambda given: 1,
    "rand": lambda given: 0.5,
    "uniform": lambda given: (given["from"] + given["to"]) / 2,
    "randn": lambda given: 0.5,
    "normal": lambda given: given["mean"] + given["std"] / 2,
    "exponential": lambda given: 1 / given["lambd"],
    "randint": lambda given: given["high"] - 1,
}
"""By a random operator's name: a value that it might draw, given its arguments."""
_DROPOUT_RATES = ("dropout_p", "dropout")
"""The arguments by which fused attention and recurrent layers draw."""


class ConstantDraws(TorchDispatchMode):
    """Single numbers, and operators such as `randperm`, are drawn as usual. Only those advance the generator."""

    def __init__(self) -> None:
        super().__init__()
        self.held = 0
        """How many numbers it has kept from being drawn, roughly."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        formals = schema(func).arguments if func.namespace == "aten" else []
        for position, formal in enumerate(formals):
            if formal.name in _DROPOUT_RATES and position < len(args):
                self.held += args[0].numel() if args[position] else 0
                args[position] = 0.0
        if not formals or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)

        given = {formal.name: formal.default_value for formal in formals}
        given |= dict(zip(given, args, strict=False)) | kwargs
        name = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        if name == "native_dropout" and given["train"] is not False and given["p"] < 1:
            self.held += given["input"].numel()
            return given["input"] / (1 - given["p"]), torch.ones_like(given["input"], dtype=torch.bool)
        if name not in _TYPICAL or _draws_one_number(given):
            return func(*args, **kwargs)
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            result = func(*args, **kwargs)
        self.held += result.numel()
        value = _TYPICAL[name](given)
        return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)


def _draws_one_number(given: dict[str, Any]) -> bool:
    """Such a number tends to decide a branch. A shape of [1] is not counted, as it may be a micro-batch's one row."""
    if given.get("size") is not None:
        return len(given["size"]) == 0
    return all(value.ndim == 0 for value in given.values() if isinstance(value, Tensor))
