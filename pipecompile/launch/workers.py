"""The launch from plain `python`: this process starts one worker per rank and drives them all."""

from __future__ import annotations

import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import torch

from pipecompile.compat.settings import read_settings
from pipecompile.launch import wire
from pipecompile.launch.cluster import Arguments, Facts, Failure, Reply, results, stopped_error
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.launch.link import Link, Message, poll
from pipecompile.launch.stalls import TICK, Inquiry, SlowWorkLog, is_slow_work, waiting

T = TypeVar("T")
GRACE_SECONDS = 2.0
"""How long to look for the cause after a worker has reported a broken transfer."""


class Workers:
    """The `Cluster` of worker processes.

    They start at the first command, listen on loopback only, and take commands only from this process.
    """

    index: int | None = None

    def __init__(self, ranks: int, device: torch.device, timeout: float) -> None:
        self.device = device
        self.threads = _threads_per_rank(ranks)
        self._ranks, self._timeout = ranks, timeout
        self._owner = os.getpid()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._commands: dict[int, Link] = {}
        self._questions: dict[int, Link] = {}
        self._requests: Counter[int] = Counter()
        """How many each rank has been sent. An order to abandon one names it, since it may come too late."""
        self._resources = ExitStack()
        self._settings: dict[str, Any] | None = None
        """As the workers have them."""
        self._log = SlowWorkLog(timeout)
        self._closed = threading.Event()
        self._turn = threading.RLock()
        """Keeps a read by another of the script's threads out of a call."""

    @uninterrupted()
    def call(self, command: Callable[..., T], arguments: Arguments, facts: Facts = dict) -> list[T]:
        settings = read_settings()
        changed = None if settings == self._settings else settings
        requests = {rank: wire.dumps((command, arguments(rank), changed)) for rank in range(self._ranks)}
        replies = self._request(requests, command.__name__)
        self._settings = None if any(failure for _, failure in replies) else settings
        return results(replies)

    @uninterrupted()
    def read(self, command: Callable[..., T], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, T]:
        requests = {rank: wire.dumps((command, own, None)) for rank, own in arguments.items()}
        return dict(zip(requests, results(self._request(requests, "read")), strict=True))

    def from_first(self, compute: Callable[[], T]) -> T:
        return compute()

    def gather(self, value: T) -> list[T]:
        return [value]

    def agree(self, facts: Facts) -> None:
        pass

    def linger(self) -> None:
        pass

    @uninterrupted()
    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked data loader has a copy of this object
            return
        for process in self._processes:
            process.kill()
        self._closed.set()
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):  # one that hangs in a driver ends when that returns
                process.wait(10)
        self._resources.close()

    def _request(self, requests: Mapping[int, Message], command: str) -> list[Reply]:
        with self._turn, uninterrupted() as ctrl_c:
            if self._closed.is_set():
                raise stopped_error()
            try:
                if not self._processes:
                    self._start()
                return self._exchange(requests, is_slow_work(command), lambda: ctrl_c.abandons(command))
            except BaseException:  # a second Ctrl-C too: the workers are in the middle of a command
                self.close()
                raise

    def _start(self) -> None:
        store = self._resources.enter_context(tempfile.NamedTemporaryFile(prefix="pipecompile-", delete=False))  # noqa: SIM115
        path = f"/proc/self/fd/{store.fileno()}"
        if os.path.exists(path):  # then the file needs no name, and nothing is left if all processes are killed
            os.unlink(store.name)
        else:
            path = store.name
            self._resources.callback(os.unlink, path)
        started: Future[None] = Future()
        threading.Thread(
            target=self._spawn_and_stay, args=(store.fileno(), started), name="pipecompile", daemon=True
        ).start()
        started.result()
        ranks = self._ranks
        setups = [(path, rank, ranks, self._device_of(rank), self.threads, self._timeout) for rank in range(ranks)]
        self._exchange(dict(enumerate(map(wire.dumps, setups))), is_slow=True, abandons=lambda: False)

    def _device_of(self, rank: int) -> torch.device:
        return torch.device("cuda", rank) if self.device.type == "cuda" else self.device

    def _spawn_and_stay(self, store: int, started: Future[None]) -> None:
        """Linux kills a worker when the thread that started it ends, so that must not be one of the script's."""
        try:
            for rank in range(self._ranks):
                self._spawn(rank, store)
            started.set_result(None)
        except Exception as error:
            started.set_exception(error)
        self._closed.wait()

    def _spawn(self, rank: int, store: int) -> None:
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONSAFEPATH": "1",
            "OMP_NUM_THREADS": str(self.threads),
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
        with ExitStack() as ends:
            descriptors = []
            for links in (self._commands, self._questions):
                ours, theirs = socket.socketpair()
                links[rank] = Link(self._resources.enter_context(ours))
                descriptors.append(ends.enter_context(theirs).fileno())
            process = subprocess.Popen(
                [sys.executable, "-m", "pipecompile.launch.worker", *map(str, (self._owner, *descriptors))],
                pass_fds=[*descriptors, store],
                stdin=subprocess.DEVNULL,
                env=environment,
                process_group=0,  # Ctrl-C is for the parent, which tells the workers what to do
            )
        self._processes.append(process)

    def _exchange(self, requests: Mapping[int, Message], is_slow: bool, abandons: Callable[[], bool]) -> list[Reply]:
        """Give these ranks their requests and wait for them all. Raises at a failure that ends the ranks."""
        for rank, request in requests.items():
            self._commands[rank].send(request)
            self._requests[rank] += 1
        replies: dict[int, Reply] = {}
        pending = set(requests)
        finished = dict.fromkeys(self._commands.keys() - pending, time.monotonic())
        broken: Failure | None = None  # a broken transfer, which is reported only if no cause turns up in time
        deadline = math.inf
        inquiry: Inquiry | None = None
        next_inquiry = time.monotonic() + self._timeout
        is_abandoned = False
        while pending:
            if not is_abandoned and (is_abandoned := abandons()):
                for rank in pending:
                    self._questions[rank].send(wire.dumps(("abandon", self._requests[rank])))
            messages, now = poll(self._commands, pending, TICK), time.monotonic()
            for rank, message in messages.items():
                if message is None:
                    raise self._death(rank).error()
                pending.remove(rank)
                finished[rank], replies[rank] = now, wire.loads(message)
                _, failure = replies[rank]
                if failure is not None and failure.fatal:
                    if failure.waited_for is None:
                        raise failure.error()
                    if broken is None:
                        broken, deadline = failure, now + GRACE_SECONDS
            if broken is not None and (now > deadline or not pending):
                raise broken.error()
            if not messages:
                self._check_alive()
            if pending and now >= next_inquiry:
                inquiry = inquiry or self._ask(is_slow)
                self._listen(inquiry, finished, tuple(pending), is_slow)
                if inquiry.is_over:
                    if (stall := inquiry.failure(self._log)) is not None:
                        raise stall.error()
                    inquiry, next_inquiry = None, now + 4 * TICK
        return [replies[rank] for rank in requests]

    def _ask(self, is_slow: bool) -> Inquiry:
        inquiry = Inquiry(self._ranks, self._timeout, is_slow and not any(map(_is_stopped, self._processes)))
        for link in self._questions.values():
            link.send(wire.dumps(("question", inquiry.number)))
        return inquiry

    def _listen(self, inquiry: Inquiry, finished: Mapping[int, float], pending: tuple[int, ...], is_slow: bool) -> None:
        """Collect the answers, and answer for the workers that have finished: they do not know that they wait."""
        for rank, answer in poll(self._questions, self._questions, 0).items():
            if answer is not None:
                inquiry.hear(rank, *wire.loads(answer))
        for rank, since in finished.items():
            inquiry.statuses[rank] = waiting(pending, time.monotonic() - since, "at the end of the call", is_slow)

    def _check_alive(self) -> None:
        """Raise if a worker has ended. Its socket may not tell: a process that the model started can keep it open."""
        for rank, process in enumerate(self._processes):
            if process.poll() is not None:
                raise self._death(rank).error()

    def _death(self, rank: int) -> Failure:
        try:
            status = self._processes[rank].wait(10)
        except subprocess.TimeoutExpired:
            return Failure(rank, "is ending. See its output above.", True)
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        hint = "The system does that when memory runs out." if status == -signal.SIGKILL else "See its output above."
        return Failure(rank, f"{how}. {hint}", True)


def _is_stopped(process: subprocess.Popen[bytes]) -> bool:
    """Whether a signal has stopped it. Then its silence is not that of slow work."""
    with suppress(ChildProcessError, AttributeError):  # it has ended, or the system cannot tell
        return os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False


def _threads_per_rank(ranks: int) -> int:
    """The parent's threads, which follow OMP_NUM_THREADS and torch.set_num_threads, are shared among the ranks."""
    return max(1, torch.get_num_threads() // ranks)
