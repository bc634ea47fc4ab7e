"""An output head and its cross-entropy as one operator, which never holds the logits of all tokens.

The products run on a *chunk* of tokens, large enough to pay for a pass over the weight. The softmax runs on a *block*
of that chunk, and the block's gradient takes the place of its logits.

`steps` spells out what lies between the product and the softmax, as in "div 30.0, tanh, mul 30.0, to float32". Each
step rounds as it does in the model. "add bias" can come first; without it the bias is added within the product.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pipecompile.ops.logit_statistics import CPU_BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS, Statistics
from pipecompile.ops.operators import MIXED_ADDMM

CPU_CHUNK_TOKENS, GPU_CHUNK_TOKENS = 512, 2048
"""With fewer tokens, reading the weight and adding to its gradient would take a good part of the products' time."""
HEADS = ("pipecompile::head_loss", "pipecompile::head_loss_backward")
_NO_LABEL = torch.iinfo(torch.long).min


class LogitStep(NamedTuple):
    name: str
    operand: Any = None
    """A dtype for "to", and a number for "mul" and "div"."""

    def __str__(self) -> str:
        return self.name if self.operand is None else f"{self.name} {str(self.operand).removeprefix('torch.')}"


ADD_BIAS = LogitStep("add", "bias")


def spelled(steps: Sequence[LogitStep]) -> str:
    return ", ".join(map(str, steps))


@cache
def parsed(steps: str) -> tuple[LogitStep, ...]:
    found = []
    for name, _, operand in (step.partition(" ") for step in steps.split(", ") if step):
        if name == "to":
            found.append(LogitStep(name, getattr(torch, operand)))
        else:
            found.append(LogitStep(name, float(operand) if name in ("mul", "div") else operand or None))
    return tuple(found)


