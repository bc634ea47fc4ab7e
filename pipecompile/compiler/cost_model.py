"""The planner's problem for a traced model, at any number of micro-batches."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.fx import Node

from pipecompile.codegen.fusion import fusible_loops
from pipecompile.codegen.layers import find_layers, layer_of
from pipecompile.compiler.options import Options
from pipecompile.costs.conditions import usable_cores
from pipecompile.costs.equal_calls import find_equal_calls
from pipecompile.costs.estimates import estimate_layers
from pipecompile.costs.formulas import is_free, is_guessed
from pipecompile.costs.fused import FusedKernel, fused_kernels, fused_work
from pipecompile.costs.layer_costs import held_for, layer_costs
from pipecompile.costs.overrides import Overrides
from pipecompile.costs.timing import Timings, time_nodes
from pipecompile.costs.update import update_seconds
from pipecompile.costs.work import Work, work_of
from pipecompile.ir.costs import Hardware
from pipecompile.ir.graph import Joint, Phase, body, ctx_op, info
from pipecompile.ir.operators import op_name
from pipecompile.ir.shards import ShardBounds, shards_of
from pipecompile.ir.sizes import BATCH, ROWS, Sizes, for_whole_batch, has_rows
from pipecompile.ir.tokens import LONGEST
from pipecompile.launch.cluster import Cluster
from pipecompile.passes.analysis.units import Units, floating_nodes, forward_bytes
from pipecompile.passes.stages.recompute import cheap_to_remake, remaking
from pipecompile.planner.precompile import precompiling
from pipecompile.planner.problem import Problem

TIMING_SECONDS, SHARDS_SECONDS = 2.0, 1.0
"""For timing a model; and for the shards of its split layers, when the rest is known. Two sizes get a third each."""
LONG_SEARCH_PARAMETERS = 50_000_000
"""A model of this size nearly always gets a search that is long enough to need numba."""


def preparing_planner(model: nn.Module, options: Options, cluster: Cluster) -> AbstractContextManager[None]:
    """A context for a trace, in which a spare core compiles the planner's loops if the search will want them."""
    will_search = options.plan is None and options.schedule == "auto" and options.ranks > 1
    is_first_process = cluster.index in (None, 0)  # under torchrun the others do not plan
    sizes = [parameter.numel() for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
    is_large = sum(sizes) >= LONG_SEARCH_PARAMETERS
    return precompiling() if will_search and is_first_process and is_large and usable_cores() > 1 else nullcontext()


def microbatch_sizes(sizes: Sizes, microbatches: int) -> Sizes:
    """The sizes of the largest micro-batch."""
    rows = math.ceil(sizes[BATCH] / microbatches)
    if LONGEST in sizes:
        rows = min(math.ceil(rows / sizes[LONGEST]) * sizes[LONGEST], sizes[BATCH])
    result = dict(sizes)
    for symbol in filter(has_rows, sizes):
        result[symbol] = min(sizes[symbol] * rows // sizes[BATCH], sizes[for_whole_batch(symbol)])
    return result


class CostModel:
    """What a graph's units cost: by the user's word, by timing on this machine, or else by formulas.

    Operators are timed at up to two sizes of micro-batch, and other sizes lie on the line through those.
    """

    def __init__(
        self,
        joint: Joint,
        units: Units,
        model: nn.Module,
        options: Options,
        device: torch.device,
        threads: int,
        timed_counts: list[int],
        splits: ShardBounds,
    ) -> None:
        self._joint, self._units, self._options = joint, units, options
        self._overrides = Overrides(options.costs, model)
        self._stored: dict[str, float] = {}
        beside = options.companion_bytes(model)
        self._trained: dict[str, tuple[float, float]] = {}
        for name, parameter in model.named_parameters():
            for shard in shards_of(name, splits):
                self._stored[shard.key] = parameter.itemsize + beside
                if parameter.requires_grad:
                    per_element = options.precision.training_bytes(parameter, options.optimizer_bytes)
                    self._trained[shard.key] = per_element.gradient, per_element.state

        floating, first_sizes = floating_nodes(joint), microbatch_sizes(joint.sizes, timed_counts[0])
        self._nodes = [node for node in body(joint.graph) if node not in floating]
        self._calls = find_equal_calls(self._nodes)
        layers = find_layers([node for node in self._nodes if info(node).phase is Phase.F and not ctx_op(node)])
        self.layers = {node: layer_of(node, layers) for node in self._nodes}
        """The model's layer of each node, such as a decoder block, which has several units."""
        self._fused: list[FusedKernel] = []
        if options.backend == "inductor" and options.hardware is not None:
            self._fused = fused_kernels(self._nodes, fusible_loops(body(joint.graph)), self.layers)
        self._remade = _cheap_saved_values(joint, self._nodes, first_sizes)

        overrides = self._overrides.match(joint, self._nodes, joint.sizes)
        given = {node for override in overrides for node in override.nodes}
        self.has_given_sizes = any(cost.has_sizes for override in overrides for cost in override.costs)
        """Whether the user's estimates of memory take the place of some of the graph's."""

        self._timings: dict[int, Timings] = {}
        """By the rows of a micro-batch."""
        if options.hardware is None:
            span = (SHARDS_SECONDS if splits else TIMING_SECONDS) / (2 * len(timed_counts) - 1)
            for count in timed_counts:
                sizes = microbatch_sizes(joint.typical_sizes, count)
                self._timings[sizes[ROWS]] = time_nodes(self._calls, sizes, device, threads, options.gpus, given, span)
        timed = {node for timings in self._timings.values() for node in timings.timed}

        seconds = self._seconds(microbatch_sizes(joint.typical_sizes, timed_counts[0]))
        estimated = [node for node in self._nodes if node not in given and node not in timed and not is_free(node)]
        total = sum(seconds[node] for node in (*given, *timed, *estimated))
        shares = {"given": given, "timed here": timed, "from formulas": estimated}
        self.sources = {name: sum(seconds[node] for node in nodes) / total for name, nodes in shares.items() if nodes}
        """The share of the model, by its estimated time, whose cost comes from each source."""
        guessed = filter(is_guessed, dict.fromkeys(self._calls[node] for node in estimated))
        self.uncosted = tuple(dict.fromkeys(map(op_name, guessed)))
        """Operators that have no formula, and were neither timed nor given."""

    def problem(self, microbatches: int, hardware: tuple[Hardware, ...]) -> Problem:
        joint, units = self._joint, self._units
        sizes = microbatch_sizes(joint.sizes, microbatches)
        crossing = forward_bytes(self._nodes, sizes)
        layers, ties = layer_costs(
            self._seconds(microbatch_sizes(joint.typical_sizes, microbatches)),
            units.of,
            [*(crossing[start] for start in units.starts), 0],
            sizes,
            self._trained,
            self._stored,
            self._overrides.match(joint, self._nodes, sizes),
            self._remade,
            partial(update_seconds, hardware=hardware[0]),
        )
        return Problem(
            layers,
            self._with_speeds(hardware, sizes),
            microbatches,
            ties,
            barrier=joint.barrier is not None,
            reverses_backward=joint.is_sliced,
            is_barrier_for_outputs=joint.awaits_gradients and joint.coupled is None,
            replicas=self._options.replicas,
        )

    def work(self, sizes: Sizes) -> dict[Node, Work]:
        """Of each node that belongs to a unit, in a micro-batch of these sizes."""
        distinct = {first: work_of(first, sizes) for first in set(self._calls.values())}
        return fused_work(self._fused, {node: distinct[first] for node, first in self._calls.items()}, sizes)

    def _with_speeds(self, hardware: tuple[Hardware, ...], sizes: Sizes) -> tuple[Hardware, ...]:
        """The layers' times are those on the first rank's device, so any other gets a speed relative to that."""
        if len(set(hardware)) == 1:
            return hardware
        work = self.work(sizes)
        totals = {device: sum(estimate_layers(work, self.layers, device).values()) for device in set(hardware)}
        return tuple(replace(device, speed=device.speed * totals[hardware[0]] / totals[device]) for device in hardware)

    def _seconds(self, sizes: Sizes) -> dict[Node, float]:
        if self._options.hardware is not None:
            return estimate_layers(self.work(sizes), self.layers, self._options.hardware[0])
        rows, low, high = sizes[ROWS], min(self._timings), max(self._timings)
        if rows in self._timings:
            return self._timings[rows].seconds
        seconds = {}
        for node in self._nodes:
            at_low, at_high = self._timings[low].seconds[node], self._timings[high].seconds[node]
            fixed = (at_low * high - at_high * low) / (high - low) if high > low else 0.0
            fixed = min(max(fixed, 0.0), at_low)  # noise must not make a larger micro-batch slower per row, or faster
            seconds[node] = fixed + (at_low - fixed) * rows / low
        return seconds


def _cheap_saved_values(joint: Joint, nodes: list[Node], sizes: Sizes) -> dict[Node, list[Node]]:
    """The saved values that are cheap to make again, each with the nodes that do so. No node is listed twice."""
    saved = held_for(nodes, (Phase.B, Phase.W))
    forward = [node for node in body(joint.graph) if not info(node).phase.is_backward]
    remade: dict[Node, list[Node]] = {}
    counted: set[Node] = set()
    for value in cheap_to_remake(forward, saved, sizes):
        remade[value] = [node for node in remaking([value], saved) if node not in counted]
        counted.update(remade[value])
    return remade
