"""Decide, once for a pipeline, where the model is cut and which rank runs each stage."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import zip_longest

import torch
from torch import nn

from pipecompile.compiler.advice import Adviser
from pipecompile.compiler.cost_model import CostModel, microbatch_sizes
from pipecompile.compiler.large_layers import has_large_weight, pays, proposed_splits, requested_splits
from pipecompile.compiler.memory import peak_memory
from pipecompile.compiler.model_work import ModelWork
from pipecompile.compiler.options import Options
from pipecompile.costs.devices import this_machine
from pipecompile.costs.links import KnownLinks
from pipecompile.errors import PlanError, warn
from pipecompile.ir.costs import Hardware
from pipecompile.ir.graph import Joint, body
from pipecompile.ir.operators import is_random
from pipecompile.ir.plan import Binding, Cut, Plan
from pipecompile.ir.shards import ShardBounds
from pipecompile.ir.sizes import ROWS, Sizes, lengths, selection_symbols, size_symbol
from pipecompile.ir.tokens import counts_tokens, translated
from pipecompile.passes import Observer, with_large_layers
from pipecompile.passes.analysis.units import CutPoints, Units
from pipecompile.passes.stages.split_backward import split_backward
from pipecompile.planner.planning import (
    DoesNotFitError,
    best_plan,
    check_possible,
    even_count,
    microbatch_counts,
    rough_plan,
    time_without_idling,
)
from pipecompile.planner.problem import Problem
from pipecompile.planner.replay import adapted, unlimited
from pipecompile.utils.quantities import format_bytes

USUAL_MICROBATCHES_PER_RANK = 4
SLACK_WITH_SHARDS = 0.015
"""Shards let the search fill the last bubbles by holding every micro-batch, which is not worth this share of a step."""


@dataclass(frozen=True)
class Strategy:
    """A plan with what it was made for. Every later trace is cut here too, and scheduled by these costs."""

    plan: Plan
    device: str
    sources: Mapping[str, float] = field(default_factory=dict)
    """Where the costs came from. Empty for a plan that was given."""
    uncosted: tuple[str, ...] = ()
    """The operators whose costs are a guess."""
    was_count_fixed: bool = False
    """Whether the number of micro-batches was dictated, and so not the planner's choice."""
    masks: int = 0
    """How many attention masks the graph that was planned keeps."""
    has_barrier: bool = False
    """Whether the plan was made with one, as for a coupled loss. A given plan never counts as that."""
    slices: bool | None = None
    """Whether long rows are sliced, if only that way fits in memory."""
    is_memory_counted: bool = False
    """Whether the limits hold for the generated programs' tensors, and not for sizes that the user gave."""
    advice: tuple[str, ...] = ()
    """Sentences on why the plan is much slower than it could be, and the way out."""
    work: ModelWork | None = None
    """What the plan's times are for. The compiler adds this and the next."""
    links: KnownLinks = field(default_factory=KnownLinks)
    """As they were known when it was made."""

    @property
    def binding(self) -> Binding:
        assert self.plan.binding is not None
        return self.plan.binding

    @property
    def sizes(self) -> Sizes:
        """Of the micro-batch that the plan was made for."""
        return {size_symbol(name): size for name, size in self.binding.sizes}

    def sizes_like(self, sizes: Sizes) -> Sizes:
        """The planned sizes for a graph that has these. It may count tokens where the plan counts rows, or more."""
        planned = translated(self.sizes, sizes)
        return {symbol: planned.get(symbol, size) for symbol, size in sizes.items()}

    @property
    def splits(self) -> ShardBounds:
        return dict(self.binding.splits)

    @property
    def cuts(self) -> list[Cut]:
        return [self.binding.cuts[stage.start - 1] for stage in self.plan.stages[1:]]

    def with_large_layers(self, joint: Joint, observe: Observer | None = None) -> Joint:
        """With the plan's shards, and with the head in chunks if it was planned so."""
        return with_large_layers(joint, self.splits, self.sizes_like(joint.sizes), observe)

    def memory_risks(self, sizes: Sizes, masks: int, held: int = 0) -> Iterator[str]:
        """Why micro-batches of these sizes, with this many attention masks, may need more memory than was planned.

        `held` is their number if a barrier holds them all.
        """
        planned = translated(self.sizes, sizes)
        selections = filter(selection_symbols, sizes)
        if _positions(sizes) > _positions(planned) or any(
            sizes[symbol] > planned.get(symbol, 1) for symbol in selections
        ):
            yield (
                "this batch has larger micro-batches than the plan was made for, so it may break memory_limit. "
                "Plan with your largest batch as example_inputs."
            )
        elif (held - 1) * _positions(sizes) >= self.plan.microbatches * _positions(planned):  # the last may be smaller
            yield (
                "this batch is larger than the plan was made for, and the step holds all of its activations, "
                "so it may break memory_limit. Plan with your largest batch as example_inputs."
            )
        if masks > self.masks:
            yield (
                "this batch needs an attention mask and the plan was made without it, so it may break memory_limit. "
                "Plan with a padded batch as example_inputs."
            )


def _positions(sizes: Sizes) -> int:
    return sizes[ROWS] * (1 if counts_tokens(sizes) else math.prod(lengths(sizes).values()))


