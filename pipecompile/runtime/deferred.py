"""Deferred initialization: how to make a tensor that the model has no values for.

The driver records a `DeferredTensor`, and a rank builds it. It is a short list of calls on numbered storages: read
this key of that file, stack these, fill that with normal numbers. So a rank needs neither the model nor the library
that defined it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.fx.node import map_aggregate

from pipecompile.errors import PipeCompileError


@dataclass(frozen=True)
class Stored:
    """Reads one tensor of a safetensors file."""

    path: str
    key: str
    stamp: tuple[int, int]
    """Of the file when its header was checked."""

    def __call__(self) -> Tensor:
        if not os.path.isfile(self.path) or file_stamp(self.path) != self.stamp:
            raise PipeCompileError(f"{self.path} has changed or gone since compile() checked it. Compile again.")
        # Mapping the file would count its pages against this process, and need address space for all of it.
        with safe_open(self.path, framework="pt", backend="pread") as file:
            return file.get_tensor(self.key)


@dataclass(frozen=True)
class Operator:
    """Calls an operator by its name, since operators cannot be pickled."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operator: Any = reduce(getattr, self.name.split("."), torch.ops)
        return operator(*args, **kwargs)


@dataclass(frozen=True)
class View:
    """A tensor, as a window on a storage."""

    storage: int
    storage_bytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def describes(self, tensor: Tensor) -> bool:
        layout = tensor.untyped_storage().nbytes(), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return layout == (self.storage_bytes, self.dtype, self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class DeferredCall:
    """One step of a deferred initialization. Its tensor arguments are `View`s."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[View | None, ...]
    """Where to keep each tensor that it returns. None for one that is among its arguments."""
    seed: int | None = None
    """A seed per call makes a tensor's numbers independent of which other tensors its rank builds."""

    def storages(self) -> Iterator[int]:
        return (view.storage for view in leaves((self.args, self.kwargs, self.results), View))


@dataclass(frozen=True)
class DeferredTensor:
    """The calls that make a tensor, and where they leave it."""

    calls: tuple[DeferredCall, ...]
    results: tuple[View, ...]
    """There are several if the files hold a tied tensor under several names. They must be equal."""
    reads_blanks: bool = False
    """Whether some storage is written only part by part, which may leave gaps."""

    @property
    def is_random(self) -> bool:
        return any(call.seed is not None for call in self.calls)

    def build(self, name: str) -> Tensor:
        """Make the tensor. That happens on the CPU, so that every kind of device gets the same numbers."""
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
            value, *others = self.evaluate(blank=0)
            if self.reads_blanks and not _same(value, self.evaluate(blank=255)[0]):
                raise PipeCompileError(
                    f"the model's initializers set only a part of {name}, or compute it from values that they do not "
                    "set. Let its module's reset_parameters() fill all of it, or pass weights=."
                )
            if not all(_same(value, other) for other in others):
                keys = sorted({call.function.key for call in self.calls if isinstance(call.function, Stored)})
                raise PipeCompileError(
                    f"the files hold different values for {' and '.join(keys)}, which are one tensor in the model. "
                    "Build the model without that tie, as with tie_word_embeddings=False."
                )
            return value if value.nbytes == value.untyped_storage().nbytes() else value.clone()

    def evaluate(self, blank: int) -> list[Tensor]:
        """Run the calls, and return the results. Where gaps are possible, new memory is filled with `blank`."""
        storages: dict[int, torch.UntypedStorage] = {}

        def real(view: Any) -> Any:
            if not isinstance(view, View):
                return view
            if view.storage not in storages:
                data = torch.empty(view.storage_bytes, dtype=torch.uint8)
                storages[view.storage] = (data.fill_(blank) if self.reads_blanks else data).untyped_storage()
            return torch.empty(0, dtype=view.dtype).set_(storages[view.storage], view.offset, view.shape, view.strides)

        def run(call: DeferredCall) -> None:
            if call.seed is not None:
                torch.default_generator.manual_seed(call.seed)
            args, kwargs = map_aggregate((call.args, dict(call.kwargs)), real)
            for view, tensor in zip(call.results, leaves(call.function(*args, **kwargs), Tensor), strict=True):
                if view is not None and view.describes(tensor):
                    storages[view.storage] = tensor.untyped_storage()
                elif view is not None:
                    real(view).copy_(tensor)

        last_use = {storage: index for index, call in enumerate(self.calls) for storage in call.storages()}
        last_use |= {view.storage: len(self.calls) for view in self.results}
        for index, call in enumerate(self.calls):
            run(call)
            for storage in {storage for storage in call.storages() if last_use[storage] == index}:
                del storages[storage]
        return [real(view) for view in self.results]


def file_stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def leaves(value: Any, kind: type) -> list[Any]:
    """The objects of a class within nested tuples, lists and dictionaries."""
    found: list[Any] = []
    map_aggregate(value, lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None)
    return found


def _same(first: Tensor, second: Tensor) -> bool:
    """Bit by bit, so that NaN equals NaN."""
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (first, second)))
