"""Data parallelism over pipelines."""

import copy
from itertools import chain

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import PipeCompileWarning
from pipecompile.driver.data_shards import joined
from pipecompile.runtime.exchange import in_rounds
from pipecompile.runtime.rank import Rank
from tests.support.eager import (
    assert_loop_matches,
    assert_same_tensors,
    assert_step_matches,
    compile_with_reference,
    eager_loop,
    gradients_of,
)
from tests.support.models import WIDTH, Tangle, TiedLM, around, mlp, rows, tangled_batch, text
from tests.support.zoo import ZOO


def ranks_of(pipe):
    return pipe._session.cluster.ranks


@pytest.mark.parametrize(
    ("gpus", "replicas", "options"),
    [
        (4, 2, {}),
        pytest.param(4, 2, {"schedule": "zbv", "microbatches": 2, "offload": True}, marks=pytest.mark.slow),
        pytest.param(3, 3, {}, marks=pytest.mark.slow),
        pytest.param(6, 3, {"schedule": "1f1b"}, marks=pytest.mark.slow),
    ],
)
def test_training_follows_eager_with_tied_weights_and_uneven_padding(gpus, replicas, options):
    pipe, reference = compile_with_reference(model := TiedLM(), gpus, replicas=replicas, **options)
    optimizers = [pipe.optimizer(torch.optim.AdamW(model.parameters())), torch.optim.AdamW(reference.parameters())]
    for count in (8, 7, 1, 2, 5):
        for _ in range(2):
            assert_step_matches(pipe, reference, **text(count))
        torch.testing.assert_close(pipe.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_tensors(pipe.state_dict(), reference.state_dict())
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers))
    batch = text(7)
    torch.testing.assert_close(pipe(**batch), reference(**batch))
    torch.testing.assert_close(
        pipe.step_with((), batch, outputs=["logits"]).outputs["logits"], reference(**batch)["logits"]
    )
    assert pipe.plan.ranks == gpus // replicas


@pytest.mark.parametrize("name", ["gpt2", "t5", "mixtral"])
@pytest.mark.slow
def test_stock_models(name):
    model, inputs = ZOO[name]()
    pipe, reference = compile_with_reference(model, 4, replicas=2, schedule="1f1b")
    assert_step_matches(pipe, reference, **inputs)


@pytest.mark.slow
def test_skips_frozen_layers_and_late_inputs():
    pipe, reference = compile_with_reference(Tangle(), 6, replicas=2, microbatches=2, schedule="interleaved")
    for count in (9, 3):
        assert_step_matches(pipe, reference, *tangled_batch(count))


def test_a_replica_has_neighbouring_ranks_its_own_rows_and_a_part_of_the_optimizer(monkeypatch):
    pipe, seen, run = pipecompile.compile(model := mlp(), 4, replicas=2, microbatches=2, schedule="1f1b"), {}, Rank.run
    monkeypatch.setattr(Rank, "run", lambda rank, share, *rest: run(rank, seen.setdefault(rank.index, share), *rest))
    optimizer = pipe.optimizer(torch.optim.Adam(model.parameters()))
    pipe.step(x := rows(7))
    optimizer.step()
    assert [seen[rank].rows for rank in range(4)] == [[range(2), range(2, 4)]] * 2 + [[range(4, 6), range(6, 7)]] * 2
    assert torch.equal(seen[2].inputs["inputs.0"].tensor, x[4:])
    for first, second in zip(ranks_of(pipe)[:2], ranks_of(pipe)[2:], strict=True):
        torch.testing.assert_close(first.state.tensors, second.state.tensors, rtol=0, atol=0)
    stepped = [list(rank.optimizer_state(0)) for rank in ranks_of(pipe)]
    assert all(stepped)
    assert sorted(chain(*stepped)) == sorted(dict(model.named_parameters()))


