"""The replicas reduce their gradients while a step ends, except under `no_sync`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pipecompile import RankError
from pipecompile.runtime.buckets import Part
from pipecompile.runtime.connections import open_connections
from pipecompile.runtime.context import Context
from tests.support import in_place
from tests.support.eager import (
    assert_same_tensors,
    assert_step_matches,
    compile_with_reference,
    eager_step,
    gradients_of,
)
from tests.support.models import WIDTH, Net, TiedLM, around, rows, text
from tests.support.resuming import QUICK
from tests.support.strict import StrictCluster, StrictTransport, count_reductions


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr("pipecompile.runtime.buckets.SMALL_BYTES", 64)


@pytest.mark.parametrize("depth", [1, 2])
def test_buckets_leave_while_the_last_task_still_adds_to_other_gradients(depth, monkeypatch):
    pipe, reference = compile_with_reference(TiedLM(), 2 * depth, replicas=2, **QUICK)
    events, grad, reduce = [], Context.grad, StrictTransport.reduce

    def adding(ctx, name):
        if ctx._step.state is first.state:
            events.append("add")
        return grad(ctx, name)

    def reducing(transport, parts, group):
        if transport is first.transport and not transport.cluster.is_opening:
            events.append(first.instruction)
        return reduce(transport, parts, group)

    first = pipe._session.cluster.ranks[0]
    monkeypatch.setattr(Context, "grad", adding)
    monkeypatch.setattr(StrictTransport, "reduce", reducing)
    assert_step_matches(pipe, reference, **text())
    posted = [index for index, event in enumerate(events) if event != "add"]
    assert len(posted) > 1 and "add" in events[posted[0] :]
    assert all(events[index].startswith("rank.backward_weight(stage=0") for index in posted)


def test_no_sync_puts_the_reduction_off_until_a_step_or_a_read(monkeypatch):
    pipe, reference = compile_with_reference(model := TiedLM(), 6, replicas=3, **QUICK)
    optimizers = pipe.optimizer(torch.optim.SGD(model.parameters(), 0.1)), torch.optim.SGD(reference.parameters(), 0.1)
    reductions = count_reductions(monkeypatch)

    def reduces(action, *args, **kwargs):
        reductions.clear()
        action(*args, **kwargs)
        return bool(reductions)

    def step(count):
        batch = text(count)
        torch.testing.assert_close(pipe.step(**batch), eager_step(reference, **batch))

    with pipe.no_sync():
        with pipe.no_sync():
            assert not reduces(step, 6)
        assert not reduces(step, 6)
    assert reduces(step, 1)  # the replicas that rest still have terms
    assert reduces(step, 6)
    assert not reduces(pipe.gradients)
    with pipe.no_sync():
        assert not reduces(step, 6)
        assert reduces(optimizers[0].step)
        optimizers[1].step()
        assert_same_tensors(pipe.gradients(), gradients_of(reference))
        for optimizer in optimizers:
            optimizer.zero_grad()
        step(6)
        assert reduces(pipe.clip_grad_norm_, 1e3)
    assert_same_tensors(pipe.gradients(), gradients_of(reference))


def test_a_coupled_loss_reduces_in_its_backward_pass(monkeypatch):
    model = Net(lambda net, x: F.cross_entropy(net.chain(x) @ net.a(x).T, torch.arange(len(x))))
    pipe, reference = compile_with_reference(model, 4, replicas=2, microbatches=2, hardware=QUICK["hardware"])
    reductions = count_reductions(monkeypatch)
    for _ in range(2):
        assert_step_matches(pipe, reference, rows(9))
    assert pipe.report_data()["coupled"] and set(reductions) == {"resume"}


def test_paused_and_replayed_steps_of_a_model_in_place(monkeypatch):
    def script(model, no_sync):
        x, y = in_place.batch()
        with no_sync():
            F.cross_entropy(model(x)["logits"], y).backward()
        assert not reductions
        loss = F.cross_entropy(model(x)["logits"], y)
        loss.backward(retain_graph=True)
        loss.backward()

    model, reductions = in_place.Classifier(), count_reductions(monkeypatch)
    script(reference := copy.deepcopy(model), torch.enable_grad)
    with in_place.in_place(model, gpus=4, replicas=2) as pipe:
        script(model, pipe.no_sync)
        assert set(reductions) == {"resume"}
        torch.testing.assert_close(in_place.everything_of(model), in_place.everything_of(reference))


class Routed(nn.Module):
    """It runs eagerly, and each row uses one of the experts."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, h, choices):
        return torch.stack([self.experts[choice](row) for row, choice in zip(h, choices.tolist(), strict=True)])


def test_a_gradient_that_only_some_replicas_have_or_none():
    model = Net(lambda net, x, choices: net.b(net.routed(net.a(x), choices)).square().mean(), routed=Routed())
    pipe, reference = compile_with_reference(model, 2, replicas=2, **QUICK | {"microbatches": 1})
    assert_step_matches(pipe, reference, rows(4), torch.tensor([0, 0, 1, 1]))
    assert_step_matches(pipe, reference, rows(1), torch.tensor([0]))  # one replica rests, and owns a part of those
    with pipe.no_sync():
        assert_step_matches(pipe, reference, rows(4), torch.tensor([1, 1, 0, 0]))
    assert not any("experts.2" in name for name in pipe.gradients())


def test_a_rank_that_fails_between_two_buckets_posts_the_rest(monkeypatch):
    def failing(ctx, name):
        if reductions and ctx._step.state is pipe._session.cluster.ranks[1].state and ctx._step.final_gradients:
            raise torch.OutOfMemoryError("no room")
        return grad(ctx, name)

    pipe, reference = compile_with_reference(around(lambda net, h: h), 3, replicas=3, **QUICK)
    grad, reductions = Context.grad, count_reductions(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(RankError, match=r"^rank 1 failed in backward_weight") as caught:
        patch.setattr(Context, "grad", failing)
        pipe.step(rows())
    assert "stopped" not in str(caught.value) and pipe.gradients() == {}
    assert_step_matches(pipe, reference, rows())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("root", "different collectives"), ("write", "changed before"), ("absent", "deadlock"), ("group", "not opened")],
)
def test_the_strict_transport_checks_collectives(mistake, message):
    def collective(rank):
        tensor, group = torch.ones(2), range(2 if mistake == "group" else 3)
        if rank.index in group and not (mistake == "absent" and rank.index == 2):
            wait = rank.transport.reduce([Part(tensor, rank.index if mistake == "root" else 0)], group)
            if mistake == "write":
                tensor.zero_()
            wait()

    cluster = StrictCluster(3)
    cluster.call(open_connections, lambda rank: ([], [range(3)]))
    with pytest.raises(RankError, match=message):
        cluster.call(collective, lambda rank: ())
