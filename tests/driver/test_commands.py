"""An iteration takes few round trips, and nothing can tell that some of its commands were deferred."""

import copy
import random
import weakref

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import PipeCompileError, PipeCompileWarning, RankError
from pipecompile.driver.commands import CommandQueue
from pipecompile.runtime.rank import Rank
from tests.support.eager import assert_same_tensors, eager_step, gradients_of
from tests.support.models import WIDTH, Net, TiedLM, text
from tests.support.resuming import QUICK
from tests.support.strict import StrictCluster


class Twins:
    """A pipeline and its eager twin, with tied weights. Each method acts on both, and compares what it can see."""

    def __init__(self, gpus=4, replicas=2, kind=torch.optim.SGD, **options):
        self.model = TiedLM()
        self.reference = copy.deepcopy(self.model)
        self.pipe = pipecompile.compile(self.model, gpus, replicas=replicas, device="cpu", **QUICK | options)
        self.ours = self.pipe.optimizer(kind(self.model.parameters(), lr=0.1))
        self.theirs = kind(self.reference.parameters(), lr=0.1)
        self.pipe._warned_of_old_gradients = True  # these tests add to applied gradients on purpose

    def step(self):
        batch = text()
        torch.testing.assert_close(self.pipe.step(**batch), eager_step(self.reference, **batch))

    def forward(self):
        batch = text()
        torch.testing.assert_close(self.pipe(**batch), self.reference(**batch))

    def clip(self, limit=0.05):
        norm = nn.utils.clip_grad_norm_(self.reference.parameters(), limit)
        torch.testing.assert_close(self.pipe.clip_grad_norm_(limit), norm)

    def clip_harder(self):
        self.clip(0.01)

    def update(self):
        self.ours.step()
        self.theirs.step()

    def zero(self):
        self.ours.zero_grad()
        self.theirs.zero_grad()

    def fill_with_zeros(self):
        self.pipe.zero_grad(set_to_none=False)
        self.reference.zero_grad(set_to_none=False)

    def check_gradients(self):
        torch.testing.assert_close(self.pipe.gradients(), gradients_of(self.reference))

    def check_weights(self):
        assert_same_tensors(self.pipe.state_dict(), self.reference.state_dict())

    def iterate(self):
        self.step()
        self.clip()
        self.update()
        self.zero()

    def run_at_random(self, count):
        actions = [self.step, self.clip, self.update] * 2
        actions += [self.forward, self.clip_harder, self.zero, self.fill_with_zeros]
        actions += [self.check_gradients, self.check_weights]
        for action in random.Random(0).choices(actions, k=count):
            action()
        self.check_gradients()
        self.check_weights()


def record_round_trips(pipe, monkeypatch):
    """Under torchrun an agreement, too, makes every process wait for the others."""
    cluster, trips = pipe._session.cluster, []
    call = cluster.call

    def recording(command, *rest):
        trips.append(command.__name__)
        return call(command, *rest)

    monkeypatch.setattr(cluster, "call", recording)
    for name in ("agree", "from_first", "gather"):
        monkeypatch.setattr(cluster, name, lambda *arguments, name=name: trips.append(name))
    return trips


@pytest.mark.parametrize(
    "options",
    [{}, {"autocast": torch.float16}, {"kind": torch.optim.Adafactor, "split_layers": {"head": 2}}],
    ids=["replicas", "loss scaling", "an optimizer that gathers shards"],
)
def test_clipping_the_update_and_zeroing_take_two_round_trips(options, monkeypatch):
    twins = Twins(**options)
    pipe, optimizer = twins.pipe, twins.ours

    def iterate(clips):
        pipe.step(**text())
        if clips:
            assert pipe.clip_grad_norm_(0.01) > 0.01
        optimizer.step()
        optimizer.zero_grad()

    iterate(clips=True)
    trips = record_round_trips(pipe, monkeypatch)
    iterate(clips=True)
    assert trips == ["agree", "run", "gradient_norms", "step_optimizer"]
    trips.clear()
    iterate(clips=False)
    overflow_check = ["gradient_norms"] if "autocast" in options else []
    assert trips == ["agree", "run", *overflow_check, "step_optimizer"]


def test_gradients_are_reduced_once_per_update(monkeypatch):
    twins, reductions, reduce = Twins(), [], Rank.reduce_gradients

    def counting(rank, transfers):
        reductions.append(rank.index)
        reduce(rank, transfers)

    monkeypatch.setattr(Rank, "reduce_gradients", counting)
    for _ in range(3):
        twins.step()
    twins.clip()
    twins.update()
    assert sorted(reductions) == [0, 1, 2, 3]


def test_calls_in_any_order_follow_eager():
    Twins().run_at_random(120)


def test_a_save_a_load_and_a_profile_in_between(tmp_path):
    twins = Twins()
    twins.step()
    twins.clip()
    twins.pipe.save(tmp_path, twins.ours)
    saved = copy.deepcopy(twins.reference.state_dict())
    twins.clip_harder()
    twins.pipe.profile(**text())
    twins.update()
    twins.check_weights()

    twins.clip(0.001)
    twins.pipe.load(tmp_path, twins.ours)  # which clears the gradients that were still to be scaled
    twins.reference.load_state_dict(saved)
    twins.reference.zero_grad()
    twins.check_gradients()
    twins.iterate()
    twins.check_weights()


