"""Record a call of a module that cannot be traced as one operator, with another as its derivative."""

from __future__ import annotations

import os
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn.utils import parametrize

from pipecompile.capture.lessons import Lessons, UnfitError
from pipecompile.capture.origins import ModuleStack
from pipecompile.capture.probe import Prober
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.stand_ins import StandIns
from pipecompile.capture.trials import Findings
from pipecompile.capture.values import Values
from pipecompile.compat import tracing
from pipecompile.compat.modules import reduce_parametrized
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.graph import amend, ctx_op, info
from pipecompile.ir.structure import Structure, take_apart
from pipecompile.ops.eager import fresh_generator


class EagerModules:
    def __init__(
        self, model: nn.Module, lessons: Lessons, recorder: Recorder, values: Values, stack: ModuleStack
    ) -> None:
        self._modules = {name: model.get_submodule(name) for name in lessons.eager}
        self._own_forwards = {id(module): vars(module).get("forward") for module in self._modules.values()}
        self._lessons, self._recorder, self._stack = lessons, recorder, stack
        self.calls: dict[str, EagerCall] = {}
        self._aliases: list[tuple[str, int, list[tuple[Tensor, Node]]]] = []
        self._prober = Prober(recorder, values, self.calls, lessons.findings)

    @contextmanager
    def intercepted(self, stand_ins: StandIns) -> Iterator[None]:
        """Only `forward` is replaced, so the module's own hooks are traced."""
        try:
            for name, module in self._modules.items():
                vars(module)["forward"] = partial(self._call, name, stand_ins)
            yield
        finally:
            for module in self._modules.values():
                vars(module).pop("forward", None)
                vars(module).update(self._forward_of(module))

    def check_aliases(self) -> None:
        """After the forward pass. In the graph a result is a new tensor, so a write would not reach its twin."""
        for name, position, pair in self._aliases:
            for (tensor, before), (_, twin) in (pair, pair[::-1]):
                is_read = any(info(user).position > position for user in twin.users)
                if is_read and self._recorder.node_of(tensor) is not before:
                    raise CaptureError(
                        f"{name} runs eagerly and returns its argument, and then one of the two is written to while "
                        "the other is in use. Replace that in-place operator."
                    )
        self._aliases.clear()

    def _call(self, name: str, stand_ins: StandIns, /, *args: Any, **kwargs: Any) -> Any:
        module = self._modules[name]
        modules = self._stack.current if self._stack.current[-1:] == (name,) else (*self._stack.current, name)
        try:
            call, operands = self._describe(name, stand_ins, (module, args, kwargs), {})
            findings = self._prober.findings(call, operands, module, given := take_apart((args, kwargs))[0])
            if findings.attributes:  # it must do without what an earlier call has left there
                dropped = {(id(module.get_submodule(path)), attribute) for path, attribute in findings.attributes}
                call, operands = self._describe(name, stand_ins, (module, args, kwargs), dropped)
                findings = self._prober.findings(call, operands, module, given, is_second=True)
        except UnfitError as error:
            raise UnfitError(modules, str(error)) from None

        is_suspect = self._lessons.eager[name].is_suspect
        call = replace(
            findings.applied_to(call), draw=self._recorder.draw(), mixes_rows=findings.mixes_rows or is_suspect
        )
        label = name + f" #{sum(each.module == name for each in self.calls.values()) + 1}" * (name in self.calls)
        self.calls[label] = call
        results = _Opaque.apply(self._recorder, label, call, findings, *operands)
        count = len(results) - len(call.written)
        for index, value in zip(call.written, results[count:], strict=True):
            operands[index].copy_(value)
        for result, operand in findings.aliases:
            pair = [(each, self._recorder.node_of(each)) for each in (results[result], operands[operand])]
            self._aliases.append((name, info(pair[0][1]).position, pair))
        assert call.results is not None
        output, attributes = call.results.fill(results[:count])
        for (path, attribute), value in attributes.items():
            vars(module.get_submodule(path))[attribute] = value
        return output

    def _describe(self, name: str, stand_ins: StandIns, call: Any, dropped: Any) -> tuple[EagerCall, list[Any]]:
        try:
            structure, leaves = take_apart(call, partial(self._reduce, dropped), copies_modules=True)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UnfitError((), f"it or its arguments cannot be copied to a rank ({error})") from None
        operands = [stand_ins.swap(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        tensors = [each if isinstance(each, Tensor) else None for each in operands]
        device = next((each.device.type for each in tensors if each is not None and not each.is_cpu), "cpu")
        described = EagerCall(
            module=name,
            cause=self._lessons.eager[name].cause,
            call=structure,
            needs_gradient=tuple(
                each is not None and each.requires_grad and torch.is_grad_enabled() for each in tensors
            ),
            is_weight=tuple(each is not None and ctx_op(self._recorder.node_of(each)) is Op.WEIGHT for each in tensors),
            has_grad_mode=torch.is_grad_enabled(),
            autocast=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
            globals=_globals_read_by(structure, stand_ins),
            process=os.getpid(),
        )
        return described, operands

    def _reduce(self, dropped: Any, item: Any) -> Any:
        if isinstance(item, torch.Generator):
            return fresh_generator, (torch.Generator, item.device.type)
        if isinstance(item, (random.Random, np.random.RandomState, np.random.Generator)):
            return fresh_generator, (type(item),)
        is_edited = id(item) in self._own_forwards or any(owner == id(item) for owner, _ in dropped)
        if not isinstance(item, nn.Module) or not (is_edited or parametrize.is_parametrized(item)):
            return NotImplemented
        state = dict(vars(item) if parametrize.is_parametrized(item) else item.__getstate__())
        if id(item) in self._own_forwards:
            del state["forward"]
        kept = {name: value for name, value in state.items() if (id(item), name) not in dropped}
        if parametrize.is_parametrized(item):
            return reduce_parametrized(item, kept | self._forward_of(item))
        return object.__new__, (type(item),), kept | self._forward_of(item)

    def _forward_of(self, module: nn.Module) -> dict[str, Any]:
        return {} if (own := self._own_forwards.get(id(module))) is None else {"forward": own}


def _globals_read_by(structure: Structure, stand_ins: StandIns) -> tuple[tuple[Any, str, Any], ...]:
    reach = Snapshot({"code": structure.references})
    for path, tensor in reach.tensors():
        known = stand_ins.by_id.get(id(tensor))
        if tracing.is_wrapped(tensor) or tensor.requires_grad or (known is not None and known.kind is not Op.CONSTANT):
            raise UnfitError((), f"it reaches {path} through a closure or a global, and so would not see that change")
    return reach.globals()


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recorder: Recorder, label: str, call: EagerCall, findings: Findings, *operands: Any) -> Any:
        ctx.set_materialize_grads(False)
        shapes = [[recorder.shapes.size(size) for size in shape] for shape in findings.shapes]
        fakes = [
            recorder.shapes.empty(shape, None, dtype, device)
            for shape, dtype, device in zip(shapes, call.dtypes, findings.devices, strict=True)
        ]
        ctx.operands = recorder.arguments(list(operands))
        amend(recorder.eager(Op.EAGER, (label, ctx.operands, recorder.arguments(shapes)), fakes), flops=findings.flops)
        ctx.rest = (
            recorder,
            label,
            findings,
            [
                (each.shape, each.dtype, each.device) if needs else None
                for each, needs in zip(operands, call.needs_gradient, strict=True)
            ],
        )
        results = tuple(map(tracing.wrap, fakes))
        ctx.mark_non_differentiable(*(each for each, has in zip(results, call.differentiable, strict=True) if not has))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        recorder, label, findings, wanted = ctx.rest
        if torch.is_grad_enabled():
            raise recorder.untraceable(
                f"a second derivative is taken through {label}, which runs eagerly", "Make that module traceable"
            )
        if all(gradient is None for gradient in gradients):
            return (None,) * (4 + len(wanted))
        fakes = [recorder.shapes.empty(each[0], None, *each[1:]) for each in wanted if each is not None]
        node: Node = recorder.eager(
            Op.EAGER_BACKWARD, (label, ctx.operands, recorder.arguments(list(gradients))), fakes
        )
        amend(node, flops=3 * findings.flops)
        results = map(tracing.wrap, fakes)
        return None, None, None, None, *(each and next(results) for each in wanted)
