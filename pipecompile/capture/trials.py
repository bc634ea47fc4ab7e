"""Run a module on real operands, whole and in parts, and draw conclusions."""

from __future__ import annotations

import pickle
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from pipecompile.capture.lessons import UnfitError
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.trial_conditions import without_tf32
from pipecompile.compat import tracing
from pipecompile.compat.modules import SUBMODULES
from pipecompile.ir.dtypes import is_half
from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ir.sizes import ROWS, Sizes, concrete, has_rows, lengths, row_symbols
from pipecompile.ir.structure import Structure
from pipecompile.ops import eager

SMALL_BUFFER = 2**16
"""A buffer with fewer elements is handed back after every call, in case a branch that was not tried writes it."""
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
    differentiable: tuple[bool, ...]
    devices: tuple[torch.device, ...]
    aliases: tuple[tuple[int, int], ...]
    """The results that share memory with an operand, each with that operand."""
    shapes: tuple[Shape, ...] = ()
    draws_for_batch: bool = True
    mixes_rows: bool = False
    shares_results: bool = True

    def applied_to(self, call: EagerCall) -> EagerCall:
        return replace(call, **{name: value for name, value in vars(self).items() if hasattr(call, name)})


class Trials:
    def __init__(
        self,
        call: EagerCall,
        values: list[Any],
        shapes: Sequence[Shape],
        arguments: Sequence[Any],
        sizes: Sizes,
        device: torch.device,
        is_thorough: bool,
    ) -> None:
        self._call, self._values, self._shapes, self._arguments, self._sizes = call, values, shapes, arguments, sizes
        self._device, self._is_thorough = device, is_thorough
        self._is_exact = False
        self._dimensions = {size for shape in shapes for size in shape}
        self._dimensions |= {each for each in arguments if isinstance(each, sympy.Expr)}

    def run(self, is_second: bool) -> Findings:
        whole, findings = self._first_run(is_second)
        if findings.attributes and not is_second:
            return findings
        self._call = findings.applied_to(self._call)
        is_split = ROWS in self._symbols() and self._sizes[ROWS] > 1
        spans = ((0, 1), (1, self._sizes[ROWS] - 1)) if is_split and self._symbols() == {ROWS} else ()
        attempts = [self._attempt({**self._sizes, ROWS: count}, first) for first, count in spans]
        parts = [part for part in attempts if part] if all(attempts) else []
        shorter = {symbol: size - 1 for symbol, size in lengths(self._sizes).items() if size > 2}
        shapes = self._shapes_of([(self._sizes, whole), *parts], self._attempt({**self._sizes, **shorter}))
        findings = replace(findings, shapes=shapes)
        if not is_split:
            return findings
        findings = self._with_rows(findings, whole, [run for _, run in parts])
        parts_differ = bool(parts) and (findings.mixes_rows or not findings.shares_results)
        may_round = self._call.autocast is not None or self._device.type == "cuda"
        return self._judged_in_float32(findings) if parts_differ and may_round and not self._is_exact else findings

    def _judged_in_float32(self, findings: Findings) -> Findings:
        """With autocast or TF32, the parts differ from the whole by rounding. A wider tolerance would hide mixing."""
        values = [each.float() if isinstance(each, Tensor) and is_half(each.dtype) else each for each in self._values]
        call = replace(self._call, autocast=None)
        trials = Trials(call, values, self._shapes, self._arguments, self._sizes, self._device, self._is_thorough)
        trials._is_exact = True
        try:
            with without_tf32():
                exact = trials.run(is_second=True)
        except UnfitError:  # its kernels may take half precision only
            return findings
        return replace(
            findings,
            mixes_rows=exact.mixes_rows,
            shares_results=exact.shares_results,
            draws_for_batch=exact.draws_for_batch,
        )

    def _first_run(self, is_second: bool) -> tuple[eager.Run, Findings]:
        call, watched, originals = self._call, {}, self._values
        if self._is_thorough:  # they may be the model's own weights
            self._values = [each.clone() if isinstance(each, Tensor) else each for each in originals]
        outside = Snapshot({"its code": call.call.references})

        def watch(module: nn.Module) -> None:
            others = {key: value for key, value in eager.attributes_of(module).items() if not key[1].startswith("_")}
            watched.update({key: Snapshot({"": value}, follows_code=False) for key, value in others.items()})

        try:
            with eager.seeded(Seeds(), self._device), FlopCounterMode(display=False) as counter:
                before = _generator_states(self._device)
                run = eager.run_module(call, self._values, watch)
                draws = frozenset(
                    name for name, state in _generator_states(self._device).items() if state != before[name]
                )
        except Exception as error:
            if is_second:
                raise UnfitError((), f"it carries Python state from one call to the next ({error})") from error
            raise ProbeError from error
        finally:
            changed = outside.change()
            outside.restore()
        if changed:
            raise UnfitError((), f"it changes {changed}")
        used = zip(run.operands, originals, call.is_weight, strict=True)
        has_moved = self._is_thorough and any(is_weight and eager.differ(now, old) for now, old, is_weight in used)
        if has_moved or any(call.is_weight[index] for index in run.written):
            raise UnfitError((), "it changes a parameter")
        if any(name == SUBMODULES for _, name in run.attributes):
            raise UnfitError((), "it builds new submodules")
        if run.changes_arguments():
            raise UnfitError((), "it changes an object that it is given, such as a cache")
        if is_second and not self._is_repeatable(run):
            raise UnfitError((), "it carries Python state from one call to the next")

        written = tuple(sorted({*run.written, *(at for at in run.buffers if originals[at].numel() < SMALL_BUFFER)}))
        results = eager.results_of(run, written)
        memory = {id(each.untyped_storage()): at for at, each in enumerate(run.given) if isinstance(each, Tensor)}
        aliases = tuple(
            (at, memory[key]) for at, each in enumerate(run.leaves) if (key := id(each.untyped_storage())) in memory
        )
        dtypes, differentiable = tuple(each.dtype for each in results), tuple(each.requires_grad for each in results)
        attributes = frozenset([*run.attributes, *(key for key, each in watched.items() if each.change())])
        largest = max(
            map(sympy.prod, filter(lambda shape: any(map(has_rows, shape)), self._shapes)), key=self._size, default=1
        )
        flops = counter.get_total_flops() // max(self._size(largest), 1) * sympy.sympify(largest)
        devices = tuple(each.device for each in results)
        return run, Findings(run.results, dtypes, written, draws, attributes, flops, differentiable, devices, aliases)

    def _is_repeatable(self, first: eager.Run) -> bool:
        def restore(module: nn.Module) -> None:
            for (path, name), value in first.attributes.items():
                vars(module.get_submodule(path))[name] = value

        with suppress(Exception), eager.seeded(Seeds(), self._device):
            second = eager.run_module(self._call, self._values, restore)
            return second.results == first.results and all(map(_is_close, second.leaves, first.leaves))
        return False

    def _size(self, size: Any) -> int:
        return int(concrete(size, self._sizes))

    def _symbols(self) -> set[sympy.Symbol]:
        return {symbol for size in self._dimensions for symbol in row_symbols(size)}

    def _attempt(self, sizes: Sizes, first_row: int = 0) -> tuple[Sizes, eager.Run] | None:
        values = []
        for value, shape, argument in zip(self._values, self._shapes, self._arguments, strict=True):
            for axis, size in enumerate(shape):
                start = first_row * concrete(size, {**sizes, ROWS: 1}) * has_rows(size)
                value = value.narrow(axis, start, min(concrete(size, sizes), value.shape[axis] - start))
            values.append(value.contiguous() if isinstance(value, Tensor) else concrete(argument, sizes))
        run = self._try(values)
        return run and (sizes, run)

    def _try(self, values: Sequence[Any]) -> eager.Run | None:
        with suppress(Exception), eager.seeded(Seeds(), self._device):
            return eager.run_module(self._call, values)
        return None

    def _shapes_of(
        self, seen: list[tuple[Sizes, eager.Run]], shorter: tuple[Sizes, eager.Run] | None
    ) -> tuple[Shape, ...]:
        """A size that fits several expressions is taken to be a number, and its symbols are marked to be fixed."""
        if any(run.results != self._call.results for _, run in seen):
            kept = "".join(f", or keeps as {name}," for _, name in list(seen[0][1].attributes)[:1])
            raise UnfitError((), f"what it returns{kept} depends on the batch in more than tensors")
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
                    return tracing.Fixed(
                        min(fitting, key=lambda each: len(each.free_symbols)),
                        *fitting,
                        *(lengths(self._sizes) if evidence is not observed else ()),
                    )
            raise UnfitError((), "the shape of its result depends on values")

        return tuple(
            tuple(expression(at, axis) for axis in range(len(shape))) for at, shape in enumerate(observed[0][1])
        )

    def _with_rows(self, findings: Findings, whole: eager.Run, parts: list[eager.Run]) -> Findings:
        """Numbers that are drawn for each row make the parts differ from the whole, so there another test decides."""
        axes = [[axis for axis, size in enumerate(shape) if has_rows(size)] for shape in findings.shapes]
        if not parts or any(len(each) > 1 for each in axes):
            return replace(findings, mixes_rows=True, shares_results=False, draws_for_batch=False)
        rows = [next(iter(each), None) for each in axes]
        by_rows = shared = True
        results = [eager.results_of(run, findings.written) for run in (whole, *parts)]
        for axis, expected, *found in zip(rows, *results, strict=True):
            if axis is None:
                shared = shared and all(_is_close(each, expected) for each in found)
            else:
                by_rows = by_rows and _is_close(torch.cat(found, axis), expected)
        if by_rows:
            is_apart = not self._is_thorough or self._gradients_add_up([whole, *parts], results, rows)
        else:
            is_apart = bool(findings.draws) and self._ignores_other_rows(results[0], rows)
        return replace(findings, mixes_rows=not is_apart, shares_results=shared, draws_for_batch=by_rows)

    def _gradients_add_up(self, runs: list[eager.Run], results: list[list[Tensor]], rows: list[int | None]) -> bool:
        """A gate that starts at zero hides mixing from the forward pass, and so does a hook."""
        with suppress(Exception), eager.seeded(Seeds(), self._device), torch.enable_grad():
            terms = []
            for axis, whole, *parts in zip(rows, *results, strict=True):
                if axis is not None and whole.requires_grad:
                    weights = torch.randn_like(whole)
                    terms += [(whole * weights).sum(), (torch.cat(parts, axis) * weights).sum()]
            torch.autograd.backward(terms)
            for shape, *operands in zip(self._shapes, *(run.operands for run in runs), strict=True):
                if getattr(operands[0], "grad", None) is not None:
                    expected, *found = (torch.zeros_like(each) if each.grad is None else each.grad for each in operands)
                    axis = next((axis for axis, size in enumerate(shape) if has_rows(size)), None)
                    total = found[0] + found[1] if axis is None else torch.cat(found, axis)
                    if not _is_close(total, expected, 1e-3) and (total - expected).abs().max() > 1e-4:
                        return False
            return True
        return False

    def _ignores_other_rows(self, results: list[Tensor], rows: list[int | None]) -> bool:
        """With the same random numbers, new values in every second row must leave the rows between as they were."""

        def chosen(value: Tensor, axis: int, first: int) -> Tensor:
            return value.unflatten(axis, (self._sizes[ROWS], -1)).movedim(axis, 0)[first::2]

        for first in (0, 1):
            values = list(self._values)
            for index, shape in enumerate(self._shapes):
                for axis in (axis for axis, size in enumerate(shape) if has_rows(size)):
                    old, values[index] = values[index], values[index].clone()
                    new = old.roll(len(old.movedim(axis, 0)) // self._sizes[ROWS], axis)
                    chosen(values[index], axis, first).copy_(
                        chosen(new / 2 if new.is_floating_point() else new, axis, first)
                    )
            if (run := self._try(values)) is None:
                return False
            for at, before, after in zip(rows, results, eager.results_of(run, self._call.written), strict=True):
                if at is not None and not _is_close(chosen(after, at, 1 - first), chosen(before, at, 1 - first)):
                    return False
        return True


def _is_close(found: Tensor, expected: Tensor, tolerance: float = 1e-5) -> bool:
    if found.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(found, expected)
    tolerance = max(tolerance, 4 * torch.finfo(expected.dtype).eps)
    found, expected = (
        found.detach().double().nan_to_num(0, 1e30, -1e30),
        expected.detach().double().nan_to_num(0, 1e30, -1e30),
    )
    return bool((found - expected).norm() <= tolerance * expected.norm())


def _generator_states(device: torch.device) -> dict[str, Any]:
    on_gpu = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return {
        "torch": (torch.get_rng_state().tolist(), on_gpu),
        "python": random.getstate(),
        "numpy": pickle.dumps(np.random.get_state()),
    }
