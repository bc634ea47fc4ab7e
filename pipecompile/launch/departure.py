"""How a process under torchrun leaves its job: at once, or after lingering so that the others can still read its rank.

A script may end with `if rank == 0: save(model)`. The other processes reach their end first, and hold the weights.
"""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
import time

from pipecompile.launch.interrupts import uninterrupted
from pipecompile.launch.reads import ReadService
from pipecompile.launch.rendezvous import Sockets
from pipecompile.launch.stalls import TICK, Observer
from pipecompile.launch.watchdog import Watchdog

CLOSE_SECONDS = 5.0
"""How long `close` lingers before a thread takes over. The others may wait for this script, at a barrier of its own."""


class Departure:
    """Holds what must outlive a `Torchrun` that has been closed or collected."""

    def __init__(
        self, sockets: Sockets, watchdog: Watchdog, reads: ReadService, observer: Observer, timeout: float
    ) -> None:
        self._sockets, self._watchdog, self._reads, self._observer = sockets, watchdog, reads, observer
        self._timeout = timeout
        self._owner = os.getpid()
        self._lingers = False
        self._left_at: float | None = None
        self._is_released = False
        self._releasing = threading.RLock()

    def linger(self) -> None:
        if not self._lingers and not self._is_released:
            self._lingers = True
            atexit.register(self._at_exit)

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked data loader has a copy
            return
        # An exception that is under way may yet be caught. If it is not, `_at_exit` ends the lingering.
        if self._lingers and not self._wait_for_others(CLOSE_SECONDS if sys.exception() is None else 0):
            threading.Thread(target=self._linger_to_the_end, name="pipecompile", daemon=True).start()
        else:
            self._release()

    def _at_exit(self) -> None:
        if os.getpid() != self._owner:
            return
        if hasattr(sys, "last_value"):  # an uncaught exception
            self._release()
        else:
            self._linger_to_the_end()

    def _linger_to_the_end(self) -> None:
        try:
            self._wait_for_others(math.inf)
        finally:
            self._release()

    def _wait_for_others(self, seconds: float) -> bool:
        """Whether the lingering has come to its end within that time."""
        deadline = time.monotonic() + seconds
        if self._left_at is None:
            self._left_at = time.monotonic()
            self._watchdog.announce_departure()
            for link in self._sockets.for_calls.values():  # a peer that makes a call must not wait for this process
                link.hang_up()
        while not self._is_released and time.monotonic() < max(self._left_at, self._reads.last_active) + self._timeout:
            if self._watchdog.wait_until_alone(min(TICK, seconds)):
                break
            if time.monotonic() >= deadline:
                return False
        return True

    @uninterrupted()
    def _release(self) -> None:
        with self._releasing:
            if self._is_released:
                return
            self._is_released = True
            self._watchdog.close()
            self._reads.close()
            self._sockets.close()
            if self._observer.transport is not None:
                self._observer.transport.abort()
            self._observer.rank = self._observer.transport = None
            atexit.unregister(self._at_exit)
