"""Record a call of a module that cannot be traced as one operator, with another as its derivative."""

from __future__ import annotations

import os
import pickle
import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn.utils import parametrize

from pipecompile.capture.eager_reruns import refusing_partial_rerun, save_operands, saved_operands
from pipecompile.capture.fake_tensors import FakeTensors
from pipecompile.capture.origins import ModuleStack
from pipecompile.capture.probing.probe import ProbeResult
from pipecompile.capture.probing.prober import Prober
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.retry_state import CannotRunEagerlyError, ProbeError, RetryState
from pipecompile.capture.values import Values
from pipecompile.compat import tracing
from pipecompile.compat.bitsandbytes import quantization_of
from pipecompile.compat.modules import reduce_parametrized
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.graph import amend, ctx_key, ctx_op, info, is_eager
from pipecompile.ir.structure import Structure, take_apart
from pipecompile.ops.eager import device_type_of, fresh_generator

_Stripped = Collection[tuple[int, str]]
"""The attributes to leave out of a copy, by the id of their module and their name."""
_RECURRENT = (nn.RNN, nn.LSTM, nn.GRU)


class _Alias(NamedTuple):
    """A result of an eager module that shares an operand's memory, and the node of each just after the call."""

    module: str
    result: Tensor
    result_node: Node
    operand: Tensor
    operand_node: Node


