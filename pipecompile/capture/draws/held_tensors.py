"""Note what autograd knows of the model's tensors. The graph does not show it, and gates need it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pipecompile.capture.draws.gates import GradientEdge, edge_of
from pipecompile.capture.recorder import Recorder
from pipecompile.compat import tracing


class HeldTensors:
    """Is shown each PyTorch function that the model calls, from its first random branch on."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.edges: dict[Node, GradientEdge | None] = {}
        """For each value that one of the model's tensors has had, where its gradient goes."""
        self.without_grad: set[Node] = set()
        """Those that were computed with grad mode off."""
        self.hooks: list[tuple[object, Node]] = []

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(func, "__name__", None) == "__get__":  # an attribute, such as the shape
            return func(*args, **kwargs)
        given = self._watch((args, tuple(kwargs.values())))
        if func is Tensor.register_hook:
            hook = kwargs.get("hook", args[-1])
            self.hooks.append((getattr(hook, "__code__", type(hook)), self._recorder.node_of(args[0])))
        result = func(*args, **kwargs)
        results = self._watch(result)
        if not torch.is_grad_enabled():
            self.without_grad.update(node for node in results if node not in given)
        return result

    def _watch(self, values: Any) -> list[Node]:
        if isinstance(values, (tuple, list)):
            return [node for value in values for node in self._watch(value)]
        if not tracing.is_traced(values):
            return []
        with tracing.without_function_modes():
            node = self._recorder.node_of(values)
            if self.edges.get(node) is None:
                self.edges[node] = edge_of(values)
        return [node]
