"""Hold Ctrl-C back until the driver and the ranks are in step again, so that the weights survive it.

A KeyboardInterrupt can strike at any line, and would leave a command half sent or its bookkeeping half done.

    with uninterrupted():
        cluster.call(Rank.run, ...)   # Ctrl-C: the ranks skip their remaining tasks, and this raises StepAbandoned
        ...                           # the driver undoes the step, as after any failure
                                      # KeyboardInterrupt is raised here

A second Ctrl-C is raised at once, for ranks that do not come back.
"""

from __future__ import annotations

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from pipecompile.errors import RankError

logger = logging.getLogger("pipecompile")

Handler = Callable[[int, FrameType | None], object]
ABANDONABLE = frozenset({"run", "resume"})
"""The commands that Ctrl-C cuts short. The others run to their end."""
SKEW_SECONDS = 1.0
"""How much later than another process of the job this one may get the same Ctrl-C."""


class StepAbandoned(RankError):
    """The ranks have cut a step short at Ctrl-C. They are as after any step that has failed."""


class CtrlC:
    """What has become of Ctrl-C in the outermost section. Without a handler to put off, it never holds one."""

    def __init__(self, handler: Handler | None) -> None:
        self.is_held = False
        self._handler = handler
        self._was_pressed = False

    def abandons(self, command: str) -> bool:
        """A handler of the script's own may only ask its loop to stop after this step, so then the step goes on."""
        return self.is_held and self._handler is signal.default_int_handler and command in ABANDONABLE

    def join_in(self) -> None:
        """Hold one, since another process of the job does. This one's own must not strike in the script's clean-up."""
        if self._handler is not None:
            deadline = time.monotonic() + SKEW_SECONDS
            while not self.is_held and time.monotonic() < deadline:
                time.sleep(0.01)
            self.is_held = True

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._was_pressed:
            signal.signal(number, self._handler)
            raise KeyboardInterrupt
        self._was_pressed = self.is_held = True
        logger.warning("pipecompile: stopping. A second Ctrl-C ends the ranks, and their weights are lost.")


_outermost: CtrlC | None = None


@contextmanager
def uninterrupted() -> Iterator[CtrlC]:
    """A section in which a first Ctrl-C is held back, until the outermost one ends. It also decorates a function."""
    global _outermost
    if threading.current_thread() is not threading.main_thread():  # only that one is ever interrupted
        yield CtrlC(None)
        return
    if _outermost is not None:
        yield _outermost
        return
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield CtrlC(None)
        return
    ctrl_c = CtrlC(handler)
    try:
        _outermost = ctrl_c
        signal.signal(signal.SIGINT, ctrl_c.on_signal)
        yield ctrl_c
    except StepAbandoned as error:
        interrupt = KeyboardInterrupt()
        for note in getattr(error, "__notes__", ()):
            interrupt.add_note(note)
        ctrl_c.is_held = False
        raise interrupt from None
    except KeyboardInterrupt:
        ctrl_c.is_held = False
        raise
    finally:
        _outermost = None
        signal.signal(signal.SIGINT, handler)
        if ctrl_c.is_held:
            handler(signal.SIGINT, sys._getframe())
