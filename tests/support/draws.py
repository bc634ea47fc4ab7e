"""Compare a model that draws random numbers in Python with eager, which the same seeds give the same draws."""

import random

import numpy as np
import torch

from tests.support.eager import TOLERANCE, assert_same_tensors, eager_step, gradients_of


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def next_draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def assert_seeded_step_matches(pipe, reference, seed, *args, tolerance=TOLERANCE, **kwargs):
    """The loss, every gradient so far, which parameters have none, and where the generators are left."""
    seed_all(seed)
    loss = pipe.step(*args, **kwargs)
    after = next_draws()
    seed_all(seed)
    expected = eager_step(reference, *args, **kwargs)
    assert after == next_draws()
    torch.testing.assert_close(loss, expected, rtol=tolerance, atol=0)
    assert_same_tensors(pipe.gradients(), gradients_of(reference), tolerance)


def assert_seeded_steps_match(pipe, reference, *args, steps=6, **kwargs):
    """Each from cleared gradients. Returns the different sets of parameters that got one."""
    trained = set()
    for seed in range(steps):
        pipe.zero_grad()
        reference.zero_grad()
        assert_seeded_step_matches(pipe, reference, seed, *args, **kwargs)
        trained.add(frozenset(gradients_of(reference)))
    return trained
