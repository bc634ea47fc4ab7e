"""Point-to-point transfers between ranks: NCCL on CUDA, gloo on the CPU."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from pipecompile.compat.distributed import gloo_group_at
from pipecompile.runtime.places import present_instruction

Wait = Callable[[], None]
"""Call it exactly once: a second wait hangs on gloo."""

_UNUSED_TAG = 1
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
"""Otherwise PyTorch's watchdog ends the process at a lost peer or a fault, before any error can be raised."""


class Transport(Protocol):
    """Transfers have no tags. They match in the order of posting, and posting may block until they do."""

    def send(self, tensor: Tensor, peer: int) -> Wait: ...

    def recv(self, tensor: Tensor, peer: int) -> Wait: ...


class TransportError(Exception):
    def __init__(self, peer: int, cause: Exception) -> None:
        super().__init__(f"a transfer with rank {peer} failed: {cause}")
        self.peer = peer


class Awaited(NamedTuple):
    """Each wait has an object of its own, which tells it from the next."""

    peers: Collection[int]
    instruction: str | None = None
    """If the host has gone on, and only the device waits."""


class _Mark(NamedTuple):
    """The device waits for a transfer if it has passed `before` and not `after`."""

    before: torch.cuda.Event
    after: torch.cuda.Event
    awaited: Awaited


class DistributedTransport:
    """A process group of its own, which torch.distributed's global state does not know about.

    Another thread may ask what it waits for, and abort it.
    """

    def __init__(
        self, store: dist.Store, rank: int, ranks: int, device: torch.device, timeout: float, address: str | None = None
    ) -> None:
        """On gloo this blocks until all ranks have connected, to `address` if there is one."""
        self._device, self._peers = device, [peer for peer in range(ranks) if peer != rank]
        self._awaited: Awaited | None = None
        self._marks: deque[_Mark] = deque()
        limit = timedelta(seconds=timeout)
        if device.type == "cuda":
            self._group = _nccl_group(store, rank, ranks, limit, device)
        else:
            self._group = _gloo_group(store, rank, ranks, limit, address)

    def send(self, tensor: Tensor, peer: int) -> Wait:
        return self._post("send", tensor, peer)

    def recv(self, tensor: Tensor, peer: int) -> Wait:
        return self._post("recv", tensor, peer)

    def awaited(self) -> Awaited | None:
        """Call it now and then, for it also forgets the transfers that the device has completed."""
        if self._marks:
            with suppress(RuntimeError):  # a fault, which the rank's own thread reports
                torch.cuda.set_device(self._device)
                while self._marks and self._marks[0].after.query():
                    self._marks.popleft()
                if self._marks:
                    return self._marks[0].awaited if self._marks[0].before.query() else None
        return self._awaited

    def abort(self) -> None:
        """End every transfer without waiting. One that the device waits for ends in silence, with garbage."""
        group, self._group = self._group, None
        if group is not None and self._device.type == "cuda":
            with suppress(RuntimeError):
                torch.cuda.set_device(self._device)
            with suppress(RuntimeError):
                group.abort()
        elif group is not None and self._awaited is not None:
            for peer in self._peers:  # gloo's abort() wakes nobody, but a wait that times out closes all connections
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _post(self, operation: str, tensor: Tensor, peer: int) -> Wait:
        assert tensor.is_contiguous()
        if tensor.numel() == 0:
            return lambda: None
        # gloo moves any memory. NCCL has a list of dtypes.
        data = as_bytes(tensor) if tensor.is_cuda else tensor
        work = self._blocking(peer, lambda group: getattr(group, operation)([data], peer, 0))

        def wait(data: Tensor = data) -> None:  # holds the memory until the transfer is over
            if not data.is_cuda:
                self._blocking(peer, lambda group: work.wait())
                return
            stream = torch.cuda.current_stream(self._device)
            before = stream.record_event()
            self._blocking(peer, lambda group: work.wait())
            self._marks.append(_Mark(before, stream.record_event(), Awaited((peer,), present_instruction())))

        return wait

    def _blocking(self, peer: int, action: Callable[[Any], Any]) -> Any:
        self._awaited = Awaited((peer,))  # first, so that `abort` either sees this or is seen here
        try:
            if (group := self._group) is None:
                raise RuntimeError("the transfers were aborted")
            return action(group)
        except RuntimeError as error:
            raise TransportError(peer, error) from error
        finally:
            self._awaited = None


def _gloo_group(store: dist.Store, rank: int, ranks: int, timeout: timedelta, address: str | None) -> Any:
    """Left alone, gloo listens on the address of the host's name, which other machines may not be able to reach."""
    if address is None or os.environ.get("GLOO_SOCKET_IFNAME"):
        return dist.ProcessGroupGloo(store, rank, ranks, timeout)
    return gloo_group_at(address, store, rank, ranks, timeout)


def _nccl_group(store: dist.Store, rank: int, ranks: int, timeout: timedelta, device: torch.device) -> Any:
    """A group reads its settings from the environment when it is made, so the script's own groups keep theirs."""
    torch.cuda.set_device(device)
    nccl: Any = dist.ProcessGroupNCCL
    before = {name: os.environ[name] for name in _NCCL_SETTINGS if name in os.environ}
    os.environ.update(_NCCL_SETTINGS)
    try:
        return nccl(store, rank, ranks, timeout)
    finally:
        for name in _NCCL_SETTINGS:
            del os.environ[name]
        os.environ.update(before)


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a tensor that has no gaps and no overlaps."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
