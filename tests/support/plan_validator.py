"""Check a plan's timeline against the rules. This shares no code with the planner, and reads only public members."""

import math
from collections import defaultdict
from itertools import pairwise

COPIES = ("offload", "reload")


def validate(plan, layers, gpus, microbatches, hardware=None, memory_limit=None, barrier=False, reverses=False, **_):
    """Takes a plan and the arguments that `plan_layers` made it from. Raises AssertionError if a rule is broken."""
    assert [index for stage in plan.stages for index in stage] == list(range(len(layers))) and all(plan.stages)
    assert len(plan.placement) == len(plan.stages) and set(plan.placement) == set(range(gpus))
    assert plan.microbatches == microbatches
    assert plan.step_time == max(e.end for e in plan.timeline) - min(e.start for e in plan.timeline)
    rules = Rules(plan, layers, hardware if isinstance(hardware, (list, tuple)) else [hardware] * gpus)
    rules.check_durations()
    rules.check_turns()
    rules.check_barrier(barrier)
    rules.check_direction(reverses)
    peaks = rules.peaks(rules.check_dependencies())
    limits = memory_limit if isinstance(memory_limit, (list, tuple)) else [memory_limit] * gpus
    for rank, peak in enumerate(peaks):
        # A program may release a copy's memory later than the copy ends, and take it earlier than the copy starts.
        assert peak <= plan.peak_memory[rank] * (1 + 1e-9) + 1e-9, rank
        assert math.isclose(peak, plan.peak_memory[rank], abs_tol=1e-9) or rules.on(rank, COPIES), rank
        assert plan.peak_memory[rank] <= (limits[rank] or rules.spec(rank, "memory", math.inf)) * (1 + 1e-9), rank
        assert math.isclose(rules.host_peak(rank), plan.host_memory[rank], abs_tol=1e-9), rank
        assert plan.host_memory[rank] <= rules.spec(rank, "host_memory", math.inf) * (1 + 1e-9), rank


