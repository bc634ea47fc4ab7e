"""The engine follows any axis whose length is a symbol: here the length of a sequence, beside the batch."""

import pytest
import sympy
import torch
import torch.nn.functional as F

from pipecompile.ir.graph import body, ctx_op, operands, tensor_type
from pipecompile.ir.sizes import ROWS, length_symbol
from pipecompile.passes import simplify
from pipecompile.passes.analysis.follow_axis import result_placement
from pipecompile.passes.analysis.placements import BATCH_AXIS, PARTIAL, REPLICATE, Partial, Shard, SymbolicAxis
from tests.support.passes import Function, captured

LENGTH = length_symbol(0)
LENGTH_AXIS = SymbolicAxis(lambda size: frozenset(sympy.sympify(size).free_symbols & {LENGTH}))


def output_placement(joint, axis):
    """None if some operator on the way cannot run shard by shard."""
    sharded = {}
    for node in body(joint.graph):
        given = {operand: sharded[operand] for operand in operands(node) if operand in sharded}
        if ctx_op(node) and operands(node):
            return sharded.get(operands(node)[0], REPLICATE)
        if ctx_op(node) and axis.dims(tensor_type(node)):
            sharded[node] = Shard(axis.dim(tensor_type(node)))
        elif given:
            sharded[node] = result_placement(node, given, axis)
            if sharded[node] is None:
                return None


CASES = {  # x is [b, s, 4]. For each: the result's placement along the batch, and along the length.
    "a projection": (lambda m, x: F.layer_norm(x @ m.w, [4]), Shard(0), Shard(1)),
    "merged": (lambda m, x: (x @ m.w).flatten(0, 1), Shard(0), Shard(0, outer=ROWS)),
    "merged the other way": (lambda m, x: (x @ m.w).transpose(0, 1).flatten(), Shard(0, outer=LENGTH), Shard(0)),
    "tiled": (lambda m, x: (x @ m.w).repeat(2, 3, 1), Shard(0, outer=2), Shard(1, outer=3)),
    "along the length": (lambda m, x: (x @ m.w).cumsum(1), Shard(0), None),
    "along the batch": (lambda m, x: (x @ m.w).softmax(0), None, Shard(1)),
    "attention's scores": (lambda m, x: x @ m.w @ x.mT, Shard(0), None),
    "a mean over the length": (lambda m, x: (x @ m.w).mean(1), Shard(0), Partial("avg")),
    "a product over both": (lambda m, x: x.flatten(0, 1).T @ (x @ m.w).flatten(0, 1), PARTIAL, PARTIAL),
}


@pytest.mark.parametrize("name", CASES)
def test_the_same_rules_serve_the_batch_and_the_length(name):
    function, along_batch, along_length = CASES[name]
    joint = simplify(captured(Function(function, w=[4, 4]), torch.ones(3, 5, 4), training=False))
    assert output_placement(joint, BATCH_AXIS) == along_batch
    assert output_placement(joint, LENGTH_AXIS) == along_length
