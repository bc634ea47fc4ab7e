"""The true optimum of a tiny planning problem with unlimited memory, by exhaustive search."""

import math
from itertools import product


def optimum(layers, gpus, microbatches, latency=0.0):
    """Try every rank for every layer. With no overheads, a stage per layer is as good as any coarser cut."""
    best = math.inf
    for owners in product(range(gpus), repeat=len(layers)):
        if list(dict.fromkeys(owners)) == list(range(gpus)):  # one of each set of placements that only rename ranks
            best = _best_order(layers, owners, microbatches, latency, best)
    return best


def _best_order(layers, owners, microbatches, latency, best):
    """Branch and bound over the schedules in which no task could start earlier without delaying another."""
    count = len(layers)
    steps = {}  # each kind of task: its rank, its time, and what it follows
    for at, layer in enumerate(layers):
        steps["F", at] = owners[at], layer.forward, ("F", at - 1) if at else None
        steps["B", at] = owners[at], layer.backward_input, ("B", at + 1) if at + 1 < count else ("F", at)
        steps["W", at] = owners[at], layer.backward_weight, ("B", at)
    ends = {step: [] for step in steps}
    free = [0.0] * (max(owners) + 1)
    left = [microbatches * sum(time for rank, time, _ in steps.values() if rank == at) for at in range(len(free))]

    def explore():
        nonlocal best
        if max(map(sum, zip(free, left, strict=True))) >= best - 1e-9:
            return
        starts = {}
        for step, (rank, _, before) in steps.items():
            turn = len(ends[step])
            if turn < microbatches and (before is None or turn < len(ends[before])):
                ready = 0.0 if before is None else ends[before][turn] + latency * (steps[before][0] != rank)
                starts[step] = max(free[rank], ready)
        if not starts:
            best = max(free)
            return
        first = min(starts, key=lambda step: starts[step] + steps[step][1])
        rank, horizon = steps[first][0], starts[first] + steps[first][1]
        for step in sorted(starts, key=lambda step: (starts[step], step[0] == "W")):
            if steps[step][0] == rank and (starts[step] < horizon or step == first):
                was_free, time = free[rank], steps[step][1]
                free[rank] = starts[step] + time
                left[rank] -= time
                ends[step].append(free[rank])
                explore()
                ends[step].pop()
                left[rank] += time
                free[rank] = was_free

    explore()
    return best
