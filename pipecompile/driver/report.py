"""The plan in words and tables."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pipecompile.driver.executable import Executable
from pipecompile.ir.graph import Phase, body, info, label, method, operands, tensor_type
from pipecompile.ir.sizes import BATCH, ROWS
from pipecompile.ir.stage import StageGraphs
from pipecompile.quantities import format_bytes, format_seconds

MAX_NAME = 36


def report(executable: Executable, model_name: str) -> str:
    plan, layout = executable.plan, executable.staged.layout
    sizes = layout.sizes
    lengths = "".join(f", length {size}" for symbol, size in sizes.items() if symbol not in (ROWS, BATCH))
    sources = ", ".join(f"{share:.0%} {name}" for name, share in layout.sources.items())
    lines = [
        f"{model_name} on {_count(plan.ranks, f'{layout.device.upper()} rank')}: schedule {plan.schedule}, "
        f"{_count(plan.microbatches, 'micro-batch', 'es')}, {format_seconds(plan.step_time)} per step (simulated)",
        "",
        *_table(("stage", "rank", "begins at", "parameters", "F", "B", "W", "sends"), _stage_rows(executable), left=2),
        "",
        *_table(("rank", "idle", "memory (estimated)", "limit"), _rank_rows(executable)),
        "",
        f"Costs are per micro-batch of {_count(sizes[ROWS], 'row')}{lengths}: {sources}."
        if sources
        else "Costs are those that the plan was made with.",
    ]
    if layout.uncosted:
        lines.append(f"No cost is known for {', '.join(layout.uncosted)}, beyond moving the data. Give one in costs=.")
    users = executable.ranks_using("weight", "grad", "accumulate")
    lines += [f"{name} is shared by ranks {', '.join(map(str, at))}." for name, at in users.items() if len(at) > 1]
    if plan.reduction_time:
        lines.append(f"Sharing weights adds {format_seconds(plan.reduction_time)} to each update (simulated).")
    if reason := executable.staged.trace.joint.unsplittable:
        lines.append(f"The batch cannot be split: {reason}.")
    return "\n".join(lines)


def _stage_rows(executable: Executable) -> list[tuple[str, ...]]:
    plan, rows = executable.plan, []
    for stage, span, rank in zip(executable.staged.stages, plan.stages, plan.placement, strict=True):
        layers = plan.layers[span.start : span.stop]
        weights = {label(node): tensor_type(node) for node in stage.nodes() if method(node) == "weight"}
        parameters = sum(math.prod(map(int, weight.shape)) for weight in weights.values())
        columns = zip(*((each.forward, each.backward_input, each.backward_weight) for each in layers), strict=True)
        times = [format_seconds(sum(column) / plan.hardware[rank].speed) for column in columns]
        sent = format_bytes(layers[-1].output_bytes)
        rows.append((str(stage.index), str(rank), _beginning(stage), f"{parameters:,}", *times, sent))
    return rows


def _rank_rows(executable: Executable) -> list[tuple[str, ...]]:
    plan = executable.plan
    busy = [0.0] * plan.ranks
    for event in plan.timeline:
        busy[event.rank] += event.end - event.start
    return [
        (
            str(rank),
            f"{max(0.0, 1 - busy[rank] / (plan.step_time or 1)):.0%}",
            format_bytes(plan.peak_memory[rank]),
            _limit(plan.hardware[rank].memory),
        )
        for rank in range(plan.ranks)
    ]


def _limit(memory: float) -> str:
    return "-" if math.isinf(memory) else format_bytes(memory)


def _beginning(stage: StageGraphs) -> str:
    """The module that reads the stage's first parameter."""
    operators = [node for node in body(stage.graphs[Phase.F]) if not method(node)]
    readers = [node for node in operators if any(method(operand) == "weight" for operand in operands(node))]
    name = next(filter(None, (info(node).origin.module for node in readers[:1] or operators)), "-")
    return name if len(name) <= MAX_NAME else "..." + name[3 - MAX_NAME :]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int | None = None) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "  ".join(cell.ljust(widths[at]) if at == left else cell.rjust(widths[at]) for at, cell in enumerate(row))
        for row in (header, *rows)
    ]


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{plural * (number != 1)}"
