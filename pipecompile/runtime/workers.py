"""The launch from plain `python`: this process starts one worker per rank and drives them all."""

from __future__ import annotations

import math
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import TypeVar

import torch

from pipecompile.errors import PipeCompileError, RankError
from pipecompile.runtime import wire
from pipecompile.runtime.cluster import Arguments, Failure, results
from pipecompile.runtime.settings import read_settings

T = TypeVar("T")
GRACE_SECONDS = 0.5
"""How long to look for a dead worker after another has reported a broken transfer."""


class Workers:
    """They start at the first command. They listen on loopback only, and take commands only from this process."""

    index: int | None = None

    def __init__(self, ranks: int, device: torch.device, timeout: float) -> None:
        self.device = device
        self.threads = _threads_per_rank(ranks)
        self._ranks, self._timeout = ranks, timeout
        self._owner = os.getpid()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._folder: str | None = None
        self._closed = False

    def call(self, command: Callable[..., T], arguments: Arguments) -> list[T]:
        if self._closed:
            raise PipeCompileError("the ranks have stopped, and their weights are gone; compile a new pipeline")
        settings = read_settings()
        requests = [wire.dumps((command, arguments(rank), settings)) for rank in range(self._ranks)]
        try:
            if not self._processes:
                self._start()
            for rank, request in enumerate(requests):
                self._send(rank, request)
            replies = self._replies()
        except BaseException:  # Ctrl-C too: the workers are in the middle of a command
            self.close()
            raise
        return results(replies)

    def from_first(self, compute: Callable[[], T]) -> T:
        return compute()

    def gather(self, value: T) -> list[T]:
        return [value]

    def agree(self, facts: Callable[[], Mapping[str, object]]) -> None:
        pass

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked data loader has a copy of this object
            return
        self._closed = True
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        for connection in self._connections:
            connection.close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="pipecompile-")
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "PYTHONSAFEPATH": "1",
            "OMP_NUM_THREADS": str(self.threads),
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
        }
        for _ in range(self._ranks):
            ours, theirs = socket.socketpair()
            ours.setblocking(True)
            theirs.setblocking(True)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", math.ceil(self._timeout), 0))
            self._connections.append(Connection(ours.detach()))
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-m", "pipecompile.runtime.worker", str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    process_group=0,  # Ctrl-C is for the parent, which then ends the workers
                )
            self._processes.append(process)
        for rank in range(self._ranks):
            self._reply(rank)  # it has imported torch, which does not count against the timeout
        for rank in range(self._ranks):
            device = torch.device("cuda", rank) if self.device.type == "cuda" else self.device
            setup = (self._owner, self._folder, rank, self._ranks, device, self.threads, self._timeout)
            self._send(rank, wire.dumps(setup))

    def _replies(self) -> list[tuple[bytes, Failure | None]]:
        """Wait for every rank. The clock starts when one has finished, for only then is it kept waiting."""
        replies: dict[int, tuple[bytes, Failure | None]] = {}
        fatal: Failure | None = None
        deadline: float | None = None
        while pending := {link: rank for rank, link in enumerate(self._connections) if rank not in replies}:
            ready = wait(list(pending), None if deadline is None else max(0.0, deadline - time.monotonic()))
            if not ready:
                if fatal is not None and fatal.waited_for is None:
                    raise fatal.error()
                awaited = [failure.waited_for for _, failure in replies.values() if failure is not None]
                raise self._stalled(min(pending.values(), key=lambda rank: rank not in awaited))
            for link, rank in pending.items():
                if link in ready:
                    _, failure = replies[rank] = self._reply(rank)
                    if fatal is None and failure is not None and failure.fatal:
                        fatal, deadline = failure, time.monotonic() + GRACE_SECONDS
            deadline = deadline or time.monotonic() + self._timeout
        if fatal is not None:
            raise fatal.error()
        return [replies[rank] for rank in range(self._ranks)]

    def _stalled(self, rank: int) -> RankError:
        return Failure(
            rank, f"gave no answer within {self._timeout:g} seconds. If it is only slow, raise timeout.", True
        ).error()

    def _send(self, rank: int, request: bytes) -> None:
        try:
            self._connections[rank].send_bytes(request)
        except BlockingIOError:
            raise self._stalled(rank) from None
        except OSError:
            pass  # it has died, which waiting for its reply will tell

    def _reply(self, rank: int) -> tuple[bytes, Failure | None]:
        try:
            failure = wire.loads(self._connections[rank].recv_bytes())
            return self._connections[rank].recv_bytes(), failure
        except (EOFError, OSError):
            status = self._processes[rank].wait()
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        hint = "The system does that when memory runs out." if status == -signal.SIGKILL else "See its output above."
        raise Failure(rank, f"{how}. {hint}", True).error()


def _threads_per_rank(ranks: int) -> int:
    """The parent's threads, which follow OMP_NUM_THREADS and torch.set_num_threads, are shared among the ranks."""
    return max(1, torch.get_num_threads() // ranks)
