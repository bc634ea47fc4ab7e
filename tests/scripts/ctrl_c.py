"""What tests/launch/test_interrupts.py runs under torchrun, on two ranks. The argument is an empty folder."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from pipecompile import PipeCompileError
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.launch.torchrun import Torchrun
from tests.support.eager import assert_same_tensors
from tests.support.interrupting import MICROBATCHES, assert_abandons_a_step, compile_pressing
from tests.support.models import rows

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.manual_seed(0)
cluster = Torchrun(torch.device("cpu"), 30)
pids = cluster.gather(os.getpid())


def press_after(seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()


pipe, reference = compile_pressing(folder)
batch = rows(MICROBATCHES)
with pipe:
    assert_abandons_a_step(pipe, reference, folder, pids, rank == 0, lambda: cluster.agree(dict))

    # One process is in its script, and the other already in the next step.
    press_after(0.3)
    with pytest.raises(KeyboardInterrupt):
        time.sleep(5 * rank)
        pipe.step(batch)
    assert_same_tensors(pipe.state_dict(), reference.state_dict())

    # Only one gets it.
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        if rank == 0:
            signal.raise_signal(signal.SIGINT)
        pipe.step(batch)
    assert_same_tensors(pipe.state_dict(), reference.state_dict())

# One gets it when the call is over, and must not be interrupted a second time.
press_after(0.1 + 0.6 * rank)
with pytest.raises(KeyboardInterrupt):
    cluster.call(lambda rank: time.sleep(0.3), lambda index: ())
time.sleep(0.6)
cluster.agree(dict)

if rank == 0:
    press_after(0.2)
    press_after(0.5)
with pytest.raises(KeyboardInterrupt if rank == 0 else PipeCompileError):
    cluster.call(lambda rank: time.sleep(60 * (1 - rank.index)), lambda index: ())
with pytest.raises(PipeCompileError, match="have stopped"):
    cluster.agree(dict)
print(f"rank {rank} is done\n", end="", flush=True)
