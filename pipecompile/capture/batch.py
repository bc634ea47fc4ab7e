"""One call's arguments: the tensors by name, and which of their axes may vary."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor, nn

from pipecompile.errors import CaptureError
from pipecompile.ir.sizes import BATCH, ROWS, Sizes, for_whole_batch, length_symbol
from pipecompile.ir.structure import Structure, take_apart

NO_TARGET = Ellipsis
Axis: TypeAlias = int | sympy.Symbol
Shapes = Mapping[str, tuple[Axis, ...]]
Axes = Mapping[str, int | None]
"""By an input's name, the axis that holds its rows; or None if it has none."""


@dataclass(frozen=True)
class Batch:
    structure: Structure
    """Of (args, kwargs, target)."""
    tensors: Mapping[str, Tensor]
    shapes: Shapes
    """Each tensor's shape with symbols for its rows and its lengths."""
    sizes: Sizes
    """The symbols' values for the whole batch."""
    has_target: bool
    given_axes: Axes = field(default_factory=dict)
    outputs: tuple[str | int, ...] = ()
    """The fields of the model's output that a step returns beside the loss."""
    counts: Mapping[sympy.Symbol, list[int]] = field(default_factory=dict)
    """For each of a trace's masks, how many elements it selects in each row."""

    @property
    def rows(self) -> int:
        return self.sizes[BATCH]

    @property
    def axes(self) -> dict[str, int]:
        return {name: shape.index(ROWS) for name, shape in self.shapes.items() if ROWS in shape}

    @property
    def key(self) -> Hashable:
        """Batches with equal keys differ only in their tensors' values and sizes."""
        return self.structure, self.outputs, tuple((name, t.ndim, t.dtype) for name, t in self.tensors.items())

    def read_as(self, shapes: Shapes) -> Batch | None:
        """With the symbols of another batch, if its shapes fit those."""
        sizes = {ROWS: 1} if not any(ROWS in shape for shape in shapes.values()) else {}
        for name, shape in shapes.items():
            for axis, size in zip(shape, self.tensors[name].shape, strict=True):
                if size != (axis if isinstance(axis, int) else sizes.setdefault(axis, size)):
                    return None
        return replace(self, shapes=shapes, sizes=_with_batch(sizes))

    def with_counts(self, counts: Mapping[sympy.Symbol, list[int]]) -> Batch:
        totals = {each: sum(counts[symbol]) for symbol in counts for each in (symbol, for_whole_batch(symbol))}
        return replace(self, counts={**self.counts, **counts}, sizes={**self.sizes, **totals})

    @property
    def planning_sizes(self) -> Sizes:
        """As if every row selected as much as the one that selects most, so that any part's share is enough."""
        return {**self.sizes, **{symbol: self.rows * max(counts) for symbol, counts in self.counts.items()}}

    def with_axes(self, axes: Axes) -> Batch:
        return _with_axes(self, axes)

    def part(self, rows: range) -> Batch:
        """Some of its rows, as a batch of their own."""
        axes, sizes = self.axes, _with_batch({**self.sizes, ROWS: len(rows)})
        tensors = {n: t.narrow(axes[n], rows.start, len(rows)) if n in axes else t for n, t in self.tensors.items()}
        counts = {symbol: each[rows.start : rows.stop] for symbol, each in self.counts.items()}
        return replace(self, tensors=tensors, sizes=sizes).with_counts(counts)

    def other_readings(self) -> Iterator[Batch]:
        """Other guesses at where the rows are: square masks may have none, and lengths may come first."""
        seen = [self.axes]
        for first_axis in (0, 1):
            for choice in ((0,), (0, 1, 2), (1, 0, 2)) if first_axis == 0 else ((1, 0, 2), (0, 1, 2)):
                for skips_squares in (False, True):
                    axes = _guessed_axes(self.tensors, self.given_axes, first_axis, choice, skips_squares)
                    if (other := _with_axes(self, axes)).axes not in seen and other.rows > 1:
                        seen.append(other.axes)
                        yield other

    def disagreement(self, insist: bool = False) -> ValueError | None:
        """An error about a tensor that seems to have other rows than the rest. `insist` takes mere suspects too."""
        axes = self.axes or {name: 0 for name, tensor in self.tensors.items() if tensor.shape[:1] == (1,)}
        for name, tensor in self.tensors.items():
            if not axes or name in axes or name in self.given_axes or not tensor.ndim:
                continue
            first, others = next(iter(axes)), (self.tensors[other] for other, axis in axes.items() if axis == 0)
            twins = [other for other in others if other.shape[1:] == tensor.shape[1:] and other.ndim > 1]
            is_like_tokens = not tensor.is_floating_point() and not all(twin.is_floating_point() for twin in twins)
            if len(tensor) != self.rows and (insist or (is_like_tokens and 1 != len(tensor) != tensor.shape[1])):
                return ValueError(
                    f"the inputs disagree in their rows: {first!r} has {self.rows} and {name!r} has {len(tensor)}. If "
                    f"{name!r} is not meant to have the batch's rows, compile with batch_axes={{{name!r}: None}}."
                )
        return None