def chunk_and_block(classes: int, device: torch.device) -> tuple[int, int]:
    """The tokens of a chunk and of a block."""
    if device.type == "cpu":
        return CPU_CHUNK_TOKENS, min(max(1, CPU_BLOCK_ELEMENTS // classes), CPU_CHUNK_TOKENS)
    block = max(1, GPU_BLOCK_ELEMENTS // classes)
    return max(GPU_CHUNK_TOKENS, block), block


class _Head:
    """One call's operands, and the results that have a row for each token."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        ignore_index: int | None,
        steps: str,
        with_statistics: bool,
    ) -> None:
        self._hidden, self._weight, self._bias, self._labels = hidden, weight, bias, labels
        self._ignore_index = _NO_LABEL if ignore_index is None else ignore_index
        self._adds_bias_apart = ADD_BIAS in parsed(steps)
        self._steps = [step for step in parsed(steps) if step != ADD_BIAS]
        self._chunk, self._block = chunk_and_block(len(weight), hidden.device)
        dtype = [hidden.dtype, *(step.operand for step in self._steps if step.name == "to")][-1]
        self.losses = hidden.new_empty(len(hidden), dtype=dtype)
        shape = len(hidden), len(Statistics._fields)
        self.statistics = hidden.new_empty(shape, dtype=dtype) if with_statistics else None

    def chunks(self, gradient: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Fill in the results. Given the losses' gradient, each chunk's tokens come with that of their logits."""
        tokens = len(self._hidden)
        is_ignored = (self._labels == self._ignore_index)[:, None]
        places = self._labels[:, None].masked_fill(is_ignored, 0)
        scales = None if gradient is None else gradient.expand(tokens)[:, None].masked_fill(is_ignored, 0)
        buffer = self._hidden.new_empty(min(tokens, self._chunk), len(self._weight))
        for start in range(0, tokens, self._chunk):
            chunk = slice(start, start + self._chunk)
            logits = self._project(self._hidden[chunk], out=buffer[: tokens - start])
            for offset in range(0, len(logits), self._block):
                block = logits[offset : offset + self._block]
                rows = slice(start + offset, start + offset + len(block))
                self._score(block, rows, places[rows], None if scales is None else scales[rows])
            yield chunk, logits

    def _project(self, hidden: Tensor, out: Tensor) -> Tensor:
        if self._bias is not None and not self._adds_bias_apart:
            return torch.addmm(self._bias, hidden, self._weight.t(), out=out)
        torch.mm(hidden, self._weight.t(), out=out)
        return out if self._bias is None else out.add_(self._bias)

    def _score(self, logits: Tensor, rows: slice, places: Tensor, scales: Tensor | None) -> None:
        """One variable holds the block's values in turn, so that `costs/head.py` can tell how many are alive."""
        value, dtypes, tangents = logits, [], []
        for step in self._steps:
            dtypes.append(value.dtype)
            if step.name == "tanh":
                value = value.tanh()
                tangents.append(value)
            else:
                value = getattr(value, step.name)(step.operand)
        if self.statistics is not None:
            self.statistics[rows] = torch.stack(Statistics.of(value), 1)
        value = value.log_softmax(1)
        self.losses[rows] = F.nll_loss(value, self._labels[rows], ignore_index=self._ignore_index, reduction="none")
        if scales is None:
            return

        value = value.to(torch.promote_types(value.dtype, torch.float32))  # as within the softmax's own derivative
        value.exp_().mul_(scales).scatter_add_(1, places, -scales.to(value.dtype))
        value = value.to(self.losses.dtype)
        for index, step in reversed(list(enumerate(self._steps))):
            if step.name == "tanh":
                torch.ops.aten.tanh_backward.grad_input(value, tangents.pop(), grad_input=value)
            elif step.name != "to":
                getattr(value, f"{step.name}_")(step.operand)
            elif index > 0:  # the copy below does the last cast
                value = value.to(dtypes[index])
        logits.copy_(value)


def _head_loss(*operands: Any) -> tuple[Tensor, Tensor | None]:
    head = _Head(*operands)
    for _ in head.chunks(gradient=None):
        pass
    return head.losses, head.statistics


def _head_loss_backward(
    total: Tensor | None, gradient: Tensor, output_mask: Sequence[bool], hidden: Tensor, weight: Tensor, *others: Any
) -> tuple[Tensor | None, ...]:
    head = _Head(hidden, weight, *others)
    wide = torch.promote_types(hidden.dtype, torch.float32)
    of_hidden = hidden.new_empty(hidden.shape) if output_mask[0] else None
    of_bias = hidden.new_zeros(len(weight), dtype=wide) if output_mask[1] else None
    for tokens, of_logits in head.chunks(gradient):
        if of_hidden is not None:
            torch.mm(of_logits, weight, out=of_hidden[tokens])
        if of_bias is not None:
            for block in of_logits.split(chunk_and_block(len(weight), hidden.device)[1]):  # a CPU widens all at once
                of_bias += block.sum(0, dtype=wide)
        if total is not None:
            add_product = Tensor.addmm_ if total.dtype is hidden.dtype else MIXED_ADDMM
            add_product(total, of_logits.t(), hidden[tokens])
    return head.losses, head.statistics, of_hidden, None if of_bias is None else of_bias.to(hidden.dtype)


_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, int? ignore_index, str steps, bool statistics"
_library = torch.library.Library("pipecompile", "FRAGMENT")
_library.define(f"head_loss({_OPERANDS}) -> (Tensor losses, Tensor? metrics)")
_library.define(
    f"head_loss_backward(Tensor(a!)? total, Tensor gradient, bool[2] output_mask, {_OPERANDS})"
    " -> (Tensor losses, Tensor? metrics, Tensor? d_hidden, Tensor? d_bias)"
)
_library.impl("head_loss", _head_loss, "CompositeExplicitAutograd")
_library.impl("head_loss_backward", _head_loss_backward, "CompositeExplicitAutograd")

HEAD_LOSS = torch.ops.pipecompile.head_loss.default
"""Each token's negative log-likelihood, and its `Statistics` if asked. `weight` is [classes, width]."""
HEAD_LOSS_BACKWARD = torch.ops.pipecompile.head_loss_backward.default
"""The same two, and the gradients of `hidden` and `bias` if `output_mask` asks. The weight's is added to `total`.

`gradient` is that of the losses: one number for each token, or one for all.
"""
