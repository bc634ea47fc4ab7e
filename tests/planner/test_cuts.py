"""Balanced cuts, against an exhaustive search and against even cuts."""

import itertools
import random
from dataclasses import replace

import pytest

from pipecompile import Hardware, LayerCost
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.cuts import balanced_cuts
from pipecompile.planner.planning import best_plan
from pipecompile.planner.problem import SPLIT, Partition, Problem
from pipecompile.planner.schedules import SCHEDULES
from tests.support.layer_tables import plan, random_hardware, random_layers


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_the_best_of_all_cuts(seed):
    generator = random.Random(seed)
    layers = random_layers(generator, generator.randint(1, 10))
    count = generator.randint(1, len(layers))
    forced = generator.sample(range(1, len(layers)), generator.randint(0, (count - 1) // 2))
    network = {"ranks_per_node": 2, "network_bandwidth": 1.0, "link_load": generator.choice([0, 1])}
    hardware = tuple(replace(device, **network) for device in random_hardware(generator, count))
    problem = Problem(tuple(layers), hardware, 1)

    def slowest(cuts):
        """Of the simulator's stages and links."""
        stages, _ = problem.stages(Partition((0, *cuts, len(layers)), tuple(range(count))), SPLIT)
        return max([*stages.duration.sum(axis=0), *stages.wire])

    first, *cuts, last = balanced_cuts(problem, range(count), forced).bounds
    allowed = [each for each in itertools.combinations(range(1, len(layers)), count - 1) if set(forced) <= set(each)]
    assert (first, last) == (0, len(layers)) and tuple(cuts) in allowed
    assert slowest(cuts) == pytest.approx(min(map(slowest, allowed)))


@pytest.mark.parametrize("link", [{"link_latency": 2.0}, {"link_bandwidth": 0.5}])
def test_small_equal_layers_are_cut_evenly_behind_slow_links(link):
    layers = [LayerCost(1, 1, 1, output_bytes=1)] * 8
    assert list(map(len, plan(layers, 4, 16, schedule="1f1b", hardware=Hardware(**link)).stages)) == [2, 2, 2, 2]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("seed", range(4))
def test_a_named_schedule_is_never_slower_than_on_even_cuts(schedule, seed):
    generator = random.Random(f"{schedule}{seed}")
    gpus, chunks, each = generator.randint(2, 4), SCHEDULES[schedule].chunks or 2, generator.randint(2, 3)
    layers = random_layers(generator, gpus * chunks * each)
    layers = layers if seed % 2 else [replace(layers[0], forward=0.1)] * len(layers)
    problem = Problem(tuple(layers), tuple(random_hardware(generator, gpus)), generator.randint(1, 8))
    free, even = (
        best_plan([problem], Constraints(schedule, chunks, forced))
        for forced in ((), tuple(range(each, len(layers), each)))
    )
    assert free.step_time <= even.step_time * (1 + 1e-8)


def test_a_rank_with_a_heavy_stage_gets_less_in_its_other_stage():
    found = plan([LayerCost(1)] * 14 + [LayerCost(6)], 2, 16, schedule="interleaved", stages_per_gpu=2)
    assert len(found.stages[0]) + len(found.stages[2]) == 10


def test_stages_beside_the_slowest_are_even_too():
    layers = [LayerCost(time) for time in (1, 1, 1, 1, 1, 1, 10)]
    assert plan(layers, 3, 4, schedule="1f1b").stages == (range(3), range(3, 6), range(6, 7))
