"""What rolling a loop does to a small graph."""

import torch

from pipecompile.capture.batch import read_batch
from pipecompile.capture.retry import capture
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.passes.canonicalize.simplify import simplify
from pipecompile.passes.loops.forward_writes import forward_writes
from pipecompile.passes.loops.roll_loops import roll_loops
from tests.support.passes import Function, assert_printed, assert_rewrites, captured


def test_roll_loops():
    def in_chunks(model, x):
        return sum((chunk * model.w).sum() for chunk in x.split(4))

    model = Function(in_chunks, w=())
    batch = read_batch(model, (torch.randn(9),), {})
    model_and_loss = ModelAndLoss(model, None, torch.device("cpu"))
    joint = capture(model_and_loss, batch, True, lambda kind, name: batch.tensors[name], loops={}).joint
    assert_rewrites(
        roll_loops,
        simplify(joint),
        """
        F: v0 = slice(input(x), 0, 0, chunk0)
        F: v1 = slice(input(x), 0, chunk0, 2*chunk0)
        F: v2 = slice(input(x), 0, 2*chunk0, b)
        F: v3 = add(add(sum(mul(v0, weight(w))), 0), sum(mul(v1, weight(w))))
        F: output(0, add(v3, sum(mul(v2, weight(w)))))
        """,
        """
        F: output(0, sum(mul(input(x), weight(w))))
        """,
        phases="F",
    )


def test_forward_writes():
    def written(model, x):
        result = torch.zeros(8)
        result[:4], result[4:8] = model.w, model.w.sin()
        first = result[:4].exp()
        result[:4] = first
        return result

    joint = simplify(captured(Function(written, w=(4,)), torch.randn(2), training=False))
    forward_writes(joint.graph)
    assert_printed(
        joint,
        """
        F: v0 = zeros([8])
        F: v1 = copy(slice(v0, 0, 0, 4), weight(w))
        F: v2 = slice_scatter(v0, copy(slice(v0, 0, 4, 8), sin(weight(w))), 0, 4, 8)
        F: v3 = slice_scatter(v2, copy(v1, exp(v1)), 0, 0, 4)
        F: output(0, v3)
        """,
    )
