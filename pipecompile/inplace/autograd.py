"""Give the outputs of a call their place in autograd's graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.compat import subclasses, tracing
from pipecompile.driver.records import TensorRecord
from pipecompile.driver.stand_ins import plain
from pipecompile.driver.step import Values
from pipecompile.errors import PipeCompileError
from pipecompile.inplace.calls import Call, Calls
from pipecompile.inplace.sources import Sources


class History:
    """The backward pass adds to the gradients on the ranks, so autograd itself gets none for the parameters."""

    def __init__(self, calls: Calls, sources: Sources) -> None:
        self._calls, self._sources = calls, sources
        self._latest_with_hooks: int | None = None
        """The latest backward pass in which a hook on a parameter has run."""

    def attach(self, call: Call, given: Batch, leaves: Values) -> Values:
        if not call.differentiable:
            return leaves
        records = [
            each for each in self._sources.session.weights.records(call.outline.state) if each.tensor.requires_grad
        ]
        # Autograd would call a hook with None. Those of the other parameters run on the ranks.
        linked = [record for record in records if not tracing.gradient_hooks(record.tensor)]
        inputs = [given.tensors[name] for name in given.differentiable]
        anchor = torch.empty((), device="cpu", requires_grad=True)
        outputs = [leaves[index] for index in call.differentiable]
        outputs = _Node.apply(
            (self, call, records, linked, outputs), anchor, *inputs, *(each.tensor for each in linked)
        )
        return leaves | dict(zip(call.differentiable, outputs, strict=True))

    def backward(
        self,
        call: Call,
        seeds: Mapping[int, Tensor],
        records: Collection[TensorRecord],
        wanted: Collection[TensorRecord] | None,
    ) -> tuple[dict[str, Tensor], dict[TensorRecord, Tensor]]:
        """Returns the gradients of the inputs; and if only some parameters are `wanted`, theirs."""
        if any(tracing.gradient_hooks(record.tensor) for record in records):
            if self._latest_with_hooks == subclasses.running_backward():
                raise PipeCompileError(
                    "a parameter has a hook, which would see the gradient of each call of the model and not their sum. "
                    "Call backward() once for each call, or edit .grad afterwards."
                )
            self._latest_with_hooks = subclasses.running_backward()
        self._sources.send_changes(with_weights=False)
        if wanted is None:
            return self._calls.backward(
                call, seeds, [each.name for each in records if not each.tensor.requires_grad]
            ), {}

        earlier = self._take_gradients(wanted)
        try:
            inputs = self._calls.backward(call, seeds, [record.name for record in records if record not in wanted])
            return inputs, self._take_gradients(wanted)
        finally:
            self._sources.add_gradients(earlier)

    def _take_gradients(self, records: Collection[TensorRecord]) -> dict[TensorRecord, Tensor]:
        session = self._sources.session
        found = {record: session.gradients.peek(record) for record in records if record.has_gradient}
        session.weights.zero_gradients([shard for record in found for shard in record.shards], set_to_none=True)
        return found


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.history, ctx.call, ctx.records, ctx.linked, outputs = parts
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise PipeCompileError(
                "a model in place has no second derivatives, so create_graph=True cannot be served. Take them inside "
                "the model's forward, where they are traced."
            )
        call: Call = ctx.call
        names = call.batch.differentiable
        seeds = {at: plain(each) for at, each in zip(call.differentiable, gradients, strict=True) if each is not None}
        if not seeds:
            return (None,) * (2 + len(names) + len(ctx.linked))

        # Nobody can name the anchor. So it is left out exactly when only some tensors are to get a gradient.
        anchor, *others = (function for function, _ in ctx.next_functions)
        wanted = None
        if not subclasses.will_get_gradient(anchor):
            leaves = zip(ctx.linked, others[len(names) :], strict=True)
            wanted = dict.fromkeys(record for record, leaf in leaves if subclasses.will_get_gradient(leaf))
        with subclasses.as_at_top_level():
            inputs, weights = ctx.history.backward(call, seeds, ctx.records, wanted)
        inputs = {name: gradient.to(call.batch.tensors[name].device) for name, gradient in inputs.items()}
        weights = {record: gradient.to(record.tensor.device) for record, gradient in weights.items()}
        return None, None, *map(inputs.get, names), *map(weights.get, ctx.linked)
