"""Transfers between two ranks, and collectives among replicas: NCCL on CUDA, gloo on the CPU."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from pipecompile.compat.distributed import gloo_group_at, in_one_launch
from pipecompile.runtime.buckets import Part, packed
from pipecompile.runtime.places import present_instruction
from pipecompile.runtime.ring import Ring

Wait = Callable[[], None]
"""Call it exactly once: a second wait hangs on gloo."""

_PAIR_TAG, _UNUSED_TAG, _RING_TAG = range(3)
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
"""Otherwise PyTorch's watchdog ends the process at a lost peer or a fault, before any error can be raised."""


class Transport(Protocol):
    """Transfers and collectives have no tags. They match in the order of posting, and posting may block until they do.

    Their tensors must be left alone until the wait.
    """

    def send(self, tensor: Tensor, peer: int) -> Wait: ...

    def recv(self, tensor: Tensor, peer: int) -> Wait: ...

    def reduce(self, parts: Sequence[Part], group: range) -> Wait:
        """Leave the sum of each tensor on its root. The other ranks are left with garbage."""

    def broadcast(self, parts: Sequence[Part], group: range) -> Wait:
        """Give each tensor its root's value."""


class TransportError(Exception):
    def __init__(self, peers: Sequence[int], cause: Exception) -> None:
        what = f"a transfer with rank {peers[0]}" if len(peers) == 1 else f"a collective with {len(peers)} ranks"
        super().__init__(f"{what} failed: {cause}")
        self.peer = peers[0]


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
        self._awaited: dict[int, Awaited | None] = {_PAIR_TAG: None, _RING_TAG: None}
        """By the rank's own thread, and by the ring's."""
        self._awaits_ring = False
        self._marks: deque[_Mark] = deque()
        self._rank, self._store = rank, store
        self._timeout = limit = timedelta(seconds=timeout)
        self._ring: Ring | None = None
        self._counterparts: dict[range, Any] = {}
        """NCCL's groups for collectives."""
        self._side_stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            self._group = _nccl_group(store, rank, ranks, limit, device)
        else:
            self._group = _gloo_group(store, rank, ranks, limit, address)

    def send(self, tensor: Tensor, peer: int) -> Wait:
        return self._post(_PAIR_TAG, "send", tensor, peer)

    def recv(self, tensor: Tensor, peer: int) -> Wait:
        return self._post(_PAIR_TAG, "recv", tensor, peer)

    def reduce(self, parts: Sequence[Part], group: range) -> Wait:
        return (self._on_nccl if self._device.type == "cuda" else self._on_ring)(parts, group, is_reduction=True)

    def broadcast(self, parts: Sequence[Part], group: range) -> Wait:
        return (self._on_nccl if self._device.type == "cuda" else self._on_ring)(parts, group, is_reduction=False)

    def awaited(self) -> Awaited | None:
        """Call it now and then, for it also forgets the transfers that the device has completed."""
        if self._marks:
            with suppress(RuntimeError):  # a fault, which the rank's own thread reports
                torch.cuda.set_device(self._device)
                while self._marks and self._marks[0].after.query():
                    self._marks.popleft()
                if self._marks:
                    return self._marks[0].awaited if self._marks[0].before.query() else None
        return self._awaited[_RING_TAG if self._awaits_ring else _PAIR_TAG]

    def abort(self) -> None:
        """End every transfer without waiting. One that the device waits for ends in silence, with garbage."""
        group, self._group = self._group, None
        if group is not None and self._device.type == "cuda":
            _abort_together([*self._counterparts.values(), group], self._device)
        elif group is not None and any(self._awaited.values()):
            for peer in self._peers:  # gloo's abort() wakes nobody, but a wait that times out closes all connections
                with suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        if self._ring is not None:
            self._ring.close()

    def _post(self, tag: int, operation: str, tensor: Tensor, peer: int) -> Wait:
        assert tensor.is_contiguous()
        if tensor.numel() == 0:
            return lambda: None
        # gloo moves any memory. NCCL has a list of dtypes.
        data = as_bytes(tensor) if tensor.is_cuda else tensor
        work = self._blocking(tag, [peer], lambda group: getattr(group, operation)([data], peer, tag))

        def wait(data: Tensor = data) -> None:  # holds the memory until the transfer is over
            if data.is_cuda:
                self._wait_on_device([peer], work.wait)
            else:
                self._blocking(tag, [peer], lambda group: work.wait())

        return wait

    def _on_ring(self, parts: Sequence[Part], group: range, is_reduction: bool) -> Wait:
        def start(_: Any) -> Any:
            self._ring = self._ring or Ring(self._rank, partial(self._post, _RING_TAG))
            return self._ring.start(parts, group, is_reduction)

        done = self._blocking(_PAIR_TAG, self._others(group), start)

        def wait() -> None:
            self._awaits_ring = True
            try:
                done.result()
            finally:
                self._awaits_ring = False

        return wait

    def _on_nccl(self, parts: Sequence[Part], group: range, is_reduction: bool) -> Wait:
        """A second stream packs, waits and unpacks, one bucket after another, while the rank's own computes."""
        replica, peers = group.index(self._rank), self._others(group)
        stream = self._side_stream = self._side_stream or torch.cuda.Stream(self._device)

        def post(vectors: Sequence[Part], _: Any) -> None:
            if group not in self._counterparts:
                store = dist.PrefixStore(f"counterparts of {group}", self._store)
                self._counterparts[group] = _nccl_group(store, replica, len(group), self._timeout, self._device)
            nccl = self._counterparts[group]
            if is_reduction:
                collectives = [partial(nccl.reduce, tensor, root) for tensor, root in vectors]
            else:
                collectives = [partial(nccl.broadcast, as_bytes(tensor), root) for tensor, root in vectors]
            in_one_launch(nccl, collectives).wait()

        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream), packed(parts, replica, is_reduction) as vectors:
            if vectors:
                self._blocking(_PAIR_TAG, peers, partial(post, vectors))
        done = stream.record_event()

        def wait(parts: Sequence[Part] = parts) -> None:  # holds the memory until the collective is over
            self._wait_on_device(peers, lambda: torch.cuda.current_stream(self._device).wait_event(done))

        return wait

    def _others(self, group: range) -> list[int]:
        return [rank for rank in group if rank != self._rank]

    def _wait_on_device(self, peers: Sequence[int], wait: Callable[[], Any]) -> None:
        stream = torch.cuda.current_stream(self._device)
        before = stream.record_event()
        self._blocking(_PAIR_TAG, peers, lambda group: wait())
        self._marks.append(_Mark(before, stream.record_event(), Awaited(peers, present_instruction())))

    def _blocking(self, tag: int, peers: Sequence[int], action: Callable[[Any], Any]) -> Any:
        self._awaited[tag] = Awaited(peers)  # first, so that `abort` either sees this or is seen here
        try:
            if (group := self._group) is None:
                raise RuntimeError("the transfers were aborted")
            return action(group)
        except RuntimeError as error:
            raise TransportError(peers, error) from error
        finally:
            self._awaited[tag] = None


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


def _abort_together(groups: Sequence[Any], device: torch.device) -> None:
    """NCCL's abort may wait for the whole device, and so for a kernel that only another group's abort would end."""

    def abort(group: Any) -> None:
        with suppress(RuntimeError):
            torch.cuda.set_device(device)
        with suppress(RuntimeError):
            group.abort()

    threads = []
    for group in groups[:-1]:
        thread = threading.Thread(target=abort, args=(group,), name="pipecompile", daemon=True)
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # the interpreter is ending
            abort(group)
    abort(groups[-1])
    for thread in threads:
        thread.join()


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a tensor that has no gaps and no overlaps."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
