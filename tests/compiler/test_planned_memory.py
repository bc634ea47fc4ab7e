"""The plan counts every copy of a weight, the optimizer's temporaries, and what CUDA and NCCL take."""

import dataclasses

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile.runtime import optimizer as rank_optimizer
from pipecompile.runtime.profiling import MemoryGauge
from tests.support.models import Net, TiedLM, text

BF16, MIB = torch.bfloat16, 2**20
WIDTH, LAYERS = 256, 8
ELEMENTS = LAYERS * WIDTH**2


@pytest.fixture(autouse=True)
def brief_recuts(monkeypatch):
    monkeypatch.setattr("pipecompile.planner.planning.RECUT_SECONDS", 0.1)


def wide(dtype):
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    model = Net(lambda net, x: net.layers(x).float().square().mean(), layers=layers)
    del model.a, model.b, model.c, model.d
    return model.to(dtype), torch.randn(4, WIDTH, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "options", "bytes_held"),
    [
        (torch.float32, {}, 4 + 4 + 8),
        (torch.float32, {"autocast": BF16}, 4 + 2 + 4 + 8),
        (BF16, {"optimizer_bytes": 4}, 2 + 4 + 4),
        (BF16, {"master_weights": True}, 2 + 4 + 4 + 8),
        (BF16, {"master_weights": True, "grad_dtype": BF16}, 2 + 2 + 4 + 8),
    ],
)
def test_a_whole_iteration_stays_within_the_plan(dtype, options, bytes_held, monkeypatch):
    monkeypatch.setitem(rank_optimizer.CHUNK_ELEMENTS, "cpu", 2 * WIDTH**2)
    model, x = wide(dtype)
    pipe = pipecompile.compile(model, 1, microbatches=2, **options)
    optimizer = pipe.optimizer(torch.optim.AdamW(model.parameters(), foreach=True))
    pipe.step(x)
    optimizer.step()
    optimizer.zero_grad()
    pipe.step(x)
    assert sum(layer.parameter_bytes for layer in pipe.plan.layers) == bytes_held * ELEMENTS

    rank = pipe._session.cluster.ranks[0]
    (shard,) = rank.optimizers.values()
    moments = [each for state in shard.state().values() for each in state.values()]
    with torch.no_grad(), MemoryGauge(torch.device("cpu"), iter([*rank.state.held(), *moments])) as gauge:
        shard.step()
    peak = max(gauge.peak, pipe.profile(x).peak_memory[0])
    assert 0.94 * pipe.plan.peak_memory[0] < peak < 1.0001 * pipe.plan.peak_memory[0]
    assert peak < (bytes_held + 2.1) * ELEMENTS  # a foreach step on all of them at once would take 4 more


@pytest.mark.parametrize(("replicas", "most_owned"), [(2, 4), (3, 3), (16, 1)])
def test_the_plan_counts_the_optimizer_state_that_the_fullest_replica_holds(replicas, most_owned):
    model, x = wide(torch.float32)
    options = {"example_inputs": x.repeat(4, 1), "replicas": replicas, "microbatches": 1, "hardware": "h100"}
    pipe, with_more = (pipecompile.compile(model, replicas, optimizer_bytes=size, **options) for size in (8, 16))
    assert with_more.plan.peak_memory[0] - pipe.plan.peak_memory[0] == 8 * most_owned * WIDTH**2

    optimizer = pipe.optimizer(torch.optim.AdamW(model.parameters()))
    pipe.step(options["example_inputs"])
    optimizer.step()
    shards = [shard for rank in pipe._session.cluster.ranks for shard in rank.optimizers.values()]
    assert max(len(shard.state()) for shard in shards) == most_owned


