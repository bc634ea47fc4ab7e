"""Compute real operands for a call of an eager module, probe it on them, and remember the result."""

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
from pipecompile.capture.probing.gpu import safely_on
from pipecompile.capture.probing.probe import ProbeResult, probe
from pipecompile.capture.probing.sample import Sample, Shape
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.values import Values
from pipecompile.compat import tracing
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ir.graph import ancestors, ctx_op
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.sizes import ROWS, concrete, row_symbols
from pipecompile.ir.structure import Structure
from pipecompile.ops import eager

MOST_ROWS, LEAST_ROWS, SAMPLE_ELEMENTS = 64, 2, 2**20
"""A probe takes as many rows as make that many elements in its largest operand."""
MOST_PREFIX_WEIGHTS = 2**28
"""If the layers before a module hold more bytes of weights than this, it gets random activations, not real ones."""
LARGE_BYTES = 2**26
"""Modules with more bytes of weights are probed less thoroughly, and those of a class and settings only once."""


class Prober:
    def __init__(
        self, recorder: Recorder, values: Values, calls: Mapping[str, EagerCall], known: dict[Hashable, ProbeResult]
    ) -> None:
        """`calls` are the eager calls that the graph has so far. `known` outlives this trace."""
        self._recorder, self._values, self._calls, self._known = recorder, values, calls, known

    def result(
        self,
        call: EagerCall,
        operands: Sequence[Any],
        module: nn.Module,
        given: Structure,
        lacks_attributes: bool = False,
    ) -> ProbeResult:
        """`operands` are fake, and `given` is the structure of the call's arguments."""
        arguments = self._recorder.arguments(list(operands))
        shapes = tuple(map(self._shape, operands))
        dtypes = tuple(getattr(operand, "dtype", None) for operand in operands)
        weights = [operand for operand, is_weight in zip(operands, call.is_weight, strict=True) if is_weight]
        is_large = sum(weight.numel() * weight.itemsize for weight in weights) > LARGE_BYTES
        which = (type(module), _settings(module), None if is_large else call.module)
        key: Any = (
            which,
            given,
            shapes,
            dtypes,
            call.needs_gradient,
            call.read_outside,
            call.autocast,
            lacks_attributes,
        )
        if key not in self._known:
            self._known[key] = self._probe(call, arguments, shapes, not is_large, lacks_attributes)
        return self._known[key]

    def _shape(self, operand: Any) -> Shape:
        return tuple(map(self._recorder.shapes.expression, operand.shape)) if isinstance(operand, Tensor) else ()

    def _probe(
        self, call: EagerCall, arguments: list[Any], shapes: Sequence[Shape], is_thorough: bool, lacks_attributes: bool
    ) -> ProbeResult:
        batch, device = _first_rows(self._values.batch, shapes), self._device_for(arguments)

        def run(values: list[Any]) -> ProbeResult:
            with safely_on(device):
                return probe(
                    Sample(call, values, shapes, arguments, batch.sizes, device, is_thorough), lacks_attributes
                )

        with tracing.compiling(False), ThreadPoolExecutor(1) as thread:  # a new thread is free of tracing's modes
            values = tracing.for_real(partial(self._real_operands, arguments, batch, device))
            result = thread.submit(run, values).result()
        del values
        if device.type == "cuda":
            torch.cuda.empty_cache()  # a worker is about to need that GPU's memory
        return result

    def _device_for(self, arguments: Sequence[Any]) -> torch.device:
        """The GPU, if any of the work that leads to these arguments is traced there."""
        for node in ancestors(argument for argument in arguments if isinstance(argument, Node)):
            fake = self._recorder.fake_of(node)
            if fake is not None and not fake.is_cpu:
                return fake.device
        return torch.device("cpu")

    def _real_operands(self, arguments: Sequence[Any], batch: Batch, device: torch.device) -> list[Any]:
        """Run the graph so far. Each tensor is where it will be in a step, so the module meets the same kernels."""
        recorder = self._recorder

        def call_ctx(op: Op, key: Any, *rest: Any) -> Any:
            if op is Op.EAGER:
                return eager.forward(self._calls[key], *rest)
            return batch.tensors[key] if op is Op.INPUT else recorder.read(op, key).detach()

        nodes = [argument for argument in arguments if isinstance(argument, Node)]
        cheap = [node for node in nodes if self._weight_bytes_before(node) <= MOST_PREFIX_WEIGHTS]
        prefix = ancestors(cheap)
        devices = {node: fake.device for node in prefix if (fake := recorder.fake_of(node)) is not None}
        with tracing.compiling(False), eager.seeded(Seeds(), device), safely_on(device):
            computed = interpret(prefix, call_ctx, batch.sizes, cheap, devices.__getitem__)
            values = dict(zip(cheap, computed, strict=True))
            for node in nodes:
                if node not in values and (fake := recorder.fake_of(node)) is not None:
                    values[node] = _random_like(fake, [concrete(size, batch.sizes) for size in self._shape(fake)])
        return [values[given] if isinstance(given, Node) else concrete(given, batch.sizes) for given in arguments]

    def _weight_bytes_before(self, node: Node) -> int:
        weights = [earlier for earlier in ancestors([node])[:-1] if ctx_op(earlier) is Op.WEIGHT]
        fakes = map(self._recorder.fake_of, weights)
        return sum(fake.numel() * fake.itemsize for fake in fakes if fake is not None)


def _settings(module: nn.Module) -> tuple[bool | str | float, ...]:
    """The flags, names and rates of a module and its submodules, any of which may choose a branch."""
    attributes = eager.attributes_of(module).values()
    return tuple(value for value in attributes if isinstance(value, (bool, str, float)))


def _first_rows(batch: Batch, shapes: Sequence[Shape]) -> Batch:
    """The part of the batch on which to probe a module whose operands have these shapes."""
    numels = [sympy.prod(shape) for shape in shapes if any(ROWS in row_symbols(size) for size in shape)]
    if not numels:
        return batch
    per_row = max(concrete(numel, {**batch.sizes, ROWS: 1}) for numel in numels)
    rows = min(batch.rows, MOST_ROWS, max(LEAST_ROWS, SAMPLE_ELEMENTS // max(per_row, 1)))
    return tracing.for_real(partial(batch.part, range(rows)))


def _random_like(fake: Tensor, shape: list[int]) -> Tensor:
    values = torch.rand(shape) if fake.is_floating_point() else torch.randint(2, shape)
    return values.to(fake.device, fake.dtype)
