import pytest
import torch

from pipecompile.driver import launch
from tests.strict import StrictCluster


def pytest_configure(config):
    config.addinivalue_line("markers", "processes: runs on real worker processes, not on the strict transport")
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_timing_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def strict_ranks(request, monkeypatch):
    """Every pipeline runs in this process on the strict transport, on the CPU unless it asks for CUDA."""
    torch.manual_seed(0)
    if request.node.get_closest_marker("processes") is None:
        checked = launch.device_type
        monkeypatch.setattr(launch, "device_type", lambda device, ranks: checked(device or "cpu", ranks))
        monkeypatch.setattr(launch, "open_cluster", lambda options, kind: StrictCluster(options.gpus, kind))
        monkeypatch.setattr(launch, "check_devices", lambda options, kind: None)
