"""Cache the values that a trace's conditions compute, so that checking them before each step seldom runs anything."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, Final, Literal, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import body, ctx_key, ctx_op
from pipecompile.ir.sizes import Sizes

T = TypeVar("T")
Query = Op | Literal["revision"]
Reader = Callable[[Query, str], Tensor]
"""From a source's operation and name to its real value."""
REVISION: Final = "revision"
"""Given to a Reader in place of an operation, it asks for a number that changes whenever that tensor does."""

MOST_ANSWERS = 1024
LARGEST_INPUT = 2**18
"""In elements. Hashing a larger one would take longer than most questions do."""


class AnswerCache:
    """The answers to one question about a graph, by the sizes and the values of the inputs that the graph reads."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = [ctx_key(node) for node in body(graph) if ctx_op(node) is Op.INPUT]
        self._buffers = [ctx_key(node) for node in body(graph) if ctx_op(node) is Op.BUFFER]
        self._constants = [ctx_key(node) for node in body(graph) if ctx_op(node) is Op.CONSTANT]
        self._revisions: list[Hashable] = []
        self._answers: dict[Hashable, Any] = {}
        self.about_buffers: dict[Any, Any] = {}
        """A place for the question's own results on buffers and constants. It is emptied when one of those changes."""

    def find(self, question: Callable[[Reader, Sizes], T], read: Reader, sizes: Sizes) -> T:
        """`question(read, sizes)`, from the cache if it can be."""
        revisions: list[Hashable] = [int(read(REVISION, name)) for name in self._buffers]
        for name in self._constants:  # the trace watches their versions, which miss a write through `.data` or NumPy
            constant = read(Op.CONSTANT, name)
            revisions.append(int(read(REVISION, name)) if constant.numel() > LARGEST_INPUT else _digest(constant))
        if revisions != self._revisions:
            self._revisions, self._answers, self.about_buffers = revisions, {}, {}
        inputs = [read(Op.INPUT, name) for name in self._inputs]
        if any(tensor.is_meta or tensor.numel() > LARGEST_INPUT for tensor in inputs):
            return question(read, sizes)
        key = (*sizes.items(), *map(_digest, inputs))
        if key not in self._answers:
            if len(self._answers) == MOST_ANSWERS:
                self._answers.clear()
            self._answers[key] = question(read, sizes)
        return self._answers[key]


def _digest(tensor: Tensor) -> bytes:
    dense = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(dense.view(torch.uint8).numpy().data).digest()
