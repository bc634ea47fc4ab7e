"""The verifier names the pass that breaks a rule of the IR."""

import pytest
import torch

from pipecompile import PipeCompileError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Phase, amend, body, ctx_op, insert
from pipecompile.ir.operators import op_name
from pipecompile.passes import partition, run_passes
from tests.support.passes import Function, captured


def small_graph():
    return captured(Function(lambda m, x: (x @ m.w).tanh().sum(), w=[4, 4]), torch.randn(3, 4))


FAULTS = {
    "has no Info": lambda mm, tanh: tanh.meta.clear(),
    "not defined before it": lambda mm, tanh: mm.prepend(tanh),
    "which has no type": lambda mm, tanh: amend(mm, type=None),
    "a tuple is read by getitem alone": lambda mm, tanh: amend(mm, type=(None,)),
    "from the backward pass": lambda mm, tanh: amend(mm, phase=Phase.B),
    "writes in place": lambda mm, tanh: setattr(tanh, "target", torch.ops.aten.tanh_.default),
    "calls ctx.send, which does not belong": lambda mm, tanh: insert(tanh, Op.SEND, ("mm", mm), None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_joint_graph_names_the_pass(fault):
    def careless(joint):
        nodes = {op_name(node): node for node in reversed(body(joint.graph))}
        FAULTS[fault](nodes["mm"], nodes["tanh"])
        return joint

    with pytest.raises(PipeCompileError, match=f"after the pass careless, .*{fault}"):
        run_passes([careless], small_graph())


def test_a_stage_cannot_load_what_it_has_not_saved():
    def forgetful(stage):
        forward = stage.graphs[Phase.F]
        forward.erase_node(next(node for node in body(forward) if ctx_op(node) is Op.SAVE))
        return stage

    (stage,), _ = partition(small_graph(), cuts=[])
    run_passes([lambda stage: stage], stage)
    with pytest.raises(PipeCompileError, match=r"after the pass forgetful, .*no earlier phase has stored"):
        run_passes([forgetful], stage)
