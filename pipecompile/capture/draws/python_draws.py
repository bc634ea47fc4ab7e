"""Follow the model's draws from `random` and `numpy.random`, so that the driver makes them for each batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.fx.node import map_arg

from pipecompile.capture.draws.drawing_calls import CannotRepeatError, describe_call, repeat_call
from pipecompile.capture.draws.interception import (
    drawing_functions,
    enclosing_function,
    generator_of,
    intercepting,
    is_uniform,
    steers_generator,
)
from pipecompile.capture.draws.stand_in import DrawnStandIn
from pipecompile.capture.draws.writer import PrologueWriter
from pipecompile.capture.python_state import Snapshot, global_random_state
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.retry_state import GlobalName, RetryState, Site, UntraceableError
from pipecompile.capture.values import Values
from pipecompile.ir.graph import (
    Phase,
)
from pipecompile.utils.frames import running_offset

_FROM_NUMPY = GlobalName(vars(torch), "from_numpy")


class PythonDraws:
    """A draw that cannot be followed is tried with the function around it, as SpecAugment's mask is made."""

    def __init__(self, recorder: Recorder, values: Values, retry: RetryState, writer: PrologueWriter) -> None:
        self._recorder, self._values, self._retry, self._writer = recorder, values, retry, writer
        self._sites: set[Site] = set()
        """Of the draws that the prologue makes."""
        self._frozen: UntraceableError | None = None
        """For the first draw that was made while tracing."""
        self._is_paused = False
        """Whether a function is running whose call is not followed."""
        self._is_steered = False
        """Whether the model has seeded a generator, or saved its state."""

    @contextmanager
    def intercepted(self, model: torch.nn.Module) -> Iterator[None]:
        functions = [*drawing_functions(model), *self._retry.host_functions]
        generators = Snapshot(global_random_state())
        try:
            with intercepting(functions, self._call_on_host), intercepting([_FROM_NUMPY], self._from_numpy):
                yield
        except TypeError as error:  # compiled code refuses a stand-in without calling any of its methods
            if self._writer.latest is not None and DrawnStandIn.__name__ in str(error):
                self._writer.latest.give_up()
            raise
        if self._frozen is not None and not self._is_steered:
            raise self._frozen
        if self._sites and generators.change():  # by a function that was not intercepted
            self._writer.draw_another_way(self._sites.pop(), None)

    def _call_on_host(self, function: Callable[..., Any], caller: FrameType, args: Any, kwargs: Any) -> Any:
        recorder, site = self._recorder, (caller.f_code, running_offset(caller))
        if recorder.phase is not Phase.F and site in self._sites:  # a checkpoint draws it again
            self._writer.draw_another_way(site, None)
        if steers_generator(function):  # the driver would not, so no draw can be left to it
            self._is_steered = True
            if self._sites:
                self._writer.draw_another_way(self._sites.pop(), None)
        is_unfollowed = self._is_paused or self._is_steered or site in self._retry.unfollowed_draws
        if is_unfollowed or recorder.phase is not Phase.F:
            return self._call_while_tracing(function, args, kwargs)

        self._sites.add(site)
        around = enclosing_function(caller)
        place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        try:
            call, leaves, shape, example = describe_call(function, args, kwargs, place, recorder, self._values.batch)
        except CannotRepeatError:
            self._writer.draw_another_way(site, around)
        arguments: Any = call, map_arg(leaves, self._writer.copy), shape
        node = self._writer.graph.call_function(repeat_call, arguments)
        return self._writer.stand_in(node, shape, example, is_uniform(function, args, kwargs), site, around)

    def _call_while_tracing(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The result is a constant of the graph. That is right only if the model sets the generator's state itself."""
        if self._frozen is None and (generator := generator_of(function)):
            self._frozen = self._recorder.untraceable(
                f"each call of the model changes {generator}'s state, and a compiled graph would freeze what it draws",
                "Draw it with torch",
            )
        was_paused, self._is_paused = self._is_paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_paused = was_paused

    def _from_numpy(self, function: Callable[..., Any], caller: FrameType, args: Any, kwargs: Any) -> Any:
        return (
            self._writer.as_tensor(args[0].draw)
            if args and type(args[0]) is DrawnStandIn
            else function(*args, **kwargs)
        )
