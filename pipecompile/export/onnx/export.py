"""Write the stages as ONNX files, with their manifest.

trace in eval mode -> cut as the plan cuts -> divide into segments -> translate the distinct ones -> assemble each stage

Only one stage's weights are in memory at a time.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.capture.trace import Trace
from pipecompile.compiler.executable import Executable
from pipecompile.errors import warn
from pipecompile.export.onnx import manifest
from pipecompile.export.onnx.assembly import assemble
from pipecompile.export.onnx.operators import DOMAIN
from pipecompile.export.onnx.segments import segment_stages
from pipecompile.export.onnx.stages import OnnxStage, onnx_stages
from pipecompile.export.onnx.translation import Template, Translator
from pipecompile.export.progress import Progress
from pipecompile.export.report.summary import Summary
from pipecompile.export.weight_values import WeightReader
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ctx_key, ctx_op, is_eager
from pipecompile.ir.operators import op_name
from pipecompile.ir.shards import ShardBounds, shard_with_key
from pipecompile.passes import stage_graphs, with_shards
from pipecompile.utils.collector import without_gc
from pipecompile.utils.files import Once, drafting, write_text

MAX_EMBEDDED_BYTES = 2 * 10**9
"""An ONNX file cannot exceed 2 GiB, its graph included."""


def export(
    folder: Path,
    executable: Executable,
    summary: Summary,
    traced: Callable[[], tuple[Trace, Batch]],
    read_weights: WeightReader | None,
    once: Once,
) -> None:
    """`traced` gives the forward pass to export. Without `read_weights` the weights stay inputs of the graphs."""
    count = len(executable.staged.stages)
    files = [manifest.stage_file(index) for index in range(count)]
    names = [manifest.FILE, *files, *(f"{file}.data" for file in files)]
    splits = executable.staged.strategy.splits
    with drafting(folder, names, r"stage_\d+\.onnx(\.data)?", once) as draft, Progress("ONNX", 2 + count) as progress:
        progress.begin("tracing in eval mode")
        with without_gc():
            trace, batch = traced()
            trace = replace(trace, joint=with_shards(trace.joint, splits))
            stages = onnx_stages(trace, batch, stage_graphs(trace.joint, executable.plan, trace.joint.sizes)[0])
            writer = _StageWriter(stages, trace, has_weights=read_weights is not None)
            progress.begin("translating each distinct block")
            opaque = once(writer.translate)

        interfaces = []
        for index, stage in enumerate(stages):
            progress.begin(f"writing {files[index]}")
            state = {} if read_weights is None else _read(read_weights, stage, splits)
            interfaces.append(once(partial(writer.write, index, state, draft)))
            del state

        def write_manifest() -> None:
            conditions = list(dict.fromkeys(condition.place for condition in trace.conditions))
            document = manifest.manifest(executable, summary, interfaces, conditions)
            write_text(draft / manifest.FILE, json.dumps(document, indent=1) + "\n")

        once(write_manifest)
    _warn(trace, opaque)


class _StageWriter:
    """The work that only the first process does."""

    def __init__(self, stages: Sequence[OnnxStage], trace: Trace, has_weights: bool) -> None:
        self._stages, self._trace, self._has_weights = stages, trace, has_weights
        self._segmented = segment_stages(stages)
        self._templates: dict[Hashable, Template] = {}

    def translate(self) -> list[str]:
        """Returns the operators and modules that ONNX cannot express."""
        translator = Translator(self._trace.joint.sizes)
        self._templates = translator.translate([segment for stage in self._segmented for segment in stage.segments])
        opaque = [step for stage in self._stages for step in stage.steps if translator.is_opaque(step)]
        names = (f"the module {ctx_key(step)}" if is_eager(step) else op_name(step) for step in opaque)
        return list(dict.fromkeys(names))

    def write(self, index: int, state: Mapping[str, Tensor], folder: Path) -> dict[str, Any]:
        """Returns the stage's part of the manifest."""
        model = assemble(self._segmented[index], self._templates, f"stage_{index}")
        interface = manifest.interface(model.graph, index, self._stages, self._has_weights)
        tensors = {}
        for name, node in self._stages[index].held.items():
            table = self._trace.constants if ctx_op(node) is Op.CONSTANT else state
            if ctx_key(node) in table:
                tensors[name] = table[ctx_key(node)]
        _save(model, folder / manifest.stage_file(index), tensors)
        return interface


def _read(read_weights: WeightReader, stage: OnnxStage, splits: ShardBounds) -> dict[str, Tensor]:
    """The stage's parameters and buffers. Of a sharded weight it gets only its own shards."""
    shards = [shard_with_key(ctx_key(node), splits) for node in stage.held.values() if ctx_op(node) is not Op.CONSTANT]
    whole = read_weights(list(dict.fromkeys(shard.name for shard in shards)))
    return {shard.key: shard.of(whole[shard.name]) for shard in shards if shard.name in whole}


def _save(model: ir.Model, path: Path, tensors: Mapping[str, Tensor]) -> None:
    """The inputs for which there are tensors become initializers."""
    graph = model.graph
    for value in [value for value in graph.inputs if value.name in tensors]:
        tensor = tensors[str(value.name)].detach().cpu()
        value.const_value = TorchTensor(torch.view_as_real(tensor) if tensor.is_complex() else tensor, name=value.name)
        graph.inputs.remove(value)
        graph.register_initializer(value)
    size = sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value is not None)
    ir.save(model, path, external_data=f"{path.name}.data" if size > MAX_EMBEDDED_BYTES else None)


def _warn(trace: Trace, opaque: Sequence[str] | None) -> None:
    if opaque:
        warn(
            f"ONNX cannot express {', '.join(opaque)}, so the files have nodes of the domain {DOMAIN!r} there. They "
            "can be reviewed, but a runtime needs kernels for those nodes."
        )
    if trace.conditions:
        warn(
            f"the model reads a tensor's value in Python, at {trace.conditions[0].place}. The ONNX stages are right "
            "only for batches that give the same value there as the one that was traced."
        )
