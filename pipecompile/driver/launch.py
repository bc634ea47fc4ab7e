"""Choose the device, and the way in which the ranks are launched."""

from __future__ import annotations

import logging
import os
import platform
from collections.abc import Sequence

import torch

from pipecompile.compiler.options import Options
from pipecompile.driver import agreement
from pipecompile.errors import PipeCompileError
from pipecompile.launch.cluster import Cluster
from pipecompile.launch.torchrun import Torchrun
from pipecompile.launch.workers import Workers
from pipecompile.utils.environment import launched_ranks

logger = logging.getLogger("pipecompile")
_WAY_OUT = 'Lower gpus, or compile with device="cpu" to run the ranks as CPU processes.'


def device_type(device: object, ranks: int) -> str:
    if device is None:
        if torch.cuda.is_available():
            return "cuda"
        if os.environ.get("RANK", "0") == "0":
            logger.warning("pipecompile: no CUDA device here, so the ranks (%d) are CPU processes on gloo", ranks)
        return "cpu"
    if str(device) not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu" or "cuda", not {device!r}; choose GPUs with CUDA_VISIBLE_DEVICES')
    return str(device)


def open_cluster(options: Options, kind: str) -> Cluster:
    """Starts no process. On a machine without a GPU it traces and times on the CPU, and `check_devices` raises."""
    launched, device = launched_ranks(), _own_device(kind)
    if launched is None:
        return Workers(options.gpus, device, options.timeout)
    cluster = Torchrun(device, options.timeout)  # first, so that a rank with another count is not waited for
    cluster.agree(lambda: agreement.of_options(options, kind))
    if launched != options.gpus:
        raise ValueError(
            f"gpus={options.gpus}, but torchrun started {launched} processes. Make them equal, or run the script "
            "with plain python."
        )
    if kind == "cuda":
        gpus = cluster.gather(_identity(device))
        _check_all_or_none(gpus)
        cluster.refusal = _shared_gpu(gpus)
    return cluster


def check_devices(options: Options, kind: str) -> None:
    """Raise unless this process sees a GPU for each rank that it runs."""
    needed = options.gpus if launched_ranks() is None else 1
    if kind == "cuda" and _gpus() < needed:
        raise PipeCompileError(f"{options.gpus} ranks need a GPU each, and this machine has {_gpus()}. {_WAY_OUT}")


def node() -> str:
    """Names this process's machine. To torchrun each of its agents is one."""
    return os.environ.get("GROUP_RANK") or platform.node()


def _gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _own_device(kind: str) -> torch.device:
    """A launcher may show each process all the GPUs of its node, or only its own."""
    if kind != "cuda" or not _gpus():
        return torch.device("cpu")
    if launched_ranks() is None:
        return torch.device("cuda", 0)
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", os.environ["RANK"])) % _gpus())


def _identity(device: torch.device) -> str | None:
    """Equal for two ranks if NCCL would refuse them. It lets them share a GPU if their NCCL_HOSTID differs."""
    if device.type != "cuda":
        return None
    host = os.environ.get("NCCL_HOSTID", platform.node())
    return f"GPU {torch.cuda.get_device_properties(device).uuid} of {host}"


def _check_all_or_none(gpus: Sequence[str | None]) -> None:
    if None in gpus and any(gpus):
        raise PipeCompileError(
            f"rank {gpus.index(None)} sees no GPU, and other ranks do. Check its CUDA_VISIBLE_DEVICES and its driver, "
            'or compile with device="cpu".'
        )


def _shared_gpu(gpus: Sequence[str | None]) -> str | None:
    """The error, if two ranks have the same one."""
    for rank, gpu in enumerate(gpus):
        if gpu is not None and (first := gpus.index(gpu)) != rank:
            return f"{len(gpus)} ranks need a GPU each, and ranks {first} and {rank} both have {gpu}. {_WAY_OUT}"
    return None
