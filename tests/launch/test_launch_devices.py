"""Under torchrun and launchers like it, each rank gets a GPU of its own or an error. The GPUs here are made up."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, local
from types import SimpleNamespace

import pytest
import torch

from pipecompile import PipeCompileError
from pipecompile.driver import launch
from pipecompile.launch.torchrun import Torchrun
from pipecompile.runtime.rank import Rank

pytestmark = pytest.mark.processes  # so that the choice of the cluster is not replaced


@pytest.fixture
def open_clusters(monkeypatch):
    """Takes each process's environment and visible GPUs. A thread stands for a process."""
    process, options = local(), SimpleNamespace(gpus=2, timeout=1)
    barrier, gathered = Barrier(2, timeout=30), [None, None]

    class Unconnected(Torchrun):
        def __init__(self, device, timeout):
            self.device, self.refusal = device, None

        def agree(self, facts):
            pass

        def gather(self, value):
            gathered[int(process.environ["RANK"])] = value
            barrier.wait()
            return gathered

    monkeypatch.setattr(launch, "os", process)
    monkeypatch.setattr(launch, "Torchrun", Unconnected)
    monkeypatch.setattr(launch, "launched_ranks", lambda: 2)
    monkeypatch.setattr(launch, "_gpus", lambda: len(process.gpus))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=process.gpus[device.index])
    )

    def start(rank, environment, gpus):
        process.environ, process.gpus = {"RANK": str(rank), **environment}, gpus
        cluster = launch.open_cluster(options, "cuda")
        launch.check_devices(options, "cuda")
        return cluster

    def start_all(environments, gpus):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(start, range(2), environments, gpus))

    return start_all


ONE_NODE = [{"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2"} for rank in range(2)]


@pytest.mark.parametrize(
    ("environments", "gpus", "indices"),
    [
        (ONE_NODE, ["ab", "ab"], [0, 1]),
        (ONE_NODE, ["a", "b"], [0, 0]),  # srun --gpus-per-task=1
        ([{}, {}], ["a", "b"], [0, 0]),  # a pod for each rank
        ([{}, {}], ["ab", "ab"], [0, 1]),
        ([{"NCCL_HOSTID": "x"}, {"NCCL_HOSTID": "y"}], ["a", "a"], [0, 0]),
    ],
)
def test_each_rank_takes_its_own_gpu(open_clusters, environments, gpus, indices):
    clusters = open_clusters(environments, gpus)
    assert [cluster.device for cluster in clusters] == [torch.device("cuda", index) for index in indices]
    assert [cluster.refusal for cluster in clusters] == [None, None]


def test_ranks_that_have_the_same_gpu_compile_but_all_refuse_to_run(open_clusters):
    for cluster in open_clusters(ONE_NODE, ["a", "a"]):
        assert cluster.device == torch.device("cuda", 0)
        with pytest.raises(PipeCompileError, match="ranks 0 and 1 both have GPU a"):
            cluster.call(Rank.fetch, lambda rank: ())


@pytest.mark.parametrize(("gpus", "message"), [(["a", ""], "rank 1 sees no GPU"), (["", ""], "this machine has 0")])
def test_a_rank_without_a_gpu_does_not_run_on_the_cpu(open_clusters, gpus, message):
    with pytest.raises(PipeCompileError, match=message):
        open_clusters(ONE_NODE, gpus)
