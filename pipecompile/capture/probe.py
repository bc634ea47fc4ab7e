"""Try a module that cannot be traced on a few real rows, to learn what the graph around it must know."""

from __future__ import annotations

import pickle
import random
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.utils.flop_counter import FlopCounterMode

from pipecompile.capture import private
from pipecompile.capture.batch import Batch
from pipecompile.capture.lessons import UnfitError
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.recorder import Recorder
from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ir.graph import ancestors, method
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.sizes import ROWS, Sizes, concrete, has_rows, lengths, row_symbols
from pipecompile.ir.structure import Structure
from pipecompile.runtime import eager

PROBE_ROWS = 4
MOST_PREFIX_WEIGHTS = 2**28
"""Behind more bytes of weights than this, the module's activations are made up and not computed."""
SHARED_BYTES = 2**24
"""Modules of one class with more bytes of weights than this are taken to behave alike."""
CPU = torch.device("cpu")
Shape = tuple[sympy.Expr, ...]


class ProbeError(Exception):
    """The module fails on real tensors too."""


@dataclass(frozen=True)
class Findings:
    """Most are fields of EagerCall."""

    results: Structure
    dtypes: tuple[torch.dtype, ...]
    written: tuple[int, ...]
    draws: frozenset[str]
    attributes: frozenset[tuple[str, str]]
    """Those that it sets or changes."""
    flops: sympy.Expr
    shapes: tuple[Shape, ...] = ()
    draws_for_batch: bool = True
    mixes_rows: bool = False
    shares_results: bool = True

    def applied_to(self, call: EagerCall) -> EagerCall:
        return replace(call, **{name: value for name, value in vars(self).items() if hasattr(call, name)})


class Prober:
    def __init__(self, recorder: Recorder, calls: Mapping[str, EagerCall], known: dict[Hashable, Findings]) -> None:
        self._recorder, self._calls, self._known = recorder, calls, known

    def findings(
        self, call: EagerCall, operands: Sequence[Any], module: nn.Module, is_second: bool = False
    ) -> Findings:
        recorder = self._recorder
        arguments = recorder.arguments(list(operands))
        shapes = [
            tuple(map(recorder.shapes.expression, each.shape)) if isinstance(each, Tensor) else () for each in operands
        ]
        weights = [each for each, is_weight in zip(operands, call.is_weight, strict=True) if is_weight]
        is_shared = sum(each.numel() * each.itemsize for each in weights) > SHARED_BYTES
        modes = tuple(each.training for each in module.modules())
        key: Any = (
            type(module),
            modes,
            tuple(shapes),
            call.needs_gradient,
            call.autocast,
            is_second,
            None if is_shared else call.module,
        )
        if key not in self._known:
            batch = recorder.values.batch
            is_splittable = any(ROWS in row_symbols(size) for shape in shapes for size in shape)
            if is_splittable:
                batch = private.for_real(partial(batch.part, range(min(batch.rows, PROBE_ROWS))))
            values = private.for_real(partial(self._real, arguments, batch))
            trials = _Trials(call, values, shapes, arguments, batch.sizes)
            with private.compiling(False), ThreadPoolExecutor(1) as thread:  # a new thread is free of tracing's modes
                self._known[key] = thread.submit(trials.run, is_second).result()
        return self._known[key]

    def _real(self, arguments: Sequence[Any], batch: Batch) -> list[Any]:
        recorder, nodes = self._recorder, [each for each in arguments if isinstance(each, Node)]

        def cost(node: Node) -> int:
            fakes = (recorder.fake_of(each) for each in ancestors([node])[:-1] if method(each) == "weight")
            return sum(fake.numel() * fake.itemsize for fake in fakes if fake is not None)

        def call(name: str, label: Any, *rest: Any) -> Any:
            if name == "eager":
                return eager.forward(self._calls[label], *rest)
            return batch.tensors[label] if name == "input" else recorder.read(name, label).detach()

        near = [node for node in nodes if cost(node) <= MOST_PREFIX_WEIGHTS]
        with private.compiling(False), eager.seeded(Seeds(), CPU):
            values = dict(zip(near, interpret(ancestors(near), call, batch.sizes, near), strict=True))
            for node in nodes:
                if node not in values and (fake := recorder.fake_of(node)) is not None:
                    shape = [concrete(recorder.shapes.expression(size), batch.sizes) for size in fake.shape]
                    values[node] = (torch.rand(shape) if fake.is_floating_point() else torch.randint(2, shape)).to(
                        fake.dtype
                    )
        return [values[each] if isinstance(each, Node) else concrete(each, batch.sizes) for each in arguments]


