"""Under torchrun, a thread in each process that learns why the job cannot go on, and wakes its rank.

It sends no heartbeat. A process that dies has its sockets closed by its kernel, and a kernel answers keep-alive probes
whatever its processes do. So a busy rank is never taken for a dead one.
"""

from __future__ import annotations

import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from pipecompile.launch.cluster import Failure, summary
from pipecompile.launch.link import Link, poll
from pipecompile.launch.stalls import TICK, Inquiry, Observer, SlowWorkLog, is_slow_work

logger = logging.getLogger("pipecompile")

GRACE_SECONDS = 5.0
"""How long a rank waits to learn why a connection broke, and how long it has to raise after torchrun's SIGTERM."""
STUCK_SECONDS = 60.0
"""How long a rank may stay in a step that has failed, before its process is ended."""


def silence_limit(timeout: float) -> int:
    """After how many seconds without a packet a machine counts as lost."""
    return round(max(10, timeout / 20))


class Watch:
    def __init__(self, index: int, alarms: Mapping[int, Link], observer: Observer, timeout: float) -> None:
        self.verdict: Failure | None = None
        """The first fatal failure that this process has heard of. The others follow from it."""
        self._index, self._alarms, self._observer, self._timeout = index, alarms, observer, timeout
        self._open = set(alarms)
        self._left: dict[int, str | None] = {}
        """The peers that have closed their pipeline, with the exception that made them."""
        self._inquiry: Inquiry | None = None
        self._next_inquiry = 0.0
        self._log = SlowWorkLog(timeout)
        self._news = threading.Condition()
        self._is_closed = False
        for link in alarms.values():
            _keep_alive(link.socket, silence_limit(timeout))
        self._thread = threading.Thread(target=self._run, name="pipecompile", daemon=True)
        self._thread.start()
        if alarms and _may_handle_sigterm():
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def conclude(self, failure: Failure) -> Failure:
        """Tell every rank, unless there already is a verdict. Returns the one that stands."""
        with self._news:
            if self.verdict is None:
                self.verdict = failure
                self._tell("verdict", failure)
                self._news.notify_all()
            return self.verdict

    def explain(self, peer: int, symptom: Failure) -> Failure:
        """A connection to a peer has broken. The cause is usually on its way."""
        with self._news:
            self._news.wait_for(lambda: self.verdict is not None or peer in self._left, GRACE_SECONDS)
        if peer not in self._left:
            return self.conclude(symptom)
        why = f" after an exception:\n{self._left[peer]}" if self._left[peer] else ". Every rank must make this call."
        return self.conclude(Failure(peer, f"has closed its pipeline or ended its script{why}", True))

    def close(self) -> None:
        self._is_closed = True
        error = sys.exception() or getattr(sys, "last_value", None)
        self._tell("leaving", error and summary(error))
        for link in self._alarms.values():
            link.hang_up()
        if threading.current_thread() is not self._thread:  # the collector may run in any thread
            self._thread.join(GRACE_SECONDS)
        if self.verdict is None and _may_handle_sigterm() and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _tell(self, kind: str, content: Any) -> None:
        message = pickle.dumps((kind, content))
        for link in self._alarms.values():
            link.send(message)

    def _run(self) -> None:
        while self.verdict is None and not self._is_closed:
            try:
                messages = poll(self._alarms, self._open, TICK)
            except ValueError:  # the collector has closed the pipeline, in this very thread
                return
            for peer, message in messages.items():
                if message is not None:
                    self._hear(peer, *pickle.loads(message))
            for peer in (peer for peer, message in messages.items() if message is None):  # last: a verdict says more
                self._open.remove(peer)
                if peer not in self._left and not self._is_closed:
                    self.conclude(self._loss(peer))
            self._look_for_stall()
        if self.verdict is not None and (transport := self._observer.transport) is not None:
            _later(STUCK_SECONDS, self._end_if_stuck)
            transport.abort()

    def _hear(self, peer: int, kind: str, content: Any) -> None:
        if kind == "verdict":
            self.conclude(content)
        elif kind == "leaving":
            with self._news:
                self._left[peer] = content
                self._news.notify_all()
        elif kind == "question":
            self._alarms[peer].send(pickle.dumps(("answer", (content, self._observer.status()))))
        elif self._inquiry is not None:
            self._inquiry.hear(peer, *content)

    def _loss(self, peer: int) -> Failure:
        if isinstance(self._alarms[peer].error, ConnectionError | None):
            return Failure(peer, "has died: it was killed or has crashed. The log of its torchrun says how.", True)
        text = (
            f"cannot be reached from rank {self._index}: its machine or the network between them has been down for "
            f"{silence_limit(self._timeout)} seconds. To ride out longer gaps, raise timeout."
        )
        return Failure(peer, text, True)

    def _look_for_stall(self) -> None:
        if self._observer.look() < self._timeout:
            self._inquiry = None
        elif self._inquiry is None and time.monotonic() >= self._next_inquiry:
            status = self._observer.status()
            self._inquiry = Inquiry(len(self._alarms) + 1, self._timeout, status.is_slow_work)
            self._inquiry.statuses[self._index] = status
            self._tell("question", self._inquiry.number)
        elif self._inquiry is not None and self._inquiry.is_over:
            if (failure := self._inquiry.failure(self._log)) is not None:
                self.conclude(failure)
            self._inquiry, self._next_inquiry = None, time.monotonic() + min(self._timeout, 30)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """torchrun ends a dead rank's neighbours at once. Put that off until they have had the time to raise."""
        if not _is_ours(signal.getsignal(number)):  # the script's later handler passes the signal on
            return
        signal.signal(number, signal.SIG_DFL)
        with self._news:
            has_failed = self._news.wait_for(lambda: self.verdict is not None or any(self._left.values()), 2 * TICK)
        if not has_failed:
            self.conclude(Failure(self._index, "was ended by SIGTERM.", True))
            os.kill(os.getpid(), number)
        _later(GRACE_SECONDS, lambda: self._end(number))

    def _end_if_stuck(self) -> None:
        """An operator that never returns cannot raise, and its torchrun would neither end nor restart."""
        if not self._is_closed and (command := self._observer.command) is not None and not is_slow_work(command):
            self._end(signal.SIGKILL)

    def _end(self, number: int) -> None:
        if self.verdict is not None and not self._is_closed:
            logger.error("pipecompile: %s", self.verdict.error())
        os.kill(os.getpid(), number)


def _later(seconds: float, action: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()


def _is_ours(handler: object) -> bool:
    return isinstance(getattr(handler, "__self__", None), Watch)


def _may_handle_sigterm() -> bool:
    """The script's own handler is left alone."""
    handler = signal.getsignal(signal.SIGTERM)
    return threading.current_thread() is threading.main_thread() and (handler == signal.SIG_DFL or _is_ours(handler))


def _forget_handler() -> None:
    if _is_ours(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _keep_alive(connection: socket.socket, seconds: int) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    pause = min(seconds // 5, 3600)
    options = {"TCP_KEEPIDLE": pause, "TCP_KEEPINTVL": pause, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 1000 * seconds}
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


os.register_at_fork(after_in_child=_forget_handler)
