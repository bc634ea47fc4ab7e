"""Balanced cuts, against an exhaustive search."""

import itertools
import random

import pytest

from pipecompile import Hardware, LayerCost
from pipecompile.planner.cuts import balanced_cuts
from pipecompile.planner.problem import Problem
from tests.support.layer_tables import plan, random_layers


@pytest.mark.parametrize("seed", range(40))
def test_the_cut_is_the_best_of_all_cuts(seed):
    generator = random.Random(seed)
    layers = random_layers(generator, generator.randint(1, 10))
    count = generator.randint(1, len(layers))
    forced = generator.sample(range(1, len(layers)), generator.randint(0, (count - 1) // 2))
    hardware = [Hardware(link_latency=0.1, link_bandwidth=5.0, speed=generator.choice([1, 2])) for _ in range(count)]

    def slowest(cuts):
        crossing = {cut: 2 * (0.1 + layers[cut - 1].output_bytes / 5.0) for cut in cuts}
        return max(
            sum(layer.time for layer in layers[start:stop]) / each.speed
            + crossing.get(start, 0)
            + crossing.get(stop, 0)
            for (start, stop), each in zip(itertools.pairwise([0, *cuts, len(layers)]), hardware, strict=True)
        )

    first, *cuts, last = balanced_cuts(Problem(tuple(layers), tuple(hardware), 1), range(count), forced).bounds
    allowed = [each for each in itertools.combinations(range(1, len(layers)), count - 1) if set(forced) <= set(each)]
    assert (first, last) == (0, len(layers)) and tuple(cuts) in allowed
    assert slowest(cuts) == pytest.approx(min(map(slowest, allowed)))


def test_stages_beside_the_slowest_are_even_too():
    layers = [LayerCost(time) for time in (1, 1, 1, 1, 1, 1, 10)]
    assert plan(layers, 3, 4, schedule="1f1b").stages == (range(3), range(3, 6), range(6, 7))
