"""The planner's inner loops: plain Python for a short search, and compiled by numba for a long one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from pipecompile.planner import memory, offloading, simulator
from pipecompile.planner.simulator import Floats, Times

INTERPRETED_TASKS = 20_000
"""A single simulation of more tasks than this is worth compiling the simulator for."""

_NUMBA_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
"""The loops make no arrays, so they need no reference counts. That halves the time to compile and to run them."""


class Engine(NamedTuple):
    """One implementation of the inner loops. Both engines give the same results, bit for bit."""

    seconds_per_task: float
    """A rough, fixed figure. The search counts its effort by it and never by a clock, so that plans are repeatable."""
    run: Callable[..., Times]
    levels: Callable[..., Floats]
    schedule_copies: Callable[..., Any]


INTERPRETED = Engine(
    seconds_per_task=1.2e-5,
    run=partial(simulator.run, simulator.run_loop),
    levels=partial(memory.levels, memory.levels_loop),
    schedule_copies=partial(offloading.schedule_copies, offloading.copies_loop),
)


@cache
def compiled() -> Engine:
    """The fast engine. numba compiles each loop at its first use, and keeps it on disk for later processes."""
    return Engine(
        seconds_per_task=2e-7,
        run=partial(simulator.run, _jit(simulator.run_loop)),
        levels=partial(memory.levels, _jit(memory.levels_loop)),
        schedule_copies=partial(offloading.schedule_copies, _jit(offloading.copies_loop)),
    )


def engine_for(tasks: int) -> Engine:
    return compiled() if tasks > INTERPRETED_TASKS else INTERPRETED


def would_fill_cache() -> bool:
    """Whether numba has a cache on disk that lacks this version of the simulator. A wrong answer costs only time."""
    folder = _jit(simulator.run_loop).stats.cache_path
    if folder is None:
        return False
    written = Path(simulator.__file__).stat().st_mtime
    return not any(index.stat().st_mtime >= written for index in Path(folder).glob("simulator.run_loop-*.nbi"))


@cache
def _jit(loop: Any) -> Any:
    """Compile a loop, which may call the other functions of its module."""
    import numba  # slow to import, and a small model never needs it
    from numba.extending import register_jitable

    for _, helper in inspect.getmembers(inspect.getmodule(loop), inspect.isfunction):
        if helper.__module__ == loop.__module__:
            register_jitable(**_NUMBA_OPTIONS)(helper)
    try:
        return numba.njit(cache=True, **_NUMBA_OPTIONS)(loop)
    except RuntimeError:  # there is no folder that its cache could be written to
        return numba.njit(**_NUMBA_OPTIONS)(loop)
