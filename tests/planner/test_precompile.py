"""Another process fills numba's cache, and nothing depends on its success."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import pipecompile
from pipecompile.planner import precompile

FILLS_THE_CACHE = """
from pipecompile import LayerCost, plan_layers
from pipecompile.planner import engine, memory, precompile, simulator

precompile.MOST_WAIT_SECONDS = 600
assert engine.would_fill_cache()
with precompile.precompiling():
    pass
assert not engine.would_fill_cache()
plan_layers([LayerCost(1, 1, 1, 2, 1, 1)] * 2, 2, 2)
for loop in (simulator.run_loop, memory.levels_loop):
    stats = engine._jit(loop).stats
    assert stats.cache_hits and not stats.cache_misses, stats
"""


@pytest.mark.slow
def test_the_search_finds_its_loops_compiled(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    root = Path(pipecompile.__file__).parents[1]
    subprocess.run([sys.executable, "-c", FILLS_THE_CACHE], env=environment, cwd=root, check=True)


@pytest.fixture
def processes(monkeypatch):
    """The cache seems empty. Lists the processes that are started."""
    started, start = [], precompile._start

    def recorded():
        started.append(start())
        return started[-1]

    monkeypatch.setattr(precompile, "would_fill_cache", lambda: True)
    monkeypatch.setattr(precompile, "_start", recorded)
    return started


def test_the_other_process_needs_no_torch(processes, monkeypatch):
    script = precompile._SCRIPT.replace("compile_loops()", "sys.exit('torch' in sys.modules)")
    monkeypatch.setattr(precompile, "_SCRIPT", script)
    monkeypatch.setattr(precompile, "MOST_WAIT_SECONDS", 60)
    with precompile.precompiling():
        pass
    assert processes[0].returncode == 0


def test_an_error_or_a_long_wait_ends_the_other_process(processes, monkeypatch):
    monkeypatch.setattr(precompile, "_SCRIPT", "import time; time.sleep(600)")
    with pytest.raises(KeyError), precompile.precompiling():
        raise KeyError
    monkeypatch.setattr(precompile, "MOST_WAIT_SECONDS", 0)
    with precompile.precompiling():
        pass
    assert all(process.returncode < 0 for process in processes)


def test_a_process_that_cannot_start_is_no_error(processes, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with precompile.precompiling():
        pass
    assert processes == [None]
