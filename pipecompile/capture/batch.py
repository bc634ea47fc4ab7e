"""One call's arguments: the tensors by name, and which of their axes may vary."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, TypeAlias, TypeVar

import sympy
import torch
from torch import Tensor, nn

from pipecompile.capture.request import Request
from pipecompile.compat.hugging_face import document_bounds, without_flash_hints
from pipecompile.errors import CaptureError
from pipecompile.ir.closures import tensors_within
from pipecompile.ir.replicas import entries_of
from pipecompile.ir.sizes import (
    BATCH,
    ROWS,
    Sizes,
    concrete,
    for_whole_batch,
    has_rows,
    length_symbol,
    row_symbols,
    selection_symbols,
)
from pipecompile.ir.structure import Structure, take_apart

T = TypeVar("T")
NO_TARGET = Ellipsis
Axis: TypeAlias = int | sympy.Expr
"""A number, a symbol, or a multiple of a symbol."""
Shapes = Mapping[str, tuple[Axis, ...]]
Axes = Mapping[str, int | None]
"""By an input's name, the axis that holds its rows; or None if it has none."""

_OTHER_GUESSES = ((0, (0,)), (0, (0, 1, 2)), (0, (1, 0, 2)), (1, (1, 0, 2)), (1, (0, 1, 2)))
"""The first tensor's axis of rows, and the axes of the other tensors in which to look for as many, in order."""


class KnownInput(NamedTuple):
    """An input of which nothing has to be guessed, such as a tensor in a cache."""

    name: str
    row_axis: int | None
    length_axes: tuple[int, ...]


