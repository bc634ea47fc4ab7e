"""The verifier: it checks after each pass the rules that all passes rely on, and names the pass that broke one."""

from __future__ import annotations

from collections.abc import Container, Iterator

from torch.fx import Graph, Node

from pipecompile.compat.dispatcher import schema
from pipecompile.errors import PipeCompileError
from pipecompile.ir.ctx import JOINT_OPS, Op
from pipecompile.ir.graph import Info, Joint, body, context, ctx_key, ctx_op, info, is_eager, operands
from pipecompile.ir.operators import is_getitem, op_name, storage_of
from pipecompile.ir.stage import StageGraphs

_FETCHED_FROM = {Op.LOAD: (Op.SAVE, Op.CHECKPOINT), Op.PREPARED: (Op.PUBLISH,)}


def verify_ir(ir: Joint | StageGraphs, after: str) -> None:
    """Raise unless the graphs are well formed. `after` names the pass that ran last."""
    faults = _joint_faults(ir) if isinstance(ir, Joint) else _stage_faults(ir)
    for node, fault in faults:
        origin = f", from {info(node).origin}" if "info" in node.meta else ""
        raise PipeCompileError(
            f"after the pass {after}, the node {node.name}{origin} {fault}. That is a fault in pipecompile, not in "
            "the model: please report it."
        )


def _joint_faults(joint: Joint) -> Iterator[tuple[Node, str]]:
    yield from _graph_faults(joint.graph, JOINT_OPS)
    if joint.coupled is not None:
        yield from _graph_faults(joint.coupled.graph, JOINT_OPS)
    for node in body(joint.graph):
        if not info(node).phase.is_backward:
            for operand in operands(node):
                if info(operand).phase.is_backward:
                    yield node, f"is in the forward pass and reads {operand.name} from the backward pass"


def _stage_faults(stage: StageGraphs) -> Iterator[tuple[Node, str]]:
    stored: set[tuple[Op | None, str]] = set()
    for graph in stage.graphs.values():
        yield from _graph_faults(graph, set(Op))
        for node in body(graph):
            op = ctx_op(node)
            if op in (Op.SAVE, Op.CHECKPOINT, Op.PUBLISH):
                stored.add((op, ctx_key(node)))
            elif op in _FETCHED_FROM and all((store, ctx_key(node)) not in stored for store in _FETCHED_FROM[op]):
                yield node, f"fetches {ctx_key(node)!r}, which no earlier phase has stored"


def _graph_faults(graph: Graph, allowed_ops: Container[Op]) -> Iterator[tuple[Node, str]]:
    defined = {context(graph)}
    for node in body(graph):
        if (fault := _node_fault(node, defined, allowed_ops)) is not None:
            yield node, fault
        defined.add(node)


def _node_fault(node: Node, defined: Container[Node], allowed_ops: Container[Op]) -> str | None:
    if not isinstance(node.meta.get("info"), Info):
        return "has no Info"
    if node.op == "call_method" and not is_eager(node) and ctx_op(node) not in allowed_ops:
        return f"calls {op_name(node)}, which does not belong in this graph"
    for operand in node.all_input_nodes:
        if operand not in defined:
            return f"reads {operand.name}, which is not defined before it"
        if operand.op == "placeholder":
            continue
        value = info(operand).type
        if value is None:
            return f"reads {operand.name}, which has no type"
        if isinstance(value, tuple) != is_getitem(node):
            return f"reads {operand.name}, but a tuple is read by getitem alone, and getitem reads only tuples"
    signature = schema(node.target)
    writes = signature is not None and signature.is_mutable and node.args[0] is not None
    if writes and ctx_op(storage_of(operands(node)[0])) is not Op.GRAD:
        return "writes in place to something other than a gradient"
    return None
