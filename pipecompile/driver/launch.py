"""Choose the device, and the way in which the ranks are launched."""

from __future__ import annotations

import logging
import os
import platform

import torch

from pipecompile.driver import agreement
from pipecompile.driver.options import Options
from pipecompile.errors import PipeCompileError
from pipecompile.runtime.cluster import Cluster
from pipecompile.runtime.torchrun import Torchrun, launched_ranks
from pipecompile.runtime.workers import Workers

logger = logging.getLogger("pipecompile")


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
    """Starts no process. Without the GPU that it should use, this process traces and times on the CPU."""
    launched = launched_ranks()
    index = 0 if launched is None else _local("LOCAL_RANK", int(os.environ["RANK"]))
    device = torch.device("cuda", index) if kind == "cuda" and index < _gpus() else torch.device("cpu")
    if launched is None:
        return Workers(options.gpus, device, options.timeout)
    cluster = Torchrun(device, options.timeout)  # first, so that a rank with another count is not waited for
    cluster.agree(lambda: agreement.of_options(options, kind))
    if launched != options.gpus:
        raise ValueError(
            f"gpus={options.gpus}, but torchrun started {launched} processes. Make them equal, or run the script "
            "with plain python."
        )
    return cluster


def check_devices(options: Options, kind: str) -> None:
    """Raise unless there is a GPU for each rank on this machine."""
    needed = options.gpus if launched_ranks() is None else _local("LOCAL_WORLD_SIZE", 1)
    if kind == "cuda" and _gpus() < needed:
        raise PipeCompileError(
            f"{needed} ranks need a GPU each, and this machine has {_gpus()}. Lower gpus, or compile with "
            'device="cpu" to run the ranks as CPU processes.'
        )


def node() -> str:
    """Names this process's machine. To torchrun each of its agents is one."""
    return os.environ.get("GROUP_RANK") or platform.node()


def _gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _local(variable: str, default: int) -> int:
    return int(os.environ.get(variable, default))
