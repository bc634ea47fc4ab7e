"""manifest.json: how the ONNX files chain, and what training does with each stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import onnx_ir as ir
from torch.fx import Node

from pipecompile.codegen.text import type_name
from pipecompile.compiler.executable import Executable
from pipecompile.export.onnx.operators import DOMAIN
from pipecompile.export.onnx.stages import OnnxStage
from pipecompile.export.report.summary import Summary
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Phase, body, ctx_key, ctx_op, info, operands, result_types
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.stage import StageGraphs

FILE = "manifest.json"


def stage_file(index: int) -> str:
    return f"stage_{index}.onnx"


def interface(graph: ir.Graph, index: int, stages: Sequence[OnnxStage], has_weights: bool) -> dict[str, Any]:
    """What a stage takes and gives. Its weights must still be among the graph's inputs."""
    stage = stages[index]

    def source(name: str | None) -> int | None:
        return next((at for at, other in enumerate(stages[:index]) if name in other.outputs), None)

    def readers(name: str | None) -> list[int]:
        return [at for at, other in enumerate(stages) if at > index and name in other.inputs]

    given = [value for value in graph.inputs if value.name not in stage.held]
    return {
        "file": stage_file(index),
        "inputs": [_typed(value) | {"from_stage": source(value.name)} for value in given],
        "outputs": [_typed(value) | {"to_stages": readers(value.name)} for value in graph.outputs],
        "weights": [_typed(value) for value in graph.inputs if value.name in stage.held],
        "has_weights": has_weights,
        "own_nodes": [node.name for node in graph.all_nodes() if node.domain == DOMAIN],
    }


def manifest(
    executable: Executable, summary: Summary, interfaces: Sequence[dict[str, Any]], conditions: Sequence[str]
) -> dict[str, Any]:
    stages = []
    for graphs, facts, own in zip(executable.staged.stages, summary.stages, interfaces, strict=True):
        costs = asdict(facts)
        identity = {key: costs.pop(key) for key in ("index", "rank", "modules")}
        stages.append({**identity, **own, "costs": costs, **_moved_values(graphs, executable.staged.planned_sizes)})
    return {
        "format": "pipecompile onnx",
        "version": 1,
        "model": summary.model,
        "schedule": summary.schedule,
        "microbatches": summary.microbatches,
        "step_time": summary.step_time,
        "sizes": {symbol.name: size for symbol, size in executable.staged.planned_sizes.items()},
        "conditions": list(conditions),
        "stages": stages,
    }


def _typed(value: ir.Value) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else size.value for size in value.shape or ()]
    return {"name": value.name, "dtype": value.dtype and value.dtype.name.lower(), "shape": shape}


def _moved_values(stage: StageGraphs, sizes: Sizes) -> dict[str, Any]:
    """What training sends, checkpoints, recomputes and offloads for a micro-batch, by the names in the stage's code."""

    def entry(node: Node) -> dict[str, Any]:
        value = operands(node)[0]
        types = result_types(value)
        return {
            "name": ctx_key(node),
            "module": info(value).origin.module,
            "type": ", ".join(map(type_name, types)),
            "bytes": sum(tensor.nbytes(sizes) for tensor in types),
        }

    def calls(phase: Phase, *ops: Op) -> list[Node]:
        return [node for node in body(stage.graphs[phase]) if ctx_op(node) in ops] if phase in stage.graphs else []

    offloaded = {name for node in calls(Phase.F, Op.OFFLOAD) for name in ctx_key(node)}
    return {
        "sent": [
            entry(node) | {"phase": phase.value, "to_stage": node.kwargs["to_stage"]}
            for phase in Phase
            for node in calls(phase, Op.SEND)
        ],
        "checkpoints": list(map(entry, calls(Phase.F, Op.CHECKPOINT))),
        "recomputed": list(map(entry, calls(Phase.R, Op.SAVE))),
        "offloaded": [entry(node) for node in calls(Phase.F, Op.SAVE, Op.CHECKPOINT) if ctx_key(node) in offloaded],
    }
