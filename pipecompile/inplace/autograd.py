"""Give the outputs of a call their place in autograd's graph.

    inputs, parameters  ->  _CallNode  ->  an _OutputNode for each output  ->  the script's loss

An output's node also has an edge to those that the model has computed it from. No gradient takes that edge, since that
part of the backward pass runs on the ranks. It is there to notice a script that wants to see such a gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.compat import subclasses, tracing
from pipecompile.driver.records import TensorRecord
from pipecompile.driver.stand_ins import plain
from pipecompile.driver.step import Values
from pipecompile.errors import PipeCompileError
from pipecompile.inplace.call import Call
from pipecompile.inplace.calls import Calls
from pipecompile.inplace.sources import Sources

_ONLY_ON_RANKS = (
    "the script asks for the gradient of an output from which the model has computed another, as a loss from logits. "
    "That gradient exists only on the ranks. Compute the loss outside the model, or register the hook in its forward."
)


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
        ends = _CallNode.apply((self, call, records, linked), anchor, *inputs, *(each.tensor for each in linked))
        ends, attached = dict(zip(call.differentiable, ends, strict=True)), dict(leaves)
        made_from = {
            index: [each for each in call.outline.output_types[index].made_from if each in ends] for index in ends
        }
        for index in TopologicalSorter(made_from).static_order():
            attached[index] = _OutputNode.apply([leaves[index]], ends[index], *map(attached.get, made_from[index]))
        return attached

    @subclasses.outside_torch_compile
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
            frozen = [record.name for record in records if not record.tensor.requires_grad]
            return self._calls.backward(call, seeds, frozen), {}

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


class _CallNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.history, ctx.call, ctx.records, ctx.linked = parts
        ctx.set_materialize_grads(False)
        call: Call = ctx.call
        return tuple(subclasses.RemoteTensor.like(call.layouts[index], call.device) for index in call.differentiable)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise PipeCompileError(
                "a model in place has no second derivatives, so create_graph=True cannot be served. Take them inside "
                "the model's forward, where they are traced."
            )
        if ctx.call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True in the first backward()."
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
        if not subclasses.keeps_graph():  # a loss that the script keeps must not keep the batch
            ctx.call = None
        inputs = {name: gradient.to(call.batch.tensors[name].device) for name, gradient in inputs.items()}
        weights = {record: gradient.to(record.tensor.device) for record, gradient in weights.items()}
        return None, None, *map(inputs.get, names), *map(weights.get, ctx.linked)


class _OutputNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: list[Tensor], end: Tensor, *made_from: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.is_watched = False  # until the output gets a hook, or retains its gradient
        ctx.made_from = [(each.shape, each.dtype, each.device) for each in made_from]
        return output[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        call_node, *made_from = (function for function, _ in ctx.next_functions)
        stops_early = not subclasses.will_get_gradient(call_node)
        if any(each.is_watched or (stops_early and subclasses.will_get_gradient(each)) for each in made_from):
            raise PipeCompileError(_ONLY_ON_RANKS)
        known = gradient.known if isinstance(gradient, _Incomplete) else gradient
        if subclasses.will_get_gradient(call_node.next_functions[0][0]):  # the anchor, so nothing is captured
            return None, known, *(None for _ in made_from)
        return None, known, *(_Incomplete.of(None, *traits) for traits in ctx.made_from)


class _Incomplete(subclasses.RemoteTensor):
    """A gradient of which a part is on the ranks. If `autograd.grad` hands it to the script, any use of it raises."""

    known: Tensor | None

    @classmethod
    def of(cls, known: Tensor | None, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> _Incomplete:
        gradient = cls.like(torch.empty(shape, dtype=dtype, device="meta"), device)
        gradient.known = known
        return gradient

    @classmethod
    def dispatch(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator is not torch.ops.aten.add.Tensor or subclasses.running_backward() < 0:
            raise PipeCompileError(_ONLY_ON_RANKS)
        first, second = (term.known if isinstance(term, cls) else term for term in args)
        known = first if second is None else second if first is None else first + second
        return cls.of(known, args[0].shape, args[0].dtype, args[0].device)
