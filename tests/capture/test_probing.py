"""What probing a module that runs eagerly must notice, and what the ranks check in case it does not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import pipecompile
from pipecompile import CaptureError, PipeCompileWarning, RankError
from tests.support.custom_gradients import Round, experts, hooked
from tests.support.eager import assert_step_matches, check, compile_with_reference
from tests.support.eager_modules import gets_whole_batch
from tests.support.models import WIDTH, Net, around, rows
from tests.support.sweeps import cases

pytestmark = pytest.mark.models


def untraceable(body, **extras):
    return Net(lambda net, h, *rest: body(net, h + 0 * net.a.bias[0].item(), *rest), **extras)


def inside(body, **extras):
    return around(lambda net, h: net.inner(h), inner=untraceable(body, **extras))


MIXING = {
    "only in training": lambda net, h: h + h[torch.randperm(len(h))] if net.training else h,
    "behind a closed gate": lambda net, h: h + net.gate * (h - h.mean(0)).square(),
    "in a hook": lambda net, h: hooked(h, lambda gradient: gradient / gradient.norm()),
    "by a capacity": lambda net, h: h * (h.new_ones(len(h), 1).cumsum(0) <= 5),
}


@pytest.mark.parametrize("name", cases(MIXING, ["behind a closed gate", "by a capacity"]))
def test_mixing_that_is_easy_to_miss(name):
    model = inside(MIXING[name], gate=nn.Parameter(torch.zeros(())))
    with pytest.warns(PipeCompileWarning, match="may mix the rows"):
        assert gets_whole_batch(pipecompile.compile(model, 2, example_inputs=rows()))


@pytest.mark.slow
def test_each_call_is_probed_with_its_own_flags():
    inner = untraceable(lambda net, h, centres: h - h.mean(0) if centres else h)
    with pytest.warns(PipeCompileWarning, match="may mix the rows"):
        model = around(lambda net, h: net.inner(net.inner(h, False).sin(), True), inner=inner)
        assert_step_matches(*compile_with_reference(model, 2), rows())


WRITES = {
    "batch norm": lambda net, h: net.norm(h),
    "through data": lambda net, h: h * net.kept.data.mul_(0.9).add_(h.detach().mean(0)),
    "in one branch": lambda net, h: h * (net.kept.add_(1) if h.max() > 50 else 1),
}


@pytest.mark.parametrize("name", cases(WRITES, ["batch norm"]))
def test_writes_to_buffers_are_kept(name):
    model = inside(WRITES[name], norm=nn.BatchNorm1d(WIDTH), kept=torch.ones(WIDTH))
    pipe, reference = compile_with_reference(model, 2, microbatches=1)
    for bias in (0.0, 99.0):
        for each in (pipe, reference):
            each.load_state_dict({"b.bias": torch.full([WIDTH], bias)}, strict=False)
        pipe.step(x := rows())
        reference(x)
    torch.testing.assert_close(pipe.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_buffer_that_traced_code_has_saved_is_left_alone():
    check(around(lambda net, h: net.inner(h * net.inner.kept), inner=untraceable(experts, kept=rows(1))), rows())


def test_a_write_to_a_parameter_is_refused_and_reaches_no_weight():
    model = inside(lambda net, h: h @ net.b.weight.data.zero_())
    with pytest.raises(CaptureError, match="changes a parameter"):
        pipecompile.compile(model, 2, example_inputs=rows())
    assert model.inner.b.weight.all()


def test_a_buffer_that_differs_between_microbatches_after_all():
    inner = untraceable(lambda net, h, x: h + 0 * net.count.add_((x > 50).sum()), count=torch.zeros(()))
    pipe = pipecompile.compile(Net(lambda net, x: net.inner(net.chain(x), x).mean(), inner=inner), 2, microbatches=2)
    pipe.step(rows())
    with pytest.raises(RankError, match=r"differs between micro-batches.*microbatches=1"):
        pipe.step(rows().index_fill(0, torch.tensor([6]), 99))


def test_a_second_derivative_is_refused():
    def penalty(net, h):
        return torch.autograd.grad(net.inner(h).sum(), h, create_graph=True)[0] * h

    with pytest.raises(CaptureError, match="second derivative"):
        pipecompile.compile(around(penalty, inner=untraceable(lambda net, h: h.sin())), 2, example_inputs=rows())


def test_writing_to_a_result_that_is_also_the_argument_is_refused():
    inner = Net(lambda net, h: h if net.a.bias[0].item() < 9 else -h)
    check(around(lambda net, h: net.inner(h).relu_(), inner=inner), rows())
    with pytest.raises(CaptureError, match="returns its argument"):
        pipecompile.compile(around(lambda net, h: net.inner(h).relu_() + h, inner=inner), 2, example_inputs=rows())


def test_a_detached_result_leaves_earlier_layers_without_a_gradient():
    assert "a.weight" not in check(inside(lambda net, h: h.detach()), rows()).gradients()


def test_parametrized_and_pruned_layers_and_a_last_batch_of_one_row():
    model = inside(experts)
    nn.utils.parametrizations.weight_norm(model.inner.b)
    pipe, reference = compile_with_reference(model, 2, microbatches=3)
    for net in (model, reference):
        prune.l1_unstructured(net.inner.c, "weight", 0.3)
    for count in (7, 1):
        assert_step_matches(pipe, reference, rows(count))
        pipe.zero_grad()
        reference.zero_grad()


@pytest.mark.slow
def test_lengths_first_stay_first_with_an_eager_module_and_with_one_row():
    inner = untraceable(lambda net, h: h.cumsum(0))
    pipe, reference = compile_with_reference(around(lambda net, h: net.inner(h), inner=inner), 2, microbatches=3)
    for count in (7, 1):
        assert_step_matches(pipe, reference, rows(5, count))
        assert pipe.plan.microbatches == min(count, 3)


def test_a_mask_may_select_one_element_or_none():
    model = Net(lambda net, x, keep: net.chain(x)[keep].square().sum() + net.a.bias.sum())
    pipe, reference = compile_with_reference(model, 2, microbatches=3)
    for count in (4, 1, 0):
        assert_step_matches(pipe, reference, rows(), torch.arange(7) < count)


@pytest.mark.slow
def test_masks_that_pair_up_different_rows_are_not_split():
    model = Net(lambda net, x, first, second: F.mse_loss(net.chain(x)[first], x[second]))
    pipe, reference = compile_with_reference(model, 2)
    assert_step_matches(pipe, reference, rows(), torch.arange(7) < 3, torch.arange(7) < 3)
    with pytest.warns(PipeCompileWarning, match="pairs up"):
        assert_step_matches(pipe, reference, rows(), torch.arange(7) < 3, torch.arange(7) > 3)


@pytest.mark.slow
def test_memory_is_planned_for_the_microbatch_that_selects_most():
    model, x = Net(lambda net, x, keep: net.chain(x[keep]).square().mean()), rows(8, 512)
    keep = (torch.arange(8) < 2)[:, None].expand(8, 512)
    pipe = pipecompile.compile(model, 2, example_inputs=(x, keep), microbatches=4, optimizer_bytes=0)
    assert max(pipe.profile(x, keep).peak_memory) <= 1.03 * max(pipe.plan.peak_memory)


@pytest.mark.cuda_trace
@pytest.mark.filterwarnings("ignore:.*may mix the rows")
@pytest.mark.parametrize("mixing", [0, 1])
def test_a_module_is_probed_under_the_scripts_settings_and_they_are_kept(mixing, monkeypatch):
    def body(net, h):
        with torch.backends.cudnn.flags(enabled=False):  # which reads allow_tf32
            return net.b(h) + h.mean(0) * mixing

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    pipe = pipecompile.compile(inside(body), 2, example_inputs=rows())
    assert gets_whole_batch(pipe) == mixing
    assert torch.backends.cudnn.allow_tf32


class Sort(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tokens, order, restores):
        ctx.save_for_backward(order)
        ctx.restores = restores
        return tokens[order]

    @staticmethod
    def backward(ctx, gradient):
        if ctx.restores:
            gradient = torch.zeros_like(gradient).index_copy(0, ctx.saved_tensors[0], gradient)
        return gradient, None, None


SORTING = {
    "autograd restores the order": lambda tokens, order: tokens[order],
    "a custom backward restores it": lambda tokens, order: Sort.apply(tokens, order, True),
    "it stays sorted": lambda tokens, order: Sort.apply(tokens, order, False),
    "it stays sorted and is scaled": lambda tokens, order: Sort.apply(2 * tokens, order, False),
}


@pytest.mark.filterwarnings("ignore:.*exact, but")
@pytest.mark.parametrize("is_eager", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", cases(SORTING, ["it stays sorted"]))
def test_a_gradient_in_the_order_of_sorted_tokens(name, is_eager):
    def middle(net, h):
        order = h.flatten(0, 1)[:, 0].detach().sort().indices
        tokens = net.inner(h.flatten(0, 1)) if is_eager else Round.apply(h.flatten(0, 1))
        return torch.zeros_like(tokens).index_copy(0, order, SORTING[name](tokens, order).sin()).view_as(h)

    model = around(middle, inner=untraceable(lambda net, h: net.b(h).tanh()))
    pipe, reference = compile_with_reference(model, 1, microbatches=3, hardware="a100")
    assert_step_matches(pipe, reference, rows(6, 3))
    if is_eager and "restores" in name:
        assert pipe._inspected().staged.trace.joint.coupled is None and pipe.plan.microbatches == 3