@pytest.mark.parametrize("count", [2, 4, 8])
def test_every_round_of_a_reduction_keeps_all_replicas_busy(count):
    transfers = in_rounds(("w", source, target) for source in range(count) for target in range(count))
    assert len(transfers) == count * (count - 1)
    for first in range(0, len(transfers), count // 2):
        assert sorted(rank for transfer in transfers[first : first + count // 2] for rank in transfer[:2]) == list(
            range(count)
        )


@pytest.mark.slow
def test_dropout_is_that_of_one_pipeline_with_the_same_microbatches():
    model, batch, gradients = TiedLM(dropout=0.5), text(8), []
    for gpus, replicas in ((2, 1), (4, 2)):
        pipe = pipecompile.compile(model, gpus, replicas=replicas, microbatches=4 // replicas)
        torch.manual_seed(3)
        pipe.step(**batch)
        gradients.append(pipe.gradients())
    assert_same_tensors(*gradients)


def test_batch_norm_keeps_the_whole_batchs_running_statistics_in_every_replica():
    model, x = around(lambda net, h: net.norm(h), norm=nn.BatchNorm1d(WIDTH)), rows(16)
    pipe, looped = compile_with_reference(model, 4, replicas=2, microbatches=2)
    whole = copy.deepcopy(model)
    with pytest.warns(PipeCompileWarning, match="microbatches=1 and replicas=1"):
        pipe.step(x)
    eager_loop(looped, 4, x)
    assert_same_tensors(pipe.gradients(), gradients_of(looped), 1e-3)
    whole(x)
    torch.testing.assert_close(pipe.eval()(x), whole.eval()(x))


def test_rows_that_cannot_be_split_stay_in_one_replica(monkeypatch):
    monkeypatch.setattr("pipecompile.passes.microbatch.split_batch.MOST_COUPLED_WEIGHTS", 10)
    model = around(lambda net, h: h - h.mean(0))
    pipe, reference = compile_with_reference(model, 4, replicas=2)
    optimizers = [
        pipe.optimizer(torch.optim.SGD(model.parameters(), 0.1)),
        torch.optim.SGD(reference.parameters(), 0.1),
    ]
    with pytest.warns(PipeCompileWarning, match="one micro-batch"):
        assert_loop_matches(pipe, reference, rows())
    for optimizer in optimizers:
        optimizer.step()
    assert_same_tensors(pipe.state_dict(), reference.state_dict())


def test_a_failure_in_one_replica_undoes_the_step_in_all():
    pipe, reference = compile_with_reference(TiedLM(), 4, replicas=2, schedule="1f1b", schedule_tokens=False)
    batch = text()
    batch["labels"][-1, -1] = 99
    with pytest.raises(pipecompile.RankError) as caught:
        pipe.step(**batch)
    assert (caught.value.rank, pipe.gradients()) == (3, {})
    assert_step_matches(pipe, reference, **text())


def test_the_plan_and_the_profile_are_of_one_pipeline_and_its_rows():
    options = {"microbatches": 4, "hardware": "a100", "optimizer_bytes": 0}
    pipe = pipecompile.compile(mlp(), 4, replicas=2, example_inputs=rows(16), **options)
    alone = pipecompile.compile(model := mlp(), 2, example_inputs=rows(8), **options)
    to_the_other_replica = alone.plan.hardware[0].connection_memory
    assert pipe.plan.timeline == alone.plan.timeline
    for stage in alone.stages:
        bucket = sum(model.get_parameter(name).nbytes for name in stage.parameter_names)  # all are small, so packed
        assert pipe.plan.peak_memory[stage.rank] == alone.plan.peak_memory[stage.rank] + to_the_other_replica + bucket
    assert pipe.profile(rows(16)).peak_memory == alone.profile(rows(8)).peak_memory
    assert "one of 2 replicas" in pipe.report()
    again, reference = compile_with_reference(mlp(), 6, replicas=3, plan=pipe.plan)
    assert_step_matches(again, reference, rows(13))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"replicas": 3}, ValueError, "multiple of 3"),
        ({"replicas": 0}, ValueError, "replicas must be from 1"),
        ({"replicas": 2.0}, TypeError, "whole number"),
        ({"replicas": 2, "hardware": ["a100"] * 4}, ValueError, "4 entries for 2 ranks in a pipeline"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        pipecompile.compile(mlp(), 4, **options)


def test_joining_reads_batch_axes_as_a_step_does():
    part = {"memory": [torch.ones(5, 2)], "sample": {"ids": torch.ones(5, 2), "mask": torch.ones(5, 5)}}
    whole = joined([part, part], {"memory": 1, "sample": 1, "sample.mask": None}, {})
    assert [each.shape for each in (*whole["memory"], *whole["sample"].values())] == [(5, 4), (5, 4), (5, 5)]
    with pytest.raises(ValueError, match="cannot tell which tensor"):
        joined([(torch.ones(5, 2),)] * 2, {"source": 1}, {})
    with pytest.raises(ValueError, match="'ids' differs between the replicas"):
        joined([{"ids": torch.arange(count).numpy()} for count in (2, 3)], {}, {})


def test_parts_are_joined_and_padded():
    parts = [
        {"ids": torch.ones(count, length), "pair": (torch.zeros(2, count), "same"), "scale": torch.tensor(2.0)}
        for count, length in ((2, 3), (1, 2))
    ]
    whole = joined(parts, {0: 1}, {"ids": -1})
    assert whole["ids"].tolist() == [[1, 1, 1], [1, 1, 1], [1, 1, -1]]
    assert (whole["pair"][0].shape, whole["pair"][1], whole["scale"]) == ((2, 3), "same", 2)
    with pytest.raises(ValueError, match=r"padding=\{'ids': 0\}"):
        joined(parts, {0: 1}, {})
    for differing in ([{"count": 1}, {"count": 2}], [{"a": 1}, {"b": 1}], [torch.tensor(1), torch.tensor(2)]):
        with pytest.raises(ValueError, match="differs between the replicas"):
            joined(differing, {}, {})
    pipe = pipecompile.compile(mlp(), 4, replicas=2)
    assert pipe.data_shard == (0, 1)
    assert pipe.join_batch(parts[0]) is parts[0]
