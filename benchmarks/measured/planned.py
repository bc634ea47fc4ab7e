"""Plan a run, and keep enough of it to simulate it again at other rates. Tracing takes far longer than that."""

import pickle
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass

import pipecompile
from benchmarks.measured.runs import compile_options, stock_model
from pipecompile.compiler.cost_model import CostModel
from pipecompile.costs.estimates import seconds_in_turn
from pipecompile.ir.graph import info
from pipecompile.ir.replicas import for_replica
from pipecompile.passes.stages.locate_plan import locate_plan
from pipecompile.passes.stages.split_backward import split_backward
from pipecompile.planner.problem import Partition, Problem
from pipecompile.planner.replay import replay

TIMES = ("forward", "backward_input", "backward_weight")


@dataclass(frozen=True)
class PlannedRun:
    run: dict
    gpu: str
    plan: pipecompile.Plan
    passes: dict
    """For each distinct pass through a layer, as its calls' work, how often each call is in each stage and phase."""

    def iteration_time(self, hardware):
        """Of the same stages and order, with this hardware's rates for the operators and the update."""
        plan = self.plan
        times = [dict.fromkeys(TIMES, 0.0) for _ in plan.stages]
        for calls, places in self.passes.items():
            seconds = seconds_in_turn(calls, hardware)
            for (index, stage, phase), count in places.items():
                times[stage][phase] += count * seconds[index]

        layers = []
        for stage, own in zip(plan.stages, times, strict=True):
            members = [plan.layers[layer] for layer in stage]
            totals = {
                name: sum(getattr(layer, name) for layer in members)
                for name in ("gradient_bytes", "trained_bytes", "update_time")
            }
            totals["update_time"] *= plan.hardware[0].memory_bandwidth / hardware.memory_bandwidth
            layers.append(pipecompile.LayerCost(**own, **totals, output_bytes=members[-1].output_bytes))
        problem = Problem(tuple(layers), (hardware,) * plan.ranks, plan.microbatches, replicas=plan.replicas)
        partition = Partition(tuple(range(len(layers) + 1)), plan.placement)
        recomputed = [plan.recomputed[stage.start] for stage in plan.stages] if plan.recomputed else ()
        return replay(problem, partition, plan.orders(), plan.schedule, recomputed).iteration_time + plan.reduction_time


def plan_run(run):
    model, options = stock_model(run), compile_options(run)
    pipe = pipecompile.compile(model, device="cpu", **options)
    return PlannedRun(run, options["hardware"], pipe.plan, _passes(pipe, model))


def cached_plan(run, folder):
    path = folder / f"{run['id']}.pickle"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(plan_run(run)))
    return pickle.loads(path.read_bytes())


def _passes(pipe, model):
    """The work that the compiler priced, which no public name shows."""
    staged, plan = pipe._inspected().staged, pipe.plan
    joint = staged.strategy.with_large_layers(for_replica(staged.trace.joint, plan.replicas))
    sizes = staged.strategy.sizes_like(joint.sizes)
    cuts, units, _ = locate_plan(joint, plan, sizes)
    split_backward(joint, units)
    costs = CostModel(joint, units, model, pipe._options, None, 1, [plan.microbatches], {})

    work, by_pass = costs.work(sizes), defaultdict(list)
    for node in work:
        by_pass[costs.layers[node], info(node).phase.is_backward].append(node)
    passes = defaultdict(Counter)
    for nodes in by_pass.values():
        places = passes[tuple(work[node] for node in nodes)]
        for index, node in enumerate(nodes):
            places[index, bisect_right(cuts, info(node).position), info(node).phase.value] += 1
    return dict(passes)
