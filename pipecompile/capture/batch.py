"""One call's arguments: the tensors by name, and which of their axes may vary."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from itertools import product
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

_OTHER_GUESSES = ((0, (0,)), (0, (0, 1, 2)), (0, (1, 0, 2)), (1, (1, 0, 2)), (1, (0, 1, 2)))
"""The first tensor's axis of rows, and the axes of the other tensors in which to look for as many, in order."""


@dataclass(frozen=True)
class Batch:
    """The arguments of one call, taken apart into named tensors and the structure around them."""

    structure: Structure
    """Of (args, kwargs, target)."""
    tensors: Mapping[str, Tensor]
    shapes: Shapes
    """Each tensor's shape with symbols for its rows and its lengths."""
    sizes: Sizes
    """The symbols' values for the whole batch."""
    has_target: bool
    given_axes: Axes = field(default_factory=dict)
    """Those that the user gave as `batch_axes`. The others are guessed."""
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
        kinds = tuple((name, tensor.ndim, tensor.dtype) for name, tensor in self.tensors.items())
        return self.structure, self.outputs, kinds

    def read_as(self, shapes: Shapes) -> Batch | None:
        """This batch with another's symbolic shapes. None if its tensors do not fit those."""
        sizes: dict[sympy.Symbol, int] = {}
        for name, shape in shapes.items():
            for axis, size in zip(shape, self.tensors[name].shape, strict=True):
                expected = axis if isinstance(axis, int) else sizes.setdefault(axis, size)
                if size != expected:
                    return None
        return replace(self, shapes=shapes, sizes=_with_batch({ROWS: 1} | sizes))

    def with_counts(self, counts: Mapping[sympy.Symbol, list[int]]) -> Batch:
        sizes = dict(self.sizes)
        for symbol, by_row in counts.items():
            sizes[symbol] = sizes[for_whole_batch(symbol)] = sum(by_row)
        return replace(self, counts={**self.counts, **counts}, sizes=sizes)

    @property
    def planning_sizes(self) -> Sizes:
        """The sizes if every row selected as much as the one that selects most, so that no micro-batch has more."""
        return {**self.sizes, **{symbol: self.rows * max(counts) for symbol, counts in self.counts.items()}}

    def with_axes(self, axes: Axes) -> Batch:
        return _with_axes(self, axes)

    def part(self, rows: range) -> Batch:
        """Some of its rows, as a batch of their own."""
        axes, sizes = self.axes, _with_batch({**self.sizes, ROWS: len(rows)})
        tensors = dict(self.tensors)
        for name, axis in axes.items():
            tensors[name] = tensors[name].narrow(axis, rows.start, len(rows))
        counts = {symbol: by_row[rows.start : rows.stop] for symbol, by_row in self.counts.items()}
        return replace(self, tensors=tensors, sizes=sizes).with_counts(counts)

    def other_readings(self) -> Iterator[Batch]:
        """Other guesses at where the rows are: square masks may have none, and lengths may come first."""
        seen = [self.axes]
        for (first_axis, choice), skips_squares in product(_OTHER_GUESSES, (False, True)):
            other = _with_axes(self, _guessed_axes(self.tensors, self.given_axes, first_axis, choice, skips_squares))
            if other.axes not in seen and other.rows > 1:
                seen.append(other.axes)
                yield other

    def disagreement(self, insist: bool = False) -> ValueError | None:
        """An error about a tensor that seems to have other rows than the rest.

        Only one that looks like tokens counts, unless the caller has a reason to `insist`.
        """
        axes = self.axes or {name: 0 for name, tensor in self.tensors.items() if tensor.shape[:1] == (1,)}
        if not axes:
            return None
        rows_first = [self.tensors[name] for name, axis in axes.items() if axis == 0]
        for name, tensor in self.tensors.items():
            if name in axes or name in self.given_axes or not tensor.ndim or len(tensor) == self.rows:
                continue
            if insist or _looks_like_tokens(tensor, rows_first):
                return ValueError(
                    f"the inputs disagree in their rows: {next(iter(axes))!r} has {self.rows} and {name!r} has "
                    f"{len(tensor)}. If {name!r} is not meant to have the batch's rows, compile with "
                    f"batch_axes={{{name!r}: None}}."
                )
        return None


def _looks_like_tokens(tensor: Tensor, rows_first: Sequence[Tensor]) -> bool:
    """Whether it holds integers, is shaped like another such input but for its first axis, and is not square."""
    if tensor.is_floating_point() or tensor.ndim < 2 or len(tensor) in (1, tensor.shape[1]):
        return False
    return any(other.shape[1:] == tensor.shape[1:] and not other.is_floating_point() for other in rows_first)


