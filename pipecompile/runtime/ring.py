"""Collectives on the CPU: a second thread passes the tensors round a ring of transfers.

gloo's own `reduce` moves twice the bytes, since it scatters the sums and then gathers them, and it cannot say whom it
waits for. Here each tensor crosses all links but one, in pieces that follow each other:

    turn         0     1     2       three replicas, and a tensor of two pieces that is reduced to replica 0
    link 1 > 2   a     b
    link 2 > 0         a     b
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from pipecompile.runtime.buckets import BUCKET_BYTES, Part, packed

PIECE_BYTES = 2**22
_ENDING_SECONDS = 1.0

Post = Callable[[str, Tensor, int], Callable[[], None]]
"""Posts a "send" or a "recv" with a peer, without blocking, and returns its wait."""


class Ring:
    """Collectives run one at a time, in the order of their posting. After one has failed, all later ones do."""

    def __init__(self, rank: int, post: Post) -> None:
        self._rank, self._post = rank, post
        self._queue: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._error: Exception | None = None
        self._is_closed, self._closing = False, threading.RLock()
        self._thread = threading.Thread(target=self._serve, name="pipecompile", daemon=True)
        self._thread.start()

    def start(self, parts: Sequence[Part], group: range, is_reduction: bool) -> Future[None]:
        done: Future[None] = Future()
        with self._closing:
            if self._is_closed:
                raise RuntimeError("the transfers were aborted")
            self._queue.put((partial(self._run, parts, group, is_reduction), done))
        return done

    def close(self) -> None:
        """Once the transfers have been aborted. A thread that is in gloo while the interpreter ends would crash it."""
        with self._closing:
            self._is_closed = True
            self._queue.put(None)
        if threading.current_thread() is not self._thread:  # the collector may run in any thread
            self._thread.join(_ENDING_SECONDS)

    def _serve(self) -> None:
        while (work := self._queue.get()) is not None:
            collective, done = work
            try:
                if self._error is None:
                    collective()
            except Exception as error:
                self._error = error
            del work, collective  # they hold the gradients, which the rank is about to free
            if self._error is None:
                done.set_result(None)
            else:
                done.set_exception(self._error)

    def _run(self, parts: Sequence[Part], group: range, is_reduction: bool) -> None:
        replica, count = group.index(self._rank), len(group)
        with packed(parts, replica, is_reduction) as vectors:
            chains = []  # for each root: how far along its tensors' way this rank is, and their pieces
            for root in sorted({vector.root for vector in vectors}):
                first = root + 1 if is_reduction else root
                own = (vector.tensor for vector in vectors if vector.root == root)
                chains.append(((replica - first) % count, _pieces(own, min(PIECE_BYTES, BUCKET_BYTES // count))))

            for turn in range(max((len(pieces) for _, pieces in chains), default=0) + count - 2):
                incoming, outgoing = [], []
                for place, pieces in chains:
                    if place > 0 and 0 <= turn - place + 1 < len(pieces):
                        incoming += pieces[turn - place + 1]
                    if place < count - 1 and 0 <= turn - place < len(pieces):
                        outgoing += pieces[turn - place]
                self._pass_on(incoming, group[replica - 1], outgoing, group[(replica + 1) % count], is_reduction)

    def _pass_on(self, incoming: list[Tensor], before: int, outgoing: list[Tensor], after: int, adds: bool) -> None:
        buffers = [torch.empty_like(tensor) if adds else tensor for tensor in incoming]
        arrivals = [self._post("recv", buffer, before) for buffer in buffers]
        departures = [self._post("send", tensor, after) for tensor in outgoing]
        for tensor, buffer, wait in zip(incoming, buffers, arrivals, strict=True):
            wait()
            if adds:
                tensor.add_(buffer)
        for wait in departures:
            wait()


def _pieces(vectors: Iterable[Tensor], size: int) -> list[list[Tensor]]:
    """Runs of `size` bytes, so that all links have as much to carry in a turn."""
    pieces: list[list[Tensor]] = []
    room = 0
    for vector in vectors:
        while len(vector):
            if room < vector.itemsize:
                pieces.append([])
                room = max(size, vector.itemsize)
            taken, vector = vector[: room // vector.itemsize], vector[room // vector.itemsize :]
            pieces[-1].append(taken)
            room -= taken.nbytes
    return pieces
