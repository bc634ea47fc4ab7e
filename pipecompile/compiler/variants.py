"""Search for a strategy. The model has a variant with its large layers in shards, and one with them whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import torch
from torch import nn

from pipecompile.compiler.advice import Adviser
from pipecompile.compiler.cost_model import CostModel, microbatch_sizes
from pipecompile.compiler.given_plans import following
from pipecompile.compiler.large_layers import has_large_weight, pays, proposed_splits, requested_splits
from pipecompile.compiler.memory import peak_memory
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import (
    Strategy,
    bound_to_model,
    machine_of,
    usual_microbatches,
)
from pipecompile.errors import PlanError, warn
from pipecompile.ir.costs import Hardware
from pipecompile.ir.graph import Joint, body
from pipecompile.ir.operators import is_random
from pipecompile.ir.plan import Plan
from pipecompile.ir.shards import ShardBounds
from pipecompile.passes import with_large_layers
from pipecompile.passes.analysis.units import CutPoints
from pipecompile.passes.stages.split_backward import split_backward
from pipecompile.planner.planning import (
    DoesNotFitError,
    best_plan,
    check_possible,
    microbatch_counts,
    rough_plan,
    time_without_idling,
)
from pipecompile.planner.problem import Problem
from pipecompile.planner.replay import unlimited

SLACK_WITH_SHARDS = 0.015
"""Shards let the search fill the last bubbles by holding every micro-batch, which is not worth this share of a step."""


def depends_on_microbatches(joint: Joint) -> bool:
    """Random numbers and local terms are each micro-batch's own, so then the count must not depend on a timing."""
    return any(map(is_random, body(joint.graph))) or bool(joint.eager or joint.local_terms)


def choose_strategy(
    joint: Joint,
    count: int | None,
    model: nn.Module,
    options: Options,
    device: torch.device,
    threads: int,
    must_fit: bool = False,
) -> Strategy:
    """Without a `count` of micro-batches, that is chosen too.

    While narrower gradients remain to be tried, this raises DoesNotFitError where it would otherwise only warn.
    """
    if options.plan is not None:
        return following(options.plan, joint, count, model, options, device)
    hardware = options.limited(machine_of(options, device))
    variants = _variants(joint, options, hardware, partial(_Variant, joint, count, model, options, device, threads))
    if len(variants) == 2 and variants[1].beats(variants[0], hardware):
        variants.reverse()
    try:
        strategy = _first_that_fits(variants, hardware)
    except DoesNotFitError as error:
        is_limit_given = options.memory_limit is not None or options.hardware is not None
        if must_fit or is_limit_given or options.precision.narrower(model):
            raise
        warn(f"the plan ignores this machine's memory, because by estimate {error}")
        return _first_that_fits(variants, unlimited(hardware))
    if not joint.trains:
        return strategy
    adviser = Adviser(strategy.plan, strategy.has_barrier, options, machine_of(options, device))
    can_split_further = options.microbatches is not None and 2 * strategy.plan.microbatches <= joint.most_microbatches
    return replace(strategy, advice=tuple(filter(None, [adviser.on_memory(can_split_further)])))


def rough_iteration_time(
    joint: Joint, count: int | None, model: nn.Module, options: Options, device: torch.device, threads: int
) -> tuple[float, float]:
    """Without a search, and infinite if nothing seems to fit; and the time that the work alone would take."""
    hardware = options.limited(machine_of(options, device))
    variants = _variants(joint, options, hardware, partial(_Variant, joint, count, model, options, device, threads))
    time = min(variant.rough_iteration_time(hardware) for variant in variants)
    return time, time_without_idling(variants[0].usual_problem(hardware))


