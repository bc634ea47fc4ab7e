"""Evaluate on the host the gates that `passes/tokens/support.py` has found, such as `labels != -100`."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from pipecompile.capture.answers import Reader
from pipecompile.capture.batch import Batch
from pipecompile.errors import PipeCompileError, RankError
from pipecompile.ir.graph import ancestors, operands, tensor_type
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.sizes import ROWS, Sizes, concrete
from pipecompile.ir.tokens import LENGTH
from pipecompile.passes.tokens.extents import extent_of
from pipecompile.passes.tokens.support import Gate
from pipecompile.passes.tokens.token_axis import NotTokenwiseError, described


class GateValues:
    """Evaluates gates for one batch. Without a reader, as for meta tensors, all that depend on values are open."""

    def __init__(self, batch: Batch, read: Reader | None) -> None:
        self._sizes, self._read = batch.sizes, read
        self.shape = batch.rows, batch.sizes[LENGTH]
        self._known: dict[Gate, np.ndarray] = {}

    def open_at(self, gate: Gate) -> np.ndarray:
        """[rows, length]"""
        unshifted = gate._replace(shift=0)
        if unshifted not in self._known:
            self._known[unshifted] = self._entries(unshifted)
        entries, found = self._known[unshifted], np.zeros(self.shape, bool)
        start, stop = max(-gate.shift, 0), min(entries.shape[1] - gate.shift, self.shape[1])
        found[:, start : max(stop, 0)] = entries[:, start + gate.shift : max(stop, start) + gate.shift]
        return found

    def _entries(self, gate: Gate) -> np.ndarray:
        if gate.node is None or self._read is None:
            return np.ones((1, self.shape[1] - (gate.value if gate.node is None else 0)), bool)
        try:
            if gate.test == "is_read":
                return self._read_by(gate.node)
            (value,) = interpret(ancestors([gate.node]), self._read, self._sizes, [gate.node])
        except RankError:
            raise
        except (RuntimeError, IndexError, PipeCompileError) as error:  # the ranks report it, with its place
            raise NotTokenwiseError(f"{described(gate.node)} fails on this batch") from error
        return _by_token(value != gate.value if gate.test == "differs" else value == gate.value, gate.node, self._sizes)

    def _read_by(self, reader: Node) -> np.ndarray:
        """Run the reader on each token's number, in place of its values."""
        assert self._read is not None
        value, *indices = operands(reader)
        extent, shape = extent_of(value), [concrete(size, self._sizes) for size in tensor_type(value).shape]
        assert extent is not None
        rows, length = self.shape[0], concrete(extent.length, self._sizes)

        def along(dim: int | None) -> Tensor:
            return torch.arange(1 if dim is None else shape[dim]).view(-1, *[1] * (len(shape) - 1 - (dim or 0)))

        numbers = along(extent.dim) + (0 if extent.row_dim == extent.dim else length * along(extent.row_dim))
        nodes = [*ancestors(indices), reader]
        (picked,) = interpret(nodes, self._read, self._sizes, [reader], given={value: numbers.expand(shape)})
        return (picked.flatten().bincount(minlength=rows * length) > 0).view(rows, length).numpy()


def _by_token(holds: Tensor, node: Node, sizes: Sizes) -> np.ndarray:
    """Whether it holds for any of each token's elements, as [rows or 1, its length]."""
    extent = extent_of(node)
    assert extent is not None
    leading = list(dict.fromkeys(dim for dim in (extent.row_dim, extent.dim) if dim is not None))
    rows = 1 if extent.row_dim is None else sizes[ROWS]
    holds = holds.movedim(leading, list(range(len(leading))))
    return holds.reshape(rows, concrete(extent.length, sizes), -1).any(2).numpy()
