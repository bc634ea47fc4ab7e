"""A cached call must give what a fresh one would."""

import pytest
import torch

import pipecompile
from pipecompile.capture.shape_cache import ShapeCache
from pipecompile.ir.graph import body, info
from tests.support.eager import check
from tests.support.models import around, rows


def look_alikes(net, h):
    """Each pair of calls differs in one thing that the result's type depends on."""
    counts, square = (h > 0).long(), h[:, :, None] * h[:, None, :]
    terms = [counts * 1, counts * 1.0, (h > 0) + True, (h > 0) + 1, h.double().sin(), h.sin()]
    terms += [square.cos().sum(1), square.mT.cos().sum(1), square.sum(2), square[:, 0].abs(), square[:, 1].abs()]
    return sum(term.float() for term in terms + [h * torch.tensor(each).item() for each in (2, 3)])


@pytest.mark.parametrize(
    "middle",
    [look_alikes, pytest.param(lambda net, h: torch.cat(h.chunk(2, 1)[::-1], 1).sort(1)[0], marks=pytest.mark.slow)],
)
def test_remembered_calls_give_the_graph_and_guards_of_fresh_ones(monkeypatch, middle):
    model, traces = around(lambda net, h: middle(net, middle(net, h))), []
    for _ in range(2):
        pipe = pipecompile.compile(model, 1, example_inputs=rows(), hardware="a100")
        trace = pipe._inspected().staged.trace
        traces.append((pipe.stages[0].code, [info(node).type for node in body(trace.joint.graph)], trace.guards))
        monkeypatch.setattr(ShapeCache, "_key", lambda *call: None)
    assert traces[0] == traces[1]


def test_a_call_in_inference_mode_does_not_stand_for_one_outside_it():
    def middle(net, h):
        with torch.inference_mode():
            frozen, table = (h + h).neg(), torch.ones(8).cumsum(0)
        return (h + h).neg() * torch.ones(8).cumsum(0) + frozen + table

    check(around(middle), rows())
