"""Each step checks that the modules which run eagerly have kept its rows apart."""

import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pipecompile
from pipecompile import CaptureError, PipeCompileWarning, RankError
from pipecompile.driver import launch
from pipecompile.runtime import eager_commands
from tests.support.custom_gradients import experts, hooked
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import WIDTH, Net, rows
from tests.support.strict import StrictCluster
from tests.support.sweeps import cases

pytestmark = pytest.mark.models
QUICK = {"hardware": "a100", "schedule": "1f1b"}


def flagged(body, **extras):
    """`body(net, h, flags)` runs eagerly. The rows that are flagged are those whose input begins with 9."""

    def forward(net, x):
        h = net.a(x)
        return net.b(net.inner(h, h[:, 0] * 0 + x[:, 0] == 9)).square().mean()

    return Net(forward, inner=Net(body, **extras))


def with_flags(*indices, count=6):
    x = rows(count)
    x[list(indices), 0] = 9
    return x


def with_capacity(net, h, flags, capacity=2):
    kept = flags.nonzero()[:capacity, 0]
    return h.index_add(0, kept, net.b(h[kept]))


def behind_a_closed_gate(net, h, flags):
    return h + net.gate * with_capacity(net, h, flags)


def in_a_hook(net, h, flags):
    count = len(flags.nonzero())
    return hooked(h * 1, lambda gradient: gradient / max(count - 1, 1))


LATER = {
    "a capacity": (with_capacity, "results"),
    "a branch on all rows": (lambda net, h, flags: h * 2 if len(flags.nonzero()) else h, "results"),
    "behind a closed gate": (behind_a_closed_gate, "gradients"),
    "in a hook": (in_a_hook, "gradients"),
    "beside dropout": (lambda net, h, flags: with_capacity(net, F.dropout(h), flags), "results"),
}


@pytest.mark.parametrize("name", cases(LATER, ["a capacity", "behind a closed gate", "beside dropout"]))
def test_rows_that_mix_only_in_a_later_batch_leave_no_gradient(name):
    body, what = LATER[name]
    pipe = pipecompile.compile(flagged(body, gate=nn.Parameter(torch.zeros(()))), 2, microbatches=3, **QUICK)
    pipe.step(with_flags())
    with pytest.raises(CaptureError, match=rf"inner mixes the rows.*its {what}.*test_eager_checks.py:\d+.*batches=1"):
        pipe.step(with_flags(0, 1, 2))
    assert pipe.gradients() == {}
    pipe.step(with_flags())


@pytest.mark.slow
def test_a_forward_call_is_checked_too():
    pipe = pipecompile.compile(flagged(with_capacity), 2, microbatches=3, **QUICK)
    pipe(with_flags())
    with pytest.raises(CaptureError, match="inner mixes the rows"):
        pipe(with_flags(0, 1, 2))


@pytest.mark.slow
def test_a_size_that_is_passed_in_has_the_whole_batchs_value():
    def forward(net, x):
        h = net.a(x)
        return net.inner(h, h[:, 0] * 0 + x[:, 0] == 9, x.shape[0] // 2).square().mean()

    pipe, reference = compile_with_reference(Net(forward, inner=Net(with_capacity)), 2, microbatches=3, **QUICK)
    for flags in ((), (0, 2, 4)):
        assert_step_matches(pipe, reference, with_flags(*flags))
    with pytest.raises(CaptureError, match="inner mixes the rows"):
        pipe.step(with_flags(0, 1))


def hand_out(net, h, counts, images):
    used, result = 0, []
    for row, count in zip(h, counts.tolist(), strict=True):
        result.append(row + sum(images[used + index] for index in range(count)))
        used += count
    return torch.stack(result)


def test_entries_that_are_handed_out_to_other_rows():
    model = Net(lambda net, x, *rest: net.b(net.inner(net.a(x), *rest)).square().mean(), inner=Net(hand_out))
    pipe, reference = compile_with_reference(model, 2, microbatches=4, **QUICK)
    assert_step_matches(pipe, reference, rows(4), torch.tensor([1, 1, 1, 1]), rows(4))
    for counts in ([0, 1, 1, 2], [2, 1, 1, 0]):
        with pytest.raises(CaptureError, match=r"on a micro-batch it raises IndexError at test_eager_checks.py:\d+"):
            pipe.step(rows(4), torch.tensor(counts), rows(4))
    with pytest.raises(RankError, match=r"forward of stage \d, micro-batch 1, at test_eager_checks.py:\d+"):
        pipe.step(rows(4), torch.tensor([1, 2, 1, 1]), rows(4))  # eager fails too


def test_replicas_are_checked_together_while_that_is_cheap(monkeypatch):
    pipe = pipecompile.compile(flagged(with_capacity), 2, replicas=2, microbatches=1, **QUICK)
    pipe.step(with_flags())
    with pytest.raises(CaptureError, match=r"inner mixes the rows.*replicas=1"):
        pipe.step(with_flags(0, 1, 5))
    monkeypatch.setattr(eager_commands, "MOST_SENT_BYTES", 10)
    with pytest.raises(PipeCompileWarning, match="cannot be checked, since its arguments are too large"):
        pipe.step(with_flags())
    assert pipe.gradients() == {}


def noisy(draw):
    return lambda net, h, flags: experts(net, h) + draw(h)


def jitter(h):
    return h * torch.empty_like(h).uniform_(0.9, 1.1) + torch.randn_like(h) * torch.rand(len(h), 1, device=h.device)


NOISE = {
    "inside the experts": lambda net, h, flags: experts(net, h).index_put((h[:, 0] > 0,), F.dropout(h[h[:, 0] > 0])),
    "before a layer that is zero": noisy(lambda h: F.dropout(h) * 0),
    "dropout": noisy(lambda h: F.dropout(h, 0.2)),
    "jitter": noisy(jitter),
    "attention": noisy(lambda h: F.scaled_dot_product_attention(*[h.view(-1, 1, 2, 4)] * 3, dropout_p=0.2).view_as(h)),
}


@pytest.mark.parametrize("name", cases(NOISE, ["jitter"]))
def test_random_numbers_for_each_row_are_no_mixing(name):
    pipe = pipecompile.compile(flagged(NOISE[name]), 2, microbatches=3, **QUICK)
    pipe.step(with_flags())
    assert pipe.plan.microbatches == 3 and pipe._inspected().staged.trace.joint.coupled is None


@pytest.mark.slow
def test_dropout_in_a_branch_that_the_probe_did_not_take_is_no_mixing():
    model = flagged(lambda net, h, flags: h.index_put((flags,), F.dropout(h[flags.nonzero()[:, 0]])))
    pipe = pipecompile.compile(model, 2, microbatches=3, **QUICK)
    pipe.step(with_flags())
    pipe.step(with_flags(0, 2, 5))


@pytest.mark.slow
def test_random_numbers_that_cannot_be_repeated_warn_once():
    def body(net, h, flags):
        return F.dropout(h) * random.random() * net.a.bias[0].item()

    pipe = pipecompile.compile(flagged(body), 2, microbatches=3, **QUICK)
    with pytest.warns(PipeCompileWarning, match="cannot be checked, since it draws random numbers"):
        pipe.step(with_flags())
    pipe.step(with_flags())


def test_rounding_that_changes_a_decision_is_no_mixing():
    def body(net, h, flags):
        """Its kernel's last bit depends on the number of rows, and that decides between two layers."""
        score = 1 + (len(h) % 4 == 0) * torch.finfo(h.dtype).eps * flags.to(h.dtype)
        return torch.where((score.float() > 1)[:, None], net.b(h), net.c(h)) * net.a.bias[0].item()

    pipe = pipecompile.compile(flagged(body), 2, microbatches=4, **QUICK)
    pipe.step(with_flags(count=8))
    pipe.step(with_flags(3, count=8))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"autocast": torch.bfloat16}, {"recompute": True, "offload": True}])
