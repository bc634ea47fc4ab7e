"""Give each use of a parameter an accumulation of its own."""

from __future__ import annotations

from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Joint, amend, body, ctx_key, ctx_op, info, insert, operands, tensor_type
from pipecompile.ir.operators import cast_source, is_getitem, is_view, op_name, remove_dead_nodes


def separate_gradients(joint: Joint) -> Joint:
    """Accumulate each term of a gradient where it is computed, so that no weight-sized tensor crosses a cut.

    accumulate(w, add(from_head, from_embedding))
    becomes   accumulate(w, from_head) ... accumulate(w, from_embedding)

    Autocast's cast of a gradient to its weight's dtype is dropped, since accumulating does that too.
    """
    for node in body(joint.graph):
        if ctx_op(node) is Op.ACCUMULATE:
            for term in _terms(operands(node)[0]):
                _accumulate_after(term, ctx_key(node))
            joint.graph.erase_node(node)
    remove_dead_nodes(joint.graph)
    return joint


def _terms(gradient: Node) -> list[Node]:
    terms, pending = [], [gradient]
    while pending:
        node = pending.pop()
        if _is_plain_sum(node):
            pending.extend(operands(node))
        elif (narrow := cast_source(node, widening=True)) is not None and info(narrow).phase.is_backward:
            pending.append(narrow)
        else:
            terms.append(node)
    return terms


def _is_plain_sum(node: Node) -> bool:
    if op_name(node) != "add" or node.kwargs or not info(node).phase.is_backward or len(operands(node)) != 2:
        return False
    total = tensor_type(node)
    return all(
        (tensor_type(part).shape, tensor_type(part).dtype) == (total.shape, total.dtype) for part in operands(node)
    )


def _accumulate_after(term: Node, name: str) -> None:
    """The views at the end of a term move to the operator that they look at."""
    views, source = [], term
    while is_view(source) and not is_getitem(source) and info(operands(source)[0]).phase.is_backward:
        views.append(source)
        source = operands(source)[0]
    sink = insert(term.next, Op.ACCUMULATE, (name, term), None)
    sink.meta["info"] = info(source)
    amend(sink, type=None)
    for view in views:
        amend(view, position=info(source).position)
