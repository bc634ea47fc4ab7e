"""Check a batch's tokens and labels on the host. On a GPU an index out of range would be the end of its process."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from pipecompile.capture.batch import Batch
from pipecompile.capture.trace import Trace
from pipecompile.compiler.executable import Executable
from pipecompile.errors import RankError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ancestors, body, ctx_key, ctx_op, info, is_seed, result_types, tensor_type
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.operators import arguments, op_name, weight_free
from pipecompile.ir.sizes import concrete

MOST_GROWTH = 16
"""Indices whose making needs a tensor this many times as large as the largest input are left to the device."""
_ALONG_DIM = ("gather", "index_select", "index_add", "index_copy", "index_fill", "scatter", "scatter_add")


class _IndexUse(NamedTuple):
    reader: Node
    indices: Node
    size: Any
    wraps: bool = False
    """Whether negative indices count from the end."""
    ignored: Any = None
    """A number, or a size, as in question answering."""


class IndexCheck:
    """For the indices that follow from the batch alone, as tokens, positions and labels do."""

    def __init__(self, executable: Executable, trace: Trace) -> None:
        """`trace` is the executable's own, or its padded one."""
        self._executable, self._constants = executable, trace.constants
        graphs = [trace.joint.graph, *([trace.joint.coupled.graph] if trace.joint.coupled else [])]
        nodes, sizes = [node for graph in graphs for node in body(graph)], trace.joint.sizes
        free = set().union(*map(weight_free, graphs))
        most = MOST_GROWTH * max(
            (concrete(tensor_type(n).numel, sizes) for n in nodes if ctx_op(n) is Op.INPUT), default=0
        )

        def is_light(node: Node) -> bool:
            is_small = all(concrete(result.numel, sizes) <= most for result in result_types(node))
            return is_small and not is_seed(node) and ctx_op(node) is not Op.BUFFER

        uses = (use for node in nodes if not info(node).phase.is_backward for use in _uses(node))
        self._uses = [use for use in uses if use.indices in free and all(map(is_light, ancestors([use.indices])))]
        self._nodes = ancestors(use.indices for use in self._uses)

    def __call__(self, batch: Batch) -> None:
        """The graph of a micro-batch serves the whole batch too."""
        sources: Mapping[Op, Mapping[str, Tensor]] = {
            Op.INPUT: batch.tensors,
            Op.CONSTANT: self._constants,
        }

        def compute(nodes: Iterable[Node], uses: Iterable[_IndexUse]) -> list[Tensor]:
            return interpret(nodes, lambda kind, name: sources[kind][name], batch.sizes, (use.indices for use in uses))

        try:
            values: Iterable[Tensor] = compute(self._nodes, self._uses)
        except (IndexError, RuntimeError):  # some indices are looked up by others, so find the first that are wrong
            values = (compute(ancestors([use.indices]), [use])[0] for use in self._uses)
        for use, indices in zip(self._uses, values, strict=True):
            size = concrete(use.size, batch.sizes)
            lowest = -size if use.wraps else 0
            is_wrong = (indices < lowest) | (indices >= size)
            if use.ignored is not None:
                is_wrong &= indices != concrete(use.ignored, batch.sizes)
            if is_wrong.any():
                raise self._error(use, int(indices[is_wrong][0]), size)

    def passes(self, batch: Batch) -> bool:
        try:
            self(batch)
        except RankError:
            return False
        return True

    def _error(self, use: _IndexUse, index: int, size: int) -> RankError:
        origin = info(use.reader).origin
        stage = 0
        for graphs in self._executable.staged.stages:
            if any(info(node).origin == origin for node in graphs.nodes()):
                stage = graphs.index
                break
        inputs = " and ".join(repr(ctx_key(node)) for node in ancestors([use.indices]) if ctx_op(node) is Op.INPUT)
        return RankError(
            self._executable.plan.placement[stage],
            f"would fail in forward of stage {stage}, at {origin}:\nIndexError: {index} is out of bounds for "
            f"{op_name(use.reader)}, which takes indices below {size}. Check {inputs or 'the length of the batch'}.",
        )


def _uses(node: Node) -> Iterator[_IndexUse]:
    name, given = op_name(node), arguments(node)
    if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        yield _IndexUse(node, given["indices"], tensor_type(given["weight"]).shape[0])
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield _IndexUse(node, given["target"], tensor_type(given["self"]).shape[:2][-1], ignored=given["ignore_index"])
    elif name in _ALONG_DIM and (shape := tensor_type(given["self"]).shape):
        yield _IndexUse(node, given["index"], shape[given["dim"]], wraps=name == "index_fill")
    elif name in ("index", "index_put"):
        axis = 0
        for index in given["indices"]:
            if index is None:
                axis += 1
            elif tensor_type(index).dtype in (torch.bool, torch.uint8):  # a mask, which covers as many axes as it has
                axis += len(tensor_type(index).shape)
            else:
                yield _IndexUse(node, index, tensor_type(given["self"]).shape[axis], wraps=True)
                axis += 1
