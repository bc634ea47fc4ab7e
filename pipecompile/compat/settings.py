"""PyTorch's process-wide settings that choose operators and kernels. Workers follow their parent's.

Most are read through `torch._C`. The public properties cost more, and some of them raise or warn, depending on which
of the two TF32 interfaces a script has used. A switch that this release of PyTorch lacks is left out.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.attention

_C: Any = torch._C
_ATTENTION: Any = torch.nn.attention


class _Setting(NamedTuple):
    read: Callable[[], Hashable]
    write: Callable[[Any], object]


def read_settings() -> dict[str, Any]:
    return {name: setting.read() for name, setting in _SETTINGS.items()}


def apply_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if value != _SETTINGS[name].read():
            _SETTINGS[name].write(value)


def operator_settings() -> Hashable:
    """The settings that decide which operators a model calls. A trace holds only while they stay the same.

    Read them after the trace, because the first attention on CUDA may itself change the kernels' priority.
    """
    return tuple(setting.read() for setting in (*_CHOOSING_OPERATORS.values(), *_CHOOSING_BOTH.values()))


def kernel_settings() -> Hashable:
    """The settings that decide how a given operator runs, and so how long it takes."""
    return tuple(setting.read() for setting in (*_CHOOSING_BOTH.values(), *_CHOOSING_KERNELS.values()))


_PRECISIONS = (
    ("generic", "all"),
    *((backend, kind) for backend in ("cuda", "mkldnn") for kind in ("all", "matmul", "conv", "rnn")),
)


def _read_precisions() -> tuple[str, ...]:
    return tuple(_C._get_fp32_precision_getter(*place) for place in _PRECISIONS)


def _write_precisions(values: tuple[str, ...]) -> None:
    """The old interface has flags of its own, and reading one raises unless it agrees with the new interface."""
    precisions = dict(zip(_PRECISIONS, values, strict=True))
    if precisions["cuda", "matmul"] != "tf32":
        torch.set_float32_matmul_precision("highest")
    else:
        torch.set_float32_matmul_precision("medium" if precisions["mkldnn", "matmul"] == "bf16" else "high")
    _C._set_cudnn_allow_tf32(precisions["cuda", "conv"] == "tf32")
    for place, precision in precisions.items():
        _C._set_fp32_precision_setter(*place, precision)


def _read_determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _write_determinism(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


def _write_attention_priority(order: tuple[int, ...]) -> None:
    if torch.cuda.is_initialized():  # a process's first choice of a CUDA kernel may overwrite the order
        with suppress(RuntimeError):
            heads = torch.empty(1, 1, 8, 8, device="cuda")
            torch._fused_sdp_choice(heads, heads, heads)
    _C._set_sdp_priority_order(list(order))


def _write_flash_version(name: str | None) -> None:
    if name is None:
        _ATTENTION.restore_flash_attention_impl()
    else:
        _ATTENTION.activate_flash_attention_impl(name)


def _flushes_denormals() -> bool:
    """PyTorch has no getter, but the switch is the processor's, so Python's floats follow it too."""
    return sys.float_info.min / 2 == 0


def _switch(getter: str, setter: str | None = None) -> dict[str, _Setting]:
    """A table's entry for a pair of functions in `torch._C`. It is empty if this release lacks them."""
    if not hasattr(_C, getter):
        return {}
    write = getattr(_C, setter or getter.replace("_get_", "_set_"))
    setting = _Setting(getattr(_C, getter), lambda value: write(*value) if isinstance(value, tuple) else write(value))
    return {getter.partition("_get_")[2]: setting}


_CHOOSING_OPERATORS = {
    "dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    "sdp_priority_order": _Setting(lambda: tuple(_C._get_sdp_priority_order()), _write_attention_priority),
    **_switch("_get_flash_sdp_enabled", "_set_sdp_use_flash"),
    **_switch("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    **_switch("_get_cudnn_sdp_enabled", "_set_sdp_use_cudnn"),
    **_switch("_get_math_sdp_enabled", "_set_sdp_use_math"),
    **_switch("_get_overrideable_sdp_enabled", "_set_sdp_use_overrideable"),
    **_switch("_get_math_sdp_allow_fp16_bf16_reduction"),
    "mha_fastpath": _Setting(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
}
_CHOOSING_BOTH = {
    "deterministic": _Setting(_read_determinism, _write_determinism),
    **_switch("_get_cudnn_enabled"),
    **_switch("_get_mkldnn_enabled"),
    **_switch("_get_rocm_fa_preferred_backend"),
}
if hasattr(_ATTENTION, "restore_flash_attention_impl"):
    _CHOOSING_BOTH["flash_version"] = _Setting(_ATTENTION.current_flash_attention_impl, _write_flash_version)
_CHOOSING_KERNELS = {
    "fp32_precision": _Setting(_read_precisions, _write_precisions),
    "flush_denormal": _Setting(_flushes_denormals, torch.set_flush_denormal),
    **_switch("_get_cublas_allow_fp16_reduced_precision_reduction"),
    **_switch("_get_cublas_allow_bf16_reduced_precision_reduction"),
    **_switch("_get_cublas_allow_fp16_accumulation"),
    **_switch("_get_cublaslt_prefer_grouped_gemm"),
    **_switch("_get_blas_preferred_backend"),
    **_switch("_get_linalg_preferred_backend"),
    **_switch("_get_sm_carveout_experimental"),
    **_switch("_get_cudnn_benchmark"),
    **_switch("_cuda_get_cudnn_benchmark_limit"),
    **_switch("_get_cudnn_deterministic"),
    **_switch("_get_cudnn_depthwise_kernel"),
    **_switch("_get_miopen_immediate"),
    **_switch("_get_mkldnn_deterministic"),
    **_switch("_get_nnpack_enabled"),
    **_switch("_get_deterministic_fill_uninitialized_memory"),
}
_SETTINGS = _CHOOSING_OPERATORS | _CHOOSING_BOTH | _CHOOSING_KERNELS
