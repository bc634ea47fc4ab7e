"""Find the tokens that count: those at which something that leaves the tokens can be nonzero.

A value's *support* is a formula in *gates*, which the host can evaluate for any batch:

    nll_loss(x, labels)          labels != ignore_index
    errors * mask + penalties    mask != 0, or the support of the penalties
    dy @ w                       the support of dy

The gradients are followed too, so a hook or a custom function that gives padding a gradient makes it count.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, Literal, NamedTuple

import sympy
from torch.fx import Node

from pipecompile.capture.conditions import follows_from_inputs
from pipecompile.ir.graph import info, operands, tensor_type
from pipecompile.ir.operators import arguments, fill_value, is_getitem, op_name
from pipecompile.passes.analysis.axis_rules import ADDITIVE, LINEAR
from pipecompile.passes.analysis.follow_axis import added_terms
from pipecompile.passes.tokens import attention
from pipecompile.passes.tokens.extents import extent_of, on_tokens, width_of
from pipecompile.passes.tokens.token_axis import TokenAxis, missing_at, shift_of

WIDEST_GATE = 64
"""Elements for each token. The host would take too long over a wider one."""
MOST_CLAUSES = 32


class Gate(NamedTuple):
    """Open at index i if the test holds for some element of the node's entry i + shift, and that entry exists."""

    test: Literal["differs", "equals", "exists", "is_read", "is_live"]
    node: Node | None = None
    value: Any = 0
    """What the elements are compared with; for "exists", how many of the `s` positions are missing."""
    shift: int = 0


Support = frozenset[frozenset[Gate]]
"""A token is in it if all gates of any one clause are open."""
EVERYWHERE: Support = frozenset({frozenset()})
NOWHERE: Support = frozenset()
_LIVE = Gate("is_live")
"""Attention's derivative gives a gradient only to the tokens that a counted one depends on."""
_KEEP_ZEROS = LINEAR | {"abs", "relu", "tanh", "sqrt", "split", "split_with_sizes", "slice_backward", "select_backward"}
_READERS = ("select", "index")


class Need(NamedTuple):
    """A reader of tokens, with the positions that it needs."""

    reader: Node
    support: Support

    @property
    def is_total(self) -> bool:
        return any(all(gate.test == "exists" for gate in clause) for clause in self.support)


def needs_of(axis: TokenAxis, nodes: Iterable[Node]) -> list[Need]:
    """One for each sum over the tokens, each reader on the padded batch, and each gradient that enters the body."""
    supports = _Supports(axis)
    found = []
    for node in nodes:
        supports.add(node)
        for value, support in _leaving(node, axis, supports):
            within = _both(support, _only(Gate("exists", value=missing_at(value))))
            clauses = frozenset(clause for clause in _shifted(within, -axis.offsets[value]) if _LIVE not in clause)
            if clauses:
                found.append(Need(node, clauses))
    return found


def _leaving(node: Node, axis: TokenAxis, supports: _Supports) -> Iterator[tuple[Node, Support]]:
    """The tokenwise values that must be exact, at this node, wherever they are in a support."""
    if node in axis.offsets and axis.sums_tokens(node) and not is_getitem(node):
        yield node, supports.of(node)
    for value in operands(node):
        if value not in axis.offsets or not extent_of(value):
            continue
        if node not in axis.offsets:
            yield value, _both(supports.of(value), supports.read_by(node, value))
        elif value in axis.gradients and (
            attention.is_attention_backward(node) or (node in axis.body and value not in axis.body)
        ):
            yield value, supports.of(value)


