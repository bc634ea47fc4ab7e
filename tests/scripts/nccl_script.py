"""Train on two ranks, under either launch, and compare with the eager model. It notes each case's outcome in a folder.

python tests/scripts/nccl_script.py FOLDER DEVICE
"""

import copy
import os
import sys
import traceback
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import pipecompile
from pipecompile.driver import launch
from pipecompile.launch.workers import Workers
from tests.support import in_place
from tests.support.eager import assert_same_tensors, assert_step_matches, compile_with_reference, eager_step
from tests.support.jobs import note
from tests.support.models import Net, TiedLM, rows, text
from tests.support.token_batches import padded
from tests.support.token_models import decoder

OPTIONS = {"gpus": 2, "timeout": 60}
ROW_COUNTS = (6, 1, 9)
WIDE = 384


def check_training(device, **options):
    model = TiedLM()
    reference = copy.deepcopy(model)
    with pipecompile.compile(model, device=device, **OPTIONS, **options) as pipe:
        optimizers = [pipe.optimizer(torch.optim.Adam(model.parameters())), torch.optim.Adam(reference.parameters())]
        for count in ROW_COUNTS:
            assert_step_matches(pipe, reference, **text(count))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_tensors(pipe.state_dict(), reference.state_dict())


def check_collectives(device):
    """Several buckets of large matrices and packed biases, a tied weight, and a resting replica."""
    layers = [nn.Linear(WIDE, WIDE) for _ in range(6)]
    layers[-1].weight = layers[0].weight
    model = nn.Sequential(*layers)
    reference = copy.deepcopy(model)
    with pipecompile.compile(model, device=device, replicas=2, loss_fn=F.mse_loss, **OPTIONS) as pipe:
        optimizers = [
            pipe.optimizer(torch.optim.SGD(model.parameters(), 1)),
            torch.optim.SGD(reference.parameters(), 1),
        ]
        for count in ROW_COUNTS:
            x, y = torch.randn(2, count, WIDE)
            with pipe.no_sync():
                pipe.step(y, target=x)
            eager_step(reference, y, target=x, loss_fn=F.mse_loss)
            for _ in range(2):
                assert_step_matches(pipe, reference, x, target=y, loss_fn=F.mse_loss)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_tensors(pipe.state_dict(), reference.state_dict())


def check_master_weights(device):
    """Against float32 training from the same weights. Each update is large, so a copy that missed one would show."""
    model = TiedLM().bfloat16()
    reference = copy.deepcopy(model).float()
    with pipecompile.compile(model, device=device, master_weights=True, schedule="1f1b", **OPTIONS) as pipe:
        optimizers = [
            pipe.optimizer(torch.optim.SGD(model.parameters(), 0.5)),
            torch.optim.SGD(reference.parameters(), 0.5),
        ]
        for count in ROW_COUNTS:
            batch = text(count)
            loss, expected = pipe.step(**batch), reference(**batch)["loss"]
            expected.backward()
            torch.testing.assert_close(loss.float(), expected.detach(), rtol=2e-2, atol=0)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        trained = {name: weight.float() for name, weight in pipe.state_dict().items()}
        assert_same_tensors(trained, reference.state_dict(), 2e-2)


def check_coupled_loss(device):
    def contrastive(net, x):
        return F.cross_entropy(net.chain(x) @ net.a(x).T, torch.arange(len(x), device=x.device))

    model = Net(contrastive)
    reference = copy.deepcopy(model)
    with pipecompile.compile(model, device=device, microbatches=3, **OPTIONS) as pipe:
        assert_step_matches(pipe, reference, rows(9))


def check_in_place(device):
    """The loss is computed from the logits, so the ranks pause between forward and backward."""

    def script(model):
        optimizer, norms = torch.optim.AdamW(model.parameters(), eps=1e-4), []
        for seed in range(3):
            x, y = in_place.batch(seed)
            F.cross_entropy(model(x)["logits"], y).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
            optimizer.zero_grad()
        return norms

    in_place.assert_as_eager(script, device=device, **OPTIONS)


def check_generation(device):
    from tests.support import generation  # transformers is slow to import

    reference, pipe = generation.compiled(generation.tiny(), device=device, **OPTIONS)
    with pipe:
        generation.assert_generates_as(reference, pipe)


def check_tokens(device):
    """The messages differ in size from one micro-batch to the next."""
    pipe, reference = compile_with_reference(decoder("plain"), 2, device=device, microbatches=3)
    with pipe:
        for batch in (padded([12, 3, 7, 5, 9]), padded([20], prompts=False)):
            assert_step_matches(pipe, reference, **batch)
            assert pipe.report_data()["tokens"]["is_sliced"] == (len(batch["labels"]) == 1)


CASES = {
    "tied weights": partial(check_training, schedule="1f1b"),
    "bf16 with master weights": check_master_weights,
    "replicas": partial(check_training, replicas=2),
    "collectives in buckets": check_collectives,
    "zbv with offload": partial(check_training, schedule="zbv", offload=True),
    "a coupled loss": check_coupled_loss,
    "padded and sliced rows": check_tokens,
    "in place": check_in_place,
    "generation": check_generation,
}


class WorkersOnOneGpu(Workers):
    """NCCL lets two ranks share a GPU if it takes them for two machines."""

    def _device_of(self, rank):
        return self.device

    def _spawn(self, rank, store):
        os.environ.update(NCCL_HOSTID=f"worker-{rank}", NCCL_IB_DISABLE="1")
        super()._spawn(rank, store)


def main(folder, device):
    if "RANK" not in os.environ and (device == "cpu" or torch.cuda.device_count() == 1):
        launch.Workers = WorkersOnOneGpu
        launch.check_devices = lambda options, kind: None
    for name, check in CASES.items():
        torch.manual_seed(0)
        try:
            check(device)
            error = None
        except Exception as problem:
            traceback.print_exc()
            error = f"{type(problem).__name__}: {problem}"
        if os.environ.get("RANK", "0") == "0":
            note(folder, name, error=error)


if __name__ == "__main__":
    main(*sys.argv[1:])
