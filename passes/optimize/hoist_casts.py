"""Cast each weight once per update, where autocast would do so for every micro-batch."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Info, Joint, ValueType, body, ctx_key, ctx_op, info, insert, operands, tensor_type
from pipecompile.ir.operators import cast_source, is_view, op_name, remove_dead_nodes

_TAKE_ANY_STRIDES = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")


def hoist_casts(joint: Joint) -> Joint:
    """Read a weight in the dtype in which it is used. The rank keeps that copy until the weight changes.

    y = mm(x, _to_copy(t(weight("w")), dtype=bf16))   becomes   y = mm(x, t(weight("w", dtype=bf16)))

    The copy is then a source like any weight: no micro-batch makes it, saves it or offloads it.
    """
    copies: dict[tuple[Node, torch.dtype], Node] = {}
    for cast in body(joint.graph):
        path = _path_from_weight(cast)
        if not path or not _is_worth_keeping(cast) or not _has_usable_strides(cast):
            continue
        weight, *views = path
        dtype = tensor_type(cast).dtype
        if (weight, dtype) not in copies:
            copies[weight, dtype] = insert(weight.next, Op.WEIGHT, (ctx_key(weight),), None, dtype=dtype)
            copies[weight, dtype].meta["info"] = _with_dtype(info(weight), dtype)
        value = copies[weight, dtype]
        for view in views:
            assert callable(view.target)
            args = (value, *view.args[1:])
            value = insert(cast, view.target, args, _with_dtype(info(view), dtype).type, **view.kwargs)
        cast.replace_all_uses_with(value)
    remove_dead_nodes(joint.graph)
    return joint


def _path_from_weight(cast: Node) -> list[Node]:
    """The weight that a node casts, and then the views that lie in between. Empty for any other node."""
    if (source := cast_source(cast)) is None:
        return []
    path = [source]
    while is_view(path[0]) and len(operands(path[0])) == 1 and not op_name(path[0]).startswith("view"):
        path.insert(0, operands(path[0])[0])
    is_weight = ctx_op(path[0]) is Op.WEIGHT and not path[0].kwargs  # a second cast would skip the first one's rounding
    return path if is_weight else []


def _is_worth_keeping(cast: Node) -> bool:
    """A wider copy costs more memory than the weight, so it is kept only if each micro-batch would save one."""
    is_narrower = tensor_type(cast).dtype.itemsize < tensor_type(operands(cast)[0]).dtype.itemsize
    return is_narrower or any(info(reader).phase is not info(cast).phase for reader in _readers(cast))


def _has_usable_strides(cast: Node) -> bool:
    """A cast closes the gaps in a slice, and some kernels rely on that."""
    result, source = tensor_type(cast), tensor_type(operands(cast)[0])
    axes = zip(result.shape, result.strides, source.strides, strict=True)
    is_alike = all(size == 1 or new == old for size, new, old in axes)
    return is_alike or all(op_name(reader) in _TAKE_ANY_STRIDES for reader in _readers(cast))


def _readers(value: Node) -> list[Node]:
    """The nodes that read a value, directly or through views."""
    return [reader for user in value.users for reader in (_readers(user) if is_view(user) else [user])]


def _with_dtype(described: Info, dtype: torch.dtype) -> Info:
    old = described.type
    new: ValueType
    if isinstance(old, tuple):
        new = tuple(part and replace(part, dtype=dtype) for part in old)
    else:
        new = old and replace(old, dtype=dtype)
    return replace(described, type=new)
