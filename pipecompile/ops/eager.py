"""Run a module that could not be traced. Each call makes a fresh copy of it around its operands."""

from __future__ import annotations

import operator
import os
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipecompile.compat.dispatcher import version
from pipecompile.compat.modules import DERIVED_ATTRIBUTES
from pipecompile.errors import CaptureError
from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ir.structure import Structure, take_apart

Attributes = dict[tuple[str, str], Any]
"""Attributes' values, by the name of the submodule and that of the attribute."""


class ModuleRun(NamedTuple):
    """What one call of a module did."""

    operands: list[Any]
    """As the leaves of its autograd graph, so they get its gradients."""
    given: list[Any]
    """The copies of them that the module got."""
    results: Structure
    """Of what it returned, and of the attributes that it set."""
    leaves: list[Tensor]
    written: dict[int, Tensor]
    """By index, the new values of the operands that it has changed, or replaced as buffers."""
    buffers: list[int]
    """The indices of the operands that are its buffers."""
    attributes: Attributes
    """Those that it set."""
    changes_arguments: Callable[[], bool]
    """Tells whether it changed an object among its arguments, other than a tensor's values."""


def adopt_globals(call: EagerCall) -> None:
    """In a worker, give the globals that the module reads the values that they had in the user's process."""
    if call.process != os.getpid():
        for owner, name, value in call.globals:
            setattr(owner, name, value)


def forward(
    call: EagerCall,
    operands: Sequence[Any],
    shapes: Sequence[Sequence[int]],
    prepare: Callable[[nn.Module], object] | None = None,
) -> list[Tensor]:
    """Run the module. The graph around it was traced for one kind of result, so any other is an error."""
    run = run_module(call, operands, prepare)
    results = results_of(run, call.written)
    if difference := _difference_from_probe(call, run, results, shapes):
        raise CaptureError(
            f"{call.module}, which runs eagerly, {difference} when it was probed. Make it do the same in every branch, "
            "with results whose shapes follow from its arguments' shapes."
        )
    if call.is_rerun_in_part and not run.written.keys().isdisjoint(run.buffers):
        raise partial_rerun_error(call, "one of its buffers")
    return [result.detach().contiguous() for result in results]


def partial_rerun_error(call: EagerCall, buffer: str) -> CaptureError:
    return CaptureError(
        f"{call.module} runs eagerly, as {call.cause}. It writes to {buffer}, and a checkpoint stops its "
        "second run somewhere inside it, so that write may or may not be repeated. Give checkpoint() "
        "use_reentrant=True or early_stop=False, or leave recomputation to the plan."
    )


def _difference_from_probe(
    call: EagerCall, run: ModuleRun, results: Sequence[Tensor], shapes: Sequence[Sequence[int]]
) -> str | None:
    if run.changes_arguments() or not run.written.keys() <= set(call.written):
        return "changed an argument or a large buffer, which it did not"
    if run.results != call.results:
        return "returned other things than"
    if any(result.requires_grad and not did for result, did in zip(results, call.differentiable, strict=True)):
        return "returned a tensor that needs a gradient, where it returned one without"
    found = [(result.dtype, list(result.shape)) for result in results]
    if found != [(dtype, list(shape)) for dtype, shape in zip(call.dtypes, shapes, strict=True)]:
        return f"returned {found}, where {list(map(list, shapes))} was expected from what it did"
    return None


