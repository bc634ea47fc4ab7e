"""Where a tensor of the padded batch has its positions and its rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import sympy
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.compat.dispatcher import schema
from pipecompile.ir.graph import TensorType, ValueType, result_types
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import BATCH, ROWS
from pipecompile.ir.tokens import LENGTH, PADDED_ROWS
from pipecompile.passes.analysis.batch_axis import SHAPE_ARGUMENTS
from pipecompile.passes.analysis.placements import Shape


class Extent(NamedTuple):
    """[b, s - 1, 8] is Extent(dim=1, row_dim=0, missing=1), and [b*s, 8] is Extent(dim=0, row_dim=0, missing=0)."""

    dim: int
    row_dim: int | None
    missing: int
    """How many of a row's `s` positions it lacks, as after a shift."""

    @property
    def length(self) -> sympy.Expr:
        return LENGTH - self.missing


def extent_of(node: Node) -> Extent | None:
    """That of its first result. None unless one dimension is a multiple of the positions."""
    results = result_types(node)
    return _extent(results[0].shape) if results else None


@lru_cache(maxsize=4096)
def _extent(shape: Shape) -> Extent | None:
    dims, row_dims = ([dim for dim, size in enumerate(shape) if size.has(symbol)] for symbol in (LENGTH, ROWS))
    if len(dims) != 1 or len(row_dims) > 1:
        return None
    size = sympy.expand(shape[dims[0]].xreplace({ROWS: sympy.S.One}))
    factor, rest = size.coeff(LENGTH, 1), size.coeff(LENGTH, 0)
    if not (factor.is_Integer and factor > 0 and rest.is_Integer and size == factor * LENGTH + rest):
        return None
    if rest > 0 or rest % factor:
        return None
    return Extent(dims[0], row_dims[0] if row_dims else None, int(-rest // factor))


def has_size(node: Node, *symbols: sympy.Symbol) -> bool:
    return any(not size.free_symbols.isdisjoint(symbols) for result in result_types(node) for size in result.shape)


def width_of(node: Node) -> sympy.Expr:
    """The elements for each token."""
    extent = extent_of(node)
    assert extent is not None
    return on_tokens(result_types(node)[0].numel, extent.missing, sympy.S.One)


def on_tokens(size: Any, missing: int, tokens: sympy.Expr) -> Any:
    """A size, if there is one row, and that has so many tokens."""
    return (
        _substituted(size, ((ROWS, sympy.S.One), (BATCH, PADDED_ROWS), (LENGTH, tokens + missing)))
        if _is_size(size)
        else size
    )


def on_padded(size: Any) -> Any:
    """A size of the padded batch, now that `b` and `batch` no longer count its rows."""
    return _substituted(size, ((ROWS, PADDED_ROWS), (BATCH, PADDED_ROWS))) if _is_size(size) else size


def _is_size(value: Any) -> bool:
    return isinstance(value, sympy.Basic) and bool(value.free_symbols)


@lru_cache(maxsize=8192)
def _substituted(size: sympy.Basic, values: tuple[tuple[sympy.Symbol, sympy.Expr], ...]) -> sympy.Basic:
    result = size.xreplace(dict(values))
    return sympy.expand(result) if result.has(sympy.Add) and result.is_polynomial() else result


@lru_cache(maxsize=4096)
def type_on_tokens(value: ValueType, missing: int, tokens: sympy.Expr) -> Any:
    return _with_sizes(value, partial(on_tokens, missing=missing, tokens=tokens))


@lru_cache(maxsize=4096)
def type_on_padded(value: ValueType) -> Any:
    return _with_sizes(value, on_padded)


def _with_sizes(value: ValueType, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_with_sizes(item, change) for item in value)
    if value is None:
        return None
    return TensorType(tuple(map(change, value.shape)), tuple(map(change, value.strides)), value.dtype, value.device)


def arguments_on_tokens(node: Node, missing: int, tokens: sympy.Expr) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Shapes follow the tokens. A size that is used as a number, as in `total / (b*s)`, stays the padded batch's."""
    signature = schema(node.target)
    names = [argument.name for argument in signature.arguments] if signature else [""] * len(node.args)

    def converted(name: str, value: Any) -> Any:
        if name in SHAPE_ARGUMENTS or op_name(node) == "arange":
            return map_aggregate(value, lambda size: _plain(on_tokens(size, missing, tokens)))
        return map_aggregate(value, on_padded)

    args = tuple(converted(name, value) for name, value in zip(names, node.args, strict=False))
    return args, {name: converted(name, value) for name, value in node.kwargs.items()}


def _plain(size: Any) -> Any:
    return int(size) if isinstance(size, sympy.Integer) else size
