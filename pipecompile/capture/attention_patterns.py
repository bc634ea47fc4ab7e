"""Recognize in the graph attention that is spelled out, and keys and values that are repeated for grouped heads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from pipecompile.capture.masks import Mask, hiding_limit
from pipecompile.ir.graph import TensorType, info, operands, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, op_name

HEADS = 1
"""The axis of the heads in [rows, heads, tokens, features]."""
_RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze")
_COPIES = ("clone", "alias", "expand", "slice", "_to_copy")

Number = Callable[[Any], float | None]
"""The value of an argument, if it is one number that is the same for every batch."""


@dataclass(frozen=True)
class Softmax:
    """dropout(softmax(masked(query @ key * scale)))"""

    product: Node
    scale: float = 1.0
    masks: tuple[Mask, ...] = ()
    dropout: float = 0.0
    scalings: tuple[Node, ...] = ()
    """The operators after the product that multiply, divide or drop out."""

    @property
    def factors(self) -> list[Node]:
        """The queries, and the transposed keys."""
        return [factor for factor in self.product.args[-2:] if isinstance(factor, Node)]


@dataclass(frozen=True)
class Repetition:
    """`source.reshape(shape).permute(axes)`, cast to each of `dtypes` in turn, has each head once."""

    source: Node
    shape: tuple[sympy.Expr, ...]
    axes: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]


def attention_softmax(probabilities: Node, number: Number) -> Softmax | None:
    """How attention's probabilities are made, if a fused kernel could make them.

    p = softmax(masked_fill(bmm(q, kT) * 0.125, future, -inf))
    is   Softmax(product=bmm(q, kT), scale=0.125, masks=[future, which hides])

    Anything else on the way, such as a cap on the scores or a cast that loses precision, gives None.
    """
    dtypes: set[torch.dtype] = set()
    node = _before_copies(probabilities, dtypes)
    after = Softmax(node)
    if is_getitem(node) and node.args[1] == 0 and op_name(operands(node)[0]) == "native_dropout":
        given = arguments(operands(node)[0])
        if given["train"] is False or not isinstance(given["p"], float) or given["p"] >= 1:
            return None
        node, after = _before_copies(given["input"], dtypes), replace(after, dropout=given["p"], scalings=(node,))
    if op_name(node) != "_softmax" or arguments(node)["dim"] not in (-1, len(tensor_type(node).shape) - 1):
        return None
    found = _scores(operands(node)[0], after, number, dtypes)
    if found is None:
        return None
    narrowest = tensor_type(found.product).dtype
    return found if all(torch.promote_types(dtype, narrowest) == dtype for dtype in dtypes) else None


def _scores(node: Node, after: Softmax, number: Number, dtypes: set[torch.dtype]) -> Softmax | None:
    """Walk back to the product. `after` has the scale and the masks that follow this node."""
    node = _before_copies(node, dtypes)
    name, given = op_name(node), arguments(node)
    if name == "bmm":
        return replace(after, product=node)
    if name == "baddbmm" and given["beta"] in (0, 1):
        if given["beta"] == 1:
            after = _with_added(after, given["self"])
        alpha = number(given["alpha"])
        return replace(after, product=node, scale=after.scale * alpha) if alpha and alpha > 0 else None
    for scores, with_node in _readings(node, after, number):
        is_whole = isinstance(scores, Node) and tensor_type(scores).shape == tensor_type(node).shape
        if is_whole and (found := _scores(scores, with_node, number, dtypes)):
            return found
    return None


def _readings(node: Node, after: Softmax, number: Number) -> Iterator[tuple[Any, Softmax]]:
    """Each operand that could hold the scores, with what the node then does to them."""
    name, given = op_name(node), arguments(node)

    def scaled(scale: float) -> Softmax:
        return replace(after, scale=scale, scalings=(*after.scalings, node))

    def hides(value: Any) -> bool:
        score = number(value)
        return score is not None and score * after.scale <= hiding_limit(tensor_type(node).dtype)

    if name in ("mul", "add") and given.get("alpha", 1) == 1:
        for scores, other in ((given["self"], given["other"]), (given["other"], given["self"])):
            if name == "mul" and (factor := number(other)) and factor > 0:
                yield scores, scaled(after.scale * factor)
            elif name == "add" and isinstance(other, Node) and tensor_type(other).dtype.is_floating_point:
                yield scores, _with_added(after, other)
    elif name == "div" and not given.get("rounding_mode") and (divisor := number(given["other"])) and divisor > 0:
        yield given["self"], scaled(after.scale / divisor)
    elif name == "masked_fill" and hides(given["value"]):
        yield given["self"], replace(after, masks=(*after.masks, Mask(given["mask"], "hides")))
    elif name == "where" and hides(given["other"]):
        yield given["self"], replace(after, masks=(*after.masks, Mask(given["condition"], "shows")))
    elif name == "where" and hides(given["self"]):
        yield given["other"], replace(after, masks=(*after.masks, Mask(given["condition"], "hides")))


def _with_added(after: Softmax, mask: Node) -> Softmax:
    limit = hiding_limit(tensor_type(mask).dtype) / after.scale
    return replace(after, masks=(*after.masks, Mask(mask, "adds", limit)))


def _before_copies(node: Node, dtypes: set[torch.dtype]) -> Node:
    """Skip what keeps each score with its query and its key, and add the dtypes on the way to `dtypes`."""
    shape = tensor_type(node).shape[-2:]
    for copy in same_elements(node):
        if tensor_type(copy).shape[-2:] != shape:
            break
        node = copy
        dtypes.add(tensor_type(node).dtype)
    return node


def same_elements(node: Node) -> Iterator[Node]:
    """A node, and the earlier ones that have its elements in the same order, though maybe in another shape or dtype."""
    yield node
    while op_name(node) in _RESHAPES or _is_copy(node):
        operand = operands(node)[0]
        if op_name(node) in _RESHAPES and tensor_type(operand).dtype != tensor_type(node).dtype:
            return
        node = operand
        yield node


def _is_copy(node: Node) -> bool:
    if op_name(node) not in _COPIES:
        return False
    result, operand = tensor_type(node), tensor_type(operands(node)[0])
    return (result.shape, result.device) == (operand.shape, operand.device)


def repeated_heads(node: Node) -> Repetition | None:
    """Where keys or values of shape [rows, heads, tokens, features] come from, if each head is a copy of its neighbor.

    reshape(clone(expand(k, [b, 2, 4, s, 64])), [b, 8, s, 64]), where k is [b, 2, 1, s, 64]
    is   Repetition(source=k, shape=[b, 2, s, 64])

    `repeat_interleave` is recorded like that too. Transposes and casts may follow.
    """
    axes, dtypes = [0, 1, 2, 3], list[torch.dtype]()
    while True:
        name, given = op_name(node), arguments(node)
        if name == "transpose":
            first, second = given["dim0"] % 4, given["dim1"] % 4
            axes = [{first: second, second: first}.get(axis, axis) for axis in axes]
        elif name == "permute":
            axes = [given["dims"][axis] % 4 for axis in axes]
        elif _is_copy(node):
            dtypes.insert(0, tensor_type(node).dtype)
        else:
            break
        node = operands(node)[0]

    merged, heads = tensor_type(node), axes[HEADS]
    *_, repeated = (copy for copy in same_elements(node) if tensor_type(copy).dtype == merged.dtype)
    if op_name(repeated) not in ("expand", "repeat") or not isinstance(info(repeated).type, TensorType):
        return None
    source, wide = operands(repeated)[0], tensor_type(repeated).shape
    before, after = merged.shape[:heads], merged.shape[heads + 1 :]
    if len(wide) != 5 or wide != (*before, *wide[heads : heads + 2], *after):
        return None
    if tensor_type(source).shape != (*before, wide[heads], 1, *after):
        return None
    return Repetition(source, (*before, wide[heads], *after), tuple(axes), tuple(dtypes))
