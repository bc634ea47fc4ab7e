"""Try a module that cannot be traced on a few real rows, to learn what the graph around it must know."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node

from pipecompile.capture.batch import Batch
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.trial_conditions import trying_on
from pipecompile.capture.trials import Findings, Trials
from pipecompile.capture.values import Values
from pipecompile.compat import tracing
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ir.graph import ancestors, ctx_op
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.sizes import ROWS, concrete, row_symbols
from pipecompile.ir.structure import Structure
from pipecompile.ops import eager

MOST_ROWS, LEAST_ROWS, TRIAL_ELEMENTS = 64, 2, 2**20
"""A trial takes as many rows as make that many elements in its largest operand."""
MOST_PREFIX_WEIGHTS = 2**28
"""Behind more bytes of weights than this, the module's activations are made up and not computed."""
LARGE_BYTES = 2**26
"""Modules with more bytes of weights are tried less thoroughly, and those of a class and settings only once."""


class Prober:
    def __init__(
        self, recorder: Recorder, values: Values, calls: Mapping[str, EagerCall], known: dict[Hashable, Findings]
    ) -> None:
        self._recorder, self._values, self._calls, self._known = recorder, values, calls, known

    def findings(
        self, call: EagerCall, operands: Sequence[Any], module: nn.Module, given: Structure, is_second: bool = False
    ) -> Findings:
        """`given` is the structure of the call's arguments."""
        recorder = self._recorder
        arguments = recorder.arguments(list(operands))
        shapes = [
            tuple(map(recorder.shapes.expression, each.shape)) if isinstance(each, Tensor) else () for each in operands
        ]
        weights = [each for each, is_weight in zip(operands, call.is_weight, strict=True) if is_weight]
        is_large = sum(each.numel() * each.itemsize for each in weights) > LARGE_BYTES
        settings = (vars(each).values() for each in module.modules())
        plain = tuple(value for values in settings for value in values if isinstance(value, (bool, str, float)))
        dtypes = tuple(getattr(each, "dtype", None) for each in operands)
        key: Any = (type(module), plain, given, tuple(shapes), dtypes, call.needs_gradient, call.autocast, is_second)
        if (key := (key, is_large or call.module)) not in self._known:
            batch = self._values.batch
            numels = [sympy.prod(shape) for shape in shapes if any(ROWS in row_symbols(size) for size in shape)]
            if numels:
                per_row = max(concrete(numel, {**batch.sizes, ROWS: 1}) for numel in numels)
                rows = min(batch.rows, MOST_ROWS, max(LEAST_ROWS, TRIAL_ELEMENTS // max(per_row, 1)))
                batch = tracing.for_real(partial(batch.part, range(rows)))
            device = self._device_for(arguments)

            def run(values: list[Any]) -> Findings:
                with trying_on(device):
                    return Trials(call, values, shapes, arguments, batch.sizes, device, not is_large).run(is_second)

            with tracing.compiling(False), ThreadPoolExecutor(1) as thread:  # a new thread is free of tracing's modes
                values = tracing.for_real(partial(self._real, arguments, batch, device))
                self._known[key] = thread.submit(run, values).result()
            del values
            if device.type == "cuda":
                torch.cuda.empty_cache()  # a worker is about to need that GPU's memory
        return self._known[key]

    def _device_for(self, arguments: Sequence[Any]) -> torch.device:
        """The GPU, if any of the work that leads to these arguments is traced there."""
        nodes = ancestors(each for each in arguments if isinstance(each, Node))
        fakes = (self._recorder.fake_of(node) for node in nodes)
        return next((fake.device for fake in fakes if fake is not None and not fake.is_cpu), torch.device("cpu"))

    def _real(self, arguments: Sequence[Any], batch: Batch, device: torch.device) -> list[Any]:
        """Each tensor is where it will be in a step, so the module meets the same kernels and the same autocast."""
        recorder, nodes = self._recorder, [each for each in arguments if isinstance(each, Node)]

        def cost(node: Node) -> int:
            fakes = (recorder.fake_of(each) for each in ancestors([node])[:-1] if ctx_op(each) is Op.WEIGHT)
            return sum(fake.numel() * fake.itemsize for fake in fakes if fake is not None)

        def call(op: Op, key: Any, *rest: Any) -> Any:
            if op is Op.EAGER:
                return eager.forward(self._calls[key], *rest)
            return batch.tensors[key] if op is Op.INPUT else recorder.read(op, key).detach()

        near = [node for node in nodes if cost(node) <= MOST_PREFIX_WEIGHTS]
        prefix = ancestors(near)
        devices = {each: fake.device for each in prefix if (fake := recorder.fake_of(each)) is not None}
        with tracing.compiling(False), eager.seeded(Seeds(), device), trying_on(device):
            values = dict(zip(near, interpret(prefix, call, batch.sizes, near, devices.__getitem__), strict=True))
            for node in nodes:
                if node not in values and (fake := recorder.fake_of(node)) is not None:
                    shape = [concrete(recorder.shapes.expression(size), batch.sizes) for size in fake.shape]
                    made_up = torch.rand(shape) if fake.is_floating_point() else torch.randint(2, shape)
                    values[node] = made_up.to(fake.device, fake.dtype)
        return [values[each] if isinstance(each, Node) else concrete(each, batch.sizes) for each in arguments]
