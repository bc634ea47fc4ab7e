"""The planner's inner loops, as they are for a short search, and compiled by numba for a long one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from pipecompile.planner import memory, offloading, simulator
from pipecompile.planner.simulator import Floats, Times

INTERPRETED_TASKS = 20_000
"""A single simulation of more tasks than this is worth compiling the simulator for."""
_LOOPS: tuple[Any, ...] = (simulator.run_loop, memory.levels_loop, offloading.place)


class Engine(NamedTuple):
    """Both engines give the same results, bit for bit."""

    seconds_per_task: float
    """Roughly. The search counts its effort by this, never by a clock."""
    run: Callable[..., Times]
    levels: Callable[..., Floats]
    place: Callable[..., Any]


def _engine(seconds_per_task: float, run: Any, levels: Any, place: Any) -> Engine:
    return Engine(seconds_per_task, partial(simulator.run, run), partial(memory.levels, levels), place)


INTERPRETED = _engine(1.2e-5, *_LOOPS)


@cache
def compiled() -> Engine:
    """Some sixty times as fast. The first use of each loop after an install compiles for a few seconds."""
    import numba
    from numba.extending import register_jitable

    for module in (simulator, memory, offloading):
        for _, helper in inspect.getmembers(module, inspect.isfunction):
            if helper.__module__ == module.__name__:
                register_jitable(helper)
    try:
        return _engine(2e-7, *(numba.njit(cache=True)(loop) for loop in _LOOPS))
    except RuntimeError:  # there is no folder that its cache could be written to
        return _engine(2e-7, *(numba.njit(loop) for loop in _LOOPS))


def engine_for(tasks: int) -> Engine:
    return compiled() if tasks > INTERPRETED_TASKS else INTERPRETED
