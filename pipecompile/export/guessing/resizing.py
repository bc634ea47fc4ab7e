"""The same batch with other sizes, for tracing."""

from __future__ import annotations

from dataclasses import replace

import torch

from pipecompile.capture.batch import Batch
from pipecompile.export.guessing.limits import check_input_size
from pipecompile.ir.sizes import BATCH, ROWS, Sizes


def resized(batch: Batch, sizes: Sizes) -> Batch:
    """Rows and positions are repeated or dropped. A size of 1 has no symbol, in the batch or in the result."""
    tensors, shapes = {}, {}
    for name, tensor in batch.tensors.items():
        shape = list(batch.shapes[name])
        if batch.rows == 1 and shape[:1] == [1]:
            shape[0] = ROWS
        wanted = [sizes.get(symbol, size) for symbol, size in zip(shape, tensor.shape, strict=True)]
        check_input_size(wanted, tensor.dtype)
        for axis, symbol in enumerate(shape):
            if symbol in sizes:
                indices = torch.arange(sizes[symbol], device=tensor.device) % tensor.shape[axis]
                tensor = tensor.index_select(axis, indices)
        tensors[name] = tensor
        shapes[name] = tuple(1 if size == 1 else axis for axis, size in zip(shape, tensor.shape, strict=True))
    sizes = {**batch.sizes, **sizes}
    return replace(batch, tensors=tensors, shapes=shapes, sizes={**sizes, BATCH: sizes[ROWS]})
