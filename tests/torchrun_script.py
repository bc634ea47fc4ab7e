"""What test_torchrun.py runs on every rank."""

import copy
import os
import random
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_model

import pipecompile
from tests.eager import assert_same_tensors, assert_step_matches
from tests.models import TiedLM, text
from tests.resuming import Run, assert_identical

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

with pipecompile.compile(model, ranks, schedule="zbv", device="cpu") as pipe:
    assert_same_tensors(pipe.state_dict(), reference.state_dict())
    optimizers = [pipe.optimizer(torch.optim.Adam(model.parameters())), torch.optim.Adam(reference.parameters())]
    for count in (6, 1, 9):
        with pytest.raises(pipecompile.RankError, match=r"(?s)Traceback.*IndexError") as caught:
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
print(f"rank {rank} of {total:.0f} is done\n", end="")
