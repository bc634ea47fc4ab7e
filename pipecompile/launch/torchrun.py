"""The launch from `torchrun`: each process runs the whole script and is itself one rank."""

from __future__ import annotations

import hashlib
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from queue import Empty
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pipecompile.errors import PipeCompileError, RankError
from pipecompile.launch import wire
from pipecompile.launch.cluster import Arguments, Facts, Failure, Reply, results, serve, stopped_error, summary
from pipecompile.launch.departure import Departure
from pipecompile.launch.interrupts import CtrlC, uninterrupted
from pipecompile.launch.link import SMALL, Message, poll
from pipecompile.launch.reads import ReadService
from pipecompile.launch.rendezvous import rendezvous
from pipecompile.launch.stalls import TICK, Observer, backend_timeout
from pipecompile.launch.watchdog import Watchdog
from pipecompile.runtime.abandoning import abandoning_when
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.transport import Awaited, DistributedTransport

T = TypeVar("T")
_LARGE = Message([b""])
"""Is sent in place of a large message, which then follows by broadcast."""
_UNREADY = "readiness"
"""The topic under which a process reports that it raised while it prepared a call."""
_CTRL_C_SECONDS = 0.1
"""How long processes that disagree wait for a Ctrl-C that would explain it."""


class Torchrun:
    """The `Cluster` of a process under torchrun.

    A command runs between two exchanges: one to agree on the call, and one so that all processes return the same.
    Those go over plain sockets, since a collective of gloo's can neither be interrupted nor say whom it waits for.
    """

    def __init__(self, device: torch.device, timeout: float) -> None:
        self.device = device
        self.threads = torch.get_num_threads()
        self.refusal: str | None = None
        """Why the ranks cannot run, which is then the same in every process. Compiling and inspecting still work."""
        self._timeout = timeout
        self._sockets = rendezvous(timeout)
        self._index, self._ranks = self._sockets.index, len(self._sockets.for_calls) + 1
        self.index: int | None = self._index
        self._observer = Observer()
        self._watchdog = Watchdog(self._index, self._sockets.for_watchdog, self._observer, timeout)
        self._reads = ReadService(self._index, device, self._sockets.for_reads, self._observer)
        self._departure = Departure(self._sockets, self._watchdog, self._reads, self._observer, timeout)
        self._finalizer = weakref.finalize(self, self._departure.close)
        self._turn = threading.RLock()
        """Keeps a read by another of the script's threads out of a call."""

    def call(self, command: Callable[..., T], arguments: Arguments, facts: Facts = dict) -> list[T]:
        if self.refusal is not None:
            raise PipeCompileError(self.refusal)
        mine: list[Any] = []

        def prepare() -> Mapping[str, object]:
            mine.extend(arguments(self._index))
            return {"call": command.__name__, **facts()}

        with self._turn, uninterrupted() as ctrl_c:
            self.agree(prepare)
            with self._in_lockstep(command.__name__):
                with abandoning_when(lambda: ctrl_c.abandons(command.__name__)):
                    reply = self._run(command, mine)
                replies, holders = self._share(reply, ctrl_c)
                if holders:
                    ctrl_c.join_in()
            return results(replies)

    @uninterrupted()
    def read(self, command: Callable[..., T], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        if self.refusal is not None:
            raise PipeCompileError(self.refusal)
        requests = {rank: wire.dumps((command, own)) for rank, own in arguments.items()}
        with self._turn:
            if self._observer.command not in (None, "from_first"):
                raise PipeCompileError("the ranks cannot be read by code that runs on a rank, since they are changing")
            with self._in_lockstep("read"):
                replies = self._ask(requests)
        return dict(zip(requests, results([replies[rank] for rank in requests]), strict=True))

    @uninterrupted()
    def from_first(self, compute: Callable[[], T]) -> T:
        self.agree(lambda: {"call": "from_first"})
        value: Any = None
        problem: Exception | None = None
        with self._in_lockstep("from_first"):
            try:
                if self._index == 0:
                    value = compute()
                data = wire.dumps((value, None))
            except Exception as error:
                problem, data = error, _serialized(error)
            shared = self._exchange(data)[0]
        if self._index != 0:
            value, problem = wire.loads(shared)
        if problem is not None:
            raise problem
        return value

    @uninterrupted()
    def gather(self, value: T) -> list[T]:
        self.agree(lambda: {"call": "gather"})
        with self._in_lockstep(None):
            return list(map(wire.loads, self._exchange(wire.dumps(value))))

    def agree(self, facts: Facts) -> None:
        problem: Exception | None = None
        try:
            mine = {topic: fact if isinstance(fact, str) else repr(fact) for topic, fact in facts().items()}
        except Exception as error:
            problem, mine = error, {_UNREADY: summary(error)}
        with uninterrupted() as ctrl_c:
            everyone = self._compare(mine, ctrl_c)
            if problem is not None:
                raise problem
            if everyone is not None:
                raise _disagreement(everyone)

    def linger(self) -> None:
        self._departure.linger()

    def close(self) -> None:
        self._finalizer()

    @contextmanager
    def _in_lockstep(self, command: str | None) -> Iterator[None]:
        """Enclose work that all processes do together. An exception leaves them out of step, so it ends them all."""
        if not self._finalizer.alive:
            raise stopped_error()
        with self._turn:
            enclosing = self._observer.command  # what `from_first` computes may read
            self._observer.thread, self._observer.command = threading.get_ident(), command
            try:
                if command in (None, "read"):
                    self._raise_if_failed()
                yield
            except BaseException as error:
                is_ctrl_c = isinstance(error, KeyboardInterrupt)
                how = "was interrupted by a second Ctrl-C." if is_ctrl_c else f"failed:\n{summary(error)}"
                self._watchdog.report(Failure(self._index, how, True))
                self.close()
                raise
            finally:
                self._observer.command, self._observer.awaited = enclosing, None

    def _raise_if_failed(self) -> None:
        if self._watchdog.first_error is not None:
            raise self._watchdog.first_error.error()

    def _compare(self, facts: Mapping[str, str], ctrl_c: CtrlC) -> list[Mapping[str, str]] | None:
        """The facts of every process, if they differ.

        Ctrl-C makes them differ if it strikes one process in its script, which goes on to save, and another at the
        start of the next step. Then the one that still holds it withdraws its call, and the others wait for its next.
        """
        digest = hashlib.sha256(repr(sorted(facts.items())).encode()).digest()
        while True:
            with self._in_lockstep(None):
                digests, holders = self._share(digest, ctrl_c)
                if digests.count(digest) == self._ranks:
                    if holders:
                        ctrl_c.join_in()
                    return None
                time.sleep(_CTRL_C_SECONDS)
                everyone, holders = self._share(facts, ctrl_c)
            if not holders:
                return everyone
            if self._index in holders:
                raise KeyboardInterrupt

    def _share(self, value: T, ctrl_c: CtrlC) -> tuple[list[T], list[int]]:
        """Every rank's value, and the ranks that hold a Ctrl-C back."""
        shared = list(map(wire.loads, self._exchange(wire.dumps((value, ctrl_c.is_held)))))
        return [value for value, _ in shared], [rank for rank, (_, is_held) in enumerate(shared) if is_held]

    def _run(self, command: Callable[..., Any], arguments: Sequence[Any]) -> Reply:
        """Run a command on this process's rank. Raises at a failure that ends the ranks."""
        rank = self._observer.rank or self._start()
        data, failure = serve(self._index, self.device, lambda: command(rank, *arguments))
        if failure is not None and failure.waited_for is not None:
            raise self._watchdog.explain(failure.waited_for, failure).error()
        if failure is not None and failure.fatal:
            self._watchdog.report(failure)
        self._raise_if_failed()  # aborted transfers may have left garbage and no error
        self._reads.note_command()
        return data, failure

    def _ask(self, requests: Mapping[int, Message]) -> dict[int, Reply]:
        """Have each of these ranks serve its request to read. Raises at a failure that ends the ranks."""
        pending = requests.keys() - {self._index}
        for peer in pending:
            self._reads.ask(peer, requests[peer])
        replies = {self._index: self._reads.serve(requests[self._index])} if self._index in requests else {}
        self._observer.awaited = Awaited(pending) if pending else None
        while pending:
            if lost := pending & self._reads.gone:
                raise self._broken(min(lost))
            try:
                peer, reply = self._reads.replies.get(timeout=TICK)
            except Empty:
                self._raise_if_failed()
                continue
            if reply is not None:
                replies[peer] = reply
                pending.remove(peer)
        for _, failure in replies.values():
            if failure is not None and failure.fatal:
                raise self._watchdog.report(failure).error()
        return replies

    def _broken(self, peer: int) -> RankError:
        return self._watchdog.explain(peer, Failure(peer, "has broken its connection.", True)).error()

    def _start(self) -> Rank:
        """Make this process's rank. gloo connects in another thread, since it would not notice that a peer has died."""
        name = wire.loads(self._exchange(wire.dumps(secrets.token_hex(8)))[0])
        store, limit = dist.PrefixStore(f"pipecompile/{name}", self._sockets.store), backend_timeout(self._timeout)
        settings = store, self._index, self._ranks, self.device, limit, self._sockets.address
        made: Future[DistributedTransport] = Future()

        def connect() -> None:
            try:
                made.set_result(DistributedTransport(*settings))
            except Exception as error:
                made.set_exception(error)

        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        threading.Thread(target=connect, name="pipecompile", daemon=True).start()
        self._observer.awaited = Awaited(list(self._sockets.for_calls)) if self._sockets.for_calls else None
        while not wait([made], TICK).done:
            self._raise_if_failed()
        if (error := made.exception()) is not None:
            symptom = Failure(self._index, f"could not connect to the other ranks:\n{summary(error)}", True)
            raise self._watchdog.explain(self._index, symptom).error()
        self._observer.awaited, self._observer.transport = None, made.result()
        self._observer.rank = Rank(self._index, self.device, made.result())
        self._raise_if_failed()
        return self._observer.rank

    def _exchange(self, data: Message) -> list[Message]:
        """Send a message, which must not be empty, to every rank. Returns every rank's."""
        peers = self._sockets.for_calls
        announced = data if data.nbytes <= SMALL else _LARGE
        heard = self._transfer(announced, peers, peers)
        heard[self._index] = announced
        return [heard[rank] if heard[rank].nbytes else self._broadcast(data, rank) for rank in range(self._ranks)]

    def _broadcast(self, data: Message, source: int) -> Message:
        """The source's message. The number of ranks that have it doubles in each round."""
        place, reach = (self._index - source) % self._ranks, 1
        while reach < self._ranks:
            if place < reach and place + reach < self._ranks:
                self._transfer(data, [(self._index + reach) % self._ranks], [])
            elif reach <= place < 2 * reach:
                (data,) = self._transfer(Message(), [], [(self._index - reach) % self._ranks]).values()
            reach *= 2
        return data

    def _transfer(self, data: Message, targets: Collection[int], sources: Collection[int]) -> dict[int, Message]:
        """Send a message to the targets, and wait for one from each source."""
        links, pending = self._sockets.for_calls, set(sources)
        for peer in targets:
            links[peer].send(data)
        heard: dict[int, Message] = {}
        self._observer.awaited = Awaited(pending if sources else targets) if links else None
        while pending or any(links[peer].unsent for peer in targets):
            if not (messages := poll(links, pending, TICK)):
                self._raise_if_failed()  # only then: a peer may rightly end as soon as it has had everything
            for peer, message in messages.items():
                if message is None:
                    raise self._broken(peer)
                heard[peer] = message
                pending.remove(peer)
        self._observer.awaited = None
        return heard


def _serialized(error: Exception) -> Message:
    """An exception for the other ranks, or its text if it does not survive pickling."""
    try:
        data = wire.dumps((None, error))
        wire.loads(data)
    except Exception:
        return wire.dumps((None, RankError(0, f"failed:\n{summary(error)}")))
    return data


def _disagreement(everyone: Sequence[Mapping[str, str]]) -> PipeCompileError:
    for rank, facts in enumerate(everyone):
        if _UNREADY in facts:
            return RankError(rank, f"failed:\n{facts[_UNREADY]}")
    first = everyone[0]
    rank, other = next((rank, other) for rank, other in enumerate(everyone) if other != first)
    topic = next(name for name in (*first, *other) if first.get(name) != other.get(name))
    return PipeCompileError(
        f"ranks 0 and {rank} differ in their {topic}: {first.get(topic, 'none')} and {other.get(topic, 'none')}. Every "
        "rank must make the same calls with the same model, options and batch: use no rank branches and no "
        "DistributedSampler, and seed the data loader alike everywhere."
    )
