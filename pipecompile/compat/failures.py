"""How PyTorch's exceptions and tensors show that they come from tracing."""

from __future__ import annotations

import re

import torch
from torch import Tensor
from torch.utils.checkpoint import _StopRecomputationError

CONTROL_FLOW = (_StopRecomputationError,)
"""PyTorch raises these through operators, and catches them itself."""

_INTERNALS = re.compile(
    r"fake.?tensor|fake.?(impl|mode|kernel)|functional.?tensor|functionaliz|INTERNAL ASSERT|dispatch.?key"
    r"|python storage|symbolic size|Sym(Int|Float|Bool|Node)|meta (tensor|kernel)|'Meta' backend|HigherOrderOperator"
    r"|UnsupportedOperatorException|DataDependent|DynamicOutputShape|NestedIntNode|'pytype'",
    re.IGNORECASE,
)


def speaks_of_internals(error: BaseException) -> bool:
    """Whether its message names a part of the tracing machinery, which an eager run does not have."""
    return _INTERNALS.search(f"{type(error).__name__}: {error}") is not None


def names_a_size(error: BaseException) -> bool:
    """Whether code that takes only plain numbers has been given a symbolic one."""
    return re.search(r"Sym(Int|Float|Bool|Node)|'pytype'", str(error)) is not None and "Nested" not in str(error)


def is_about_symbols(error: BaseException) -> bool:
    """Whether C++ has met a symbolic size. It may have been about to check that size, as `bool(tensor)` is."""
    return "symbolic size" in str(error)


def tracks_gradient(tensor: Tensor) -> bool:
    """Whether it is the wrapper that `torch.func.grad` gives to its function."""
    return torch._C._functorch.is_gradtrackingtensor(tensor)
