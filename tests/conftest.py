"""Choose the device, and run every pipeline in this process. See docs/testing.md.

Nothing here imports torch before `pytest_configure`, because the fake GPU must be installed first.
"""

import gc

import pytest

from tests import fake_cuda

MODEL_FILES = {
    "test_attention.py",
    "test_eager_modules.py",
    "test_layers.py",
    "test_precision.py",
    "test_trim_backward.py",
    "test_zoo.py",
}
"""Their tests have the marker `models`."""


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda", "fake-cuda"],
        default="cpu",
        help="where the pipelines of the tests marked `models` or `cuda_trace` run",
    )


def pytest_configure(config):
    device = config.getoption("device")
    if device == "fake-cuda":
        try:
            fake_cuda.install()
        except RuntimeError as error:
            raise pytest.UsageError(f"--device fake-cuda: {error}") from error

    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU. Without one, use --device fake-cuda.")
    config.addinivalue_line("filterwarnings", "error::pipecompile.PipeCompileWarning")  # naming it imports torch
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        # TF32 keeps ten bits, too few for a comparison with the CPU. cuDNN's convolutions use it by default.
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    device = config.getoption("device")
    for item in items:
        if item.path.name in MODEL_FILES:
            item.add_marker(pytest.mark.models)
        if device == "cpu" and item.get_closest_marker("cuda_trace"):
            item.add_marker(pytest.mark.skip(reason="needs --device cuda or --device fake-cuda"))
        if device == "fake-cuda" and item.get_closest_marker("processes"):
            item.add_marker(pytest.mark.skip(reason="other processes do not have the fake GPU"))


@pytest.fixture
def device(request):
    """Where this test's pipelines run, unless they name a device: "cpu" or "cuda"."""
    follows_option = any(map(request.node.get_closest_marker, ("models", "cuda_trace")))
    return "cuda" if follows_option and request.config.getoption("device") != "cpu" else "cpu"


@pytest.fixture(autouse=True)
def surviving_cuda_context(request):
    """On a GPU a kernel's failed assertion is the end of the process, even if the error is caught."""
    yield
    if request.config.getoption("device") == "fake-cuda":
        from tests.fake_cuda.kernels import failed_assertions

        failures = failed_assertions.copy()
        failed_assertions.clear()
        assert not failures, "a CUDA kernel would have failed an assertion"


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """The collector need not walk the libraries and their caches again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_timing_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def strict_ranks(request, monkeypatch, device):
    """Every pipeline runs in this process on the strict transport, with all its ranks on one device."""
    import torch

    from pipecompile.driver import launch
    from tests.support.strict import StrictCluster

    torch.manual_seed(0)
    checked = launch.device_type
    if request.node.get_closest_marker("processes") is None:
        monkeypatch.setattr(launch, "device_type", lambda asked, ranks: checked(asked or device, ranks))
        monkeypatch.setattr(launch, "open_cluster", lambda options, kind: StrictCluster(options.gpus, kind))
        monkeypatch.setattr(launch, "check_devices", lambda options, kind: None)
    elif torch.cuda.is_available():  # real workers need a GPU each

        def device_type(asked, ranks):
            return checked(asked or (device if ranks <= torch.cuda.device_count() else "cpu"), ranks)

        monkeypatch.setattr(launch, "device_type", device_type)


@pytest.fixture(autouse=True)
def assumed_links(monkeypatch):
    """No plan in this process depends on a measurement that an earlier test has cached."""
    from pipecompile.driver import links

    monkeypatch.setattr(links, "has_real_links", lambda cluster: False)


@pytest.fixture(autouse=True)
def no_hook_or_mode_is_left():
    """One that is left behind would fail some later test instead."""
    from pipecompile.compat import surroundings

    yield
    assert not surroundings.global_module_hooks()
    assert not surroundings.saved_tensors_hooks()
    assert not surroundings.function_modes()
    assert not surroundings.dispatch_modes()
