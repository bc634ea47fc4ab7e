"""What tests/inplace/test_torchrun.py runs under torchrun, on two ranks. The argument is a folder."""

import copy
import os
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pipecompile import PipeCompileError
from pipecompile.inplace import calls
from tests.support.in_place import Classifier, assert_as_eager, batch, everything_of, in_place, loss_of, train

is_first = os.environ["RANK"] == "0"


def alone(read):
    """The other process waits in a barrier of the script's."""
    value = copy.deepcopy(read()) if is_first else None
    dist.barrier()
    return value


def reading_alone(model):
    optimizer, seen = torch.optim.Adam(model.parameters()), []
    for seed in range(2):
        output = model(*batch(seed))
        seen.append(output["loss"].item() if is_first else None)
        output["loss"].backward()
        seen.append(alone(lambda: (output["logits"].detach(), model.head.weight.grad.norm())))  # noqa: B023
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        seen.append(alone(lambda: everything_of(model)))
        optimizer.step()
        optimizer.zero_grad(set_to_none=bool(seed))
        seen.append(alone(lambda: (everything_of(model), optimizer.state_dict()["state"])))
    return seen


def reducing_outputs(model):
    loss = loss_of(model)
    logged = loss.detach()
    loss.backward()
    dist.all_reduce(logged)
    output = model(*batch())
    parts = [torch.empty(6, 3) for _ in range(2)]
    dist.all_gather(parts, output["logits"].detach())
    dist.all_reduce(output["loss"])
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
        dist.broadcast(weight.data, 0)
    return logged, parts, output["loss"].item()


def one_changes_what_does_not_matter(model):
    train(model)
    if is_first:
        model.saved_as = "a name"  # as `save_pretrained` notes in the config
    train(model)


def one_changes_what_matters():
    model = Classifier(nn.LeakyReLU(0.1))
    with in_place(model), pytest.raises(PipeCompileError, match="ranks 0 and 1 differ in their code"):
        train(model)
        if is_first:
            model.body[1].negative_slope = 0.5
        train(model)


def one_writes_alone():
    model = Classifier()
    with in_place(model), pytest.raises(PipeCompileError, match="ranks 0 and 1 differ"):
        train(model)
        if is_first:
            model.head.bias.data.zero_()
        train(model)


def wrapped_in_ddp(model):
    train(nn.parallel.DistributedDataParallel(model))


def reading_at_different_times():
    """Of an output that waits on the ranks."""

    def script(model):
        with torch.no_grad():
            logits = model(batch()[0])["logits"]
        early = None if is_first else logits.clone()
        train(model)
        return logits.clone() if is_first else early

    with patch.object(calls, "LARGE_OUTPUT", 8):
        assert_as_eager(script)


def saving_last():
    model = Classifier()
    train(reference := copy.deepcopy(model))
    in_place(model)
    train(model)
    if is_first:
        torch.save(model.state_dict(), path := f"{sys.argv[1]}/model.pt")
        torch.testing.assert_close(torch.load(path), reference.state_dict())


torch.manual_seed(0)
dist.init_process_group("gloo")
for script in (reading_alone, reducing_outputs, wrapped_in_ddp):
    assert_as_eager(script, timeout=60)
reading_at_different_times()
assert_as_eager(one_changes_what_does_not_matter)
one_changes_what_matters()
one_writes_alone()
saving_last()
print("done\n", end="", flush=True)
