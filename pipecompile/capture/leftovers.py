"""What a call leaves in Python's state, in a form that outlives its trace.

    self.longest = max(self.longest, x.shape[1])       an expression in the sizes
    self.table = torch.arange(x.shape[1]).sin()        a small graph that computes it
    self.last = h.detach()                             an activation, of which only the shape is known

The trace puts the model back as it was. `driver/carried_state.py` keeps these, for the calls that depend on them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from pipecompile.capture import conditions
from pipecompile.capture.bytecode import line_changing
from pipecompile.capture.conditions import Reader
from pipecompile.capture.places import MISSING, PLAIN, Place
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.recorder import Recorder
from pipecompile.compat import tracing
from pipecompile.compat.modules import DERIVED_ATTRIBUTES
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Origin, ancestors, body, ctx_key, ctx_op
from pipecompile.ir.sizes import Sizes, concrete
from pipecompile.ir.structure import Structure, take_apart

TOLERANCE = 1e-6
"""Relative. A vectorized kernel may round an element of a longer table otherwise."""


@dataclass(frozen=True)
class Formula:
    """A tensor that the driver can compute by itself, since it needs no parameter and no random number."""

    graph: Graph
    constants: Mapping[str, Tensor]

    @classmethod
    def of(cls, node: Node, recorder: Recorder) -> Formula:
        return cls(conditions.extract(node), recorder.constants)

    def evaluate(self, read: Reader, sizes: Sizes) -> Tensor:
        def read_any(kind: Any, name: str) -> Tensor:
            return self.constants[name] if kind is Op.CONSTANT else read(kind, name)

        return conditions.evaluate(self.graph, read_any, sizes)

    @property
    def symbols(self) -> set[sympy.Symbol]:
        found: list[Any] = []
        for node in body(self.graph):
            torch.fx.node.map_aggregate((node.args, node.kwargs), found.append)
        return {symbol for item in found if isinstance(item, sympy.Basic) for symbol in item.free_symbols}


@dataclass(frozen=True)
class Activation:
    """A tensor whose value differs with each call, and stays on the ranks."""

    shape: tuple[sympy.Basic, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Leftover:
    """The new value of one place."""

    value: Any
    """The value itself, if it holds nothing that tracing has made."""
    structure: Structure | None = None
    leaves: tuple[Tensor | sympy.Basic | Formula | Activation, ...] = ()
    origin: Origin | None = None
    """The line that stores it, if it has activations."""

    def build(self, read: Reader, sizes: Sizes, stand_in: Callable[[Tensor], object] = id) -> Any:
        """The value after a batch of these sizes. `stand_in` is shown the zeros that take each activation's place."""

        def real(leaf: Any) -> Any:
            if isinstance(leaf, Activation):
                zeros = torch.zeros((), dtype=leaf.dtype, device="cpu").expand([concrete(n, sizes) for n in leaf.shape])
                stand_in(zeros)
                return zeros
            return leaf.evaluate(read, sizes) if isinstance(leaf, Formula) else concrete(leaf, sizes)

        return self.value if self.structure is None else self.structure.fill(list(map(real, self.leaves)))

    @cached_property
    def symbols(self) -> frozenset[sympy.Symbol]:
        """The sizes that its value depends on."""
        sizes = [leaf.free_symbols for leaf in self.leaves if isinstance(leaf, sympy.Basic)]
        return frozenset().union(*sizes, *(leaf.symbols for leaf in self.leaves if isinstance(leaf, Formula)))

    @cached_property
    def label(self) -> Hashable:
        """Leftovers with equal labels have equal values for equal sizes, but for their activations."""
        if self.structure is not None:
            return self.structure, tuple(map(_label, self.leaves))
        return repr(self.value) if isinstance(self.value, PLAIN) else id(self.value)

    @property
    def has_activations(self) -> bool:
        return any(isinstance(leaf, Activation) for leaf in self.leaves)

    @property
    def is_plain(self) -> bool:
        """Whether it is made of numbers, strings and sizes."""
        if self.structure is None:
            return _is_plain(self.value)
        return not self.structure.references and all(isinstance(leaf, sympy.Basic) for leaf in self.leaves)