class _Trials:
    def __init__(
        self, call: EagerCall, values: list[Any], shapes: Sequence[Shape], arguments: Sequence[Any], sizes: Sizes
    ) -> None:
        self._call, self._values, self._shapes, self._arguments, self._sizes = call, values, shapes, arguments, sizes
        self._dimensions = {size for shape in shapes for size in shape}
        self._dimensions |= {each for each in arguments if isinstance(each, sympy.Expr)}

    def run(self, is_second: bool) -> Findings:
        whole, findings = self._first_run(is_second)
        if findings.attributes and not is_second:
            return findings
        self._call = findings.applied_to(self._call)
        seen = [(self._sizes, whole)]
        if ROWS in self._symbols() and self._sizes[ROWS] > 1:
            parts = self._parts()
            seen += parts
        shorter = {symbol: size - 1 for symbol, size in lengths(self._sizes).items() if size > 2}
        findings = replace(findings, shapes=self._shapes_of(seen, self._attempt({**self._sizes, **shorter})))
        return (
            self._with_rows(findings, whole, seen[1:])
            if ROWS in self._symbols() and self._sizes[ROWS] > 1
            else findings
        )

    def _first_run(self, is_second: bool) -> tuple[eager.Run, Findings]:
        call, watched = self._call, {}
        outside = Snapshot({"its code": call.call.references})

        def watch(module: nn.Module) -> None:
            others = {key: value for key, value in eager.attributes_of(module).items() if not key[1].startswith("_")}
            watched.update({key: Snapshot({"": value}, follows_code=False) for key, value in others.items()})

        try:
            with eager.seeded(Seeds(), CPU), FlopCounterMode(display=False) as counter:
                before = _generator_states()
                run = eager.run_module(call, self._values, watch)
                draws = frozenset(name for name, state in _generator_states().items() if state != before[name])
        except Exception as error:
            if is_second:
                raise UnfitError((), "it carries Python state from one call to the next") from error
            raise ProbeError from error
        finally:
            changed = outside.change()
            outside.restore()
        if changed:
            raise UnfitError((), f"it changes {changed}")
        if any(call.is_weight[index] for index in run.written):
            raise UnfitError((), "it changes a parameter")
        if any(name == "_modules" for _, name in run.attributes):
            raise UnfitError((), "it builds new submodules")
        if run.changes_arguments():
            raise UnfitError((), "it changes an object that it is given, such as a cache")
        if is_second and not self._is_repeatable(run):
            raise UnfitError((), "it carries Python state from one call to the next")

        results = eager.results_of(run, sorted(run.written))
        attributes = frozenset([*run.attributes, *(key for key, each in watched.items() if each.change())])
        largest = max(
            map(sympy.prod, filter(lambda shape: any(map(has_rows, shape)), self._shapes)), key=self._size, default=1
        )
        flops = counter.get_total_flops() // max(self._size(largest), 1) * sympy.sympify(largest)
        return run, Findings(
            run.results, tuple(each.dtype for each in results), tuple(sorted(run.written)), draws, attributes, flops
        )

    def _is_repeatable(self, first: eager.Run) -> bool:
        def restore(module: nn.Module) -> None:
            for (path, name), value in first.attributes.items():
                vars(module.get_submodule(path))[name] = value

        with suppress(Exception), eager.seeded(Seeds(), CPU):
            second = eager.run_module(self._call, self._values, restore)
            return second.results == first.results and all(map(_is_close, second.leaves, first.leaves))
        return False

    def _size(self, size: Any) -> int:
        return int(concrete(size, self._sizes))

    def _symbols(self) -> set[sympy.Symbol]:
        return {symbol for size in self._dimensions for symbol in row_symbols(size)}

    def _parts(self, prepare: Any = None) -> list[tuple[Sizes, eager.Run]]:
        """The first row, and the others. Empty if either fails."""
        spans = ((0, 1), (1, self._sizes[ROWS] - 1)) if self._symbols() == {ROWS} else ()
        parts = [self._attempt({**self._sizes, ROWS: count}, first, prepare) for first, count in spans]
        return [part for part in parts if part] if all(parts) else []

    def _attempt(self, sizes: Sizes, first_row: int = 0, prepare: Any = None) -> tuple[Sizes, eager.Run] | None:
        values = []
        for value, shape, argument in zip(self._values, self._shapes, self._arguments, strict=True):
            for axis, size in enumerate(shape):
                start = first_row * concrete(size, {**sizes, ROWS: 1}) * has_rows(size)
                value = value.narrow(axis, start, min(concrete(size, sizes), value.shape[axis] - start))
            values.append(value.contiguous() if isinstance(value, Tensor) else concrete(argument, sizes))
        with suppress(Exception), eager.seeded(Seeds(), CPU):
            return sizes, eager.run_module(self._call, values, prepare)
        return None

    def _shapes_of(
        self, seen: list[tuple[Sizes, eager.Run]], shorter: tuple[Sizes, eager.Run] | None
    ) -> tuple[Shape, ...]:
        """A size that fits several expressions is taken to be a number, and its symbols are marked to be fixed."""
        if any(run.results != self._call.results for _, run in seen):
            raise UnfitError((), "what it returns depends on the batch in more than tensors")
        if shorter is not None and shorter[1].results != self._call.results:
            shorter = None
        observed = [
            (sizes, [each.shape for each in eager.results_of(run, self._call.written)])
            for sizes, run in (*seen, *filter(None, [shorter]))
        ]
        known = sorted(self._dimensions | {ROWS} & self._symbols(), key=str)

        def expression(result: int, axis: int) -> sympy.Expr:
            size = observed[0][1][result][axis]
            factors = [
                *known,
                *(a * b for a in known for b in known if has_rows(a) and not has_rows(b) and b.free_symbols),
            ]
            options = [
                sympy.Integer(size),
                *(each * (size // self._size(each)) for each in factors if each.free_symbols and self._size(each)),
            ]
            for evidence in (observed, observed[: len(seen)]):
                fitting = {
                    each
                    for each in options
                    if all(
                        axis < len(shapes[result]) and concrete(each, at) == shapes[result][axis]
                        for at, shapes in evidence
                    )
                }
                if len(fitting) == 1 and evidence is observed:
                    return fitting.pop()
                if fitting:
                    return private.Fixed(
                        min(fitting, key=lambda each: len(each.free_symbols)),
                        *fitting,
                        *(lengths(self._sizes) if evidence is not observed else ()),
                    )
            raise UnfitError((), "the shape of its result depends on values")

        return tuple(
            tuple(expression(at, axis) for axis in range(len(shape))) for at, shape in enumerate(observed[0][1])
        )

    def _with_rows(self, findings: Findings, whole: eager.Run, parts: list[tuple[Sizes, eager.Run]]) -> Findings:
        """Dropout makes the parts differ from the whole, so a module that draws is tried again in eval mode."""
        by_rows, shared = self._agreement(findings, whole, parts)
        findings = replace(findings, draws_for_batch=by_rows and bool(findings.draws))
        if findings.draws and not by_rows and (quiet := self._attempt(self._sizes, prepare=nn.Module.eval)):
            is_alike = quiet[1].results == findings.results and not whole.written
            by_rows = is_alike and self._agreement(findings, quiet[1], self._parts(nn.Module.eval))[0]
        return replace(findings, mixes_rows=not by_rows, shares_results=shared)

    def _agreement(
        self, findings: Findings, whole: eager.Run, parts: list[tuple[Sizes, eager.Run]]
    ) -> tuple[bool, bool]:
        """Whether the parts give the whole's results that have rows, and whether they give those that have none."""
        by_rows = shared = bool(parts)
        pieces = zip(
            *(eager.results_of(run, findings.written) for run in (whole, *(run for _, run in parts))), strict=True
        )
        for shape, (expected, *found) in zip(findings.shapes, pieces, strict=True):
            axes = [axis for axis, size in enumerate(shape) if has_rows(size)]
            if axes:
                by_rows = by_rows and len(axes) == 1 and _is_close(torch.cat(found, axes[0]), expected)
            else:
                shared = shared and all(_is_close(each, expected) for each in found)
        return by_rows, shared


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    tolerance = max(1e-5, 4 * torch.finfo(expected.dtype).eps)
    found, expected = (
        found.detach().double().nan_to_num(0, 1e30, -1e30),
        expected.detach().double().nan_to_num(0, 1e30, -1e30),
    )
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _generator_states() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state().tolist(),
        "python": random.getstate(),
        "numpy": pickle.dumps(np.random.get_state()),
    }
