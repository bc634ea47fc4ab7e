"""What a handle stands for: one weight, buffer or gradient on the ranks."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from pipecompile.compat.subclasses import as_at_top_level, local_grad, set_local_grad
from pipecompile.driver.records import TensorRecord
from pipecompile.driver.session import Session
from pipecompile.errors import PipeCompileError
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.runtime.transport import as_bytes


@dataclass
class _Loan:
    """Memory that the script has been given, as by `numpy()`. While the script holds it, both sides are kept equal."""

    storage: weakref.ref[torch.UntypedStorage]
    offset: int
    checksum: int


class Source:
    """A handle and all its views share one, as tensors share a storage."""

    def __init__(self, sources: Sources, record: TensorRecord, like: Tensor, is_gradient: bool = False) -> None:
        self.sources, self.record, self.is_gradient = sources, record, is_gradient
        is_layout = is_gradient and like.is_meta  # its weight's. Making another for each `.grad` would be slow.
        self.layout = like if is_layout else torch.empty_like(like, device="meta", requires_grad=False)
        self.device = torch.device("cpu") if like.is_meta else like.device
        self.released: Tensor | None = None
        """Its own value, once the ranks' tensor has gone or has been replaced."""
        self._loan: _Loan | None = None

    @property
    def is_on_ranks(self) -> bool:
        """Whether only the ranks have it, so that an operator can run there."""
        return self.released is None and self.record.is_placed and self.lent is None

    @property
    def lent(self) -> Tensor | None:
        if (loan := self._loan) is None or (storage := loan.storage()) is None:
            return None
        empty = torch.empty(0, dtype=self.layout.dtype, device=storage.device)
        return empty.set_(storage, loan.offset, self.layout.shape, self.layout.stride())

    def read(self) -> Tensor:
        """The whole value. Whoever changes it has to `write` it."""
        if self.released is not None:
            return self.released
        self.sources.before_read(self)
        return self._fetch() if (lent := self.lent) is None else lent

    def write(self, value: Tensor) -> None:
        if self.released is None:
            self.sources.store(self, value)
            if (lent := self.lent) is not None:
                self.follow(lent.copy_(value))

    def lend(self) -> Tensor:
        value = self.read()
        if self.released is None and self.lent is None:
            self.follow(value)
        return value

    def follow(self, tensor: Tensor) -> None:
        """Keep this tensor, which has the present value, equal to the ranks' for as long as it lives."""
        if self._is_laid_out(tensor):
            storage = weakref.ref(tensor.untyped_storage(), self._end_loan)
            self._loan = _Loan(storage, int(tensor.storage_offset()), _checksum(tensor))
            self.sources.lent.add(self)

    def _end_loan(self, storage: object = None) -> None:
        self._loan = None
        self.sources.lent.discard(self)

    def release(self) -> Tensor:
        """Let the views that are left keep the value that they have now."""
        self.released = self.read()
        self._end_loan()
        return self.released

    def send_changes(self) -> None:
        if (lent := self.lent) is not None and self._loan and _checksum(lent) != self._loan.checksum:
            self.write(lent)

    def receive_changes(self) -> None:
        if self.released is None and (lent := self.lent) is not None:
            self.follow(lent.copy_(self._fetch()))

    def _fetch(self) -> Tensor:
        value = self.sources.fetch(self)
        if self._is_laid_out(value):
            return value
        return torch.empty_like(self.layout, device=self.device).copy_(value)

    def _is_laid_out(self, tensor: Tensor) -> bool:
        return (tensor.dtype, tensor.device, tensor.stride()) == (self.layout.dtype, self.device, self.layout.stride())


@dataclass(frozen=True, eq=False)
class SourceView:
    """Some of a source's elements."""

    source: Source
    layout: Tensor
    """A view of the source's layout."""

    @property
    def is_whole(self) -> bool:
        own, whole = self.layout, self.source.layout
        return own is whole or (own.dtype, own.shape, own.stride()) == (whole.dtype, whole.shape, whole.stride())

    def of(self, whole: Tensor) -> Tensor:
        """The same view of the source's value."""
        layout = self.layout
        empty = torch.empty(0, dtype=layout.dtype, device=whole.device)
        offset = layout.storage_offset() + whole.storage_offset() * whole.element_size() // layout.element_size()
        return empty.set_(whole.untyped_storage(), offset, layout.shape, layout.stride())