@dataclass(frozen=True)
class RaggedReading:
    """What earlier traces of a call have found out about its ragged inputs. See `placeholders.py`."""

    lengths: Mapping[str, Axis] = field(default_factory=dict)
    """By an input's name, the size of its first axis, which holds no rows. A number leaves the input whole."""
    settled: frozenset[str] = frozenset()
    """The inputs that have been seen to fill placeholders, however they are now read."""
    declined: frozenset[str] = frozenset()
    """The conventions of `vision_towers.py` that the model has turned out not to follow."""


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
    ragged: RaggedReading | None = None
    """None if the trace is not to follow placeholders, as one for an export is not."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The caller's own objects, by name."""
    module: str = ""
    """The submodule that is called, if it is not the model itself."""
    request: Request | None = None
    """For a call of a model in place, or of one that generates."""
    length_axes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Those of the known inputs."""
    most_microbatches: int | None = None
    """In each replica, if more would only be slower."""
    keeps_rows: bool = False
    """Whether it has to run as whole rows, with their padding."""
    parts: Sequence[range] | None = None
    """The rows of each micro-batch in all replicas, if they are not shared out evenly."""

    @property
    def rows(self) -> int:
        return self.sizes[BATCH]

    @property
    def axes(self) -> dict[str, int]:
        return {name: shape.index(ROWS) for name, shape in self.shapes.items() if ROWS in shape}

    @property
    def split_axes(self) -> dict[str, int]:
        """For each tensor of which a micro-batch gets a part, the axis: that of its rows, or a ragged first one."""
        return self.axes | dict.fromkeys(self.ragged_counts, 0)

    @property
    def ragged_counts(self) -> dict[str, list[int]]:
        """For each ragged tensor, how many entries of its first axis belong to each row."""
        lengths = {name: shape[0] for name, shape in self.shapes.items() if shape and selection_symbols(shape[0])}
        return {name: counts for name, length in lengths.items() if (counts := self.by_row(length)) is not None}

    @property
    def symbols(self) -> frozenset[sympy.Symbol]:
        """Those in its shapes."""
        axes = [axis for shape in self.shapes.values() for axis in shape if not isinstance(axis, int)]
        return frozenset(symbol for axis in axes for symbol in axis.free_symbols)

    def remembered(self, asker: object, find: Callable[[], T]) -> T:
        """What a trace, say, makes of this batch. A step asks several times, and the answer may run Python loops."""
        for earlier, answer in self._answers:
            if earlier is asker:
                return answer
        self._answers.append((asker, answer := find()))
        return answer

    @cached_property
    def _answers(self) -> list[tuple[object, Any]]:
        return []

    def by_row(self, size: Any) -> list[int] | None:
        """What each row adds to a size. None unless that is a multiple of the rows, or of something counted by row."""
        if len(row_symbols(size)) != 1:
            return None
        (symbol,) = row_symbols(size)
        counts, factor = [1] * self.rows if symbol == ROWS else self.counts.get(symbol), size / symbol
        if counts is None or has_rows(factor) or not factor.is_integer:
            return None
        return [concrete(factor, self.sizes) * count for count in counts]

    def shape_of(self, name: str, sizes: Mapping[sympy.Symbol, Any]) -> list[Any]:
        """A tensor's shape, with these values for its symbols."""
        shape = []
        for axis in self.shapes[name]:
            factor, symbol = _as_multiple(axis)
            shape.append(factor if symbol is None else factor * sizes[symbol])
        return shape

    @property
    def key(self) -> Hashable:
        """Batches with equal keys differ only in their tensors' values and sizes."""
        kinds = tuple((name, tensor.ndim, tensor.dtype) for name, tensor in self.tensors.items())
        return self.structure, self.outputs, kinds, self.module, self.request, self.differentiable

    @property
    def differentiable(self) -> tuple[str, ...]:
        """The inputs that are to get a gradient."""
        if self.request is None or not self.request.with_grad:
            return ()
        return tuple(name for name, tensor in self.tensors.items() if tensor.requires_grad)

    def read_as(self, shapes: Shapes) -> Batch | None:
        """This batch with another's symbolic shapes. None if its tensors do not fit those."""
        sizes: dict[sympy.Symbol, int] = {}
        for name, shape in shapes.items():
            for axis, size in zip(shape, self.tensors[name].shape, strict=True):
                factor, symbol = _as_multiple(axis)
                if size != (factor if symbol is None else factor * sizes.setdefault(symbol, size // factor)):
                    return None
        return replace(self, shapes=shapes, sizes=_with_totals({ROWS: 1} | sizes))

    def with_tensors(self, tensors: Mapping[str, Tensor], shapes: Shapes) -> Batch:
        """With further inputs, which are computed from the others and have no place in the structure."""
        sizes = dict(self.sizes)
        for name, shape in shapes.items():
            for axis, size in zip(shape, tensors[name].shape, strict=False):
                if isinstance(axis, sympy.Symbol):
                    sizes.setdefault(axis, size)
        return replace(self, tensors={**self.tensors, **tensors}, shapes={**self.shapes, **shapes}, sizes=sizes)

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

    def with_rows_of(self, name: str) -> Batch:
        """Guess the axes anew, now that this tensor's first axis is known to hold the rows."""
        given = {**self.given_axes, name: 0}
        return _with_axes(replace(self, given_axes=given), _guessed_axes(self.tensors, given))

    def part(self, rows: range) -> Batch:
        """Some of its rows, as a batch of their own."""
        tensors, sizes = dict(self.tensors), _with_totals({**self.sizes, ROWS: len(rows)})
        for name, axis in self.axes.items():
            tensors[name] = tensors[name].narrow(axis, rows.start, len(rows))
        for name, by_row in self.ragged_counts.items():
            tensors[name] = tensors[name].narrow(0, *entries_of(rows, by_row))
        counts = {symbol: by_row[rows.start : rows.stop] for symbol, by_row in self.counts.items()}
        return replace(self, tensors=tensors, sizes=sizes).with_counts(counts)

    @property
    def has_ambiguous_rows(self) -> bool:
        """Whether an axis was guessed of an input that has two with as many entries as there are rows."""
        return any(self.tensors[name].shape.count(self.rows) > 1 for name in self.axes.keys() - self.given_axes.keys())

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
            if self.ragged is not None and name in self.ragged.lengths:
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
    module: str = "",
    known: Mapping[int, KnownInput] | None = None,
) -> Batch:
    """Take a call's arguments apart.

    Unless `batch_axes` says otherwise, the rows are the first axis of the first tensor, and of every other that has as
    many. `known` goes by the tensors' ids.
    """
    kwargs = without_flash_hints(model, kwargs)
    bounds = {id(tensor): KnownInput(name, None, (0,)) for name, tensor in document_bounds(kwargs).items()}
    known = {**bounds, **(known or {})}
    arguments = named_arguments(model.get_submodule(module), args, kwargs, target)
    names = _leaf_names(arguments) | {key: each.name for key, each in known.items()}
    try:
        structure, leaves = take_apart((args, dict(kwargs), target), _without_encodings, model=model)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"the batch holds an object that cannot be copied ({error}); leave it out") from error

    tensors: dict[str, Tensor] = {}
    for index, leaf in enumerate(leaves):
        name = names.get(id(leaf), f"input_{index}")
        _check_input(name, leaf)
        tensors[f"{name}_{index}" if name in tensors else name] = leaf
    if not tensors:
        raise ValueError("the batch holds no tensor; pass the arguments that you would pass to the model")

    described = {name: known[id(tensor)] for name, tensor in tensors.items() if id(tensor) in known}
    given = _given_axes(tensors, batch_axes or {}) | {name: each.row_axis for name, each in described.items()}
    batch = Batch(structure, tensors, {}, {}, target is not NO_TARGET, given, arguments=arguments, module=module)
    batch = replace(batch, length_axes={name: each.length_axes for name, each in described.items()})
    batch = _with_axes(batch, _guessed_axes(tensors, given))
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
    ragged = {} if batch.ragged is None else batch.ragged.lengths
    rows = 1
    lengths: dict[int, sympy.Symbol] = {}

    def length_of(size: int) -> Axis:
        if size > 1 and size not in lengths:
            lengths[size] = length_symbol(len(lengths))
        return lengths.get(size, size)

    for name, tensor in batch.tensors.items():
        if (axis := axes.get(name)) is None or name in ragged:
            continue
        rows = tensor.shape[axis]
        shapes[name][axis] = ROWS if rows > 1 else rows
        along = _length_axis(tensor, axis)
        if tensor.ndim in (2, 3) and name not in batch.length_axes:
            shapes[name][along] = length_of(tensor.shape[along])
    for name, known in batch.length_axes.items():
        for axis in known:
            shapes[name][axis] = length_of(batch.tensors[name].shape[axis])
    for name, shape in shapes.items():  # masks and tables follow the lengths too
        is_guessed = name not in ragged and name not in batch.length_axes
        if is_guessed and (axes.get(name) is None or _looks_like_attention_mask(batch.tensors[name])):
            shape[:] = [lengths.get(size, size) if isinstance(size, int) else size for size in shape]
    sizes = {ROWS: rows} | {symbol: length for length, symbol in lengths.items()}
    for name, length in ragged.items():
        shapes[name][0] = length
        factor, symbol = _as_multiple(length)
        if symbol is not None:
            sizes[symbol] = len(batch.tensors[name]) // factor
    return replace(batch, shapes={name: tuple(shape) for name, shape in shapes.items()}, sizes=_with_totals(sizes))


