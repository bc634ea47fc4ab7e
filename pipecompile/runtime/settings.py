"""PyTorch's process-wide settings that change what kernels compute. Workers follow their parent's."""

from __future__ import annotations

from typing import Any

import torch

_BACKENDS: dict[str, tuple[Any, str]] = {
    "matmul precision": (torch.backends.cuda.matmul, "fp32_precision"),
    "convolution precision": (getattr(torch.backends.cudnn, "conv"), "fp32_precision"),  # noqa: B009
    "cudnn benchmark": (torch.backends.cudnn, "benchmark"),
    "cudnn deterministic": (torch.backends.cudnn, "deterministic"),
}


def read_settings() -> dict[str, Any]:
    return {
        "dtype": torch.get_default_dtype(),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        **{name: getattr(*place) for name, place in _BACKENDS.items()},
    }


def apply_settings(settings: dict[str, Any]) -> None:
    present = read_settings()
    for name, value in settings.items():
        if value == present[name]:
            continue
        if name == "dtype":
            torch.set_default_dtype(value)
        elif name == "deterministic":
            torch.use_deterministic_algorithms(value[0], warn_only=value[1])
        else:
            setattr(*_BACKENDS[name], value)
