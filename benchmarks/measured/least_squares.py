"""Fit some of a Hardware's fields."""

from dataclasses import replace

import numpy as np

STEP = 1e-3


def fitted(hardware, fields, residuals, rounds=12):
    """By Gauss-Newton on the fields' logarithms. `residuals` takes a Hardware, and returns what should be 0."""

    def at(logs):
        return replace(hardware, **dict(zip(fields, np.exp(logs), strict=True)))

    logs, unit = np.log([getattr(hardware, field) for field in fields]), np.eye(len(fields))
    for _ in range(rounds):
        here = np.array(residuals(at(logs)))
        slopes = np.array([(np.array(residuals(at(logs + STEP * axis))) - here) / STEP for axis in unit])
        logs -= np.clip(np.linalg.solve(slopes @ slopes.T + 1e-4 * unit, slopes @ here), -0.5, 0.5)
    return at(logs)
