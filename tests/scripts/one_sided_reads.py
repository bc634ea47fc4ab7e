"""What tests/launch/test_reads.py runs under torchrun, on two ranks. The argument names the story."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pipecompile import PipeCompileError, RankError
from pipecompile.launch import departure
from pipecompile.launch.torchrun import Torchrun
from pipecompile.runtime.rank import Rank

rank = int(os.environ["RANK"])


def started(timeout=30, size=3):
    cluster = Torchrun(torch.device("cpu"), timeout)
    fill(cluster, 0, size)
    return cluster


def fill(cluster, value, size=3):
    cluster.call(Rank.store, lambda index: ({"w": torch.full([size], value + index)}, frozenset(), False))


def assert_holds(cluster, value, ranks=(0, 1)):
    found = cluster.read(Rank.fetch, dict.fromkeys(ranks, (["w"], "values")))
    assert list(found) == list(ranks)
    assert all((found[index]["w"] == value + index).all() for index in ranks)


def reading():
    dist.init_process_group("gloo")
    cluster = Torchrun(torch.device("cpu"), 30)
    assert cluster.read(Rank.fetch, {1 - rank: (["w"], "values")}) == {1 - rank: {}}
    for value in range(100):  # the other is still returning from this call, or already waits in the next
        fill(cluster, value)
        if rank == value % 2:
            assert_holds(cluster, value)
    if rank == 0:
        with pytest.raises(RankError, match=r"(?s)rank 1 failed.*ZeroDivisionError"):
            cluster.read(lambda rank: 1 / 0, {1: ()})
        assert_holds(cluster, 99, [1])
    dist.barrier()
    cluster.from_first(lambda: assert_holds(cluster, 99))
    with pytest.raises(RankError, match="cannot be read by code that runs on a rank"):
        cluster.call(lambda rank: assert_holds(cluster, 99), lambda index: ())
    fill(cluster, 5, size=2**22)
    assert_holds(cluster, 5)  # both ways at once
    dist.barrier()

    # Without lingering a closed rank is gone.
    if rank == 1:
        cluster.close()
    dist.barrier()
    with pytest.raises(PipeCompileError, match="rank 1 has closed" if rank == 0 else "have stopped"):
        assert_holds(cluster, 5)

    # One that lingers serves reads, even if its script goes on, and refuses calls.
    departure.CLOSE_SECONDS = 0.1
    cluster = started()
    cluster.linger()
    if rank == 1:
        cluster.close()
    dist.barrier()
    if rank == 0:
        assert_holds(cluster, 0)
        with pytest.raises(RankError, match="rank 1 has closed"):
            fill(cluster, 1)
    dist.destroy_process_group()

    cluster = started()
    cluster.linger()
    if rank == 0:
        time.sleep(0.5)
        assert_holds(cluster, 0)
    return cluster


def stopping():
    cluster = started(timeout=2)
    pids = cluster.gather(os.getpid())
    if rank == 0:
        os.kill(pids[1], signal.SIGSTOP)
        while "(stopped)" not in Path(f"/proc/{pids[1]}/status").read_text():  # until then its other threads answer
            time.sleep(0.01)
        try:
            with pytest.raises(RankError, match="rank 1 has stalled"):
                assert_holds(cluster, 0)
        finally:
            os.kill(pids[1], signal.SIGCONT)

    # Each read puts off the end of the lingering.
    cluster = started(timeout=2)
    cluster.linger()
    if rank == 0:
        for _ in range(3):
            time.sleep(1)
            assert_holds(cluster, 0)
        time.sleep(3)
        with pytest.raises(RankError, match="rank 1 has closed"):
            assert_holds(cluster, 0)
    cluster.close()

    cluster = started()
    if rank == 1:
        print("rank 1 is done\n", end="", flush=True)
    cluster.agree(dict)
    if rank == 1:
        time.sleep(60)
    with pytest.raises(RankError, match="rank 1 has died"):
        cluster.read(lambda rank: os._exit(0), {1: ()})


def raising():
    cluster = started(timeout=300)
    cluster.linger()
    if rank == 1:
        raise ValueError("the script gave up")
    time.sleep(300)


kept_until_exit = globals()[sys.argv[1]]()
print(f"rank {rank} is done\n", end="", flush=True)