class _Supports:
    def __init__(self, axis: TokenAxis) -> None:
        self._axis = axis
        self._found: dict[Node, Support] = {}
        self._readers: dict[int, Node] = {}
        """By position, the operators that pick a few tokens out of the padded batch."""

    def add(self, node: Node) -> None:
        axis = self._axis
        if node in axis.free and node not in axis.gradients:
            return
        if node in axis.offsets or node in axis.flexible:
            self._found[node] = self._by_rule(node)
        elif info(node).by_autograd and (reader := self._readers.get(info(node).position)):
            self._found[node] = self._of_derivative(node, reader)

    def of(self, value: Any) -> Support:
        if not isinstance(value, Node):
            return NOWHERE if isinstance(value, (int, float)) and value == 0 else EVERYWHERE
        if fill_value(value) == 0 or (op_name(value) == "scalar_tensor" and value.args[0] == 0):
            return NOWHERE
        if value not in self._found:
            self._found[value] = self._gate("differs", value)
        return self._found[value]

    def read_by(self, reader: Node, value: Node) -> Support:
        """`h[:, 0]` and `h[arange(b), last]` read one token of each row."""
        if op_name(reader) not in _READERS or reader.args[0] is not value or reader in self._axis.gradients:
            return EVERYWHERE
        if extent_of(reader) or not self._axis.is_in_order(value) or not _has_whole_tokens(value):
            return EVERYWHERE
        if not all(map(follows_from_inputs, operands(reader)[1:])):
            return EVERYWHERE
        self._readers[info(reader).position] = reader
        return _only(Gate("is_read", reader))

    def _of_derivative(self, node: Node, reader: Node) -> Support:
        is_derivative = op_name(node) == "select_backward" or (
            op_name(node) in ("index_put", "_index_put_impl") and fill_value(operands(node)[0]) == 0
        )
        if is_derivative and tensor_type(node).shape == tensor_type(operands(reader)[0]).shape:
            return _only(Gate("is_read", reader))
        return EVERYWHERE

    def _gate(self, test: Literal["differs", "equals"], node: Node, value: Any = 0) -> Support:
        if node not in self._axis.free or not self._axis.is_in_order(node) or not follows_from_inputs(node):
            return EVERYWHERE
        width = width_of(node)
        return _only(Gate(test, node, value)) if width.is_Integer and width <= WIDEST_GATE else EVERYWHERE

    def _by_rule(self, node: Node) -> Support:
        name, given = op_name(node), arguments(node)
        if attention.is_attention_backward(node):
            return _only(_LIVE)
        if is_getitem(node):
            return self.of(node.args[0])
        if (shift := shift_of(node)) is not None:
            exists = Gate("exists", value=missing_at(operands(node)[0]))
            return _shifted(_both(self.of(node.args[0]), _only(exists)), shift)
        if name.startswith("nll_loss"):
            return _both(
                self._gate("differs", given["target"], given["ignore_index"]), self.of(given.get("grad_output"))
            )
        if name == "where":
            return self._chosen(given["condition"], given["self"], given["other"])
        if name == "masked_fill":
            return self._chosen(given["mask"], given["value"], given["self"])
        if name in ("mul", "mm", "bmm", "mv", "dot", "bitwise_and", "logical_and"):
            return _both(*map(self.of, node.args))
        if name in ADDITIVE:
            return _either(map(self.of, added_terms(node)))
        if name == "div" and self._may_vanish(given["other"], node):  # 0 / 0 is not 0
            return _either([self.of(given["self"]), self._gate("equals", given["other"])])
        if name in _KEEP_ZEROS or (name == "pow" and type(given["exponent"]) in (int, float) and given["exponent"] > 0):
            return self.of(node.args[0])
        gradients = [operand for operand in operands(node) if operand in self._axis.gradients]
        if gradients and (info(node).by_autograd or "grouped_mm" in name):  # a derivative is linear in the gradient
            return _either(map(self.of, gradients))
        return EVERYWHERE

    def _may_vanish(self, divisor: Any, quotient: Node) -> bool:
        """A derivative's division by an activation, such as a norm, is taken to be as finite as the forward pass."""
        if not isinstance(divisor, Node) or not extent_of(divisor):
            return False
        return divisor in self._axis.free or quotient not in self._axis.gradients

    def _chosen(self, condition: Node, chosen: Any, other: Any) -> Support:
        if_true, if_false = self._gate("differs", condition), self._gate("equals", condition)
        return _either([_both(if_true, self.of(chosen)), _both(if_false, self.of(other))])


def _has_whole_tokens(value: Node) -> bool:
    """Whether it has one entry for each token along its axis."""
    extent = extent_of(value)
    return extent is not None and on_tokens(tensor_type(value).shape[extent.dim], extent.missing, sympy.S.One) == 1


def _only(gate: Gate) -> Support:
    return frozenset({frozenset({gate})})


def _shifted(support: Support, shift: int) -> Support:
    return frozenset(
        frozenset(gate if gate == _LIVE else gate._replace(shift=gate.shift + shift) for gate in clause)
        for clause in support
    )


def _either(supports: Iterable[Support]) -> Support:
    """A clause that has all of another's gates adds nothing."""
    clauses = NOWHERE.union(*supports)
    clauses = frozenset(clause for clause in clauses if not any(other < clause for other in clauses))
    return clauses if len(clauses) <= MOST_CLAUSES else EVERYWHERE


def _both(*supports: Support) -> Support:
    return reduce(lambda one, other: _either([frozenset(a | b for a in one for b in other)]), supports, EVERYWHERE)
