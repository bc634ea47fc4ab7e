"""Run a module that could not be traced. Each call gets a fresh copy of it, around the operands that it is given."""

from __future__ import annotations

import operator
import os
import random
from collections.abc import Callable, Container, Iterator, Sequence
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
"""By a submodule's name and the attribute's."""


class Run(NamedTuple):
    operands: list[Any]
    given: list[Any]
    """The copies of them that the module got."""
    results: Structure
    leaves: list[Tensor]
    written: dict[int, Tensor]
    """The new values of the operands that it has changed, or replaced as buffers."""
    buffers: list[int]
    attributes: Attributes
    changes_arguments: Callable[[], bool]


def adopt_globals(call: EagerCall) -> None:
    if call.process != os.getpid():
        for owner, name, value in call.globals:
            setattr(owner, name, value)


def forward(call: EagerCall, operands: Sequence[Any], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The graph around it was traced for one kind of result, so any other is an error."""
    run = run_module(call, operands)
    results = results_of(run, call.written)
    found, traced = [(each.dtype, list(each.shape)) for each in results], zip(call.dtypes, shapes, strict=True)
    if run.changes_arguments() or not run.written.keys() <= set(call.written):
        problem = "changed an argument or a large buffer, which it did not"
    elif run.results != call.results:
        problem = "returned other things than"
    elif any(each.requires_grad > had for each, had in zip(results, call.differentiable, strict=True)):
        problem = "returned a tensor that needs a gradient, where it returned one without"
    elif found != [(dtype, list(shape)) for dtype, shape in traced]:
        problem = f"returned {found}, where {list(map(list, shapes))} was expected from what it did"
    else:
        return [result.detach().contiguous() for result in results]
    raise CaptureError(
        f"{call.module}, which runs eagerly, {problem} when it was tried. Make it do the same in every branch, with "
        "results whose shapes follow from its arguments' shapes."
    )


def backward(
    call: EagerCall, operands: Sequence[Any], gradients: Sequence[Tensor | None], optional: Container[int]
) -> list[Tensor | None]:
    """Runs the module again. An operand that it did not use gets zeros, or no gradient if that is `optional`."""
    run = run_module(call, operands)
    roots: dict[Tensor, Tensor] = {}
    for result, gradient in zip(results_of(run, call.written), gradients, strict=True):
        if gradient is not None and result.requires_grad:
            roots[result] = roots[result] + gradient if result in roots else gradient
    torch.autograd.backward(list(roots), list(roots.values()))
    wanted = [operand for operand, needs in zip(run.operands, call.needs_gradient, strict=True) if needs]
    return [
        each.grad.contiguous() if each.grad is not None else None if index in optional else each.new_zeros(each.shape)
        for index, each in enumerate(wanted)
    ]


def run_module(call: EagerCall, operands: Sequence[Any], prepare: Callable[[nn.Module], object] | None = None) -> Run:
    """`prepare(module)` may change the copy before it is called."""
    device = next((each.device.type for each in operands if isinstance(each, Tensor) and not each.is_cpu), "cpu")
    roots = [
        each.detach().requires_grad_(needs) if isinstance(each, Tensor) else each
        for each, needs in zip(operands, call.needs_gradient, strict=True)
    ]
    with torch.set_grad_enabled(call.has_grad_mode), torch.autocast(device, call.autocast, call.autocast is not None):
        given = [  # other nodes may read the operands too, so the module must not write to them
            each.clone() if isinstance(each, Tensor) and not is_weight else each
            for each, is_weight in zip(roots, call.is_weight, strict=True)
        ]
        places = {id(each): index for index, each in enumerate(given) if isinstance(each, Tensor)}
        versions = {index: version(given[index]) for index in places.values()}
        module, args, kwargs = call.call.fill(given)
        if prepare is not None:
            prepare(module)
        before, buffers = attributes_of(module), dict(module.named_buffers())
        structure, leaves = take_apart((args, kwargs))
        output = module.forward(*args, **kwargs)

    def changes_arguments() -> bool:
        now, present = take_apart((args, kwargs))
        return now != structure or any(map(operator.is_not, present, leaves))

    written = {index: given[index] for index, old in versions.items() if version(given[index]) != old}
    for name, old in buffers.items():
        # Batch norm's kernels and `.data` write without counting it.
        if (new := module.get_buffer(name)) is not old or differ(new, roots[places[id(old)]]):
            written[places[id(old)]] = new
    after = attributes_of(module).items()
    attributes = {
        key: value for key, value in after if value is not before.get(key, before) and key[1] not in DERIVED_ATTRIBUTES
    }
    return Run(
        roots,
        given,
        *take_apart((output, attributes), as_tree=True),
        written,
        [places[id(old)] for old in buffers.values()],
        attributes,
        changes_arguments,
    )


def differ(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return not is_alike or not bool(((first == second) | ((first != first) & (second != second))).all())


def is_about(first: Tensor, second: Tensor) -> bool:
    return (
        torch.allclose(first, second, rtol=1e-3, equal_nan=True) if first.is_floating_point() else first.equal(second)
    )


def attributes_of(module: nn.Module) -> Attributes:
    return {(path, name): value for path, each in module.named_modules() for name, value in vars(each).items()}


@contextmanager
def seeded(seeds: Seeds, device: torch.device, *salt: int) -> Iterator[None]:
    """Under torchrun the rank shares its generators with the script, so they are put back."""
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


def seed_torch(seed: int, device: torch.device, *salt: int) -> None:
    mixed = hash((seed, *salt)) % 2**63
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)


def fresh_generator(kind: Any, device: str = "cpu") -> Any:
    """In place of a generator that the module holds, whose copy would draw the same numbers at every call."""
    if kind is torch.Generator:
        return torch.Generator(device).manual_seed(int(torch.randint(2**62, (), device="cpu")))
    if random.Random in kind.__mro__:
        return kind(random.getrandbits(64))
    return (np.random.default_rng if kind is np.random.Generator else kind)(np.random.randint(2**31))


def results_of(run: Run, written: Sequence[int]) -> list[Tensor]:
    return [*run.leaves, *(run.written.get(index, run.operands[index]) for index in written)]
