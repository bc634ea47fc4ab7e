"""The watchdog: under torchrun, a thread in each process that learns why the job cannot go on, and wakes its rank.

It sends no heartbeat. A process that dies has its sockets closed by its kernel, and a kernel answers keep-alive probes
whatever its processes do. So a busy rank is never taken for a dead one.
"""

from __future__ import annotations

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from pipecompile.launch import wire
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


class Watchdog:
    """Spreads the job's first fatal error to every process, and then aborts this rank's transfers.

    Watchdogs send each other four kinds of messages: "failure", "leaving", and at a time-out "question" and "answer".
    """

    def __init__(self, index: int, links: Mapping[int, Link], observer: Observer, timeout: float) -> None:
        self.first_error: Failure | None = None
        """The first fatal failure that this process has heard of. The others follow from it."""
        self._index, self._links, self._observer, self._timeout = index, links, observer, timeout
        self._open = set(links)
        """The peers whose sockets have not closed."""
        self._departed: dict[int, str | None] = {}
        """The peers that have closed their pipeline, with the exception that made them."""
        self._inquiry: Inquiry | None = None
        self._next_inquiry = 0.0
        self._log = SlowWorkLog(timeout)
        self._changed = threading.Condition()
        self._is_closed = False
        for link in links.values():
            _keep_alive(link.socket, silence_limit(timeout))
        self._thread = threading.Thread(target=self._run, name="pipecompile", daemon=True)
        self._thread.start()
        if links and _may_handle_sigterm():
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def report(self, failure: Failure) -> Failure:
        """Tell every rank of a fatal failure, unless there has been one already. Returns the first."""
        with self._changed:
            if self.first_error is None:
                self.first_error = failure
                self._send_to_all("failure", failure)
                self._changed.notify_all()
            return self.first_error

    def explain(self, peer: int, symptom: Failure) -> Failure:
        """Report why a connection to a peer has broken. News of the cause is usually on its way, so wait for that."""
        with self._changed:
            self._changed.wait_for(lambda: self.first_error is not None or peer in self._departed, GRACE_SECONDS)
        if peer not in self._departed:
            return self.report(symptom)
        exception = self._departed[peer]
        why = f" after an exception:\n{exception}" if exception else ". Every rank must make this call."
        return self.report(Failure(peer, f"has closed its pipeline or ended its script{why}", True))

    def announce_departure(self) -> None:
        """Tell every rank that this process makes no more calls."""
        error = sys.exception() or getattr(sys, "last_value", None)
        self._send_to_all("leaving", error and summary(error))

    def wait_until_alone(self, seconds: float) -> bool:
        """Whether, within that time, all other processes have departed or the job has failed."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self.first_error is not None or len(self._departed) == len(self._links), seconds
            )

    def close(self) -> None:
        self._is_closed = True
        self.announce_departure()
        for link in self._links.values():
            link.hang_up()
        if threading.current_thread() is not self._thread:  # the collector may run in any thread
            self._thread.join(GRACE_SECONDS)
        is_handling = _may_handle_sigterm() and signal.getsignal(signal.SIGTERM) == self._on_sigterm
        if is_handling and self.first_error is None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _send_to_all(self, kind: str, content: Any) -> None:
        message = wire.dumps((kind, content))
        for link in self._links.values():
            link.send(message)

    def _run(self) -> None:
        while self.first_error is None and not self._is_closed:
            try:
                messages = poll(self._links, self._open, TICK)
            except ValueError:  # the collector has closed the pipeline, in this very thread
                return
            for peer, message in messages.items():
                if message is not None:
                    self._on_message(peer, *wire.loads(message))
            gone = [peer for peer, message in messages.items() if message is None]
            for peer in gone:  # these come last, since a reported failure says more
                self._open.remove(peer)
                if peer not in self._departed and not self._is_closed:
                    self.report(self._loss(peer))
            self._look_for_stall()
        if self.first_error is not None and (transport := self._observer.transport) is not None:
            _later(STUCK_SECONDS, self._end_if_stuck)
            transport.abort()

    def _on_message(self, peer: int, kind: str, content: Any) -> None:
        if kind == "failure":
            self.report(content)
        elif kind == "leaving":
            with self._changed:
                self._departed[peer] = content
                self._changed.notify_all()
        elif kind == "question":
            self._links[peer].send(wire.dumps(("answer", (content, self._observer.status()))))
        elif self._inquiry is not None:
            self._inquiry.hear(peer, *content)

    def _loss(self, peer: int) -> Failure:
        """Why a peer's socket has closed without a word."""
        if isinstance(self._links[peer].error, ConnectionError | None):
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
            self._inquiry = Inquiry(len(self._links) + 1, self._timeout, status.is_slow_work)
            self._inquiry.statuses[self._index] = status
            self._send_to_all("question", self._inquiry.number)
        elif self._inquiry is not None and self._inquiry.is_over:
            if (failure := self._inquiry.failure(self._log)) is not None:
                self.report(failure)
            self._inquiry, self._next_inquiry = None, time.monotonic() + min(self._timeout, 30)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """torchrun ends a dead rank's neighbours at once. Put that off until they have had the time to raise."""
        if not _is_ours(signal.getsignal(number)):  # the script's later handler passes the signal on
            return
        signal.signal(number, signal.SIG_DFL)
        with self._changed:
            has_failed = self._changed.wait_for(
                lambda: self.first_error is not None or any(self._departed.values()), 2 * TICK
            )
        if not has_failed:
            self.report(Failure(self._index, "was ended by SIGTERM.", True))
            os.kill(os.getpid(), number)
        _later(GRACE_SECONDS, lambda: self._end(number))

    def _end_if_stuck(self) -> None:
        """Kill this process if it is still in the step: an operator that never returns would keep its torchrun too."""
        command = self._observer.command
        if not self._is_closed and command is not None and not is_slow_work(command):
            self._end(signal.SIGKILL)

    def _end(self, number: int) -> None:
        if self.first_error is not None and not self._is_closed:
            logger.error("pipecompile: %s", self.first_error.error())
        os.kill(os.getpid(), number)


def _later(seconds: float, action: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()


def _is_ours(handler: object) -> bool:
    return isinstance(getattr(handler, "__self__", None), Watchdog)


def _may_handle_sigterm() -> bool:
    """Only the main thread can set a handler, and the script's own is left alone."""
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
