"""An iteration takes few round trips, and nothing can tell that some of its commands were deferred."""

import copy
import weakref
from functools import partial

import pytest
import torch

import pipecompile
from pipecompile import PipeCompileError, PipeCompileWarning, RankError
from pipecompile.driver.commands import CommandQueue
from pipecompile.runtime.rank import Rank
from tests.support.eager import left_in_model
from tests.support.launching import run, torchrun
from tests.support.models import WIDTH, Net, TiedLM, text
from tests.support.resuming import QUICK
from tests.support.strict import StrictCluster
from tests.support.twins import Picky, Twins, assert_survives_an_optimizer_that_raises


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


@pytest.mark.cuda_trace
def test_a_gpu_begins_to_scale_the_gradients_before_clipping_returns(monkeypatch):
    pipe = pipecompile.compile(TiedLM(), 2, **QUICK)
    pipe.step(**text())
    trips = record_round_trips(pipe, monkeypatch)
    assert pipe.clip_grad_norm_(0.01) > 0.01
    assert pipe.clip_grad_norm_(1.0) == pytest.approx(0.01, rel=1e-4)
    assert trips == ["gradient_norms", "catch_up", "gradient_norms"]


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
    with pytest.raises(AssertionError, match="No inf checks"), pytest.warns(PipeCompileWarning, match="on the ranks"):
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
@pytest.mark.slow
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


@pytest.mark.slow
def test_under_torchrun():
    assert run(*torchrun(2), "tests/scripts/deferred_commands.py").split() == ["done"] * 2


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
        assert torch.equal(pipe.state_dict()["a.weight"], left_in_model(model.a.weight)) != is_applied


def watch_gradients(pipe):
    ranks = pipe._session.cluster.ranks
    return [weakref.ref(gradient.untyped_storage()) for rank in ranks for gradient in rank.state.gradients().values()]


def test_zeroed_gradients_are_freed_before_the_next_step_starts(monkeypatch):
    twins, alive, run_step = Twins(), {}, Rank.run
    twins.step()
    gradients = watch_gradients(twins.pipe)
    twins.zero()

    def noting(rank, *arguments):
        alive[rank.index] = len(rank.state.gradients())
        return run_step(rank, *arguments)

    monkeypatch.setattr(Rank, "run", noting)
    twins.step()
    assert alive == dict.fromkeys(range(4), 0)
    assert gradients and all(gradient() is None for gradient in gradients)


def test_zeroed_gradients_are_freed_before_the_model_is_traced_again():
    """Tracing may run modules on the device."""
    twins, alive = Twins(2, 1), []
    twins.step()
    gradients = watch_gradients(twins.pipe)
    twins.zero()
    twins.model.blocks.register_forward_pre_hook(partial(note_alive, gradients, alive.append))
    with pytest.raises(pipecompile.CaptureError, match="enough"):
        twins.step()
    assert alive == [0]


def note_alive(gradients, note, *hook_arguments):
    note(sum(gradient() is not None for gradient in gradients))
    raise pipecompile.CaptureError("that is enough")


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
