"""What test_torchrun.py runs on every rank."""

import copy
import os
import queue
import random
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_model
from torch import nn

import pipecompile
from pipecompile.runtime.rank import Rank
from tests.support.eager import assert_same_tensors, assert_step_matches
from tests.support.models import Net, TiedLM, mlp, rows, text
from tests.support.resuming import Run, assert_identical

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
reference = TiedLM()
model = copy.deepcopy(reference) if rank == 0 else TiedLM()  # rank 0's weights must win
torch.manual_seed(1)

with pytest.raises(ValueError, match="torchrun started"):
    pipecompile.compile(model, ranks + 1, device="cpu")
with pytest.raises(pipecompile.PlanError, match="split_at makes 5 stages"):
    pipecompile.compile(
        model, ranks, example_inputs=text(), split_at=[f"blocks.{i}" for i in range(4)], schedule="1f1b", device="cpu"
    )


def differing(topic):
    return pytest.raises(pipecompile.PipeCompileError, match=f"ranks 0 and 1 differ in their {topic}")


is_odd_one = rank == 1
for topic, options in {
    f"option gpus: {ranks} and 9": {"gpus": 9},
    "option microbatches: None and 2": {"microbatches": 2},
    "option autocast: None and torch.bfloat16": {"autocast": torch.bfloat16},
    "option loss_fn: None and mse_loss": {"loss_fn": nn.functional.mse_loss},
    r"parameter embed.weight: torch.float32\[11, 8\] .* and torch.float32\[12, 8\]": {"model": TiedLM(12)},
    "parameter embed.weight: torch.float32.* and torch.float64": {"model": TiedLM().double()},
    "parameter embed.weight: .*requires_grad=True and .*=False": {"model": TiedLM().requires_grad_(False)},
    "model: TiedLM and Net": {"model": mlp()},
}.items():
    with differing(topic):
        pipecompile.compile(**{"model": model, "gpus": ranks, "device": "cpu"} | (options if is_odd_one else {}))
with differing(r"code for blocks.0.2 .*0\.1, .* and .*0\.2, "):
    pipecompile.compile(TiedLM(dropout=0.2 if is_odd_one else 0.1), ranks, hardware="a100", device="cpu").step(**text())

coupled = Net(lambda net, x: (net.chain(x) @ net.a(x).T).logsumexp(1).mean())
with pipecompile.compile(coupled, ranks, hardware="a100", device="cpu") as pipe:
    assert_step_matches(pipe, copy.deepcopy(coupled), rows())

with pipecompile.compile(model, ranks, schedule="zbv", device="cpu") as pipe:
    assert_same_tensors(pipe.state_dict(), reference.state_dict())
    optimizers = [pipe.optimizer(torch.optim.Adam(model.parameters())), torch.optim.Adam(reference.parameters())]
    for count in (6, 1, 9):
        with pytest.raises(pipecompile.RankError, match=r"models.py:\d+\n.*cross_entropy.*\nIndexError") as caught:
            pipe.step(text(count)["tokens"], torch.full((count, 5), 99))
        assert caught.value.rank == pipe.stages[-1].rank
        assert_step_matches(pipe, reference, **text(count))
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        torch.testing.assert_close(pipe.clip_grad_norm_(0.5), norm)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_tensors(pipe.state_dict(), reference.state_dict())

    batch = text()
    with torch.inference_mode():
        torch.testing.assert_close(pipe(**batch), reference(**batch))
    with pytest.raises(pipecompile.PipeCompileError, match="differ in their checksum of tokens"):
        pipe.step((batch["tokens"] + rank) % 11, batch["labels"])
    with pytest.raises(pipecompile.PipeCompileError, match="differ in their call"):
        pipe.state_dict() if rank == 0 else pipe.step(**batch)
    with differing(r"shape of tokens: \[6, 5\] and \[4, 5\]"):
        pipe.step(**{name: tensor[: 4 if is_odd_one else 6] for name, tensor in batch.items()})
    with differing("scale: 1.0 and 0.5"):
        pipe.step_with((), batch, scale=0.5 if is_odd_one else 1.0)
    assert_step_matches(pipe, reference, **batch)
    with differing("max_norm: 1.0 and 2.0"):
        pipe.clip_grad_norm_(2.0 if is_odd_one else 1.0)
    optimizers[0].param_groups[0]["lr"] = 0.2 if is_odd_one else 0.1
    with differing("optimizer's lr in group 0: 0.1 and 0.2"):
        optimizers[0].step()
    with differing("optimizer: Adam and SGD"):
        pipe.optimizer((torch.optim.SGD if is_odd_one else torch.optim.Adam)(model.parameters())).step()

    cluster = pipe._session.cluster
    sizes = [2**20 * (index != 1) + index for index in range(ranks)]  # large messages take another way
    assert cluster.gather(bytes([rank]) * sizes[rank]) == [bytes([index]) * size for index, size in enumerate(sizes)]
    with pytest.raises(ZeroDivisionError if is_odd_one else pipecompile.RankError, match="division by zero"):
        cluster.call(Rank.scale_gradients, lambda index: (1 / (index - 1),))
    assert_step_matches(pipe, reference, **batch)
assert not dist.is_initialized()

# On the meta device rank 0's seed wins, and each rank reads a file for itself.
with torch.device("meta"):
    hollow = TiedLM()
