"""The kernels into which Inductor fuses operators. What stays within one never touches the device's memory.

h = x + y; r = rsqrt(mean(h * h)); z = h * r      five launches, and ten passes over the activations
becomes   h, r, z = kernel(x, y)                  one launch, and four passes
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import sympy
from torch.fx import Node

from pipecompile.costs.formulas import is_free, stored_bytes
from pipecompile.costs.work import Work
from pipecompile.ir.graph import ctx_op, info, operands, result_types, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, is_view, op_name, storage_of
from pipecompile.ir.sizes import Sizes, concrete


class FusedKernel(NamedTuple):
    operators: Sequence[Node]
    views: Sequence[Node]
    """Those between the operators."""
    reads: Sequence[tuple[sympy.Expr, Sequence[sympy.Expr]]]
    """For each tensor from outside, its bytes and those of its views that are read."""
    writes: Sequence[sympy.Expr]

    def traffic(self, sizes: Sizes) -> float:
        total = sum(concrete(size, sizes) for size in self.writes)
        for whole, parts in self.reads:
            total += min(concrete(whole, sizes), sum(concrete(part, sizes) for part in parts))
        return total


def fused_kernels(nodes: Sequence[Node], fusible: Container[Node], layers: Mapping[Node, str]) -> list[FusedKernel]:
    """An operator joins the kernels that make its operands, unless a call that is not fused must run in between.

    `layers` has each node's layer, since those are compiled one by one.
    """
    depths: dict[Node, int] = {}  # the most such calls on a path to the node
    members: dict[Node, list[Node]] = {}

    def place(node: Node) -> Hashable:
        return depths[node], info(node).phase, layers[node]

    for node in nodes:
        depths[node] = max((depths.get(operand, 0) for operand in operands(node)), default=0)
        if node in fusible and not _sums_over_rows(node):
            members[node] = [node]
            for maker in map(_maker, operands(node)):
                if maker in members and members[maker] is not members[node] and place(maker) == place(node):
                    joined = members[maker]
                    joined += members[node]
                    members.update(dict.fromkeys(members[node], joined))
        elif not is_free(node):
            depths[node] += 1
    groups = {id(group): group for group in members.values() if len(group) > 1}
    return [_kernel(group) for group in groups.values()]


def fused_work(kernels: Sequence[FusedKernel], work: Mapping[Node, Work], sizes: Sizes) -> dict[Node, Work]:
    """A kernel's operators share its work by their own traffic, since the planner may recompute only some of them."""
    fused = dict(work)
    for kernel in kernels:
        traffic = kernel.traffic(sizes)
        weights = {node: 1 for node in kernel.views} | {node: 1 + work[node].traffic for node in kernel.operators}
        total = sum(weights.values())
        for node in weights.keys() & work.keys():
            share = weights[node] / total
            fused[node] = Work(serial_traffic=share * traffic, launches=share)
    return fused


def _sums_over_rows(node: Node) -> bool:
    """As a bias's gradient does. It walks the elements in another order than the operators before it."""
    if op_name(node) != "sum" or not (axes := arguments(node).get("dim")):
        return False
    rank = len(tensor_type(operands(node)[0]).shape)
    return rank > 0 and all(axis % rank != rank - 1 for axis in axes)


def _maker(value: Node) -> Node:
    storage = storage_of(value)
    return operands(storage)[0] if is_getitem(storage) and not ctx_op(storage) else storage


def _kernel(operators: Sequence[Node]) -> FusedKernel:
    inside = set(operators)
    read: dict[Node, set[Node]] = defaultdict(set)
    views, writes = [], []
    for node in operators:
        for operand in operands(node):
            if _maker(operand) not in inside:
                read[storage_of(operand)].add(operand)
        for result in [user for user in node.users if is_getitem(user)] or [node]:
            aliases = list(_aliases(result))
            views += [alias for alias in aliases if alias is not node]
            if any(user not in inside and not is_view(user) for alias in aliases for user in alias.users):
                writes.append(_bytes(result))
    reads = [(_bytes(storage), [_bytes(part) for part in parts]) for storage, parts in read.items()]
    return FusedKernel(operators, views, reads, writes)


def _aliases(value: Node) -> Iterator[Node]:
    yield value
    for user in value.users:
        if is_view(user) and operands(user)[0] is value:
            yield from _aliases(user)


def _bytes(value: Node) -> sympy.Expr:
    return sympy.Add(*map(stored_bytes, result_types(value)))
