"""PyTorch's switches that choose kernels: compiling works under each, and the workers and the caches follow them."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import pipecompile
from pipecompile.compat import settings
from pipecompile.compat.settings import apply_settings, kernel_settings, operator_settings, read_settings
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import mlp, rows

backends = torch.backends
KERNEL_SWITCHES = [
    (backends, "fp32_precision", "tf32"),
    (backends.cuda.matmul, "fp32_precision", "tf32"),
    (backends.cuda.matmul, "allow_tf32", True),
    (backends.cudnn.conv, "fp32_precision", "ieee"),
    (backends.cudnn.rnn, "fp32_precision", "ieee"),
    (backends.mkldnn.matmul, "fp32_precision", "bf16"),
    (backends.mkldnn.conv, "fp32_precision", "bf16"),
    (backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
    (backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    (backends.cuda.matmul, "allow_fp16_accumulation", True),
    (backends.cudnn, "benchmark", True),
    (backends.cudnn, "deterministic", True),
    (backends.cudnn, "enabled", False),
    (backends.mkldnn, "enabled", False),
]


@pytest.fixture(autouse=True)
def defaults():
    before = read_settings()
    yield before
    apply_settings(before)


@pytest.mark.parametrize(("owner", "name", "value"), KERNEL_SWITCHES)
def test_a_switch_can_be_read_and_applied(owner, name, value, defaults):
    usual, key = getattr(owner, name), kernel_settings()
    setattr(owner, name, value)
    changed = read_settings()
    assert kernel_settings() != key
    apply_settings(defaults)
    assert getattr(owner, name) == usual and read_settings() == defaults
    apply_settings(changed)
    assert getattr(owner, name) == value and read_settings() == changed


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_the_old_tf32_interface_stays_readable(precision, defaults):
    torch.set_float32_matmul_precision(precision)
    backends.cudnn.allow_tf32 = False
    changed = read_settings()
    apply_settings(defaults)
    apply_settings(changed)
    assert torch.get_float32_matmul_precision() == precision
    assert (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == (precision != "highest", False)


@pytest.mark.slow
def test_the_new_tf32_interface_compiles_and_has_timings_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for precision in ("ieee", "tf32"):
        backends.cuda.matmul.fp32_precision = precision
        assert_step_matches(*compile_with_reference(mlp(), 2, example_inputs=rows()), rows())
    assert len(list(tmp_path.glob("pipecompile/*"))) == 2


def test_switches_that_choose_operators():
    usual = operator_settings()
    backends.cudnn.benchmark = True
    assert operator_settings() == usual
    kernels = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(kernels):
        fewer = operator_settings()
    with sdpa_kernel(kernels, set_priority=True):
        reordered = operator_settings()
    backends.cudnn.enabled = False
    assert len({usual, fewer, reordered, operator_settings()}) == 4


@pytest.mark.processes
def test_workers_follow_the_switches_from_step_to_step(defaults):
    def settings_of(rank):
        return read_settings()

    with pipecompile.compile(mlp(), 1, device="cpu") as pipe:
        pipe.step(rows())
        cluster = pipe._session.cluster
        for owner, name, value in KERNEL_SWITCHES:
            setattr(owner, name, value)
            assert cluster.call(settings_of, lambda rank: ()) == [read_settings()]
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION], set_priority=True):
            assert cluster.call(settings_of, lambda rank: ()) == [read_settings()]
        apply_settings(defaults)
        assert cluster.call(settings_of, lambda rank: ()) == [defaults]


def test_no_switch_has_been_renamed(defaults):
    """A getter that PyTorch lacks is left out in silence. These are in every release and build that we support."""
    assert defaults.keys() >= {
        *("flash_sdp_enabled", "mem_efficient_sdp_enabled", "cudnn_sdp_enabled", "math_sdp_enabled"),
        *("overrideable_sdp_enabled", "math_sdp_allow_fp16_bf16_reduction", "cudnn_enabled", "mkldnn_enabled"),
        *("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_bf16_reduced_precision_reduction"),
        *("cublas_allow_fp16_accumulation", "blas_preferred_backend", "linalg_preferred_backend"),
        *("cudnn_benchmark", "cudnn_deterministic", "mkldnn_deterministic", "nnpack_enabled"),
        *("rocm_fa_preferred_backend", "sm_carveout_experimental", "deterministic_fill_uninitialized_memory"),
    }


def test_every_setter_takes_what_its_getter_gives(defaults):
    for name, value in defaults.items():
        settings._SETTINGS[name].write(value)
    assert read_settings() == defaults


def test_the_query_for_an_attention_kernel_takes_three_tensors():
    heads = torch.empty(1, 1, 8, 8)
    assert torch._fused_sdp_choice(heads, heads, heads) in map(int, SDPBackend.__members__.values())