torch.manual_seed(rank)
with pipecompile.compile(hollow, ranks, device="cpu") as pipe:
    torch.manual_seed(1)
    initialized = TiedLM()
    initialized.load_state_dict(pipe.state_dict())
    assert_step_matches(pipe, initialized, **batch)
initialized.zero_grad()
with tempfile.TemporaryDirectory() as folder:
    save_model(initialized, f"{folder}/model.safetensors")
    with pipecompile.compile(hollow, ranks, weights=folder, device="cpu") as pipe:
        assert_step_matches(pipe, initialized, **batch)

# Each process gets its own generator back. An error that only one of them meets is raised in all.
with tempfile.TemporaryDirectory() as own:
    first = Run(ranks, partial(TiedLM, dropout=0.3))
    path = Path(first.pipe._session.cluster.from_first(lambda: own), "run")
    first.train(1)
    random.seed(rank)
    first.save(path)
    first.pipe.export_safetensors(path.with_name("model"))
    expected = first.state(), random.random(), first.train(2)
    with pytest.raises(TypeError, match="extra cannot be saved"):
        first.pipe.save(path, extra=lambda: 0)
    with pytest.raises(pipecompile.PipeCompileError, match="differ in their path"):
        first.save(own)
    second = Run(ranks, partial(TiedLM, dropout=0.3), device="meta", seed=1, weights=path.with_name("model"))
    assert_identical(second.state()[0], expected[0][0])
    second.load(path).save(path)
    assert_identical((second.state(), random.random(), second.train(2)), expected)
    if rank == 0:
        next(path.glob("*/driver.distcp")).write_bytes(b"")
    with pytest.raises(pipecompile.CheckpointError, match="cut short"):
        second.load(path)
    first.pipe.close()
    second.pipe.close()
# Each replica loads only its own rows.
replicas = 2 if ranks % 2 == 0 else ranks
with pipecompile.compile(copy.deepcopy(reference), ranks, replicas=replicas, device="cpu") as pipe:
    index, count = pipe.data_shard
    assert (index, count) == (rank * replicas // ranks, replicas)
    joined = pipe.join_batch({name: tensor.tensor_split(count)[index] for name, tensor in batch.items()})
    torch.testing.assert_close(joined, batch)
    reference.zero_grad()
    with pipe.no_sync():
        assert_step_matches(pipe, reference, **joined)
    for _ in range(2):
        assert_step_matches(pipe, reference, **joined)
    with pytest.raises(pipecompile.PipeCompileError, match="see no_sync"), pipe.no_sync() if rank else nullcontext():
        pipe.step(**joined)

# Slow work on rank 0 may outlast the time-out. A step may not, and the rank at the end of the waits is named.
faults = queue.SimpleQueue()  # a change to a list would be seen, and traced again


@torch.library.custom_op("tests::trip", mutates_args=())
def trip(x: torch.Tensor) -> torch.Tensor:
    if not faults.empty():
        faults.get()()
    return x.clone()


class Tripping(nn.Linear):
    def forward(self, x):
        return trip(super().forward(x))


def tripping_pipeline(timeout):
    layers, cuts = nn.Sequential(*(Tripping(8, 8) for _ in range(ranks))), list(map(str, range(1, ranks)))
    options = {"loss_fn": nn.functional.mse_loss, "microbatches": 1, "schedule": "1f1b", "hardware": "a100"}
    pipe = pipecompile.compile(layers, ranks, split_at=cuts, timeout=timeout, device="cpu", **options)
    pipe.step(x, target=x)
    return pipe


trip.register_fake(torch.empty_like)
trip.register_autograd(lambda ctx, gradient: gradient)
torch.manual_seed(2)
x, last = rows(), ranks - 1
pipe = tripping_pipeline(timeout=2)
assert pipe._session.cluster.from_first(lambda: time.sleep(3) or "planned") == "planned"
if rank == last:
    faults.put(lambda: time.sleep(4))
with pytest.raises(pipecompile.RankError, match=f"^rank {last} has stalled") as caught:
    pipe.step(x, target=x)
caught.match(r"rank 0 has waited \d s for rank 1 in rank.wait_\w+\(.*\n")
caught.match(rf"rank {last} is in rank.forward\(stage={last}, microbatch=0\), at {last} \(torchrun_script.py:\d+\)")

# Beside a group that the script has started. Then one rank leaves, and the others must not wait for it.
dist.init_process_group("gloo")
pipe = pipecompile.compile(copy.deepcopy(reference), ranks, device="cpu")
reference.zero_grad()
assert_step_matches(pipe, reference, **batch)
if rank != 0:
    with pytest.raises(pipecompile.RankError, match="rank 0 has closed its pipeline"):
        pipe.step(**batch)
pipe.close()
dist.all_reduce(total := torch.ones(()))
dist.destroy_process_group()
print(f"rank {rank} of {total:.0f} is done\n", end="", flush=True)

# A rank vanishes in a step. Its exit status is 0, so that torchrun's tells whether the others have noticed.
pipe = tripping_pipeline(timeout=600)
if rank == last:
    faults.put(lambda: os._exit(0))
with pytest.raises(pipecompile.RankError, match=f"^rank {last} has died"):
    pipe.step(x, target=x)
