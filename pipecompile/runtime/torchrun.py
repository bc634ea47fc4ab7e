"""The launch from `torchrun`: each process runs the whole script and is itself one rank."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pipecompile.errors import PipeCompileError
from pipecompile.runtime import wire
from pipecompile.runtime.cluster import Arguments, Failure, results, serve
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.transport import DistributedTransport

T = TypeVar("T")


def launched_ranks() -> int | None:
    """How many processes torchrun, or a launcher like it, has started. None under plain `python`."""
    needed = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return int(os.environ["WORLD_SIZE"]) if all(name in os.environ for name in needed) else None


class Torchrun:
    """Commands run here. Their results travel over a gloo group, so that every process returns the same."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        self.device = device
        self.threads = torch.get_num_threads()
        self._timeout = timeout
        store, self._index, self._ranks = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        self.index: int | None = self._index
        store = dist.PrefixStore(f"pipecompile/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._store = dist.PrefixStore(str(store.add(f"pipelines of rank {self._index}", 1)), store)
        self._control: Any = None
        self._transport: DistributedTransport | None = None
        self._rank: Rank | None = None
        self._closed = False

    def call(self, command: Callable[..., T], arguments: Arguments) -> list[T]:
        self.agree(lambda: {"call": command.__name__})
        with self._together():
            if self._rank is None:
                store = dist.PrefixStore("transfers", self._store)
                self._transport = DistributedTransport(store, self._index, self._ranks, self.device, self._timeout)
                self._rank = Rank(self._index, self.device, self._transport)
            data, failure = serve(self._index, self.device, lambda: command(self._rank, *arguments(self._index)))
            if failure is not None and failure.fatal:
                raise self._stop(failure)
            replies = self._gather((data, failure))
        return results(replies)

    def from_first(self, compute: Callable[[], T]) -> T:
        self.agree(lambda: {"call": "from_first"})
        outcome: tuple[Any, Exception | None] = (None, None)
        if self._index == 0:
            try:
                outcome = (compute(), None)
            except Exception as error:
                outcome = (None, error)
        with self._together():
            shared = self._broadcast(wire.dumps(outcome), 0)
        value, problem = outcome if self._index == 0 else wire.loads(shared)
        if problem is not None:
            raise problem
        return value

    def gather(self, value: T) -> list[T]:
        self.agree(lambda: {"call": "gather"})
        with self._together():
            return self._gather(value)

    def agree(self, facts: Callable[[], Mapping[str, object]]) -> None:
        mine = {name: repr(fact) for name, fact in facts().items()}
        with self._together():
            digests = self._all_gather(_as_tensor(hashlib.sha256(repr(mine).encode()).digest()))
            if all(torch.equal(digest, digests[0]) for digest in digests):
                return
            everyone = self._gather(mine)
        first = everyone[0]
        rank, other = next((rank, other) for rank, other in enumerate(everyone) if other != first)
        topic = next(name for name in (*first, *other) if first.get(name) != other.get(name))
        raise PipeCompileError(
            f"ranks 0 and {rank} differ in their {topic}: {first.get(topic)} and {other.get(topic)}. Every rank must "
            "make the same calls with the same model, options and batch: use no rank branches and no "
            "DistributedSampler, and seed the data loader alike everywhere."
        )

    def close(self) -> None:
        """Dropping the groups closes their connections, which wakes any peer that waits on them."""
        self._closed = True
        if self._transport is not None:
            self._transport.close()
        self._control = self._transport = self._rank = None

    @contextmanager
    def _together(self) -> Iterator[None]:
        if self._closed:
            raise PipeCompileError("the ranks have stopped, and their weights are gone; compile a new pipeline")
        try:
            if self._control is None:
                store = dist.PrefixStore("control", self._store)
                self._control = dist.ProcessGroupGloo(store, self._index, self._ranks, timedelta(seconds=self._timeout))
            yield
        except RuntimeError as error:
            text = f"lost the other ranks: one has ended, or has not made this call in time.\n{error}"
            raise self._stop(Failure(self._index, text, True)) from None
        except BaseException:
            self.close()
            raise

    def _stop(self, failure: Failure) -> Exception:
        """Report the first fatal failure of any rank, since the others follow from it."""
        with suppress(RuntimeError):
            failure = wire.loads(self._store.compare_set("failure", "", wire.dumps(failure)))  # type: ignore[arg-type]
        self.close()
        return failure.error()

    def _gather(self, value: T) -> list[T]:
        data = wire.dumps(value)
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(data)], device="cpu"))]
        return [wire.loads(self._broadcast(data, rank, size)) for rank, size in enumerate(sizes)]

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        tensors = [torch.empty_like(tensor) for _ in range(self._ranks)]
        self._control.allgather([tensors], [tensor]).wait()
        return tensors

    def _broadcast(self, data: bytes, source: int, size: int | None = None) -> Any:
        if size is None:
            size = int(self._all_gather(torch.tensor([len(data)], device="cpu"))[source])
        tensor = _as_tensor(data) if source == self._index else torch.empty(size, dtype=torch.uint8, device="cpu")
        self._control.broadcast(tensor, source).wait()
        return tensor.numpy().data


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
