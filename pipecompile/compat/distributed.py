"""The private names of torch.distributed and of its checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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


def in_one_launch(group: Any, collectives: Sequence[Callable[[], Any]]) -> Any:
    """Post several collectives of an NCCL group together, as its `reduce_scatter` does for unequal parts.

    Returns the work to wait for.
    """
    if len(collectives) == 1:
        return collectives[0]()
    group._start_coalescing()
    for post in collectives:
        post()
    return group._end_coalescing()


def storage_info(relative_path: str, offset: int, length: int) -> Any:
    """How the `.metadata` of torch.distributed.checkpoint says where a record is."""
    from torch.distributed.checkpoint import filesystem  # takes a second, which only a run that saves should pay

    return filesystem._StorageInfo(relative_path, offset, length)