def test_hooks_see_clipped_gradients_and_then_broadcast_weights():
    twins, calls = Twins(), []
    twins.ours.register_step_pre_hook(lambda *arguments: calls.append(twins.check_gradients()))
    twins.ours.register_step_post_hook(lambda *arguments: calls.append((twins.check_weights(), twins.forward())))
    twins.step()
    twins.clip()
    twins.theirs.step()
    twins.ours.step()
    assert len(calls) == 2


def test_a_grad_scaler_refuses_and_changes_nothing():
    twins, scaler = Twins(), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    twins.step()
    twins.clip()
    with pytest.raises(AssertionError, match="No inf checks"):
        scaler.step(twins.ours)
    twins.check_gradients()
    twins.check_weights()


def test_zeroing_follows_a_parameter_that_is_renamed_before_the_next_command():
    twins = Twins()
    twins.step()
    twins.zero()
    for model in (twins.model, twins.reference):
        model.blocks[1], model.blocks[2] = model.blocks[2], model.blocks[1]
    twins.step()
    twins.check_gradients()


class Picky(torch.optim.SGD):
    """It refuses the embedding, on its owner alone, after it has updated all else."""

    def step(self, closure=None):
        (group,) = self.param_groups
        refused = [weight for weight in group["params"] if group.get("refuses") and weight.shape == (11, WIDTH)]
        for weight in group["params"]:
            if weight.grad is not None and all(weight is not other for other in refused):
                weight.data -= group["lr"] * weight.grad
        if refused:
            raise ArithmeticError("not this one")


def assert_survives_an_optimizer_that_raises(twins):
    twins.step()
    twins.clip()
    for optimizer in (twins.ours, twins.theirs):
        optimizer.param_groups[0]["refuses"] = True
    with pytest.raises(ArithmeticError):
        twins.theirs.step()
    with pytest.raises(RankError, match="not this one") as caught:
        twins.ours.step()
    assert "stopped" not in str(caught.value)
    twins.check_gradients()  # scaled once
    twins.check_weights()
    twins.forward()  # on every copy
    for optimizer in (twins.ours, twins.theirs):
        optimizer.param_groups[0]["refuses"] = False
    twins.iterate()
    twins.check_weights()


def test_an_optimizer_that_raises_on_one_rank_leaves_the_copies_equal():
    assert_survives_an_optimizer_that_raises(Twins(kind=Picky))


def test_the_model_is_stale_after_an_update_that_raised():
    twins = Twins(2, 1, Picky)
    twins.ours.param_groups[0]["refuses"] = True
    twins.step()
    with pytest.raises(RankError):
        twins.ours.step()
    with pytest.warns(PipeCompileWarning, match="behind"):
        twins.model.state_dict()


@pytest.mark.processes
def test_on_real_workers():
    twins = Twins(2, 2, Picky)
    with twins.pipe:
        assert_survives_an_optimizer_that_raises(twins)
        twins.run_at_random(60)
        twins.step()
        twins.clip()
        twins.zero()
    with pytest.raises(PipeCompileError, match="closed"):  # with two commands still deferred
        twins.pipe.gradients()


def test_clipping_decides_an_overflow_as_if_it_had_been_done_at_once():
    """Each row's gradient fits float16. Their sum does only once it is clipped."""
    model = Net(lambda net, x: net.a(x).float().sum()).half()
    pipe = pipecompile.compile(model, 1, autocast=torch.float16, **QUICK | {"microbatches": 8})
    optimizer = pipe.optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    for limit, is_applied in ((1e9, False), (1.0, True)):
        pipe._session.gradients.loss_scale.value = 1.0
        pipe.step(torch.full((8, WIDTH), 1e4).half())
        pipe.clip_grad_norm_(limit)
        optimizer.step()
        optimizer.zero_grad()
        assert torch.equal(pipe.state_dict()["a.weight"], model.a.weight) != is_applied


def watch_gradients(pipe):
    ranks = pipe._session.cluster.ranks
    return [weakref.ref(gradient.untyped_storage()) for rank in ranks for gradient in rank.state.gradients().values()]


def test_zeroed_gradients_are_freed_before_the_next_step_starts(monkeypatch):
    twins, alive, run = Twins(), {}, Rank.run
    twins.step()
    gradients = watch_gradients(twins.pipe)
    twins.zero()

    def noting(rank, *arguments):
        alive[rank.index] = len(rank.state.gradients())
        return run(rank, *arguments)

    monkeypatch.setattr(Rank, "run", noting)
    twins.step()
    assert alive == dict.fromkeys(range(4), 0)
    assert gradients and all(gradient() is None for gradient in gradients)


def test_a_deferred_command_runs_once_whether_or_not_a_failed_call_reached_the_ranks():
    commands, runs = CommandQueue(StrictCluster(2)), []
    commands.defer(lambda rank: runs.append(rank.index))
    with pytest.raises(ZeroDivisionError):
        commands.call(Rank.drop, lambda rank: (1 / 0,))
    assert runs == []
    with pytest.raises(RankError, match="ZeroDivisionError"):
        commands.call(lambda rank: 1 / rank.index, lambda rank: ())
    commands.flush()
    assert sorted(runs) == [0, 1]


def test_a_deferred_command_that_fails_stops_the_ranks():
    commands = CommandQueue(StrictCluster(2))
    commands.defer(lambda rank: 1 / rank.index)
    with pytest.raises(RankError, match=r"(?s)ZeroDivisionError.*The ranks have stopped"):
        commands.flush()
