"""One-sided reads under torchrun: a thread in each process lets the others read its rank, whatever the script does.

    rank 0: if rank == 0: save(model)  ->  request  ->  rank 1's thread, while its script waits in dist.barrier()

No lock keeps a read from a rank that is changing. A rank changes only in `Torchrun.call`, after every process has
agreed to the call and before the rank replies. A process that reads is not in a call: it has had every reply to the
last one, and has not agreed to the next.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from queue import SimpleQueue
from typing import Any, NoReturn

import torch

from pipecompile.launch import wire
from pipecompile.launch.cluster import Reply, serve
from pipecompile.launch.link import Link, Message, poll
from pipecompile.launch.stalls import TICK, Observer
from pipecompile.launch.watchdog import GRACE_SECONDS
from pipecompile.runtime.rank import Rank


class ReadService:
    """Sends this process's requests, and serves those of the others. Both directions share one link to each peer."""

    def __init__(self, index: int, device: torch.device, links: Mapping[int, Link], observer: Observer) -> None:
        self.replies: SimpleQueue[tuple[int, Reply | None]] = SimpleQueue()
        """Each with the peer that sent it. None once that peer is gone."""
        self.gone: set[int] = set()
        self.last_active = time.monotonic()
        """When this process last began or finished serving a read."""
        self._index, self._device, self._links, self._observer = index, device, links, observer
        self._command_done: torch.cuda.Event | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="pipecompile", daemon=True)
        self._thread.start()

    def ask(self, peer: int, request: Message) -> None:
        """`request` is a serialized command with its arguments."""
        self._links[peer].send(wire.dumps(("request", request)))

    def serve(self, request: Message) -> Reply:
        """Run a request on this process's rank. Before the first call that is one that holds nothing."""

        def action() -> Any:
            command, arguments = wire.loads(request)
            return command(self._observer.rank or Rank(self._index, self._device, _NoTransport()), *arguments)

        if self._command_done is None:
            return serve(self._index, self._device, action)
        # The script's stream may be held up by a collective of its own, such as a barrier that waits for the reader.
        with torch.cuda.device(self._device), torch.cuda.stream(stream := torch.cuda.Stream(self._device)):
            stream.wait_event(self._command_done)
            return serve(self._index, self._device, action)

    def note_command(self) -> None:
        """Call it after each command. The device may still be at work on it, and reads must come after that."""
        if self._device.type == "cuda":
            self._command_done = torch.cuda.current_stream(self._device).record_event()

    def close(self) -> None:
        self._is_closed = True
        for link in self._links.values():
            link.hang_up()
        if self._links and threading.current_thread() is not self._thread:  # the collector may run in any thread
            self._thread.join(GRACE_SECONDS)

    def _run(self) -> None:
        while not self._is_closed:
            try:
                messages = poll(self._links, self._links.keys() - self.gone, TICK)
            except ValueError:  # the pipeline has been closed meanwhile
                return
            while messages:  # a loop's variable would keep a large message until the next
                self._on_message(*messages.popitem())

    def _on_message(self, peer: int, message: Message | None) -> None:
        if message is None:
            self.gone.add(peer)
            self.replies.put((peer, None))
            return
        kind, content = wire.loads(message)
        if kind == "reply":
            self.replies.put((peer, content))
            return
        self.last_active = time.monotonic()
        self._links[peer].send(wire.dumps(("reply", self.serve(content))))
        self.last_active = time.monotonic()


class _NoTransport:
    def send(self, *arguments: Any) -> NoReturn:
        raise RuntimeError("a read must have no transfers")

    recv = reduce = broadcast = send