def usual_microbatches(rows: int, ranks: int) -> int:
    return even_count(rows, USUAL_MICROBATCHES_PER_RANK * ranks if ranks > 1 else 1)


def depends_on_microbatches(joint: Joint) -> bool:
    """Random numbers and local terms are each micro-batch's own, so then the count must not depend on a timing."""
    return any(map(is_random, body(joint.graph))) or bool(joint.eager or joint.local_terms)


def machine_of(options: Options, device: torch.device) -> tuple[Hardware, ...]:
    """For each rank of a pipeline, before `memory_limit`."""
    return options.hardware or (this_machine(device, options.gpus),) * options.ranks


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
        return _following(options.plan, joint, count, model, options, device)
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
            return _bound(plan, joint, cuts, self._model, self._options, self._splits)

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


def _following(
    plan: Plan, joint: Joint, count: int | None, model: nn.Module, options: Options, device: torch.device
) -> Strategy:
    joint = Strategy(plan, device.type).with_large_layers(joint) if plan.binding else with_large_layers(joint, {})
    usual = count or usual_microbatches(joint.most_microbatches, options.ranks)
    cut_points = CutPoints(joint, microbatch_sizes(joint.sizes, usual))
    is_from_table = plan.binding is None  # its memory may be in any unit
    if is_from_table:
        plan = _bound(plan, joint, cut_points.name(_units_for(plan, cut_points).starts), model, options, {})
    strategy = Strategy(plan, device.type, is_memory_counted=not is_from_table)
    if missing := cut_points.unknown(strategy.cuts):
        raise PlanError(
            f"the plan cuts at {missing.operator} in {missing.module or 'the model'}, a place that this model "
            "does not have. Compile without plan=, and save pipe.plan."
        )
    if not is_from_table and joint.trains and (excess := _excess(strategy, joint, model, options, device)):
        if options.precision.narrower(model):
            raise DoesNotFitError(excess)
        warn(f"{excess}. It runs as it is; compile without plan= for one that fits.")
    return strategy


def _excess(strategy: Strategy, joint: Joint, model: nn.Module, options: Options, device: torch.device) -> str | None:
    """A given plan may have been made with other options, or by a release that counted less."""
    if all(each.memory == math.inf for each in strategy.plan.hardware):
        return None
    plan, binding = adapted(strategy.plan, strategy.plan.microbatches, training=True), strategy.binding
    if not plan.has_order_for(bool(joint.barrier), joint.is_sliced):  # `barriers.py` reorders it, and counts it then
        return None
    if device.type == "cuda" and not any(each.context_memory for each in plan.hardware):
        limits = tuple(each.memory for each in plan.hardware)
        present = machine_of(options, device)
        plan = replace(plan, hardware=replace(options, memory_limit=limits).limited(present))
    own = microbatch_sizes(joint.sizes, plan.microbatches)
    sizes = {symbol.name: min(size, own[symbol]) for symbol, size in strategy.sizes_like(own).items()}
    plan = replace(plan, binding=replace(binding, sizes=tuple(sizes.items())))
    excess = over_limit(peak_memory(joint, plan, model, options, device), plan.hardware)
    return excess and f"the given plan {excess}"


def over_limit(needs: Sequence[float], hardware: Sequence[Hardware]) -> str | None:
    """In words, the first rank that needs more memory than it has."""
    for rank, (need, device) in enumerate(zip(needs, hardware, strict=True)):
        if need > device.memory * (1 + 1e-12):
            return f"needs {format_bytes(need)} on rank {rank}, which has {format_bytes(device.memory)}"
    return None


def _bound(
    plan: Plan, joint: Joint, cuts: tuple[Cut, ...], model: nn.Module, options: Options, splits: ShardBounds
) -> Plan:
    sizes = tuple((symbol.name, size) for symbol, size in microbatch_sizes(joint.sizes, plan.microbatches).items())
    binding = Binding(_parameters(model), cuts, sizes, options.optimizer_bytes, tuple(splits.items()))
    return replace(plan, binding=binding)


def check_parameters(plan: Plan, model: nn.Module) -> None:
    """Raise unless the plan was made for a model with these parameters, or for no model."""
    if plan.binding is not None:
        for theirs, ours in zip_longest(plan.binding.parameters, _parameters(model)):
            if theirs != ours:
                expected, found = (f"{each[0]} {list(each[1])}" if each else "nothing more" for each in (theirs, ours))
                raise PlanError(
                    f"the plan was made for another model: it expects {expected} where this one has {found}. "
                    "Compile without plan=, and save pipe.plan."
                )


def _units_for(plan: Plan, cut_points: CutPoints) -> Units:
    """A plan from a table of costs fits a model that has as many units as the table has layers."""
    units = cut_points.units(at_least=len(plan.layers))
    if len(units) != len(plan.layers):
        raise PlanError(
            f"the plan has {len(plan.layers)} layers, but the model has {len(cut_points.units(at_least=plan.ranks))} "
            "units. Plan from a table with one layer per unit, such as pipe.plan.layers, or compile without plan=."
        )
    return units


def _parameters(model: nn.Module) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((name, tuple(parameter.shape)) for name, parameter in model.named_parameters())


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
