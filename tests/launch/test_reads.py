"""Reads of some ranks by one process. The checks under torchrun are in one_sided_reads.py."""

import signal
import time
from contextlib import closing

import pytest
import torch

from pipecompile import RankError
from pipecompile.launch.workers import Workers
from pipecompile.runtime.rank import Rank
from tests.support.launching import run, torchrun
from tests.support.strict import StrictCluster

SCRIPT = "tests/scripts/one_sided_reads.py"
CPU = torch.device("cpu")


@pytest.mark.parametrize("launch", ["strict", pytest.param("workers", marks=pytest.mark.slow)])
def test_a_read_runs_on_the_named_ranks_alone(launch):
    with closing(StrictCluster(2) if launch == "strict" else Workers(2, CPU, 30)) as cluster:
        assert cluster.read(Rank.fetch, {1: (["w"], "values")}) == {1: {}}
        cluster.call(Rank.store, lambda rank: ({"w": torch.tensor(rank)}, frozenset(), False))
        assert cluster.read(lambda rank: 1 / rank.index, {1: ()}) == {1: 1}
        with pytest.raises(RankError, match=r"(?s)rank 0 failed.*ZeroDivisionError"):
            cluster.read(lambda rank: 1 / rank.index, {0: (), 1: ()})
        assert cluster.read(Rank.fetch, dict.fromkeys([1, 0], (["w"], "values"))) == {0: {"w": 0}, 1: {"w": 1}}
        assert cluster.read(Rank.fetch, {}) == {}


@pytest.mark.slow
def test_a_read_names_a_stopped_worker():
    with closing(Workers(2, CPU, 2)) as cluster:
        cluster.read(Rank.fetch, {1: ([], "values")})
        cluster._processes[1].send_signal(signal.SIGSTOP)
        with pytest.raises(RankError, match="rank 1 has stalled"):
            cluster.read(Rank.fetch, {1: ([], "values")})


@pytest.mark.parametrize("story", ["reading", pytest.param("stopping", marks=pytest.mark.slow)])
def test_one_process_reads_whatever_the_other_does(story):
    assert sorted(run(*torchrun(2), SCRIPT, story).splitlines()) == ["rank 0 is done", "rank 1 is done"]


@pytest.mark.slow
def test_a_script_that_raises_does_not_linger():
    start = time.monotonic()
    with pytest.raises(AssertionError, match="the script gave up"):
        run(*torchrun(2), SCRIPT, "raising")
    assert time.monotonic() - start < 100
