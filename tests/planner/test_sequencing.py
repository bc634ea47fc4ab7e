"""The order of a step's unequal micro-batches."""

import gc
import random
from itertools import permutations

import pytest

from pipecompile import Hardware, LayerCost
from pipecompile.planner import sequencing
from pipecompile.planner.replay import adapted
from pipecompile.planner.sequencing import best_sequence, step_time
from tests.support.layer_tables import UNIT, plan
from tests.support.random_plans import random_plan


def time_by_the_orders(found, work):
    """Each rank runs its next task as soon as that has its input. Messages and copies take no time."""
    durations = {event[1:4]: event.end - event.start for event in found.timeline}
    waiting = [[event for event in found.timeline if event.rank == rank] for rank in range(found.ranks)]
    ends, free = {}, [0.0] * found.ranks
    while any(waiting):
        for events in filter(None, waiting):
            rank, kind, stage, place, *_ = events[0]
            source = kind, stage + {"F": -1, "B": 1, "BW": 1}.get(kind, len(found.stages)), place
            if source in ends or source not in durations:
                start = max(free[rank], ends.get(source, 0.0))
                free[rank] = ends[kind, stage, place] = start + durations[kind, stage, place] * work[place]
                del events[0]
    return max(free)


@pytest.mark.parametrize("seed", range(20))
def test_on_any_plan_the_sequence_is_no_slower_than_the_given_one(seed):
    generator = random.Random(seed)
    found = random_plan(generator, 7, generator.randint(1, 4), generator.randint(1, 9), saves_memory=seed % 2)
    if seed % 5 == 0:
        found = adapted(found, found.microbatches, training=seed > 0, barrier=True, reverses_backward=True)
    work = [generator.random() for _ in range(found.microbatches)]
    sequence = best_sequence(found, work)
    assert sorted(sequence) == list(range(len(work))) and sequence == best_sequence(found, work)
    assert step_time(found, work) == pytest.approx(time_by_the_orders(found, work))
    assert time_by_the_orders(found, [work[index] for index in sequence]) <= time_by_the_orders(found, work) + 1e-9


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble", "zbv"])
def test_it_comes_near_the_best_of_all_sequences(schedule):
    found, work = plan([UNIT] * 4, 2, 6, schedule=schedule), [1.0, 0.5, 0.9, 0.6, 0.7, 0.95]
    best = min(step_time(found, scales) for scales in permutations(work))
    assert step_time(found, [work[index] for index in best_sequence(found, work)]) <= 1.01 * best


def test_equal_work_keeps_its_order_and_takes_the_planned_time():
    layers = [LayerCost(1, 1, 1, saved_bytes=10, output_bytes=3)] * 6
    hardware = Hardware(link_latency=0.3, link_bandwidth=1, host_bandwidth=3)
    found = plan(layers, 3, 8, schedule="gpipe", hardware=hardware, offload=True)
    assert found.host_steps and step_time(found, [1] * 8) == pytest.approx(found.step_time)
    assert best_sequence(found, [3] * 8) == best_sequence(found, [0] * 8) == list(range(8))


def test_nothing_outlives_a_plan():
    found = plan([UNIT] * 2, 2, 2, schedule="1f1b")
    best_sequence(found, [1, 2])
    key = id(found)
    del found
    gc.collect()
    assert key not in sequencing._nodes_by_plan
