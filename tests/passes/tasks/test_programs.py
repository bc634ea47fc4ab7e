"""Lowering gives programs that cannot deadlock, and the verifier rejects those that could."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipecompile import Hardware, LayerCost, PlanError, RankError, plan_layers
from pipecompile.ir.graph import Phase
from pipecompile.ir.program import Channel, Compute, Endpoint, Payload, Transfer
from pipecompile.passes.tasks.lower import lower
from pipecompile.passes.tasks.verify import verify
from pipecompile.runtime.connections import open_connections
from tests.support.random_plans import random_plan
from tests.support.strict import StrictCluster

ON_GPUS = (Payload("x", "[b]", (0,), torch.bfloat16, on_cpu=False),)


def lowered(plan, generator=None, payloads=()):
    """With a generator, also a random choice of channels that skip stages."""
    stages = range(len(plan.stages))
    tasks = [*(Endpoint("F", stage) for stage in stages), *(Endpoint("B", stage) for stage in reversed(stages))]
    channels = [
        Channel(tasks[first], tasks[second], payloads)
        for first, second in itertools.combinations(range(len(tasks)), 2)
        if tasks[first].stage != tasks[second].stage
        and (second == first + 1 or (generator and generator.random() < 0.3))
    ]
    return [list(program) for program in lower(plan, [], channels)], channels, plan.placement


def random_programs(seed, payloads):
    generator = random.Random(seed)
    plan = random_plan(generator, layers=7, ranks=2 + seed % 4, microbatches=1 + seed % 5, saves_memory=seed % 3 == 0)
    return lowered(plan, generator, payloads)


@pytest.mark.parametrize("payloads", [(), ON_GPUS], ids=["cpu", "cuda"])
@pytest.mark.parametrize("seed", range(40))
def test_any_plan_lowers_to_safe_programs_and_any_two_swapped_posts_deadlock(seed, payloads):
    programs, channels, placement = random_programs(seed, payloads)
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


def test_on_the_cpu_a_receive_is_posted_before_the_task_during_which_its_data_is_made():
    programs, _, _ = lowered(plan_layers([LayerCost(1, 1, 1)] * 2, 2, 4, schedule="gpipe"))
    for microbatch in range(1, 4):
        posted = programs[1].index(Transfer("post_recv", "F0>F1", microbatch))
        assert posted < programs[1].index(Compute("forward", 1, microbatch - 1))


def share_beside_a_waiting_transfer(plan, payloads, buffers_sends):
    """Of all tasks' time. A transfer waits from when its rank has posted it until the other end has."""
    programs, channels, placement = lowered(plan, payloads=payloads)
    events = {(event.kind[-1], event.stage, event.microbatch): event for event in plan.timeline}
    posts = {}
    for program in programs:
        now = 0.0
        for step in program:
            if isinstance(step, Compute):
                event = events.get((Phase(step.function).name, step.stage, step.microbatch))
                now = now if event is None else event.end
            else:
                posts[step] = now

    waits = [[] for _ in programs]
    for channel, microbatch in itertools.product(channels, range(plan.microbatches)):
        sender, receiver = placement[channel.source.stage], placement[channel.target.stage]
        if sender != receiver:
            sent, asked = (posts[Transfer(action, channel.name, microbatch)] for action in ("post_send", "post_recv"))
            waits[receiver].append((asked, sent))
            if not buffers_sends:
                waits[sender].append((sent, asked))
    beside = 0.0
    for event in plan.timeline:
        overlaps = [min(end, event.end) - max(start, event.start) for start, end in waits[event.rank]]
        beside += max([0.0, *overlaps])
    return beside / sum(event.end - event.start for event in plan.timeline)


def decoder_plan(schedule, hardware):
    """Times and sizes like those of an 8B model's layers on an H100, with 4,096 tokens in a micro-batch.

    Several cuts are equally fast, so each stage is given as one layer. The last has the head.
    """
    layer, head = np.array([4.4e-3, 5.2e-3, 3.8e-3]), np.array([1e-2, 1e-2, 9e-3])
    *counts, last = (3, 2, 2, 2, 2, 2, 2, 0) if schedule in ("interleaved", "zbv") else (5, 4, 4, 2)
    stages = [*(LayerCost(*count * layer, output_bytes=2**25) for count in counts), LayerCost(*last * layer + head)]
    return plan_layers(stages, 4, 12, schedule=schedule, hardware=hardware)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"])
@pytest.mark.parametrize(("ranks_per_node", "limit"), [(8, 0.001), (1, 0.07)])
def test_on_gpus_little_work_runs_beside_a_waiting_transfer(schedule, ranks_per_node, limit):
    plan = decoder_plan(schedule, replace(Hardware.preset("h100"), ranks_per_node=ranks_per_node))
    early, late = (share_beside_a_waiting_transfer(plan, each, ranks_per_node > 1) for each in ((), ON_GPUS))
    assert late < limit and late < 0.7 * early


def test_a_slow_link_keeps_its_early_receives():
    """Rank 1 is behind, so the message for its next task has been waiting, and would now arrive a long time late."""
    layers = [LayerCost(1, 1, 1, output_bytes=100), LayerCost(1.1, 1, 1)]

    def is_early(bandwidth):
        plan = plan_layers(layers, 2, 4, schedule="gpipe", hardware=Hardware(link_bandwidth=bandwidth))
        program = lowered(plan, payloads=ON_GPUS)[0][1]
        return program.index(Transfer("post_recv", "F0>F1", 3)) < program.index(Compute("forward", 1, 2))

    assert is_early(bandwidth=200) and not is_early(bandwidth=1e4)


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
    cluster = StrictCluster(2)
    cluster.call(open_connections, lambda rank: ([(0, 1)],))
    with pytest.raises(RankError, match="deadlock"):
        cluster.call(lambda rank, peer: rank.transport.send(torch.ones(1), peer), lambda rank: (1 - rank,))
