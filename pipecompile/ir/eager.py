"""A call of a module that cannot be traced, and so runs as it is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pipecompile.ir.structure import Structure


class Seeds(NamedTuple):
    """A step's, for each of the generators that a model may draw from."""

    torch: int = 0
    python: int = 0
    numpy: int = 0


class RowAxes(NamedTuple):
    """For each operand and each result of a call, the axis that holds its rows, if any does."""

    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]


@dataclass(frozen=True)
class EagerCall:
    """`ctx.eager(name, operands, shapes)` gives the leaves of `results`, and then the operands that are `written`."""

    module: str
    cause: str
    """What kept it from being traced, and where."""
    call: Structure
    """Of (module, args, kwargs). Its leaves are the operands, the module's own tensors among them."""
    needs_gradient: tuple[bool, ...]
    is_weight: tuple[bool, ...]
    is_trainable: tuple[bool, ...]
    """Whether an operand is a weight that requires a gradient, which it does under `no_grad` too."""
    read_outside: frozenset[int]
    """The buffers that traced code has read before the call, and so may have saved for its backward pass."""
    has_grad_mode: bool
    autocast: torch.dtype | None
    results: Structure | None = None
    """Of what it returns, and of the attributes that it sets."""
    dtypes: tuple[torch.dtype, ...] = ()
    differentiable: tuple[bool, ...] = ()
    written: tuple[int, ...] = ()
    is_rerun_in_part: bool = False
    """A checkpoint stops its second run inside the module, which must therefore not write to its buffers."""
    draws: frozenset[str] = frozenset()
    """The fields of `Seeds` whose generators it has been seen to use."""
    draw: int = 0
    """As a random operator's."""
    draws_for_batch: bool = False
    """Its random numbers are for all rows alike, so every micro-batch must get the same."""
    mixes_rows: bool = False
    """The probe has seen it do so."""
    keeps_rows_apart: bool = False
    """Its class guarantees that a probe which finds no mixing holds for all values."""
    row_axes: RowAxes | None = None
    """Set, on the ranks, for a call that each step checks against the whole batch."""
    shares_results: bool = True
    """Whether those of its results that have no rows are the same for every micro-batch."""
    shared: tuple[int, ...] = ()
    """Those results, if the graph relies on that."""
    globals: tuple[tuple[Any, str, Any], ...] = ()
    """The user's globals and class attributes that it reads, as (owner, name, value). A worker's import lacks them."""
    own_weights: Mapping[int, str] = field(default_factory=dict)
    """By the operand's index, the names of the weights that only eager modules read."""
    users_modules: frozenset[str] = frozenset()
    """Set on the ranks: the names of the Python modules, among those that its code reaches, that are the user's own."""
    process: int = 0
    """The id of the process that traced it."""

    @property
    def trained(self) -> list[int]:
        """The indices of the operands that need a gradient."""
        return [index for index, needs in enumerate(self.needs_gradient) if needs]
