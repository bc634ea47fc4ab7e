"""Lowering gives programs that cannot deadlock, and the verifier rejects those that could."""

import itertools
import random

import pytest
import torch

from pipecompile import LayerCost, PlanError, RankError, plan_layers
from pipecompile.ir.program import Channel, Compute, Endpoint, Transfer
from pipecompile.passes.lower import lower
from pipecompile.passes.verify import verify
from tests.random_plans import random_plan
from tests.strict import StrictCluster


def lowered(plan, generator=None):
    """With a generator, also a random choice of channels that skip stages."""
    stages = range(len(plan.stages))
    tasks = [*(Endpoint("F", stage) for stage in stages), *(Endpoint("B", stage) for stage in reversed(stages))]
    channels = [
        Channel(tasks[first], tasks[second], ())
        for first, second in itertools.combinations(range(len(tasks)), 2)
        if tasks[first].stage != tasks[second].stage
        and (second == first + 1 or (generator and generator.random() < 0.3))
    ]
    return [list(program) for program in lower(plan, [], channels)], channels, plan.placement


def random_programs(seed):
    generator = random.Random(seed)
    return lowered(random_plan(generator, layers=7, ranks=2 + seed % 4, microbatches=1 + seed % 5), generator)


@pytest.mark.parametrize("seed", range(40))
def test_any_plan_lowers_to_safe_programs_and_any_two_swapped_posts_deadlock(seed):
    programs, channels, placement = random_programs(seed)
    verify(programs, channels, placement)

    program = programs[seed % len(programs)]
    posts = [step for step in program if isinstance(step, Transfer) and step.action.startswith("post")]
    peers = {channel.name: {placement[channel.source.stage], placement[channel.target.stage]} for channel in channels}
    pairs = [
        (first, second)
        for first, second in itertools.combinations(posts, 2)
        if second.action == "post_recv" and peers[first.channel] == peers[second.channel]
    ]
    if not pairs:
        program.remove(posts[-1])
        program.remove(posts[-1]._replace(action=posts[-1].action.replace("post", "wait")))
    else:
        first, second = random.Random(seed).choice(pairs)
        move(program, second, before=first)
    with pytest.raises(PlanError, match="deadlock" if pairs else "deadlock|before"):
        verify(programs, channels, placement)


def test_a_receive_is_posted_before_the_task_during_which_its_data_is_made():
    programs, _, _ = lowered(plan_layers([LayerCost(1, 1, 1)] * 2, 2, 4, schedule="gpipe"))
    for microbatch in range(1, 4):
        posted = programs[1].index(Transfer("post_recv", "F0>F1", microbatch))
        assert posted < programs[1].index(Compute("forward", 1, microbatch - 1))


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
    programs, channels, placement = lowered(plan_layers([LayerCost(1, 1, 1)] * 2, 2, 3, schedule="1f1b"))
    damage(programs[0])
    with pytest.raises(PlanError, match=message):
        verify(programs, channels, placement)


def test_the_strict_transport_notices_two_ranks_that_both_send_first():
    with pytest.raises(RankError, match="deadlock"):
        StrictCluster(2).call(lambda rank, peer: rank._transport.send(torch.ones(1), peer), lambda rank: (1 - rank,))