class Leftovers(NamedTuple):
    """All that one call leaves."""

    values: Mapping[Place, Leftover] = {}
    suit_next_call: bool = True
    """Whether a second call on the same batch is known to do the same with them."""


def leftovers_in(
    places: Iterable[Place], recorder: Recorder, model: nn.Module, codes: Sequence[CodeType]
) -> dict[Place, Leftover]:
    """Call this after a traced call, before the state is restored. `codes` are the functions that have run."""
    found = {}
    for place in places:
        if place.key not in DERIVED_ATTRIBUTES:
            found[place] = leftover = _leftover(place.get(), recorder, model)
            if leftover.has_activations:
                found[place] = replace(leftover, origin=line_changing(place.path, codes))
    return found


def detach_from_arrays(constants: dict[str, Tensor], leftovers: Leftovers, snapshot: Snapshot) -> None:
    """A constant from `torch.from_numpy` must keep what the call wrote to its array, though the array is restored."""
    if any(isinstance(place.holder.owner, np.ndarray) for place in leftovers.values):
        constants |= {name: tensor.clone() for name, tensor in constants.items() if not snapshot.reaches(tensor)}


def have_equal_tables(first: Leftover, second: Leftover, read: Reader, sizes: Sizes) -> bool:
    """Whether the tensors in them that need no input and no parameter are the same."""
    for one, other in zip(first.leaves, second.leaves, strict=False):
        are_tables = isinstance(one, Formula) and isinstance(other, Formula)
        if are_tables and not are_close(one.evaluate(read, sizes), other.evaluate(read, sizes)):  # type: ignore[union-attr]
            return False
    return True


def are_close(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    if not is_alike or not first.is_floating_point():
        return is_alike and torch.equal(first, second)
    return torch.allclose(first.double(), second.double(), rtol=TOLERANCE, atol=0, equal_nan=True)


def _leftover(value: Any, recorder: Recorder, model: nn.Module) -> Leftover:
    if _is_plain(value):
        return Leftover(value)
    try:
        structure, leaves = take_apart(value)
    except Exception:  # an object's own `__reduce__` may raise anything
        return Leftover(value)
    if not any(map(_is_traced, leaves)):
        return Leftover(value)
    return Leftover(None, structure, tuple(_recipe(leaf, recorder, model) for leaf in leaves))


def _recipe(leaf: Any, recorder: Recorder, model: nn.Module) -> Tensor | sympy.Basic | Formula | Activation:
    if not _is_traced(leaf):
        return leaf
    if not isinstance(leaf, Tensor):
        return recorder.shapes.expression(leaf)
    activation = Activation(tuple(map(recorder.shapes.expression, leaf.shape)), leaf.dtype)
    try:
        node = recorder.node_of(leaf)
    except CaptureError:  # a view that is out of date, after a write to its base
        return activation
    if ctx_op(node) is Op.WEIGHT:
        return model.get_parameter(ctx_key(node))
    if ctx_op(node) is Op.BUFFER:
        return model.get_buffer(ctx_key(node))
    if conditions.depends_on(node) or any(ctx_op(earlier) is Op.INPUT for earlier in ancestors([node])):
        return activation
    return Formula.of(node, recorder)


def _is_traced(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor) or tracing.is_wrapped(leaf) or isinstance(leaf, tracing.FakeTensor)


def _is_plain(value: Any) -> bool:
    return value is MISSING or isinstance(value, PLAIN) or (isinstance(value, tuple) and all(map(_is_plain, value)))


def _label(leaf: Any) -> Hashable:
    if isinstance(leaf, Activation):
        return "activation"
    return leaf if isinstance(leaf, sympy.Basic) else id(leaf)
