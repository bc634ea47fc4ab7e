"""The errors for a plan that needs more memory than the devices or the host have."""

from __future__ import annotations

import math
from dataclasses import replace

from pipecompile.errors import PlanError
from pipecompile.ir.plan import Plan
from pipecompile.planner.constraints import Constraints
from pipecompile.planner.evaluation import Simulation
from pipecompile.planner.fitting import MemoryFitter
from pipecompile.planner.problem import Problem
from pipecompile.utils.quantities import format_bytes


def check_limits(plan: Plan) -> None:
    """Raise PlanError if a plan that was made elsewhere exceeds the memory of its hardware."""
    for rank, device in enumerate(plan.hardware):
        peak, offloaded = plan.peak_memory[rank], plan.host_memory[rank]
        if peak > device.memory * (1 + 1e-12):
            raise PlanError(f"rank {rank} would need {format_bytes(peak)}, and has {format_bytes(device.memory)}")
        if offloaded > device.host_memory * (1 + 1e-12):
            raise PlanError(
                f"rank {rank} would offload {format_bytes(offloaded)}, and has {format_bytes(device.host_memory)} of "
                "host memory. Raise Hardware.host_memory, or plan again."
            )


def why_nothing_fits(nearest: Simulation, constraints: Constraints, margin: float) -> str:
    problem, rank = nearest.problem, int(nearest.excess.argmax())
    needed = nearest.fixed[rank] + nearest.activations[rank]
    reserved = problem.reserved_memory(nearest.candidate.partition)[rank]
    weights = nearest.fixed[rank] - (problem.correction[rank] if problem.correction else 0.0) - reserved

    plan = "plan" if constraints.schedule == "auto" else f"{constraints.schedule} plan"
    outside = f", the CUDA context and NCCL's buffers {format_bytes(reserved)}," if reserved else ""
    rest = "activations, or the update's temporaries," if margin else "activations"
    holder, _ = _cause_and_way_out(problem)
    cause = f"{holder} holds the activations of all micro-batches at once. " if problem.barrier else ""
    cause += _host_as_cause(nearest, constraints)
    ways_out = ", or ".join(_ways_out(problem, constraints))
    return (
        f"no {plan} fits {format_bytes(problem.hardware[rank].memory)} per rank; the least found is "
        f"{format_bytes(needed * (1 + margin), round_up=True)} on rank {rank}, of which "
        f"weights, gradients and optimizer state take {format_bytes(weights)}{outside} and {rest} "
        f"{format_bytes(max(0.0, needed - weights - reserved))}. {cause}{ways_out}."
    )


def _host_as_cause(nearest: Simulation, constraints: Constraints) -> str:
    """A sentence, if the same order would come nearer to the limit with more host memory."""
    problem = nearest.problem
    if not constraints.offload or all(device.host_memory == math.inf for device in problem.hardware):
        return ""
    hardware = tuple(replace(device, host_memory=math.inf) for device in problem.hardware)
    fitter = MemoryFitter.of(replace(problem, hardware=hardware), constraints, lambda simulation, repeats: None)
    candidate = replace(nearest.candidate, fit_policy=nearest.candidate.fit_policy or constraints.fit_policies[-1])
    roomy = fitter.fit(fitter.simulate(candidate, nearest.engine))
    if roomy.stuck or roomy.excess.max() >= nearest.excess.max():
        return ""
    rank = int((roomy.host_memory - problem.per_rank("host_memory")).argmax())
    return (
        f"The host's memory is {'the' if roomy.fits else 'one'} cause: rank {rank} would offload "
        f"{format_bytes(roomy.host_memory[rank], round_up=True)}, and Hardware.host_memory is "
        f"{format_bytes(problem.hardware[rank].host_memory)}. "
    )


def _ways_out(problem: Problem, constraints: Constraints) -> list[str]:
    ways = ["Raise gpus or memory_limit"]
    if problem.replicas > 1:
        ways.append('use fewer replicas, as replicas="auto" would')
    if problem.per_layer("parameter_bytes").sum() > problem.per_rank("memory").sum():
        return ways  # no saving on activations helps
    if constraints.schedule != "auto":
        ways.append("use schedule='auto'")
    elif not problem.reverses_backward:
        ways.append("use a smaller batch" if problem.barrier else "use smaller micro-batches")
    ways += [f"pass {option}='auto'" for option in ("recompute", "offload") if not getattr(constraints, option)]
    if problem.barrier:
        ways.append(_cause_and_way_out(problem)[1])
    return ways


def _cause_and_way_out(problem: Problem) -> tuple[str, str]:
    """Of a barrier. Where it has several causes, the one that is hardest to remove."""
    if problem.reverses_backward:
        return "Slicing long rows along the sequence", "use fewer or shorter rows in each step"
    if problem.is_barrier_for_outputs:
        return "Reading the model's output before backward()", "read outputs after backward()"
    return "A coupled loss", 'pass coupled_losses="per_microbatch" to compute that loss within each micro-batch'