def read_batch(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    target: Any = NO_TARGET,
    batch_axes: Axes | None = None,
) -> Batch:
    """Take a call's arguments apart.

    Unless `batch_axes` says otherwise, the rows are the first axis of the first tensor, and of every other that has as
    many.
    """
    names = _leaf_names(model, args, kwargs, target)
    try:
        structure, leaves = take_apart((args, dict(kwargs), target), _without_encodings)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"the batch holds an object that cannot be copied ({error}); leave it out") from error

    tensors: dict[str, Tensor] = {}
    for index, leaf in enumerate(leaves):
        name = names.get(id(leaf), f"input_{index}")
        _check_input(name, leaf)
        tensors[f"{name}_{index}" if name in tensors else name] = leaf
    if not tensors:
        raise ValueError("the batch holds no tensor; pass the arguments that you would pass to the model")

    given = _given_axes(tensors, batch_axes or {})
    batch = _with_axes(Batch(structure, tensors, {}, {}, target is not NO_TARGET, given), _guessed_axes(tensors, given))
    if batch.rows == 0:
        raise ValueError("the batch is empty; pass at least one row")
    return batch


def _without_encodings(item: Any) -> Any:
    """Pickle a tokenizer's result without the text that it remembers, which would give every batch another key."""
    if type(item).__name__ == "BatchEncoding" and isinstance(item, Mapping):
        return type(item), (dict(item),)
    return NotImplemented


def _given_axes(tensors: Mapping[str, Tensor], batch_axes: Axes) -> dict[str, int | None]:
    """`batch_axes` for each tensor. A container's name stands for all that it holds, and other names are ignored."""
    given: dict[str, int | None] = {}
    for name, tensor in tensors.items():
        if keys := [key for key in batch_axes if name == key or name.startswith(f"{key}.")]:
            axis = batch_axes[max(keys, key=len)]
            if axis is not None and not -tensor.ndim <= axis < tensor.ndim:
                raise ValueError(f"batch_axes gives {name!r} axis {axis}, but it has {tensor.ndim} axes")
            given[name] = None if axis is None else axis % tensor.ndim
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
        long_enough = [name for name, tensor in free.items() if tensor.ndim > first_axis]
        axes = dict.fromkeys(long_enough[:1], first_axis)
    rows = next((tensors[name].shape[axis] for name, axis in axes.items()), None)
    guessed: dict[str, int | None] = {}
    for name, tensor in free.items():
        is_square_mask = tensor.shape == (rows, rows) and not _is_labels(tensor)
        if not (skips_squares and is_square_mask):
            guessed[name] = next((axis for axis in choice if axis < tensor.ndim and tensor.shape[axis] == rows), None)
    return guessed | axes


def _is_labels(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)


def _with_axes(batch: Batch, axes: Axes) -> Batch:
    """Give a batch symbolic shapes: `b` on these axes, and a symbol for each length.

    Sizes of 0 and 1 stay numbers, since they broadcast; so do an image's, which make slow expressions.
    """
    shapes: dict[str, list[Axis]] = {name: list(tensor.shape) for name, tensor in batch.tensors.items()}
    rows = 1
    lengths: dict[int, sympy.Symbol] = {}
    for name, tensor in batch.tensors.items():
        if (axis := axes.get(name)) is None:
            continue
        rows = tensor.shape[axis]
        shapes[name][axis] = ROWS if rows > 1 else rows
        along = _length_axis(tensor, axis)
        if tensor.ndim in (2, 3) and tensor.shape[along] > 1:
            shapes[name][along] = lengths.setdefault(tensor.shape[along], length_symbol(len(lengths)))
    for name, shape in shapes.items():  # masks and tables follow the lengths too
        if axes.get(name) is None or _looks_like_attention_mask(batch.tensors[name]):
            shape[:] = [lengths.get(size, size) if isinstance(size, int) else size for size in shape]
    sizes = {ROWS: rows} | {symbol: length for length, symbol in lengths.items()}
    return replace(batch, shapes={name: tuple(shape) for name, shape in shapes.items()}, sizes=_with_batch(sizes))


def _length_axis(tensor: Tensor, row_axis: int) -> int:
    """The axis most likely to count tokens: as in [b, s], [s, b, features], and [3, b, s] for integers."""
    if row_axis == 0:
        return 1
    if _is_labels(tensor) and row_axis < tensor.ndim - 1:
        return row_axis + 1
    return 0


def _looks_like_attention_mask(tensor: Tensor) -> bool:
    is_square = tensor.ndim > 2 and tensor.shape[-1] == tensor.shape[-2]
    return is_square and (tensor.ndim == 4 or not tensor.is_floating_point())


def _with_batch(sizes: Sizes) -> Sizes:
    """With the symbol for the whole batch's rows."""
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
