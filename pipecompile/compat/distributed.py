"""The private names of torch.distributed and of its checkpoints."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def gloo_group_at(address: str, store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> Any:
    """A gloo process group that listens on this address."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    return gloo(store, rank, ranks, options)


def storage_info(relative_path: str, offset: int, length: int) -> Any:
    """How the `.metadata` of torch.distributed.checkpoint says where a record is."""
    from torch.distributed.checkpoint import filesystem  # takes a second, which only a run that saves should pay

    return filesystem._StorageInfo(relative_path, offset, length)