class _Variant:
    """The model with some weights in shards, or with none: its units and what they cost."""

    def __init__(
        self,
        joint: Joint,
        count: int | None,
        model: nn.Module,
        options: Options,
        device: torch.device,
        threads: int,
        splits: ShardBounds,
    ) -> None:
        self._joint = joint = with_large_layers(joint, splits)
        self._model, self._options, self._device, self._splits = model, options, device, splits
        rows = joint.most_microbatches
        self._usual = usual = count or usual_microbatches(rows, options.ranks)
        self._cut_points = CutPoints(joint, microbatch_sizes(joint.sizes, usual))
        forced = _forced_cuts(self._cut_points, model, options.split_at)
        least = replace(options.constraints, forced=tuple(forced)).least_stages(options.ranks)
        self.units = units = self._cut_points.units(at_least=least, forced=forced)
        self._constraints = replace(options.constraints, forced=tuple(units.starts.index(cut) + 1 for cut in forced))
        split_backward(joint, units)

        self._counts = [count] if count else list(microbatch_counts(rows, options.ranks))
        self._is_count_kept = depends_on_microbatches(joint)
        if self._is_count_kept:
            self._counts = [usual, *(larger for larger in self._counts if larger > usual)]

        def distance_from_usual(count: int) -> tuple[int, int]:
            return abs(count.bit_length() - usual.bit_length()), -count

        timed = sorted(self._counts, key=distance_from_usual)[:2]
        self._costs = CostModel(joint, units, model, options, device, threads, timed, splits)
        self._problem = cache(self._costs.problem)

    def usual_problem(self, hardware: tuple[Hardware, ...]) -> Problem:
        return self._problem(self._usual, hardware)

    def beats(self, other: _Variant, hardware: tuple[Hardware, ...]) -> bool:
        """With the usual micro-batches; or with much smaller ones, if neither fits with those."""
        for count in dict.fromkeys((self._usual, min(self._counts[-1], 8 * self._usual))):
            problems = self._problem(count, hardware), other._problem(count, hardware)
            is_faster = pays(*problems, (self._constraints, other._constraints))
            if is_faster is not None:
                return is_faster
        return False

    def rough_iteration_time(self, hardware: tuple[Hardware, ...]) -> float:
        check_possible(self.usual_problem(hardware), self._constraints)
        plan = rough_plan((self._problem(count, hardware) for count in self._counts), self._constraints)
        return math.inf if plan is None else plan.iteration_time

    def strategy(self, hardware: tuple[Hardware, ...]) -> Strategy:
        joint, costs = self._joint, self._costs

        def bound(plan: Plan) -> Plan:
            cuts = self._cut_points.name(self.units.starts)
            return bound_to_model(plan, joint, cuts, self._model, self._options, self._splits)

        def measure(plan: Plan) -> list[float]:
            return peak_memory(joint, bound(plan), self._model, self._options, self._device)

        problems = (self._problem(count, hardware) for count in self._counts)
        is_counted = not costs.has_given_sizes
        is_measured = joint.trains and is_counted
        slack = SLACK_WITH_SHARDS if self._splits else 0.0
        plan = best_plan(
            problems, self._constraints, True, measure if is_measured else None, self._is_count_kept, slack
        )
        strategy = Strategy(bound(plan), self._device.type, costs.sources, costs.uncosted)
        return replace(strategy, has_barrier=joint.barrier is not None, is_memory_counted=is_counted)


def _variants(
    joint: Joint, options: Options, hardware: tuple[Hardware, ...], variant: Callable[[ShardBounds], _Variant]
) -> list[_Variant]:
    """Those that are worth a search. Of two, the first has no shards."""
    wish = options.split_layers
    if isinstance(wish, Mapping):
        return [variant(requested_splits(joint, wish))]
    whole = variant({})
    if wish is False or (wish == "auto" and not has_large_weight(joint)):
        return [whole]
    if not (splits := proposed_splits(joint, whole.units, whole.usual_problem(hardware), insist=wish is True)):
        return [whole]
    if wish is True:
        return [variant(splits)]
    try:
        split = variant(splits)
    except PlanError:  # split_at or costs names something that the shards have taken the place of
        return [whole]
    return [whole, split]


def _first_that_fits(variants: Sequence[_Variant], hardware: tuple[Hardware, ...]) -> Strategy:
    for variant in variants[:-1]:
        with suppress(PlanError):
            return variant.strategy(hardware)
    return variants[-1].strategy(hardware)


def _forced_cuts(cut_points: CutPoints, model: nn.Module, split_at: tuple[str, ...]) -> list[int]:
    first_names = {id(module): name for name, module in model.named_modules()}
    cuts: dict[int, str] = {}
    for name in split_at:
        module = model.get_submodule(name)
        position = cut_points.first_position_in([first_names[id(module)]])
        if position is None:  # a container, such as a ModuleList, is never called itself
            position = cut_points.first_position_in({first_names[id(inner)] for inner in module.modules()})
        if position is None:
            raise PlanError(
                f"split_at names {name!r}, which does no work of its own on this batch. Name the module after it."
            )
        if position in cuts:
            raise PlanError(f"split_at names {cuts[position]!r} and {name!r}, which begin at the same place; drop one")
        cuts[position] = name
    cuts.pop(0, None)  # the first stage begins there anyway
    return sorted(cuts)