def test_gradients_narrow_with_a_warning_where_only_that_fits():
    model, x = wide(BF16)
    options = {"example_inputs": x, "optimizer_bytes": 0, "memory_limit": 5 * ELEMENTS}
    with pytest.warns(pipecompile.PipeCompileWarning, match="float32 gradients do not fit"):
        pipe = pipecompile.compile(model, 1, **options)
    pipe.step(x)
    assert pipe.profile(x).peak_memory[0] < 5 * ELEMENTS
    assert pipecompile.compile(model, 1, grad_dtype=BF16, **options).plan.peak_memory[0] < 5 * ELEMENTS
    with pytest.raises(pipecompile.PlanError, match="no plan fits"):
        pipecompile.compile(model, 1, grad_dtype=torch.float32, **options)
    with pytest.raises(pipecompile.PlanError, match="no plan fits"):
        pipecompile.compile(model, 1, **options | {"memory_limit": 3 * ELEMENTS})


def test_a_stored_plan_that_no_longer_fits_keeps_its_cuts_and_warns(tmp_path):
    model, x = wide(BF16)
    options = {"optimizer_bytes": 0, "memory_limit": 2.9 * ELEMENTS}
    plan = pipecompile.compile(model, 2, example_inputs=x, grad_dtype=BF16, **options).plan
    plan.save(path := tmp_path / "plan.json")
    pipecompile.compile(model, 2, plan=path, grad_dtype=BF16).step(x)
    for given, message in (({}, "gradients do not fit"), ({"grad_dtype": BF16, "master_weights": True}, "needs")):
        pipe = pipecompile.compile(model, 2, plan=path, **given)
        with pytest.warns(pipecompile.PipeCompileWarning, match=message):
            pipe.step(x)
        assert pipe.plan == plan


@pytest.mark.parametrize(("replicas", "peers"), [(1, [2, 2, 2, 2]), (6, [4, 4, 4, 4])])
def test_the_context_and_each_peer_take_memory(replicas, peers):
    """The first and the last rank talk to each other too, about the tied weight. Replicas add two neighbours."""
    h100 = pipecompile.Hardware.preset("h100")
    options = {"example_inputs": text(12), "schedule": "1f1b", "microbatches": 2, "replicas": replicas}
    options |= {"recompute": False, "offload": False}
    plan = pipecompile.compile(TiedLM(), 4 * replicas, hardware=h100, **options).plan
    for peak, count in zip(plan.peak_memory, peers, strict=True):
        assert 0 < peak - h100.context_memory - count * h100.connection_memory < MIB
    assert plan.reserved_memory[1] == h100.context_memory + peers[1] * h100.connection_memory

    small = dataclasses.replace(h100, memory=plan.reserved_memory[1])
    with pytest.raises(pipecompile.PlanError, match="the CUDA context and NCCL's buffers"):
        pipecompile.compile(TiedLM(), 4 * replicas, hardware=small, **options)


def test_a_limit_far_below_the_devices_memory_is_for_the_tensors_alone():
    low, high = (
        pipecompile.compile(TiedLM(), 2, example_inputs=text(), hardware="h100", memory_limit=limit)
        for limit in ("1MiB", "78GiB")
    )
    assert low.plan.reserved_memory == (0, 0) and max(low.plan.peak_memory) <= MIB
    assert min(high.plan.reserved_memory) > 384 * MIB
    assert low.report_data()["hardware"] == high.report_data()["hardware"] == "h100"
    assert "CUDA context" in high.report() and "CUDA context" not in low.report()
    reopened = pipecompile.compile(TiedLM(), 2, example_inputs=text(), plan=high.plan, memory_limit="1MiB")
    assert reopened.plan.reserved_memory == (0, 0)


def test_an_optimizer_that_takes_all_gradients_at_once_is_held_to_the_limit():
    model, x = wide(BF16)
    options = {"example_inputs": x, "master_weights": True, "grad_dtype": BF16, "optimizer_bytes": 0}
    limit = 1.05 * pipecompile.compile(model, 1, **options).plan.peak_memory[0]
    with pytest.raises(pipecompile.PlanError, match="optimizer_bytes=5"):
        pipecompile.compile(model, 1, memory_limit=limit, **options).optimizer(
            torch.optim.Adafactor(model.parameters())
        )
