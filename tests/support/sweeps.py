"""Keep a few cases of a sweep quick, and leave the others to the slow tests."""

import pytest


def sweep(cases, quick):
    """Parameters for a test, of which only the first `quick` run in the quick suite; or those for which it is true."""
    is_quick = quick if callable(quick) else lambda case: case in list(cases)[:quick]
    return [case if is_quick(case) else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def cases(table, quick):
    """A sweep over a table's names, of which those in `quick` run in the quick suite."""
    assert set(quick) <= set(table)
    return sweep(table, lambda name: name in quick)
