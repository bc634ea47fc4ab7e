"""Compile the planner's loops in another process, while this one traces the model.

numba takes seconds over them, once after each install, and keeps the result on disk. Tracing uses one core, so a second
can do that meanwhile. This only saves time: if the other process fails, the search compiles what it needs.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipecompile.ir.costs import Hardware, LayerCost
from pipecompile.planner.candidate import ONE_AT_A_TIME, Candidate
from pipecompile.planner.engine import compiled, would_fill_cache
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.problem import Partition, Problem

MOST_WAIT_SECONDS = 10

# An empty module takes the place of the package's __init__.py, which would spend seconds on importing torch.
_SCRIPT = """
import sys, types
package = sys.modules["pipecompile"] = types.ModuleType("pipecompile")
package.__path__ = [sys.argv[1]]
from pipecompile.planner.precompile import compile_loops
compile_loops()
"""


@contextmanager
def precompiling() -> Iterator[None]:
    """Fill numba's cache during the block. The process ends with it, so that it cannot disturb operator timing."""
    process = _start() if would_fill_cache() else None
    if process is None:
        yield
        return
    try:
        yield
        with suppress(subprocess.TimeoutExpired):
            process.wait(MOST_WAIT_SECONDS)
    finally:
        process.kill()
        process.wait()


def compile_loops() -> None:
    """Simulate the smallest plan, with the two loops that every search needs."""
    problem = Problem((LayerCost(1.0),), (Hardware(),), microbatches=1)
    Simulation(problem, Candidate(Partition((0, 1), (0,)), ONE_AT_A_TIME), compiled()).plan()


def _start() -> subprocess.Popen[bytes] | None:
    command = [sys.executable, "-P", "-c", _SCRIPT, str(Path(__file__).parents[1])]
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except OSError:
        return None
