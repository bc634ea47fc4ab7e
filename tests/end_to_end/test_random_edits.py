"""Seeded random models that are edited between steps. `python -m benchmarks.edits` runs many more."""

import pytest

from tests.support.random_edits import play_seed
from tests.support.reused_workers import reused_workers
from tests.support.sweeps import sweep


def assert_equal_to_eager(seed):
    outcome = play_seed(seed, rounds=2)
    assert outcome.verdict == "equal", outcome


@pytest.mark.parametrize("seed", sweep(range(3), quick=1))
def test_edits_between_steps_are_followed(seed):
    assert_equal_to_eager(seed)


@pytest.mark.slow
@pytest.mark.processes
def test_workers_follow_them_too():
    with reused_workers(2):
        for seed in (4, 5):
            assert_equal_to_eager(seed)
