"""Run an operator inside a compiled block as the eager backend does.

Inductor would generate code for almost any operator, and that code may round differently, or abort the process at a
bad index. So while a block is traced, each operator that must not be fused is hidden inside one of ours:

    y = aten.embedding(w, ids)    becomes   [y] = pipecompile.fallback("0: aten.embedding(...)", [w, ids], sizes)
    aten.addmm_(g, dy, x)         becomes   pipecompile.fallback_("1: aten.addmm_(...)", g, [dy, x], sizes)

Inductor knows of these only which tensors they read and write, and the layouts of their results.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipecompile.compat.inductor import Size
from pipecompile.runtime.layouts import SizedLayout


class FallbackError(Exception):
    """The block's operator at `position` raised this error's `__cause__`."""

    def __init__(self, position: int) -> None:
        super().__init__(position)
        self.position = position


class _Hole(enum.Enum):
    """Stands in a call's arguments for the next of the tensors, or of the sizes."""

    TENSOR = "tensor"
    SIZE = "size"

    def __repr__(self) -> str:
        return self.value


class _Call(NamedTuple):
    position: int
    operator: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[tuple[int, torch.dtype, int, torch.device]]
    """For each that is read: its index, dtype, number of axes and device."""

    def run(self, tensors: Iterator[Tensor], sizes: Iterator[int]) -> Any:
        args = _filled(self.args, tensors, sizes)
        kwargs = {name: _filled(value, tensors, sizes) for name, value in self.kwargs.items()}
        try:
            return self.operator(*args, **kwargs)
        except Exception as error:
            raise FallbackError(self.position) from error

    def layouts(self, sizes: Sequence[Size]) -> Iterator[SizedLayout]:
        """The results' shapes and strides are the first of a call's sizes."""
        start = 0
        for _, dtype, axes, device in self.results:
            middle, end = start + axes, start + 2 * axes
            yield SizedLayout(dtype, tuple(sizes[start:middle]), tuple(sizes[middle:end]), device)
            start = end


_CALLS: dict[str, _Call] = {}
"""By their text, which tells all about them, so that Inductor's cache on disk may use it as a key."""


def call_hidden(
    position: int,
    operator: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    results: Sequence[SizedLayout | None],
    writes: bool,
    after: Sequence[Tensor],
) -> list[Tensor | None]:
    """Trace a call as a fallback, which runs only once the tensors in `after` exist. Returns the results asked for."""
    tensors: list[Tensor] = []
    read = {index: result for index, result in enumerate(results) if result is not None}
    sizes = [size for result in read.values() for size in (*result.shape, *result.strides)]
    call = _Call(
        position,
        operator,
        _with_holes(args, tensors, sizes),
        {name: _with_holes(value, tensors, sizes) for name, value in kwargs.items()},
        [(index, result.dtype, len(result.shape), result.device) for index, result in read.items()],
    )
    key = f"{position}: {operator}{(*call.args, call.kwargs)} -> {call.results}"
    _CALLS[key] = call
    if writes:
        torch.ops.pipecompile.fallback_(key, tensors[0], [*tensors[1:], *after], sizes)
        return []
    values = dict(zip(read, torch.ops.pipecompile.fallback(key, [*tensors, *after], sizes), strict=True))
    return [values.get(index) for index in range(len(results))]


def _with_holes(value: Any, tensors: list[Tensor], sizes: list[Size]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_with_holes(item, tensors, sizes) for item in value]
    if isinstance(value, Tensor):
        tensors.append(value)
        return _Hole.TENSOR
    if isinstance(value, torch.SymInt):
        sizes.append(value)
        return _Hole.SIZE
    if isinstance(value, torch.SymFloat):  # the kernel then serves only the sizes that give this value
        return float(value)
    return bool(value) if isinstance(value, torch.SymBool) else value


def _filled(value: Any, tensors: Iterator[Tensor], sizes: Iterator[int]) -> Any:
    if type(value) is _Hole:
        return next(tensors) if value is _Hole.TENSOR else next(sizes)
    if type(value) is list:
        return [_filled(item, tensors, sizes) for item in value]
    return value


def _fallback(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    call = _CALLS[key]
    layouts = list(call.layouts(sizes))
    start = sum(2 * len(layout.shape) for layout in layouts)
    returned = call.run(iter(tensors), iter(sizes[start:]))
    values = returned if isinstance(returned, (tuple, list)) else [returned]
    taken = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    results = []
    for (index, *_), layout in zip(call.results, layouts, strict=True):
        results.append(_as_promised(values[index], layout, taken, call))
        taken.add(results[-1].untyped_storage().data_ptr())
    return results


def _as_promised(result: Tensor | None, layout: SizedLayout, taken: set[int], call: _Call) -> Tensor:
    """Generated code reads a result with the traced strides, and may overwrite it, so it must share no memory."""
    if result is None:  # an assertion's, or one that a kernel leaves undefined
        return layout.empty().zero_()
    if not layout.has_type_of(result):
        given, traced = f"{result.dtype}{list(result.shape)}", f"{layout.dtype}{list(layout.shape)}"
        raise FallbackError(call.position) from RuntimeError(f"{call.operator} gave {given}, but {traced} when traced")
    is_own = result.storage_offset() == 0 and result.untyped_storage().data_ptr() not in taken
    return result if is_own and layout.has_strides_of(result) else layout.copy_of(result)


def _fallback_in_place(key: str, target: Tensor, tensors: list[Tensor], sizes: list[int]) -> None:
    _CALLS[key].run(iter([target, *tensors]), iter(sizes))


def _fake_fallback(key: str, tensors: list[Tensor], sizes: list[Size]) -> list[Tensor]:
    return [layout.empty() for layout in _CALLS[key].layouts(sizes)]


# `custom_op` would add more to each call than a small operator takes.
_library = torch.library.Library("pipecompile", "FRAGMENT")
_library.define("fallback(str key, Tensor[] tensors, SymInt[] sizes) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
_library.impl("fallback", _fallback, "CompositeExplicitAutograd")
torch.library.register_fake("pipecompile::fallback", _fake_fallback, lib=_library)
_library.define(
    "fallback_(str key, Tensor(a!) target, Tensor[] tensors, SymInt[] sizes) -> ()", tags=[torch.Tag.flexible_layout]
)
_library.impl("fallback_", _fallback_in_place, "CompositeExplicitAutograd")
torch.library.register_fake("pipecompile::fallback_", lambda *arguments: None, lib=_library)
