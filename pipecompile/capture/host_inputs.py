"""Trace a function's results as inputs of the graph, which a `HostCall` then computes for each batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from pipecompile.capture import conditions
from pipecompile.capture.batch import Axis
from pipecompile.capture.host import HostCall, RowCheck
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.values import Values
from pipecompile.compat import tracing
from pipecompile.ir.ctx import Op
from pipecompile.ir.sizes import new_entries_symbol


class Layout(NamedTuple):
    """What a result is assumed to look like in every batch."""

    shape: Sequence[Any]
    """None stands for a size that may be anything."""
    check: RowCheck | None = None


Describe = Callable[[Sequence[Tensor]], Sequence[Layout] | None]
"""From a function's real results to their layouts; or to None, if it had better be traced."""


class HostInputs:
    def __init__(self, recorder: Recorder, values: Values) -> None:
        self._recorder, self._values = recorder, values

    def call(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        describe: Describe,
        device: torch.device,
    ) -> dict[str, Tensor] | None:
        """The traced results by their names as inputs. None unless the batch alone gives the tensor arguments."""
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if not given or not all(map(tracing.is_wrapped, given)):
            return None
        nodes = {id(tensor): self._recorder.node_of(tensor) for tensor in given}
        if not all(map(conditions.follows_from_inputs, nodes.values())):
            return None
        graphs = {key: conditions.extract(node) for key, node in nodes.items()}
        keywords = {key: graphs.get(id(value), value) for key, value in kwargs.items()}
        call = HostCall(function, tuple(graphs.get(id(value), value) for value in args), keywords, {}, {})
        known = next((other for other in self._values.host_calls if other.signature == call.signature), None)
        if (known := known or self._add(name, call, describe)) is None:
            return None
        return {name: self._traced(name, shape, device) for name, shape in known.shapes.items()}

    def real(self, name: str) -> Tensor:
        return self._recorder.host_inputs[name]

    def _add(self, name: str, call: HostCall, describe: Describe) -> HostCall | None:
        recorder, values = self._recorder, self._values
        results = tracing.for_real(lambda: call.results(recorder.read, values.batch.sizes))
        if (layouts := describe(results)) is None:
            return None
        shapes, checks = {}, {}
        for result, layout in zip(results, layouts, strict=True):
            key = f"{name}_{len(recorder.host_inputs)}"
            shapes[key] = tuple(map(self._axis, layout.shape, result.shape))
            if layout.check is not None:
                checks[key] = layout.check
            recorder.host_inputs[key] = result
            values.batch = values.batch.with_tensors({key: result}, {key: shapes[key]})
        values.host_calls.append(replace(call, shapes=shapes, checks=checks))
        return values.host_calls[-1]

    def _axis(self, size: Any, real: int) -> Axis:
        if size is None and real > 1:
            symbol = new_entries_symbol(self._values.batch.sizes)
            self._recorder.shapes.variable(symbol, real)
            return symbol
        return size if isinstance(size, sympy.Basic) and size.free_symbols else real

    def _traced(self, name: str, shape: Sequence[Axis], device: torch.device) -> Tensor:
        shapes = self._recorder.shapes
        sizes = [size if isinstance(size, int) else shapes.size(size) for size in shape]
        fake = shapes.empty(sizes, None, self.real(name).dtype, device)
        self._recorder.source(Op.INPUT, name, fake)
        return tracing.wrap(fake)
