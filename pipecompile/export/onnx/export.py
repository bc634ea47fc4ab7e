"""Write the stages and their manifest. Only one stage's weights are in memory at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor
from tqdm import tqdm

from pipecompile.capture.batch import Batch
from pipecompile.capture.trace import Trace
from pipecompile.compiler.executable import Executable
from pipecompile.errors import warn
from pipecompile.export.onnx import manifest
from pipecompile.export.onnx.operators import DOMAIN
from pipecompile.export.onnx.stages import OnnxStage, onnx_stages
from pipecompile.export.onnx.translation import Translator
from pipecompile.export.report.summary import Summary
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ctx_key, ctx_op, is_eager
from pipecompile.ir.operators import op_name
from pipecompile.ir.shards import Splits, shard_called
from pipecompile.passes import stage_graphs
from pipecompile.passes.shard.split_layers import split_layers
from pipecompile.utils.files import Once, drafting, write_text

Values = Callable[[Sequence[str]], Mapping[str, Tensor]]
"""From names of parameters and buffers to their values."""

MAX_EMBEDDED_BYTES = 2 * 10**9
"""An ONNX file cannot exceed 2 GiB, its graph included."""
PROGRESS_DELAY_SECONDS = 10


def export(
    folder: Path,
    executable: Executable,
    summary: Summary,
    traced: Callable[[], tuple[Trace, Batch]],
    values: Values | None,
    once: Once,
) -> None:
    """`traced` gives the forward pass to export. Without `values` the weights stay inputs of the graphs."""
    count = len(executable.staged.stages)
    files = [manifest.stage_file(index) for index in range(count)]
    names = [manifest.FILE, *files, *(f"{file}.data" for file in files)]
    with drafting(folder, names, r"stage_\d+\.onnx(\.data)?", once) as draft:
        trace, batch = traced()
        splits = executable.staged.strategy.splits
        trace = replace(trace, joint=split_layers(trace.joint, splits))
        pieces = onnx_stages(trace, batch, stage_graphs(trace.joint, executable.plan, trace.joint.sizes)[0])
        translator = Translator()

        def write(index: int, state: Mapping[str, Tensor]) -> tuple[dict[str, Any], list[str]]:
            piece = pieces[index]
            model = translator.translate(piece, f"stage_{index}")
            interface = manifest.interface(model.graph, index, pieces, values is not None)
            _save(model, draft / files[index], _tensors(piece, state, trace.constants))
            opaque = filter(translator.is_opaque, piece.steps)
            return interface, [f"the module {ctx_key(step)}" if is_eager(step) else op_name(step) for step in opaque]

        written = []
        for index in tqdm(range(count), "ONNX stages", delay=PROGRESS_DELAY_SECONDS, leave=False, disable=None):
            stored = [ctx_key(node) for node in pieces[index].held.values() if ctx_op(node) is not Op.CONSTANT]
            written.append(once(partial(write, index, {} if values is None else _read(values, stored, splits))))

        def finish() -> None:
            conditions = list(dict.fromkeys(condition.place for condition in trace.conditions))
            document = manifest.manifest(executable, summary, [interface for interface, _ in written], conditions)
            write_text(draft / manifest.FILE, json.dumps(document, indent=1) + "\n")

        once(finish)
    _warn(trace, list(dict.fromkeys(name for each in written if each for name in each[1])))


def _read(values: Values, labels: Sequence[str], splits: Splits) -> dict[str, Tensor]:
    """A stage's file holds only its own pieces of a weight that is split."""
    wanted = [shard_called(each, splits) for each in labels]
    whole = values(list(dict.fromkeys(piece.name for piece in wanted)))
    return {piece.label: piece.of(whole[piece.name]) for piece in wanted if piece.name in whole}


def _tensors(piece: OnnxStage, state: Mapping[str, Tensor], constants: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tables = {name: constants if ctx_op(node) is Op.CONSTANT else state for name, node in piece.held.items()}
    return {name: tables[name][ctx_key(node)] for name, node in piece.held.items() if ctx_key(node) in tables[name]}


def _save(model: ir.Model, path: Path, tensors: Mapping[str, Tensor]) -> None:
    graph = model.graph
    for value in [each for each in graph.inputs if each.name in tensors]:
        tensor = tensors[str(value.name)].detach().cpu()
        value.const_value = TorchTensor(torch.view_as_real(tensor) if tensor.is_complex() else tensor, name=value.name)
        graph.inputs.remove(value)
        graph.register_initializer(value)
    size = sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value is not None)
    ir.save(model, path, external_data=f"{path.name}.data" if size > MAX_EMBEDDED_BYTES else None)


def _warn(trace: Trace, opaque: Sequence[str]) -> None:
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
