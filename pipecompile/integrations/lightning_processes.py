"""Under torchrun every process runs Lightning's loops. This is how they wait for each other and agree."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from pipecompile.checkpoint.generators import read_generators, set_generators
from pipecompile.compat.lightning import is_metric
from pipecompile.inplace.model import InPlaceModel
from pipecompile.launch.cluster import Cluster
from pipecompile.launch.torchrun import Torchrun
from pipecompile.utils.environment import launched_ranks

T = TypeVar("T")


class ScriptProcesses:
    """They use no process group, so torchmetrics and Lightning take each of them for the only one."""

    def __init__(self, timeout: float, module: Callable[[], nn.Module | None]) -> None:
        self._timeout, self._module = timeout, module
        self._own: Cluster | None = None
        self.are_several = (launched_ranks() or 1) > 1
        environment = os.environ if self.are_several else {}
        self.rank = int(environment.get("RANK", 0))
        self.local_rank = int(environment.get("LOCAL_RANK", self.rank))
        self.node = int(environment.get("GROUP_RANK", 0))

    def gather(self, value: T) -> list[T]:
        return self._cluster().gather(value) if self.are_several else [value]

    def share_generators(self) -> None:
        """Wait for the others, and continue with the first one's random numbers."""
        if self.are_several:
            states = self.gather(read_generators() if self.rank == 0 else {})[0]
            set_generators({name: state for name, state in states.items() if name != "cuda"})

    def keep_metrics_apart(self, module: nn.Module) -> None:
        """If the script has a process group of its own, a metric would count each batch once for every process."""
        if self.are_several and dist.is_available() and dist.is_initialized():
            for each in module.modules():
                if is_metric(type(each)):
                    vars(each)["distributed_available_fn"] = bool

    def close(self) -> None:
        """Once there is a pipeline."""
        if self._own is not None:
            self._own.close()
            self._own = None

    def _cluster(self) -> Cluster:
        """The pipeline's if there is one. There a process that calls the model alone gets an error at once."""
        if (module := self._module()) is not None and (found := InPlaceModel.of(module)):
            return found[0].session.cluster
        if self._own is None:
            self._own = Torchrun(torch.device("cpu"), self._timeout)
        return self._own