class EagerModules:
    """Takes over the calls of the modules that the retry state says must run eagerly."""

    def __init__(
        self, model: nn.Module, retry: RetryState, recorder: Recorder, values: Values, stack: ModuleStack
    ) -> None:
        self._modules = {name: model.get_submodule(name) for name in retry.eager}
        self._own_forwards = {id(module): vars(module).get("forward") for module in self._modules.values()}
        self._retry, self._recorder, self._stack = retry, recorder, stack
        self.calls: dict[str, EagerCall] = {}
        """By the name that the graph gives the call: the module's, with a number from its second call on."""
        self._aliases: list[_Alias] = []
        self._weights: dict[str, dict[int, Node]] = {}
        """By a call's name and the operand's index."""
        self._computed_earlier = _computed_earlier(model) if retry.eager else {}
        self._prober = Prober(recorder, values, self.calls, retry.probe_results)

    @contextmanager
    def intercepted(self, fakes: FakeTensors) -> Iterator[None]:
        """Only `forward` is replaced, so the module's own hooks are traced."""
        try:
            for name, module in self._modules.items():
                vars(module)["forward"] = partial(self._call, name, fakes)
            yield
            self._note_own_weights()
        finally:
            for module in self._modules.values():
                vars(module).pop("forward", None)
                vars(module).update(self._forward_of(module))

    def check_aliases(self) -> None:
        """Call this after the forward pass. In the graph a result is a new tensor, so a write would miss its alias."""
        for alias in self._aliases:
            position = info(alias.result_node).position
            sides = (
                (alias.result, alias.result_node, alias.operand_node),
                (alias.operand, alias.operand_node, alias.result_node),
            )
            for tensor, node, other in sides:
                is_other_read = any(info(user).position > position for user in other.users)
                if is_other_read and self._recorder.node_of(tensor) is not node:
                    raise CaptureError(
                        f"{alias.module} runs eagerly and returns its argument, and then one of the two is written to "
                        "while the other is in use. Replace that in-place operator."
                    )
        self._aliases.clear()

    def _note_own_weights(self) -> None:
        for label, weights in self._weights.items():
            own = {index: ctx_key(node) for index, node in weights.items() if all(map(is_eager, node.users))}
            self.calls[label] = replace(self.calls[label], own_weights=own)

    def _call(self, name: str, fakes: FakeTensors, /, *args: Any, **kwargs: Any) -> Any:
        """What the model calls in place of the module's `forward`."""
        current = self._stack.current
        try:
            call, operands, probed = self._probe(name, fakes, args, kwargs)
        except CannotRunEagerlyError as error:
            modules = current if current[-1:] == (name,) else (*current, name)  # `forward` may be called directly
            raise CannotRunEagerlyError(str(error), modules) from None

        mixes_rows = probed.rows.mixes_rows or self._retry.eager[name].reads_batch_summary
        call = replace(probed.applied_to(call), draw=self._recorder.draw(), mixes_rows=mixes_rows)
        earlier = sum(other.module == name for other in self.calls.values())
        label = f"{name} #{earlier + 1}" if earlier else name
        self.calls[label] = call
        changed = [operands[index] for index in probed.effects.changed]
        with refusing_partial_rerun(self._recorder, self._modules[name], self.calls, label, changed):
            results = _EagerFunction.apply(self._recorder, label, call, probed, *operands)

        returned = len(results) - len(call.written)
        for index, value in zip(call.written, results[returned:], strict=True):
            operands[index].copy_(value)
        node_of = self._recorder.node_of
        self._weights[label] = {index: node_of(operands[index]) for index in call.trained if call.is_weight[index]}
        for result_index, operand_index in probed.effects.aliases:
            result, operand = results[result_index], operands[operand_index]
            self._aliases.append(_Alias(name, result, node_of(result), operand, node_of(operand)))
        output, attributes = probed.effects.results.fill(results[:returned])
        for (path, attribute), value in attributes.items():
            vars(self._modules[name].get_submodule(path))[attribute] = value
        return output

    def _probe(
        self, name: str, fakes: FakeTensors, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[EagerCall, list[Any], ProbeResult]:
        module = self._modules[name]
        if any(quantization_of(weight) is not None for weight in module.parameters()):
            raise CannotRunEagerlyError("it has a quantized weight")
        stripped = {
            (id(owner), attribute)
            for owner in module.modules()
            for attribute, value in vars(owner).items()
            if id(value) in self._computed_earlier
        }
        call, operands = self._describe(name, fakes, (module, args, kwargs), stripped)
        given, _ = take_apart((args, kwargs))
        try:
            probed = self._prober.result(call, operands, module, given)
        except ProbeError:
            self._describe(name, fakes, (module, args, kwargs), stripped=())  # raises if the module lacked one of those
            raise
        if probed.effects.attributes:  # on a rank it must do without what an earlier call has left there
            stripped |= {(id(module.get_submodule(path)), attribute) for path, attribute in probed.effects.attributes}
            call, operands = self._describe(name, fakes, (module, args, kwargs), stripped)
            probed = self._prober.result(call, operands, module, given, lacks_attributes=True)
        return call, operands, probed

    def _describe(self, name: str, fakes: FakeTensors, call: Any, stripped: _Stripped) -> tuple[EagerCall, list[Any]]:
        """Pickle (module, args, kwargs) with holes for its tensors and symbolic sizes, which become the operands."""
        try:
            structure, leaves = take_apart(call, partial(self._reduce, stripped), copies_modules=True)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise CannotRunEagerlyError(f"it or its arguments cannot be copied to a rank ({error})") from None
        operands = [fakes.swap(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        module = self._modules[name]
        device, has_grad_mode = device_type_of(operands), torch.is_grad_enabled()
        described = EagerCall(
            module=name,
            cause=self._retry.eager[name].cause,
            call=structure,
            needs_gradient=tuple(has_grad_mode and _requires_grad(operand) for operand in operands),
            is_weight=tuple(map(self._is_weight, operands)),
            is_trainable=tuple(self._is_weight(operand) and operand.requires_grad for operand in operands),
            read_outside=frozenset(index for index, operand in enumerate(operands) if self._is_read(operand)),
            has_grad_mode=has_grad_mode,
            autocast=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
            keeps_rows_apart=type(module) in _RECURRENT and self._own_forwards[id(module)] is None,
            globals=_globals_read_by(structure, fakes),
            process=os.getpid(),
        )
        return described, operands

    def _is_read(self, operand: Any) -> bool:
        if not isinstance(operand, Tensor):
            return False
        node = self._recorder.node_of(operand)
        return ctx_op(node) is Op.BUFFER and not all(map(is_eager, node.users))

    def _is_weight(self, operand: Any) -> bool:
        return isinstance(operand, Tensor) and ctx_op(self._recorder.node_of(operand)) is Op.WEIGHT

    def _reduce(self, stripped: _Stripped, item: Any) -> Any:
        """Pickle's `reducer_override` for generators, and for the modules that must not be copied as they are."""
        if isinstance(item, torch.Generator):
            return fresh_generator, (torch.Generator, item.device.type)
        if isinstance(item, (random.Random, np.random.RandomState, np.random.Generator)):
            return fresh_generator, (type(item),)
        if not isinstance(item, nn.Module):
            return NotImplemented
        is_intercepted, is_parametrized = id(item) in self._own_forwards, parametrize.is_parametrized(item)
        left_out = {name for owner, name in stripped if owner == id(item)}
        if is_intercepted:
            left_out.add("forward")
        if not left_out and not is_parametrized:
            return NotImplemented
        attributes = vars(item) if is_parametrized else item.__getstate__()
        state = {name: value for name, value in attributes.items() if name not in left_out} | self._forward_of(item)
        return reduce_parametrized(item, state) if is_parametrized else (object.__new__, (type(item),), state)

    def _forward_of(self, module: nn.Module) -> dict[str, Any]:
        """The `forward` that the user had set on this instance, if any, as an entry for its `__dict__`."""
        own = self._own_forwards.get(id(module))
        return {} if own is None else {"forward": own}


def _computed_earlier(model: nn.Module) -> dict[int, Tensor]:
    """By id, the attributes that were computed from parameters before the trace, as the weight of a pruned layer is."""
    found = {}
    for owner in model.modules():
        for value in vars(owner).values():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                found[id(value)] = value
    return found


def _requires_grad(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.requires_grad


def _globals_read_by(structure: Structure, fakes: FakeTensors) -> tuple[tuple[Any, str, Any], ...]:
    reach = Snapshot({"code": structure.references})
    for path, tensor in reach.tensors():
        source = fakes.by_id.get(id(tensor))
        is_models_state = source is not None and source.kind is not Op.CONSTANT
        if tracing.is_wrapped(tensor) or tensor.requires_grad or is_models_state:
            raise CannotRunEagerlyError(
                f"it reaches {path} through a closure or a global, and so would not see that change"
            )
    return reach.globals()


class _EagerFunction(torch.autograd.Function):
    """Records `ctx.eager` when it is applied, and `ctx.eager_backward` when autograd reaches it."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, label: str, call: EagerCall, probed: ProbeResult, *operands: Any) -> Any:
        shapes = [[recorder.shapes.size(size) for size in shape] for shape in probed.shapes]
        fakes = [
            recorder.shapes.empty(shape, None, dtype, device)
            for shape, dtype, device in zip(shapes, call.dtypes, probed.effects.devices, strict=True)
        ]
        ctx.recorder, ctx.label, ctx.flops = recorder, label, probed.effects.flops
        ctx.operands = recorder.arguments(list(operands))
        ctx.gradient_types = {
            index: (operand.shape, operand.dtype, operand.device)
            for index, operand in enumerate(operands)
            if call.needs_gradient[index]
        }
        node = recorder.eager(Op.EAGER, (label, ctx.operands, recorder.arguments(shapes)), fakes)
        amend(node, flops=ctx.flops)
        save_operands(ctx, recorder, ctx.operands)

        results = tuple(map(tracing.wrap, fakes))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(result for index, result in enumerate(results) if not call.differentiable[index]))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        recorder: Recorder = ctx.recorder
        if torch.is_grad_enabled():
            raise recorder.untraceable(
                f"a second derivative is taken through {ctx.label}, which runs eagerly", "Make that module traceable"
            )
        results: list[Tensor | None] = [None] * len(ctx.operands)
        if any(gradient is not None for gradient in gradients):
            types = ctx.gradient_types.values()
            fakes = [recorder.shapes.empty(shape, None, dtype, device) for shape, dtype, device in types]
            arguments = (ctx.label, saved_operands(ctx, recorder) or ctx.operands, recorder.arguments(list(gradients)))
            amend(recorder.eager(Op.EAGER_BACKWARD, arguments, fakes), flops=3 * ctx.flops)  # it runs forward again
            for index, fake in zip(ctx.gradient_types, fakes, strict=True):
                results[index] = tracing.wrap(fake)
        return None, None, None, None, *results
