"""Build, for operators that run on a chunk, the same operators on the whole axis. Equal ones are built once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.ir.chunks import Chunking
from pipecompile.ir.graph import TensorType, ValueType, info, insert, operands, tensor_type
from pipecompile.ir.operators import has_effect, is_random, op_name
from pipecompile.passes.analysis.placements import Shape, quotient


class Wholes:
    """Two chunks have gone through the same operators exactly if they get the same node here."""

    def __init__(self, chunking: Chunking) -> None:
        self._chunking = chunking
        self._built: dict[Hashable, Node] = {}
        self._noted: dict[Hashable, Node] = {}
        self._first: dict[Node, Node] = {}
        """For a node with nothing of a chunk, such as each round's `weight.t()`, the first that computes the same."""

    def note(self, node: Node) -> None:
        """Look at a node that has nothing of a chunk."""
        if node.op != "call_function" or is_random(node) or has_effect(node):
            return
        args: Any = map_aggregate(node.args, self.first)
        if op_name(node) == "select" and tensor_type(operands(node)[0]).strides[args[1]] == 0:
            args = args[:2]  # the gradient of a summed stack has the same entry for each part
        self._first[node] = self._noted.setdefault(
            _key(node, node.target, args, map_aggregate(node.kwargs, self.first)), node
        )

    def first(self, value: Any) -> Any:
        return self._first.get(value, value) if isinstance(value, Node) else value

    def is_last(self, shape: Shape) -> bool:
        """Whether a shape has the length of the last chunk, which is what the others leave."""
        return any(size.has(self._chunking.size) and size.subs(self._chunking.size, 0) != 0 for size in shape)

    def of(self, node: Node, given: Mapping[Node, Node], is_last: bool) -> Node:
        """A node's operator on the wholes of its operands."""

        def whole(argument: Any) -> Any:
            if isinstance(argument, Node):
                return given.get(argument) or self.first(argument)
            return self._size(argument, is_last)

        args, kwargs = map_aggregate((node.args, node.kwargs), whole)
        return self.call(node, node.target, args, self._type(info(node).type, is_last), **kwargs)

    def call(self, anchor: Node, target: Any, args: Any, result: ValueType, /, **kwargs: Any) -> Node:
        """It gets the position of the first round, in both passes."""
        key = _key(anchor, target, args, kwargs)
        if key not in self._built:
            self._built[key] = insert(anchor, target, tuple(args), result, **kwargs)
        elif info(anchor).position < info(self._built[key]).position:
            self._built[key].meta["info"] = replace(info(anchor), type=result)
        return self._built[key]

    def calls(self, calls: Sequence[Sequence[Shape]]) -> list[Sequence[Shape]]:
        """A module's calls as in `Joint.calls`, with one for the whole axis in place of one for each chunk."""
        size = self._chunking.size
        plain = [call for call in calls if not any(length.has(size) for shape in call for length in shape)]
        last = [call for call in calls if any(map(self.is_last, call))]
        return plain + [[tuple(self._size(length, True) for length in shape) for shape in call] for call in last]

    def _size(self, value: Any, is_last: bool) -> Any:
        if not isinstance(value, sympy.Basic) or not value.has(self._chunking.size):
            return value
        length = self._chunking.length
        whole = value.xreplace({self._chunking.size: sympy.S.Zero if is_last else length})
        factor = quotient(whole, length)
        return whole if factor is None else factor * length  # the axis rules compare sizes as they are written

    def _type(self, value: Any, is_last: bool) -> Any:
        if not isinstance(value, TensorType):
            return value and tuple(self._type(item, is_last) for item in value)
        shape, strides = (tuple(self._size(size, is_last) for size in sizes) for sizes in (value.shape, value.strides))
        return replace(value, shape=shape, strides=strides)


def _key(anchor: Node, target: Any, args: Any, kwargs: Mapping[str, Any]) -> Hashable:
    """With the phase, so that what a checkpoint computes again stays apart from the forward pass's."""
    return info(anchor).phase, target, _hashable(args), _hashable(sorted(kwargs.items()))


def _hashable(value: Any) -> tuple[Any, ...]:
    return tuple(map(_hashable, value)) if isinstance(value, (tuple, list)) else (type(value), value)