def differentiate(call: EagerCall, run: ModuleRun, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradient of each operand that needs one, given the results'. None for one that the run did not use."""
    roots: dict[Tensor, Tensor] = {}
    for result, gradient in zip(results_of(run, call.written), gradients, strict=True):
        if gradient is not None and result.requires_grad:
            roots[result] = roots[result] + gradient if result in roots else gradient
    torch.autograd.backward(list(roots), list(roots.values()))
    found = [run.operands[index].grad for index in call.trained]
    return [None if gradient is None else gradient.contiguous() for gradient in found]


def run_module(
    call: EagerCall, operands: Sequence[Any], prepare: Callable[[nn.Module], object] | None = None
) -> ModuleRun:
    """Make a copy of the module around the operands, and call it. `prepare(module)` may change the copy first."""
    roots = [_root(call, index, operand) for index, operand in enumerate(operands)]
    autocast = torch.autocast(device_type_of(operands), call.autocast, enabled=call.autocast is not None)
    with torch.set_grad_enabled(call.has_grad_mode), autocast:
        given = [  # other nodes may read the operands too, so the module must not write to them
            root.clone() if isinstance(root, Tensor) and not is_weight else root
            for root, is_weight in zip(roots, call.is_weight, strict=True)
        ]
        index_of = {id(value): index for index, value in enumerate(given) if isinstance(value, Tensor)}
        versions = {index: version(given[index]) for index in index_of.values()}
        module, args, kwargs = call.call.fill(given)
        if prepare is not None:
            prepare(module)
        before, buffers = attributes_of(module), dict(module.named_buffers())
        structure, leaves = take_apart((args, kwargs))
        output = module.forward(*args, **kwargs)

    def changes_arguments() -> bool:
        structure_now, leaves_now = take_apart((args, kwargs))
        return structure_now != structure or any(map(operator.is_not, leaves_now, leaves))

    written = {index: given[index] for index, old in versions.items() if version(given[index]) != old}
    for name, old_buffer in buffers.items():
        index, new_buffer = index_of[id(old_buffer)], module.get_buffer(name)
        # Batch norm's kernels and `.data` write without raising the version.
        if new_buffer is not old_buffer or differ(new_buffer, roots[index]):
            written[index] = new_buffer
    attributes = _attributes_set(module, before)
    results, result_leaves = take_apart((output, attributes), as_tree=True)
    buffer_indices = [index_of[id(buffer)] for buffer in buffers.values()]
    return ModuleRun(roots, given, results, result_leaves, written, buffer_indices, attributes, changes_arguments)


def _root(call: EagerCall, index: int, operand: Any) -> Any:
    """A leaf for the autograd graph. A weight looks as it does in the model."""
    if call.is_weight[index]:
        return nn.Parameter(operand.detach(), call.is_trainable[index])
    return operand.detach().requires_grad_(call.needs_gradient[index]) if isinstance(operand, Tensor) else operand


def results_of(run: ModuleRun, written: Sequence[int]) -> list[Tensor]:
    """The tensors that `ctx.eager` gives: those that the module returned, and then these operands as they are now."""
    return [*run.leaves, *(run.written.get(index, run.operands[index]) for index in written)]


def device_type_of(operands: Sequence[Any]) -> str:
    """That of the first tensor that is not on the CPU, if there is one."""
    for operand in operands:
        if isinstance(operand, Tensor) and not operand.is_cpu:
            return operand.device.type
    return "cpu"


def _attributes_set(module: nn.Module, before: Attributes) -> Attributes:
    found = {}
    for (path, name), value in attributes_of(module).items():
        is_new = (path, name) not in before or value is not before[path, name]
        if is_new and name not in DERIVED_ATTRIBUTES:
            found[path, name] = value
    return found


def differ(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors differ at all. NaN equals NaN."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return True
    both_nan = (first != first) & (second != second)
    return not bool(((first == second) | both_nan).all())


def is_about(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal but for rounding."""
    if first.is_floating_point():
        return torch.allclose(first, second, rtol=1e-3, equal_nan=True)
    return first.equal(second)


def attributes_of(module: nn.Module) -> Attributes:
    return {(path, name): value for path, owner in module.named_modules() for name, value in vars(owner).items()}


@contextmanager
def seeded(seeds: Seeds, device: torch.device, *salt: int) -> Iterator[None]:
    """Seed torch, `random` and NumPy. Their states are put back, since under torchrun the script shares them."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed_torch(seeds.torch, device, *salt)
        random.seed(hash((seeds.python, *salt)))
        np.random.seed(hash((seeds.numpy, *salt)) % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def generator_states(device: torch.device) -> dict[str, Any]:
    """By the fields of `Seeds`."""
    on_gpu = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return {
        "torch": (torch.get_rng_state().tolist(), on_gpu),
        "python": random.getstate(),
        "numpy": pickle.dumps(np.random.get_state()),
    }


def seed_torch(seed: int, device: torch.device, *salt: int) -> None:
    mixed = hash((seed, *salt)) % 2**63
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)


def fresh_generator(kind: Any, device: str = "cpu") -> Any:
    """A newly seeded generator in place of the module's own, whose copy would draw the same numbers at every call."""
    if kind is torch.Generator:
        return torch.Generator(device).manual_seed(int(torch.randint(2**62, (), device="cpu")))
    if random.Random in kind.__mro__:
        return kind(random.getrandbits(64))
    seed = np.random.randint(2**31)
    return np.random.default_rng(seed) if kind is np.random.Generator else kind(seed)
