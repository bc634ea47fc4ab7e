"""Tune torch.distributed.pipelining as a patient user would: try its schedules on the cuts that balance best."""

import copy
import statistics
from functools import partial
from itertools import combinations, pairwise

import torch
import torch.distributed as dist

from benchmarks.contenders import Peer, Setup, clock, equal_cuts, say, take_turns, timed
from benchmarks.workloads import token_loss

STAGES_PER_RANK = {"1F1B": [1], "Interleaved1F1B": [2, 3], "InterleavedZeroBubble": [2, 3], "ZBVZeroBubble": [2]}
CUTS_TRIED, FINALISTS, BEAM = 3, 3, 32


def sweep(task):
    """The fastest few setups in a short trial of each."""
    ranks, costs = dist.get_world_size(), layer_costs(task)
    setups = [
        setup
        for schedule, counts in STAGES_PER_RANK.items()
        for count in counts
        if count * ranks <= len(costs)
        for setup in best_balanced(schedule, count * ranks, ranks, costs)[:CUTS_TRIED]
    ]
    seconds = {}
    for setup in setups:
        seconds |= take_turns({setup: partial(timed, Peer(task, setup), task.device)}, steps=2, warm_up=1)
        say(f"  tried {setup}: {seconds[setup]:.3f} s")
    return sorted(setups, key=seconds.get)[:FINALISTS]


def layer_costs(task):
    """Seconds for each layer's forward and backward on one micro-batch, summed over the ranks."""
    x, labels = (tensor.chunk(task.workload.microbatches)[0] for tensor in task.batch())
    costs = []
    for original in task.model.layers:
        layer, times = copy.deepcopy(original).to(task.device), []
        for _ in range(5):
            start = clock(task.device)
            with task.precision():
                y = token_loss(layer(x), labels) if original is task.model.layers[-1] else layer(x)
            y.backward(torch.ones_like(y))
            times.append(clock(task.device) - start)
        costs.append(statistics.median(times))
        x = y.detach().requires_grad_()
    summed = torch.tensor(costs, device=task.device)
    dist.all_reduce(summed)
    return summed.tolist()


def best_balanced(schedule, stages, ranks, costs):
    """By the busiest rank's work, and then the longest stage's. A beam search moves runs of cuts by one layer."""

    def imbalance(setup):
        work = [sum(costs[start:stop]) for start, stop in pairwise([0, *setup.cuts, len(costs)])]
        placed = list(zip(work, setup.placement(ranks), strict=True))
        return max(sum(each for each, at in placed if at == rank) for rank in range(ranks)) + max(work) / 20, setup

    def neighbours(setup):
        for first, last in combinations(range(stages), 2):
            for shift in (-1, 1):
                cuts = tuple(cut + shift * (first <= at < last) for at, cut in enumerate(setup.cuts))
                if all(start < stop for start, stop in pairwise([0, *cuts, len(costs)])):
                    yield Setup(schedule, cuts)

    beam, before = [Setup(schedule, equal_cuts(len(costs), stages))], None
    while beam != before:
        before, beam = beam, sorted(set(beam).union(*map(neighbours, beam)), key=imbalance)[:BEAM]
    return beam
