"""The second step of the fit: correct the tables' rates by whole runs."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from benchmarks.measured.least_squares import fitted

DOUBTS = {"flops": 0.15, "attention_flops": 0.15, "memory_bandwidth": 0.1}
"""The fields that runs may correct, each with the standard deviation of its logarithm about the tables' figure."""
SOURCE_NOISE, RUN_NOISE = 0.03, 0.05
"""The same for the error that a source's runs share, and for each run's own. So a source counts for little more by
having many runs."""
LARGE_ERROR = 0.1
"""Beyond it a run pulls no harder, since it probably ran other kernels than we price."""
STEP = 0.05


class RunFit:
    """For one GPU. An iteration's time is nearly linear in the inverse rates, so each run is simulated only a few
    times, however many fits there are."""

    def __init__(self, planned, from_tables):
        self._planned, self._start = planned, from_tables
        self._times = np.array([run.iteration_time(from_tables) for run in planned])
        slopes = []
        for field in DOUBTS:
            slower = replace(from_tables, **{field: getattr(from_tables, field) / (1 + STEP)})
            slopes.append((np.array([run.iteration_time(slower) for run in planned]) - self._times) / STEP)
        self._slopes = np.array(slopes).T

    def hardware(self, without=None):
        """Fitted to the runs of all sources but that one."""
        sources = [run.run["dataset"] for run in self._planned]
        counts = Counter(sources)
        weights = [
            (source != without) / math.hypot(RUN_NOISE, SOURCE_NOISE * counts[source] ** 0.5) for source in sources
        ]
        measured = np.array([run.run["step_seconds"] for run in self._planned])

        def residuals(trial):
            slowdowns = np.array([getattr(self._start, field) / getattr(trial, field) for field in DOUBTS])
            errors = np.log((self._times + self._slopes @ (slowdowns - 1)) / measured)
            errors /= (1 + (errors / LARGE_ERROR) ** 2) ** 0.25
            return [*(errors * weights), *(np.log(slowdowns) / list(DOUBTS.values()))]

        return fitted(self._start, tuple(DOUBTS), residuals)