def read_batch(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    target: Any = NO_TARGET,
    batch_axes: Axes | None = None,
) -> Batch:
    """Unless told otherwise, the rows are the first axis of the first tensor, and of every other that has as many."""
    names = _leaf_names(model, args, kwargs, target)
    try:
        structure, leaves = take_apart((args, dict(kwargs), target), _without_encodings)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"the batch holds an object that cannot be copied ({error}); leave it out") from error

    tensors: dict[str, Tensor] = {}
    for index, leaf in enumerate(leaves):
        name = names.get(id(leaf), f"input_{index}")
        _check_input(name, leaf)
        tensors[name + f"_{index}" * (name in tensors)] = leaf
    if not tensors:
        raise ValueError("the batch holds no tensor; pass the arguments that you would pass to the model")

    given = _given_axes(tensors, batch_axes or {})
    batch = _with_axes(Batch(structure, tensors, {}, {}, target is not NO_TARGET, given), _guessed_axes(tensors, given))
    if batch.rows == 0:
        raise ValueError("the batch is empty; pass at least one row")
    return batch


def _without_encodings(item: Any) -> Any:
    """A tokenizer's result also remembers its text, which would make every batch another kind of call."""
    if type(item).__name__ == "BatchEncoding" and isinstance(item, Mapping):
        return type(item), (dict(item),)
    return NotImplemented


def _given_axes(tensors: Mapping[str, Tensor], batch_axes: Axes) -> dict[str, int | None]:
    """A container's name stands for all that it holds. A name that this batch lacks may be in the next."""
    given: dict[str, int | None] = {}
    for name, tensor in tensors.items():
        if keys := [key for key in batch_axes if name == key or name.startswith(f"{key}.")]:
            axis = batch_axes[max(keys, key=len)]
            if axis is not None and not -tensor.ndim <= axis < tensor.ndim:
                raise ValueError(f"batch_axes gives {name!r} axis {axis}, but it has {tensor.ndim} axes")
            given[name] = axis and axis % tensor.ndim
    counts = {tensors[name].shape[axis]: name for name, axis in given.items() if axis is not None}
    if len(counts) > 1:
        found = " and ".join(f"{name!r} has {count}" for count, name in counts.items())
        raise ValueError(f"the inputs disagree in their rows: {found}. Check the batch and batch_axes.")
    return given


def _guessed_axes(
    tensors: Mapping[str, Tensor],
    given: Axes,
    first_axis: int = 0,
    choice: tuple[int, ...] = (0,),
    skips_squares: bool = False,
) -> Axes:
    """Each tensor takes the first axis in `choice` that is as long as the first tensor's `first_axis`."""
    axes = {name: axis for name, axis in given.items() if axis is not None}
    free = {name: tensor for name, tensor in tensors.items() if name not in given}
    if not axes:
        axes = dict.fromkeys([name for name, tensor in free.items() if tensor.ndim > first_axis][:1], first_axis)
    rows = next((tensors[name].shape[axis] for name, axis in axes.items()), None)
    return {
        name: next((axis for axis in choice if tensor.shape[axis : axis + 1] == (rows,)), None)
        for name, tensor in free.items()
        if not (skips_squares and tensor.shape == (rows, rows) and not _is_labels(tensor))
    } | axes


def _is_labels(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)


def _with_axes(batch: Batch, axes: Axes) -> Batch:
    """Sizes of 0 and 1 stay numbers, since they broadcast; so do an image's, which make slow expressions."""
    shapes: dict[str, list[Axis]] = {name: list(tensor.shape) for name, tensor in batch.tensors.items()}
    rows, lengths = 1, dict[int, sympy.Symbol]()
    for name, tensor in batch.tensors.items():
        if (axis := axes.get(name)) is not None:
            rows = tensor.shape[axis]
            shapes[name][axis] = ROWS if rows > 1 else rows
            along = 1 if axis == 0 else 0 if axis == tensor.ndim - 1 or not _is_labels(tensor) else axis + 1
            if tensor.ndim in (2, 3) and tensor.shape[along] > 1:
                shapes[name][along] = lengths.setdefault(tensor.shape[along], length_symbol(len(lengths)))
    for name, shape in shapes.items():  # masks and tables follow the lengths too
        sizes = batch.tensors[name].shape
        if axes.get(name) is None or (
            len(sizes) > 2
            and sizes[-1] == sizes[-2]
            and (len(sizes) == 4 or not batch.tensors[name].is_floating_point())
        ):
            shape[:] = [lengths.get(size, size) if isinstance(size, int) else size for size in shape]
    sizes_of_symbols = {ROWS: rows, **{symbol: length for length, symbol in lengths.items()}}
    return replace(
        batch, shapes={name: tuple(shape) for name, shape in shapes.items()}, sizes=_with_batch(sizes_of_symbols)
    )


def _with_batch(sizes: Sizes) -> Sizes:
    return {ROWS: sizes[ROWS], **sizes, BATCH: sizes[ROWS]}


def _check_input(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise CaptureError(f"input {name!r} is sparse, nested or quantized; pass it as a dense tensor")


def _leaf_names(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: Any) -> dict[int, str]:
    """Name tensors, by id, after the arguments of `forward` and the keys that lead to them."""
    signature = inspect.signature(model.forward)
    try:
        bound = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(
            f"the batch does not fit {type(model).__name__}.forward({', '.join(signature.parameters)}): {error}"
        ) from None
    pending: list[tuple[str, Any]] = []
    for name, value in bound.items():
        is_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        pending.extend(value.items() if is_keywords else [(name, value)])
    pending.append(("target", target))

    names: dict[int, str] = {}
    for prefix, value in pending:  # grows as containers are opened
        if isinstance(value, Tensor):
            names.setdefault(id(value), prefix)
        elif isinstance(value, Mapping) or (is_dataclass(value) and hasattr(value, "__dict__")):
            items = value.items() if isinstance(value, Mapping) else vars(value).items()
            pending.extend((f"{prefix}.{key}", item) for key, item in items)
        elif isinstance(value, (list, tuple)):
            pending.extend((f"{prefix}.{index}", item) for index, item in enumerate(value))
    return names
