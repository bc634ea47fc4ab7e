"""What capture refuses, because no graph would be sure to compute what eager does."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from itertools import combinations, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.capture.batch import Batch
from pipecompile.capture.lessons import UntraceableError
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.tracer import Tracer
from pipecompile.compat import tracing
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ancestors, ctx_key, ctx_op, is_eager, operands
from pipecompile.ir.operators import is_random
from pipecompile.ir.sizes import Sizes, concrete


def check_repeatable(tracer: Tracer, first: list[Node], sizes: Sizes, path: str, after_first: Snapshot) -> None:
    """The call changed Python state. That is harmless if a second call does the same and changes no more.

    So a model may fill a cache of constants or keep its last activations, but not count calls or carry values over.
    """
    second = tracer.repeat()
    earlier = set(first)
    reused = [operand for node in second for operand in operands(node) if operand in earlier]
    computed = [node for node in reused if ctx_op(node) is not Op.WEIGHT]
    carries = any(
        ctx_op(node) in (Op.INPUT, Op.WEIGHT) or is_random(node) or is_eager(node) for node in ancestors(computed)
    )
    steps, repeated = _steps(first, sizes), _steps(second, sizes)
    remaining = iter(steps)
    alike = all(step in remaining for step in repeated) if reused else steps == repeated
    if (again := after_first.change(loosely=True)) or carries or not alike:
        raise UntraceableError(
            f"each call of the model changes {again or path}, and a compiled graph would freeze that Python state",
            "Keep state in a buffer, draw random numbers with torch, and log outside the forward pass",
            tracer.modules_changing(again or path) if again else (),
        )


def _steps(nodes: list[Node], sizes: Sizes) -> list[str]:
    def plain(argument: Any) -> Any:
        return None if isinstance(argument, Node) else concrete(argument, sizes)

    # `x[:]` calls an operator or none, depending on whether the size is still symbolic.
    work = [node for node in nodes if not ctx_op(node) and node.args[2:] != (0, sys.maxsize)]
    return [f"{node.target}{map_aggregate((node.args[2 * is_eager(node) :], node.kwargs), plain)}" for node in work]


def check_tensors(model: nn.Module, batch: Batch, training: bool) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(f"{name} is a TorchScript module. Use the plain module that it was made from.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise CaptureError(f"{name} has no shape yet. Run the model once, so that its lazy modules initialize.")
        if type(tensor) not in (Tensor, nn.Parameter, nn.Buffer) or tensor.layout != torch.strided:
            raise CaptureError(f"{name} is a {type(tensor).__name__}, {tensor.layout}. Use plain dense tensors.")
        if training and tracing.has_accumulation_hooks(tensor):
            raise CaptureError(f"{name} has a post-accumulate-grad hook, which the ranks would not run. Remove it.")
    for name, tensor in batch.tensors.items():
        if training and tensor.requires_grad:
            raise CaptureError(
                f"input {name!r} requires a gradient, but a step gives gradients only to the model's parameters. "
                "Detach it, or move what computes it into the model."
            )


def check_shared_memory(model: nn.Module, constants: Mapping[str, Tensor], nodes: list[Node]) -> None:
    """On the ranks each tensor has memory of its own, so a change to one would not reach another that overlaps it."""
    read = {ctx_key(node) for node in nodes if ctx_op(node) is Op.CONSTANT}
    changing = {ctx_key(node) for node in nodes if ctx_op(node) is Op.UPDATE}
    changing |= {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    named = [*model.named_parameters(), *model.named_buffers(), *((name, constants[name]) for name in sorted(read))]
    spans = sorted(_span(tensor, name) for name, tensor in named if tensor.numel() and not tensor.is_meta)
    for _, sharing in groupby(spans, key=lambda span: span[0]):
        for (_, _, end, first), (_, start, _, second) in combinations(sharing, 2):
            if start < end and changing & {first, second}:
                first, second = ("a plain tensor" if name in read else name for name in (first, second))
                raise CaptureError(
                    f"{first} and {second} share memory, and one of them changes. Tie weights by using one Parameter "
                    "in both places (b.weight = a.weight), and take views inside forward."
                )


def _span(tensor: Tensor, name: str) -> tuple[int, int, int, str]:
    """The storage's address, and the first byte and the byte after the last that the tensor reaches."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.untyped_storage().data_ptr(), tensor.data_ptr(), tensor.data_ptr() + reach * tensor.itemsize, name
