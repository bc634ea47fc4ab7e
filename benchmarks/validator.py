"""Check a plan's timeline against the rules. This shares no code with the planner, and reads only public members."""

import math
from collections import defaultdict
from itertools import pairwise


def validate(plan, layers, gpus, microbatches, hardware=None, memory_limit=None, **_):
    """Takes a plan and the arguments that `plan_layers` made it from. Raises AssertionError if a rule is broken."""
    machines = hardware if isinstance(hardware, (list, tuple)) else [hardware] * gpus
    limits = memory_limit if isinstance(memory_limit, (list, tuple)) else [memory_limit] * gpus
    assert [index for stage in plan.stages for index in stage] == list(range(len(layers))) and all(plan.stages)
    assert len(plan.placement) == len(plan.stages) and set(plan.placement) == set(range(gpus))
    assert plan.microbatches == microbatches
    slack = 1e-9 * plan.step_time

    def spec(rank, name, default=0.0):
        return default if machines[rank] is None else getattr(machines[rank], name)

    def total(stage, name):
        return sum(getattr(layers[index], name) for index in plan.stages[stage])

    totals = [
        {name: total(stage, name) for name in vars(layers[0]) if name != "output_bytes"}
        for stage in range(len(plan.stages))
    ]
    last = len(plan.stages) - 1

    # Every task runs once, on its stage's rank, for as long as it costs.
    events = {}
    for event in plan.timeline:
        assert event.rank == plan.placement[event.stage] and event.start >= 0
        names = {"F": "forward", "B": "backward_input", "W": "backward_weight"}
        work = sum(totals[event.stage][names[letter]] for letter in event.kind) / spec(event.rank, "speed", 1.0)
        neighbours = [] if event.kind == "W" else [at for at in (event.stage - 1, event.stage + 1) if 0 <= at <= last]
        messages = sum(plan.placement[at] != event.rank for at in neighbours)
        work += spec(event.rank, "task_overhead") + messages * spec(event.rank, "message_overhead")
        assert abs(event.end - event.start - work) <= slack, event
        for letter in event.kind:
            assert events.setdefault((letter, event.stage, event.microbatch), event) is event, event
    wanted = {(letter, stage, j) for letter in "FBW" for stage in range(last + 1) for j in range(microbatches)}
    assert events.keys() == wanted
    assert plan.step_time == max(e.end for e in plan.timeline) - min(e.start for e in plan.timeline)

    # A rank runs one task at a time.
    for rank in range(gpus):
        mine = [event for event in plan.timeline if event.rank == rank]
        assert all(first.end <= second.start + slack for first, second in pairwise(mine)), rank

    # A task starts after its input has arrived. A link carries one message at a time.
    place = {id(event): index for index, event in enumerate(plan.timeline)}
    links, buffers = defaultdict(list), defaultdict(list)
    for j in range(microbatches):
        path = [events["F", s, j] for s in range(last + 1)] + [events["B", s, j] for s in range(last, -1, -1)]
        for first, second in pairwise(path):
            assert place[id(first)] < place[id(second)] and first.end <= second.start + slack
            if first.rank != second.rank:
                size = layers[plan.stages[min(first.stage, second.stage)][-1]].output_bytes
                links[first.rank, second.rank].append((place[id(first)], first.end, second.start, size))
                buffers[id(second)].insert(0, (-size, first.rank, second.rank))
                buffers[id(first)].append((size, first.rank, second.rank))
        for stage in range(last + 1):
            assert place[id(events["B", stage, j])] <= place[id(events["W", stage, j])]
    for ends, messages in links.items():
        free = 0.0
        for _, sent, used, size in sorted(messages):
            free = max(free, sent) + size / min(spec(rank, "link_bandwidth", math.inf) for rank in ends)
            assert free + max(spec(rank, "link_latency") for rank in ends) <= used + slack

    # Memory. Both ends hold a message from the end of its producer to the end of its consumer.
    held = [0.0] * gpus
    for stage, rank in enumerate(plan.placement):
        held[rank] += totals[stage]["parameter_bytes"]
    peak = list(held)

    def change(rank, amount):
        held[rank] += amount
        peak[rank] = max(peak[rank], held[rank])

    for event in plan.timeline:
        saved, kept = totals[event.stage]["saved_bytes"], totals[event.stage]["kept_bytes"]
        for letter in event.kind:
            change(event.rank, {"F": saved, "B": kept - saved, "W": -kept}[letter])
        for size, *ends in buffers[id(event)]:
            for rank in ends:
                change(rank, size)
    for rank in range(gpus):
        assert math.isclose(peak[rank], plan.peak_memory[rank], rel_tol=1e-9, abs_tol=1e-9), rank
        assert peak[rank] <= (limits[rank] or spec(rank, "memory", math.inf)) * (1 + 1e-9), rank