def test_a_loop_over_experts_stays_quiet(options):
    model = Net(lambda net, x: net.b(net.inner(net.a(x))).square().mean(), inner=Net(experts))
    pipe = pipecompile.compile(model, 2, microbatches=4, **QUICK | options)
    for _ in range(3):
        pipe.step(torch.randn(8, 16, WIDTH))


OVERFLOWS = {"count": 0}


def counts_in_a_list(net, h, flags):
    if len(flags.nonzero()):
        net.history.append(1)
    return h * (1 + len(net.history) // 9)


def counts_in_a_global(net, h, flags):
    if len(flags.nonzero()):
        OVERFLOWS["count"] += 1
    return h


@pytest.mark.parametrize(
    ("body", "changed"),
    [(counts_in_a_list, "history"), pytest.param(counts_in_a_global, "OVERFLOWS", marks=pytest.mark.slow)],
)
def test_python_state_that_changes_only_in_a_later_batch(body, changed):
    pipe = pipecompile.compile(flagged(body, history=[]), 1, microbatches=1, **QUICK)
    pipe.step(with_flags())
    with pytest.raises(PipeCompileWarning, match=rf"inner runs eagerly.*it changed .*{changed}"):
        pipe.step(with_flags(1))


def test_an_unseeded_generator_is_refused():
    model = flagged(lambda net, h, flags: h * np.random.default_rng().random() * net.a.bias[0].item())
    with pytest.raises(CaptureError, match="gives other results when it is run again"):
        pipecompile.compile(model, 1, example_inputs=with_flags(), **QUICK)


@pytest.mark.slow
@pytest.mark.processes
def test_workers_draw_as_this_process_does_name_the_users_line_and_notice_a_patch(monkeypatch):
    def body(net, h, flags):
        if len(flags.nonzero()):
            raise ValueError("flagged")
        return net.act(h) * random.random() * np.random.rand() * torch.rand([]).item()

    def losses(pipe):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [pipe.step(x) for _ in range(2)]

    x, model = with_flags(), flagged(body, act=nn.Softsign())
    with monkeypatch.context() as patch:
        patch.setattr(launch, "open_cluster", lambda options, kind: StrictCluster(1, kind))
        expected = losses(pipecompile.compile(model, 1, microbatches=2, device="cpu", **QUICK))
    with pipecompile.compile(model, 1, microbatches=2, device="cpu", **QUICK) as pipe:
        torch.testing.assert_close(losses(pipe), expected)
        with pytest.raises(RankError, match=r"at test_eager_checks.py:\d+\n +raise ValueError"):
            pipe.step(with_flags(1))
        monkeypatch.setattr(F, "softsign", lambda h: h.tanh())
        with pytest.raises(PipeCompileWarning, match=r"torch.nn.functional.softsign, which the script has replaced"):
            pipe(x)


def test_a_weight_that_a_module_in_the_coupled_part_leaves_unused_gets_no_gradient():
    model = flagged(lambda net, h, flags: net.c(h) if len(flags.nonzero()) else net.d(h) - h.mean(0))
    pipe, reference = compile_with_reference(model, 2, microbatches=3, **QUICK)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*exact, but slow")
        for flags in ((), (1,)):
            assert_step_matches(pipe, reference, with_flags(*flags))
    assert pipe._inspected().staged.trace.joint.coupled is not None
