"""Batch norm, buffers that follow the rows, and sorted tokens. test_coupled_losses.py has the losses that mix rows."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pipecompile
from pipecompile import PipeCompileWarning
from tests.support.eager import (
    assert_loop_matches,
    assert_mixing_step_matches,
    assert_step_matches,
    check,
    compile_with_reference,
    gradients_of,
)
from tests.support.models import WIDTH, Net, around, rows
from tests.support.sweeps import sweep

pytestmark = pytest.mark.models


NORMS = {
    "plain": lambda net, h: net.norm(h),
    "images": lambda net, h: net.wide(h.view(-1, 2, 2, 2) + 100).view_as(h),
    "called twice": lambda net, h: net.norm(net.norm(h).sin()),
}


@pytest.mark.parametrize("recompute", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sweep(NORMS, lambda name: name != "plain"))
def test_batch_norm_as_in_gpipe(name, recompute):
    model = around(NORMS[name], norm=nn.BatchNorm1d(WIDTH, momentum=0.3), wide=nn.BatchNorm2d(2))
    pipe, reference = compile_with_reference(model, 3, microbatches=3, recompute=recompute)
    whole, seen = copy.deepcopy(model), []
    for norm in (reference.norm, reference.wide):
        norm.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].detach()))
    with pytest.warns(PipeCompileWarning, match=r"batch_norm at (norm|wide).*own statistics") as caught:
        for count in (14, 12):
            seen.clear()
            assert_loop_matches(pipe, reference, rows(count), tolerance=2e-3)
            for call in range(calls := len(seen) // 3):
                (whole.wide if name == "images" else whole.norm)(torch.cat(seen[call::calls]))
    torch.testing.assert_close(pipe.state_dict(), whole.state_dict())
    assert len(caught) == 1


def test_beside_batch_norm_the_loss_is_still_the_whole_batchs():
    model = Net(lambda net, x: net.b(net.norm(net.a(x))), norm=nn.BatchNorm1d(WIDTH))
    pipe, reference = compile_with_reference(model, 2, microbatches=2, loss_fn=F.cross_entropy)
    x, labels = rows(8), torch.tensor([1, 2, 3, 4, 5, -100, -100, -100])
    with pytest.warns(PipeCompileWarning):
        pipe.step(x, target=labels)
    F.cross_entropy(torch.cat([reference(part) for part in x.chunk(2)]), labels).backward()
    torch.testing.assert_close(pipe.gradients(), gradients_of(reference))


@pytest.mark.parametrize(("count", "asked", "expected"), [(7, None, 1), (17, None, 2), (64, None, 4), (5, 5, 2)])
def test_the_count_for_batch_norm_leaves_it_enough_rows(count, asked, expected):
    model = around(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(WIDTH))
    with pytest.warns(PipeCompileWarning):
        assert (
            pipecompile.compile(model, 2, microbatches=asked, example_inputs=rows(count)).plan.microbatches == expected
        )


UPDATES = {
    "a moving average": lambda net, h: net.kept.lerp_(h.mean(0), 0.1),
    "a running maximum": lambda net, h: net.kept.copy_(torch.maximum(net.kept, h.amax(0))),
    "a deviation": lambda net, h: net.kept.mul_(0.9).add_(h.std(0)),
    "a count of rows": lambda net, h: net.kept.add_(h.shape[0]),
    "a queue": lambda net, h: net.kept.copy_(torch.cat([net.kept, h[:, 0]])[-WIDTH:]),
}


@pytest.mark.parametrize("name", sweep(UPDATES, quick=2))
def test_buffers_that_follow_the_rows_are_exact(name):
    def middle(net, h):
        scaled = h * net.kept.clone()
        UPDATES[name](net, h.detach())
        return scaled

    pipe, reference = compile_with_reference(around(middle, kept=torch.ones(WIDTH) / 9), 3, microbatches=3)
    for _ in range(2):
        assert_step_matches(pipe, reference, rows())
    torch.testing.assert_close(pipe.state_dict(), reference.state_dict())


def routed(net, h, place_as_weight=False):
    keys, order = net.a(h).topk(2).indices.flatten().sort()
    moved = h[order // 2] * net.c.weight[keys] * (order[:, None] if place_as_weight else 1)
    return torch.zeros_like(h).index_add(0, order // 2, moved.sin())


def test_sorting_tokens_and_putting_them_back_is_exact():
    check(around(routed), rows())


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, h: routed(net, h, place_as_weight=True),
        lambda net, h: h[h[:, 0].argsort()] + h,
        lambda net, h: h.index_copy(0, h[:, 0].argsort(), h),
        lambda net, h: h * torch.histc(h.detach().argmax(1).float(), WIDTH, 0, WIDTH - 1),
    ],
    ids=["a place as a number", "two orders", "put back unsorted", "the groups' sizes"],
)
def test_any_other_use_of_a_sort_mixes_rows(middle):
    assert_mixing_step_matches(*compile_with_reference(around(middle), 2), rows(), match="may mix")
