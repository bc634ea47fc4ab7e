"""Seeded random models under random cuts and orders."""

import random

import pytest
import torch

import pipecompile
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.random_models import RandomModel, random_batch
from tests.support.random_plans import random_plan
from tests.support.sweeps import sweep


@pytest.mark.parametrize("seed", sweep(range(16), quick=2))
def test_random_graphs_under_random_plans(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    model, first = RandomModel(generator), random_batch(6, 4)
    units = pipecompile.compile(model, 1, example_inputs=first, hardware="h100", schedule="gpipe").plan.layers
    plan = random_plan(generator, len(units), generator.randint(2, 4), generator.randint(2, 5), saves_memory=seed % 2)
    pipe, reference = compile_with_reference(model, plan.ranks, plan=plan)
    for inputs in (first, random_batch(3, 6)):
        assert_step_matches(pipe, reference, *inputs)
    assert pipe.state_dict()["calls"] == reference.calls


@pytest.mark.parametrize("seed", sweep(range(8), quick=1))
def test_random_graphs_with_coupled_terms(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    options = {"microbatches": generator.randint(2, 5), "recompute": bool(seed % 2), "hardware": "h100"}
    pipe, reference = compile_with_reference(RandomModel(generator, coupled_terms=2), 3, **options)
    for inputs in (random_batch(6, 4), random_batch(3, 6)):
        assert_step_matches(pipe, reference, *inputs)
    assert pipe.plan.has_barrier and pipe.plan.microbatches > 1