class Rules:
    def __init__(self, plan, layers, machines):
        self.plan, self.layers, self.machines = plan, layers, machines
        self.slack, self.last = 1e-9 * plan.step_time, len(plan.stages) - 1
        self.totals = [self._totals(stage) for stage in plan.stages]
        self.place = {id(event): index for index, event in enumerate(plan.timeline)}
        self.events, self._by_rank = {}, defaultdict(list)
        for event in plan.timeline:
            self._by_rank[event.rank].append(event)
            for kind in [event.kind] if event.kind in COPIES else event.kind:
                assert self.events.setdefault((kind, event.stage, event.microbatch), event) is event, event

    def _totals(self, stage):
        layers, levels = self.layers, self.plan.recomputed or [0] * len(self.layers)
        totals = {name: sum(getattr(layers[index], name) for index in stage) for name in vars(layers[0])}
        totals |= {"working_bytes": max(layers[index].working_bytes for index in stage), "stored": 0, "again": 0}
        totals["recomputes"] = any(levels[index] for index in stage)
        for index in stage:
            layer = layers[index]
            begins_run = index > 0 and (index == stage[0] or levels[index - 1] != 2)
            whole = begins_run * layers[index - 1].output_bytes
            totals["stored"] += (layer.saved_bytes, layer.saved_bytes - layer.cheap_bytes, whole)[levels[index]]
            totals["again"] += (0, layer.cheap_time, layer.forward)[levels[index]]
        return totals

    def spec(self, rank, name, default=0.0):
        return default if self.machines[rank] is None else getattr(self.machines[rank], name)

    def on(self, rank, kinds):
        return [event for event in self._by_rank[rank] if event.kind in kinds]

    def check_durations(self):
        """Every task runs once, on its stage's rank, for as long as it costs."""
        plan, names = self.plan, {"F": "forward", "R": "again", "B": "backward_input", "W": "backward_weight"}
        for event in plan.timeline:
            rank, totals = event.rank, self.totals[event.stage]
            assert rank == plan.placement[event.stage] and event.start >= 0
            if event.kind in COPIES:
                work = totals["stored"] / self.spec(rank, "host_bandwidth", math.inf)
            else:
                work = sum(totals[names[letter]] for letter in event.kind) / self.spec(rank, "speed", 1.0)
                sides = [] if event.kind in ("R", "W") else [event.stage - 1, event.stage + 1]
                messages = sum(plan.placement[at] != rank for at in sides if 0 <= at <= self.last)
                work += self.spec(rank, "task_overhead") + messages * self.spec(rank, "message_overhead")
            assert abs(event.end - event.start - work) <= self.slack, event
        letters = ["FBW" + "R" * totals["recomputes"] for totals in self.totals]
        wanted = {(k, stage, j) for stage, kinds in enumerate(letters) for k in kinds for j in range(plan.microbatches)}
        assert {key for key in self.events if key[0] not in COPIES} == wanted

    def check_turns(self):
        """A rank runs one task and one copy at a time, and a switch carries one copy each way."""
        switches = defaultdict(list)
        for rank in range(len(self.machines)):
            self._check_apart(self.on(rank, ("F", "R", "B", "W", "BW")))
            self._check_apart(sorted(self.on(rank, COPIES), key=span))
            for kind in COPIES:
                switches[rank // self.spec(rank, "ranks_per_switch", 1), kind] += self.on(rank, [kind])
        for copies in switches.values():
            self._check_apart(sorted(copies, key=span))

    def check_barrier(self, is_needed):
        """The plan says whether its timeline has every F before every backward task. If so, they do not overlap."""
        forward = [event for event in self.plan.timeline if event.kind == "F"]
        backward = [event for event in self.plan.timeline if event.kind in ("B", "W", "BW")]
        has_barrier = self.place[id(forward[-1])] < self.place[id(backward[0])]
        assert self.plan.has_barrier == has_barrier and (has_barrier or not is_needed)
        assert not is_needed or forward[-1].end <= min(event.start for event in backward) + self.slack

    def check_direction(self, must_reverse):
        """Every stage takes the micro-batches in rising order; but for R, B and W if the plan says that it reverses."""
        taken, rising = defaultdict(list), list(range(self.plan.microbatches))
        for event in self.plan.timeline:
            if event.kind not in COPIES:
                taken[event.kind, event.stage].append(event.microbatch)
        for (kind, _), microbatches in taken.items():
            assert microbatches == (rising[::-1] if kind != "F" and self.plan.reverses_backward else rising)
        assert self.plan.reverses_backward or not must_reverse

    def _check_apart(self, events):
        assert all(first.end <= second.start + self.slack for first, second in pairwise(events))

    def check_dependencies(self):
        """A task starts after its input has arrived, and a link carries one message at a time. Returns the buffers."""
        plan, events, stages = self.plan, self.events, range(self.last + 1)
        links, buffers = defaultdict(list), defaultdict(list)
        for j in range(plan.microbatches):
            path = [events["F", s, j] for s in stages] + [events["B", s, j] for s in reversed(stages)]
            for first, second in pairwise(path):
                self._check_order(first, second)
                if first.rank != second.rank:
                    size = self.layers[plan.stages[min(first.stage, second.stage)][-1]].output_bytes
                    links[first.rank, second.rank].append((self.place[id(first)], first.end, second.start, size))
                    buffers[id(second)].insert(0, (-size, first.rank, second.rank))
                    buffers[id(first)].append((size, first.rank, second.rank))
            for stage in stages:
                assert (("offload", stage, j) in events) == (("reload", stage, j) in events)
                life = (events.get((kind, stage, j)) for kind in ("F", *COPIES, "R", "B", "W"))
                for first, second in pairwise(dict.fromkeys(filter(None, life))):
                    self._check_order(first, second)
        for ends, messages in links.items():
            free = 0.0
            for _, sent, used, size in sorted(messages):
                free = max(free, sent) + size / min(self.spec(rank, "link_bandwidth", math.inf) for rank in ends)
                assert free + max(self.spec(rank, "link_latency") for rank in ends) <= used + self.slack
        return buffers

    def _check_order(self, first, second):
        assert self.place[id(first)] < self.place[id(second)] and first.end <= second.start + self.slack, second

    def host_peak(self, rank):
        """The host holds a buffer from its offload to its reload."""
        held = peak = 0.0
        for step in self.plan.host_steps:
            if step.rank == rank and step.task.kind in COPIES:
                held += self.totals[step.task.stage]["stored"] * (1 if step.task.kind == "offload" else -1)
                peak = max(peak, held)
        return peak

    def peaks(self, buffers):
        """Both ends hold a message from the end of its producer to the end of its consumer.

        A task is spared what is offloaded only if it overlaps neither copy. A rank that offloads may post a receive
        late, while it waits for a copy, so there only the tasks' levels count.
        """
        held = list(self.plan.reserved_memory)
        for stage, rank in enumerate(self.plan.placement):
            held[rank] += self.totals[stage]["parameter_bytes"]
        peak, trips = list(held), defaultdict(list)
        offloads = [bool(self.on(rank, COPIES)) for rank in range(len(held))]
        for event in self.plan.timeline:
            rank, totals = event.rank, self.totals[event.stage]
            saved, kept, stored = totals["saved_bytes"], totals["kept_bytes"], totals["stored"]
            if event.kind in COPIES:
                continue
            trips[rank] = [trip for trip in trips[rank] if trip[1].start >= event.end - self.slack]
            absent = sum(size for out, _, size in trips[rank] if out.end <= event.start + self.slack)
            for letter in event.kind:
                amount = {"F": stored, "R": saved - stored, "B": kept - saved, "W": -kept}[letter]
                peak[rank] = max(peak[rank], held[rank] - absent + max(amount, 0) + totals["working_bytes"])
                held[rank] += amount
            if event.kind == "F" and ("offload", event.stage, event.microbatch) in self.events:
                trips[rank].append((*(self.events[kind, event.stage, event.microbatch] for kind in COPIES), stored))
            for size, *ends in buffers[id(event)]:
                for end in ends:
                    held[end] += size
                    peak[end] = peak[end] if offloads[end] else max(peak[end], held[end])
        return peak


def span(event):
    return event.start, event.end