class Sources:
    """The way from one model's sources to the ranks."""

    def __init__(self, session: Session, run_updates: Callable[[], None], run_calls: Callable[[], None]) -> None:
        """Calls are lazy. `run_updates` runs those that change buffers, and `run_calls` all that may be needed."""
        self.session, self._run_updates, self._run_calls = session, run_updates, run_calls
        self.lent: set[Source] = set()
        self.used_here: set[TensorRecord] = set()
        """Those whose values an operator in this process has computed with."""
        self.pinned: list[Callable[[], object]] = []
        """Each holds memory whose address the script has taken, and is called at the next use of the ranks."""
        self._cleared: set[TensorRecord] = set()
        """Those whose gradients have been set to None, one by one. The ranks are told of all at once."""

    def before_read(self, source: Source) -> None:
        if not source.record.is_parameter:
            with as_at_top_level():
                self._run_updates()

    def before_write(self, source: Source) -> None:
        """Before a value that the ranks do not have yet is changed where it is."""
        if source.released is None and not source.is_gradient:
            with as_at_top_level():
                self._run_calls()

    def fetch(self, source: Source) -> Tensor:
        self.session.check_open()
        with as_at_top_level():
            if not source.is_gradient:
                return self.session.weights.peek(source.record)
            if not self.has_gradient(source.record):
                raise PipeCompileError(f"the gradient of {source.record.name} has been cleared; clone() it to keep it")
            return self.session.gradients.peek(source.record)

    def store(self, source: Source, value: Tensor) -> None:
        if source.is_gradient:
            self.clear_gradient(source.record)
            self.add_gradients({source.record: value})
            return
        with self.writing(to_weights=True):
            self.session.weights.load({source.record.name: value}, keeps_masters=True)

    @contextmanager
    def writing(self, to_weights: bool) -> Iterator[None]:
        """Under torchrun every process has to write, and the first one's values count."""
        self.session.check_open()
        with as_at_top_level(), uninterrupted():
            if to_weights:
                self._run_calls()
            self._send_cleared()
            yield

    # Gradients

    def has_gradient(self, record: TensorRecord) -> bool:
        return record.has_gradient and record not in self._cleared

    def clear_gradient(self, record: TensorRecord) -> None:
        if record.has_gradient:
            self._cleared.add(record)

    def add_gradients(self, terms: dict[TensorRecord, Tensor]) -> None:
        with self.writing(to_weights=False):
            self.session.runner.connections.open_to_copies(shard for record in terms for shard in record.shards)
            self.session.gradients.add(terms)

    def collect_gradients(self, records: Iterable[TensorRecord]) -> None:
        """Send those that autograd has left in this process, as for a penalty on the weights."""
        found = {record: local_grad(record.tensor) for record in records if record.is_placed and record.is_handle}
        if terms := {record: gradient for record, gradient in found.items() if gradient is not None}:
            self.add_gradients(terms)
            for record in terms:
                set_local_grad(record.tensor, None)

    def _send_cleared(self) -> None:
        cleared, self._cleared = self._cleared, set()
        self.session.weights.zero_gradients([shard for record in cleared for shard in record.shards], set_to_none=True)

    # Around the ranks' work

    def send_changes(self, with_weights: bool = True) -> None:
        """All that the script has done to tensors in this process."""
        for source in sorted(self.lent.copy(), key=lambda source: (source.record.name, source.is_gradient)):
            if with_weights or source.is_gradient:
                source.send_changes()
        while with_weights and self.pinned:
            self.pinned.pop()()
        self._send_cleared()

    def receive_changes(self, of_weights: bool = True) -> None:
        for source in self.lent.copy():
            if source.is_gradient and not self.has_gradient(source.record):
                source.release()
            elif of_weights or not source.record.is_parameter or source.is_gradient:
                source.receive_changes()


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor).cpu().numpy().data)
