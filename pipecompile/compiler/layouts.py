"""`replicas="auto"`: choose the layout, that is, into how many replicas of what depth the ranks are divided.

Each layout gets a rough plan, from the shallowest on, and only the most promising get the whole search.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from pipecompile.compiler.advice import Adviser
from pipecompile.compiler.executable import Executable
from pipecompile.compiler.first_plan import FirstCall
from pipecompile.compiler.options import Options, replica_counts
from pipecompile.compiler.strategy import Strategy, machine_of
from pipecompile.compiler.variants import depends_on_microbatches
from pipecompile.costs.devices import NOMINAL
from pipecompile.costs.links import KnownLinks
from pipecompile.errors import PlanError

NEARLY_IDEAL = 1.03
"""A layout that takes so little more than its work alone leaves nothing for a deeper one to gain."""
FEW_GPUS = 8
"""Up to so many, a search takes only seconds."""

_progress = logging.getLogger("pipecompile.progress")


class _Rough(NamedTuple):
    time: float
    """Infinite for a layout that does not fit."""
    ideal: float

    def may_beat(self, time: float, gpus: int) -> bool:
        """A search may win back half of what a rough plan loses. Where it is cheap, that chance is worth one."""
        return self.time < time or (gpus <= FEW_GPUS and NEARLY_IDEAL * (self.time + self.ideal) / 2 < time)


def best_layout(call: FirstCall, options: Options, warn: Callable[[str], None]) -> Strategy:
    """The search or the exact count of memory may undo a layout's lead. The next one is then searched too."""
    is_pinned = options.hardware is None and depends_on_microbatches(call.cached.trace.joint)
    best: Strategy | None = None
    for times in _rough_times(call, _without_timing(options, call.cluster.device) if is_pinned else options):
        deepest = min(times)
        for replicas in sorted(times, key=times.__getitem__):
            rough = times[replicas]
            if rough.time == math.inf:
                break
            if best and (is_pinned or not rough.may_beat(best.plan.iteration_time, options.gpus)):
                break
            with suppress(PlanError):
                strategy = call.strategy(options.with_replicas(replicas), lambda message: None, must_fit=True)
                if best is None or strategy.plan.iteration_time < best.plan.iteration_time:
                    best = strategy
        if best is not None:
            return best
    # The deepest pipeline needs the least memory, so its error tells how much is missing.
    return call.strategy(options.with_replicas(deepest), warn)


def advice_for(executable: Executable, options: Options, device: torch.device) -> tuple[str, ...]:
    """What was said of the plan when it was made; or else whether another layout would be much faster.

    That takes a rough plan for each, so it waits until a report is asked for. A given plan's costs may be in any unit.
    """
    strategy = executable.staged.strategy
    if strategy.advice or options.chooses_replicas or options.plan is not None or not executable.staged.training:
        return strategy.advice
    options = replace(options, links=strategy.links)
    adviser = Adviser(executable.plan, strategy.has_barrier, options, machine_of(options, device))
    rows = 1 if strategy.was_count_fixed or options.costs or strategy.work is None else strategy.work.rows
    return tuple(filter(None, [adviser.on_replicas(executable.replicas.working, rows)]))


def _rough_times(call: FirstCall, options: Options) -> Iterator[dict[int, _Rough]]:
    """By the number of replicas, and absent for a layout that cannot be.

    A nearly ideal layout ends a group, since the deeper ones matter only if it does not fit after all.
    """
    times: dict[int, _Rough] = {}
    errors = []
    cluster, counts = call.cluster, _allowed_counts(call, options)
    for replicas in counts:
        layout = options.with_replicas(replicas)
        if not cluster.from_first(partial(_weights_fit, call.model, layout, cluster.device)):  # machines may differ
            times[replicas] = _Rough(math.inf, math.inf)
            continue
        _progress.info("trying replicas=%d", replicas)
        try:
            times[replicas] = rough = _Rough(*call.rough_times(layout))
        except PlanError as error:  # too few layers for this depth, or more micro-batches than the model allows
            errors.append(error)
            continue
        if rough.time <= NEARLY_IDEAL * rough.ideal:
            yield times
            times = {}
    if len(errors) == len(counts):
        raise errors[0]
    if times:
        yield times


def _allowed_counts(call: FirstCall, options: Options) -> list[int]:
    """`microbatches=1` is how users keep the rows of batch norm together, and replicas would part them."""
    joint = call.cached.trace.joint
    if options.keeps_mixed_rows and (joint.cross_sample or joint.unsplittable):
        return [1]
    return replica_counts(options.gpus)


def _weights_fit(model: nn.Module, layout: Options, device: torch.device) -> bool:
    """A bound that needs no graph: they, their gradients and a share of the optimizer's state, evenly spread."""
    needed = 0.0
    for parameter in model.parameters():
        needed += parameter.nbytes
        if parameter.requires_grad:
            per_element = layout.precision.training_bytes(parameter, layout.optimizer_bytes)
            needed += parameter.numel() * (per_element.gradient + per_element.state / layout.replicas)
    return needed <= sum(each.memory for each in layout.limited(machine_of(layout, device)))


def _without_timing(options: Options, device: torch.device) -> Options:
    """Where results depend on the micro-batches, they depend on the layout, which no timing may then decide."""
    hardware = tuple(replace(NOMINAL[device.type], memory=each.memory) for each in machine_of(options, device))
    return replace(options, hardware=hardware, links=KnownLinks())