def _as_multiple(axis: Axis) -> tuple[int, sympy.Symbol | None]:
    """4*n is (4, n), and 4 is (4, None)."""
    if isinstance(axis, int):
        return axis, None
    factor, symbol = axis.as_coeff_Mul()
    return int(factor), symbol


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


def _with_totals(sizes: Sizes) -> Sizes:
    """With the symbols for the whole batch's rows and ragged entries."""
    totals = {for_whole_batch(symbol): size for symbol, size in sizes.items() if selection_symbols(symbol)}
    return {ROWS: sizes[ROWS], **sizes, BATCH: sizes[ROWS], **totals}


def _check_input(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise CaptureError(f"input {name!r} is sparse, nested or quantized; pass it as a dense tensor")


def named_arguments(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], target: Any) -> dict[str, Any]:
    """By the names that `forward` gives them."""
    signature = inspect.signature(model.forward)
    try:
        bound = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(
            f"the batch does not fit {type(model).__name__}.forward({', '.join(signature.parameters)}): {error}"
        ) from None
    named: dict[str, Any] = {}
    for name, value in bound.items():
        is_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        named |= value if is_keywords else {name: value}
    return named | {"loss_fn.target" if "target" in named else "target": target}


def _leaf_names(arguments: Mapping[str, Any]) -> dict[int, str]:
    """Name tensors, by id, after the arguments and the keys that lead to them."""
    pending = [(name.removeprefix("loss_fn."), value) for name, value in arguments.items()]
    names: dict[int, str] = {}
    seen: set[int] = set()  # a batch may refer to itself; `pending` keeps the objects, and so their ids
    for prefix, value in pending:  # grows as containers are opened
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            names[id(value)] = prefix
        elif isinstance(value, Mapping) or (is_dataclass(value) and hasattr(value, "__dict__")):
            items = value.items() if isinstance(value, Mapping) else vars(value).items()
            pending.extend((f"{prefix}.{key}", item) for key, item in items)
        elif isinstance(value, (list, tuple)):
            pending.extend((f"{prefix}.{index}", item) for index, item in enumerate(value))
        else:
            pending.extend((f"{prefix}.{key}", item) for key, item in tensors_within(value))
    return names
