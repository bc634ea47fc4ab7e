"""Run a module once while watching it: what it returns, what it writes, and which generators it draws from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from pipecompile.capture.bytecode import names_in
from pipecompile.capture.probing.sample import Sample, is_close, row_axes
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.retry_state import CannotRunEagerlyError, ProbeError
from pipecompile.compat.modules import SUBMODULES
from pipecompile.ir.structure import Structure
from pipecompile.ops import eager

SMALL_BUFFER = 2**16
"""A buffer with fewer elements is handed back after every call, in case a branch that was not probed writes it."""
_CARRIES_STATE = "it carries Python state from one call to the next"


@dataclass(frozen=True)
class Effects:
    """What one run shows. The first five fields are those of `EagerCall`."""

    results: Structure
    dtypes: tuple[torch.dtype, ...]
    differentiable: tuple[bool, ...]
    written: tuple[int, ...]
    draws: frozenset[str]
    devices: tuple[torch.device, ...]
    attributes: frozenset[tuple[str, str]]
    """Those that the module sets or changes, by a submodule's name and the attribute's."""
    aliases: tuple[tuple[int, int], ...]
    """The results that share memory with an operand, each with that operand."""
    flops: sympy.Expr
    changed: tuple[int, ...]
    """Those of the `written` operands that this run did write to."""


def observe_effects(
    sample: Sample, originals: Sequence[Any], lacks_attributes: bool
) -> tuple[eager.ModuleRun, Effects]:
    """Raises CannotRunEagerlyError for an effect that a rank could not repeat.

    `originals` are the operands of which the sample holds copies. `lacks_attributes` says that the module has been
    stripped of the attributes that it sets, so a failure now means that it reads them.
    """
    watched: dict[tuple[str, str], Snapshot] = {}

    def watch_attributes(module: nn.Module) -> None:
        for (path, name), value in eager.attributes_of(module).items():
            if not name.startswith("_"):
                watched[path, name] = Snapshot({"": value}, follows_code=False)

    references = sample.call.call.references
    outside = Snapshot({"its code": references} | _globals_of_hooks(references))
    try:
        with sample.seeded(), FlopCounterMode(display=False) as counter:
            before = eager.generator_states(sample.device)
            run = eager.run_module(sample.call, sample.values, watch_attributes)
            after = eager.generator_states(sample.device)
    except Exception as error:
        if lacks_attributes:
            raise CannotRunEagerlyError(f"{_CARRIES_STATE} ({error})") from error
        raise ProbeError from error
    finally:
        changed = outside.change()
        outside.restore()
    if changed:
        raise CannotRunEagerlyError(f"it changes {changed}")
    if _changes_a_parameter(sample, run, originals):
        raise CannotRunEagerlyError("it changes a parameter")
    if any(name == SUBMODULES for _, name in run.attributes):
        raise CannotRunEagerlyError("it builds new submodules")
    if run.changes_arguments():
        raise CannotRunEagerlyError("it changes an object that it is given, such as a cache")
    if lacks_attributes and not _is_repeatable(sample, run):
        raise CannotRunEagerlyError(_CARRIES_STATE)

    small_buffers = [index for index in run.buffers if originals[index].numel() < SMALL_BUFFER]
    written = tuple(sorted({*run.written, *set(small_buffers) - sample.call.read_outside}))
    results = eager.results_of(run, written)
    changed_in_place = [key for key, snapshot in watched.items() if snapshot.change()]
    return run, Effects(
        results=run.results,
        dtypes=tuple(result.dtype for result in results),
        differentiable=tuple(result.requires_grad for result in results),
        written=written,
        draws=frozenset(name for name in after if after[name] != before[name]),
        devices=tuple(result.device for result in results),
        attributes=frozenset([*run.attributes, *changed_in_place]),
        aliases=_aliases(run),
        flops=_scaled_flops(sample, counter.get_total_flops()),
        changed=tuple(run.written),
    )


def _globals_of_hooks(references: Iterable[Any]) -> dict[str, Any]:
    """Those of nested functions, such as a library's hooks. What they left there would stay on the rank."""
    nested = [each for each in references if isinstance(each, FunctionType) and "<locals>" in each.__code__.co_qualname]
    return {
        name: function.__globals__.get(name)
        for function in nested
        for name in names_in(function.__code__).globals
        if not function.__globals__.get("__name__", "").startswith("torch.")
    }


def _changes_a_parameter(sample: Sample, run: eager.ModuleRun, originals: Sequence[Any]) -> bool:
    weights = [index for index, is_weight in enumerate(sample.call.is_weight) if is_weight]
    if any(index in run.written for index in weights):
        return True
    # A write through `.data` is not counted, so only a copy shows it.
    return sample.is_thorough and any(eager.differ(run.operands[index], originals[index]) for index in weights)


def _is_repeatable(sample: Sample, first: eager.ModuleRun) -> bool:
    """Whether a second call, which finds the attributes that the first has set, gives the same."""

    def set_attributes(module: nn.Module) -> None:
        for (path, name), value in first.attributes.items():
            vars(module.get_submodule(path))[name] = value

    second = sample.try_run(sample.values, set_attributes)
    if second is None or second.results != first.results:
        return False
    return all(map(is_close, second.leaves, first.leaves))


def _aliases(run: eager.ModuleRun) -> tuple[tuple[int, int], ...]:
    operand_in = {
        id(operand.untyped_storage()): index for index, operand in enumerate(run.given) if isinstance(operand, Tensor)
    }
    storages = [id(result.untyped_storage()) for result in run.leaves]
    return tuple((index, operand_in[storage]) for index, storage in enumerate(storages) if storage in operand_in)


def _scaled_flops(sample: Sample, counted: int) -> sympy.Expr:
    """The work is taken to grow with the elements of the largest operand that has rows."""
    numels = [sympy.prod(shape) for shape in sample.shapes if row_axes(shape)]
    largest = max(numels, key=sample.size, default=sympy.S.One)
    return counted // max(sample.size(largest), 1) * largest
