"""Point-to-point transfers between ranks: NCCL on CUDA, gloo on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], None]
"""Call it exactly once: a second wait hangs on gloo."""


class Transport(Protocol):
    """Transfers have no tags. They match in the order of posting, and posting may block until they do."""

    def send(self, tensor: Tensor, peer: int) -> Wait: ...

    def recv(self, tensor: Tensor, peer: int) -> Wait: ...


class TransportError(Exception):
    def __init__(self, peer: int, cause: Exception) -> None:
        super().__init__(f"a transfer with rank {peer} failed or timed out: {cause}")
        self.peer = peer


class DistributedTransport:
    """A process group of its own, which torch.distributed's global state does not know about."""

    def __init__(self, store: dist.Store, rank: int, ranks: int, device: torch.device, timeout: float) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        self._group: Any = backend(store, rank, ranks, timedelta(seconds=timeout))

    def send(self, tensor: Tensor, peer: int) -> Wait:
        return _post(self._group.send, tensor, peer)

    def recv(self, tensor: Tensor, peer: int) -> Wait:
        return _post(self._group.recv, tensor, peer)

    def close(self) -> None:
        """Without waiting: after a failure, transfers may be pending for ever."""
        self._group.abort()
        self._group = None


def _post(operation: Callable[..., Any], tensor: Tensor, peer: int) -> Wait:
    assert tensor.is_contiguous()
    if tensor.numel() == 0:
        return lambda: None
    data = as_bytes(tensor)  # so that no backend's list of dtypes matters
    try:
        work = operation([data], peer, 0)
    except RuntimeError as error:
        raise TransportError(peer, error) from error

    def wait(data: Tensor = data) -> None:  # holds the memory until the transfer is over
        try:
            work.wait()
        except RuntimeError as error:
            raise TransportError(peer, error) from error

    return wait


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a tensor that has no gaps and no overlaps."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
