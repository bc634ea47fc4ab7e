"""What test_cuda.py runs on every rank, over NCCL."""

import copy
import os

import torch

import pipecompile
from tests.eager import assert_same_tensors, assert_step_matches
from tests.models import TiedLM, text


def check_training(ranks, **options):
    torch.manual_seed(0)
    model = TiedLM()
    reference = copy.deepcopy(model)
    with pipecompile.compile(model, ranks, device="cuda", **options) as pipe:
        optimizers = [pipe.optimizer(torch.optim.Adam(model.parameters())), torch.optim.Adam(reference.parameters())]
        for count in (6, 1, 9):
            assert_step_matches(pipe, reference, **text(count))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert_same_tensors(pipe.state_dict(), reference.state_dict())


if __name__ == "__main__":
    for options in ({"schedule": "1f1b"}, {"schedule": "zbv", "offload": True}, {"replicas": 2}):
        check_training(int(os.environ["WORLD_SIZE"]), timeout=60, **options)
    print(f"rank {os.environ['RANK']} is done")
