"""What tests/driver/test_commands.py runs under torchrun."""

import os

import pytest
import torch

from pipecompile import PipeCompileError
from tests.support.twins import Picky, Twins, assert_survives_an_optimizer_that_raises

rank = int(os.environ["RANK"])
torch.manual_seed(0)
twins = Twins(2, 2, Picky)


def differing(topic):
    return pytest.raises(PipeCompileError, match=f"ranks 0 and 1 differ in their {topic}")


with twins.pipe:
    assert_survives_an_optimizer_that_raises(twins)
    twins.run_at_random(60)

    # An update that is refused loses neither the clipping before it nor a new setting.
    twins.step()
    twins.clip()
    twins.ours.param_groups[0]["lr"] = 0.3 + rank
    with differing("optimizer's lr"):
        twins.ours.step()
    twins.ours.param_groups[0]["lr"] = twins.theirs.param_groups[0]["lr"] = 0.3
    twins.update()
    twins.check_weights()

    # Zeroing in one process alone is noticed at the next call, and can be made up for.
    if rank == 0:
        twins.zero()
    with differing("calls before this one: zero_grad"):
        twins.step()
    twins.zero()
    twins.iterate()
    twins.check_weights()
print("done\n", end="", flush=True)
