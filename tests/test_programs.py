"""Lowering gives programs that cannot deadlock, and the verifier rejects those that could."""

import itertools
import random

import pytest
import torch

from pipecompile import PlanError, RankError
from pipecompile.ir.plan import Hardware, LayerCost
from pipecompile.ir.program import Channel, Compute, Endpoint, Transfer
from pipecompile.passes.lower import lower
from pipecompile.passes.verify import verify
from pipecompile.planner import SCHEDULES, best_plan
from tests.strict import StrictCluster


def lowered(seed, ranks, microbatches, schedule):
    """Random costs, some of them zero, and a random choice of channels that skip stages."""
    generator = random.Random(seed)
    layers = [LayerCost(*(generator.choice([0, 1, 2.5]) for _ in range(3))) for _ in range(ranks)]
    plan = best_plan(layers, [range(index, index + 1) for index in range(ranks)], microbatches, schedule, Hardware())
    tasks = [*(Endpoint("F", stage) for stage in range(ranks)), *(Endpoint("B", stage) for stage in range(ranks)[::-1])]
    channels = [
        Channel(tasks[first], tasks[second], ())
        for first, second in itertools.combinations(range(len(tasks)), 2)
        if tasks[first].stage != tasks[second].stage and (second == first + 1 or (seed and generator.random() < 0.3))
    ]
    return [list(program) for program in lower(plan, [], channels)], channels, plan.placement


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_lowered_programs_are_safe_and_complete(schedule):
    for seed in range(30):
        ranks, microbatches = 1 + seed % 5, 1 + seed % 7
        programs, channels, placement = lowered(seed, ranks, microbatches, schedule)
        verify(programs, channels, placement)
        assert sum(map(len, programs)) == microbatches * (3 * ranks + 4 * len(channels))


def move(program, step, before):
    program.remove(step)
    program.insert(program.index(before), step)


SEND, RECV = Transfer("post_send", "F0>F1", 0), Transfer("post_recv", "B1>B0", 0)
FORWARD = Compute("forward", 0, 0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda program: move(program, RECV, before=SEND), "deadlock: rank 0 at .*post_recv.*; rank 1 at"),
        (lambda program: move(program, SEND, before=FORWARD), "post_send.* before .*forward"),
        (lambda program: program.remove(RECV._replace(action="wait_recv")), "backward_input.* before .*wait_recv"),
        (lambda program: program.remove(SEND._replace(action="wait_send")), "never wait"),
        (lambda program: program.append(SEND._replace(action="wait_send")), "twice"),
        (lambda program: program.remove(FORWARD), "before .*forward"),
    ],
)
def test_damaged_programs_are_rejected(damage, message):
    programs, channels, placement = lowered(0, 2, 3, "1f1b")
    damage(programs[0])
    with pytest.raises(PlanError, match=message):
        verify(programs, channels, placement)


def test_the_strict_transport_notices_two_ranks_that_both_send_first():
    with pytest.raises(RankError, match="deadlock"):
        StrictCluster(2).call(lambda rank, peer: rank._send(torch.ones(1), peer), lambda rank: (1 - rank,))
