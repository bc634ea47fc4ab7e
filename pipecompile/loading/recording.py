"""Run code that makes tensors on fake ones, and note for each tensor the calls that its value depends on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.compat import dispatcher, tracing
from pipecompile.runtime.deferred import DeferredCall, DeferredTensor, Operator, Stored, View, leaves

# fmt: off
_ALLOCATE = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_IGNORE_THEIR_FIRST_ARGUMENTS_VALUES = {
    "fill_", "zero_", "copy_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_", "log_normal_",
    "cauchy_", "geometric_", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like",
    "new_zeros", "new_ones", "new_full",
}
# fmt: on


@dataclass(frozen=True)
class _RecordedCall:
    call: DeferredCall
    needs: frozenset[int | None]
    """The indices of the calls that last wrote what it reads. None stands for a storage that nothing has written."""


class DeferredRecorder(dispatcher.TorchDispatchMode):
    """Records the calls that make tensors, and picks out those that a given tensor needs.

    It follows storages and not tensors, so views, `.data` and `nn.Parameter(...)` need no calls of their own.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._fake_mode = tracing.FakeTensorMode(allow_non_fake_inputs=True)
        self._recorded: list[_RecordedCall] = []
        self._storages: dict[int, tuple[int, torch.UntypedStorage]] = {}
        self._last_write: dict[int, int] = {}
        self._outsiders: dict[int, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Not the meta device: several of torch.nn.init's functions do nothing there.
        with (
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            tracing.replacing_trunc_normal(self._trunc_normal),
            self._fake_mode,
            self,
        ):
            torch.default_generator.manual_seed(self._seed)
            yield

    def blank(self, like: Tensor) -> Tensor:
        """A tensor with the same layout, which nothing has written."""
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)

    def read(self, stored: Stored, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor that is to be read from a file."""
        tensor = torch.empty(shape, dtype=dtype)
        self._add(stored, (), {}, tensor)
        return tensor

    def deferred(self, *tensors: Tensor) -> DeferredTensor | None:
        """How to make what these tensors, which should be equal, now hold. None if nothing has written them."""
        views = tuple(self._view(self._fake(tensor)) for tensor in tensors)
        pending = [self._last_write.get(view.storage) for view in views if view.storage_bytes]
        if None in pending:
            return None
        needed: set[int | None] = set()
        while pending:
            index = pending.pop()
            if index is not None and index not in needed:
                pending.extend(self._recorded[index].needs)
            needed.add(index)
        indices = sorted(index for index in needed if index is not None)
        calls = tuple(self._recorded[index].call for index in indices)
        return DeferredTensor(calls, views, reads_blanks=None in needed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":
            return func(*args, **(kwargs or {}))
        args, kwargs = dispatcher.tree_map_only(Tensor, self._fake, (tuple(args), kwargs or {}))
        name = func.overloadpacket.__name__
        if name == "lift_fresh":
            return args[0]
        if torch.Tag.data_dependent_output in func.tags:
            args, kwargs = dispatcher.tree_map_only(Tensor, self._value, (args, kwargs))
            return tracing.for_real(lambda: func(*args, **kwargs))
        result = func(*args, **kwargs)
        if name not in _ALLOCATE and torch.Tag.inplace_view not in func.tags:
            self._add(
                Operator(str(func)),
                args,
                kwargs,
                result,
                written=leaves(dispatcher.written_arguments(func, args, kwargs), Tensor),
                reads_first=name not in _IGNORE_THEIR_FIRST_ARGUMENTS_VALUES,
                is_random=torch.Tag.nondeterministic_seeded in func.tags,
            )
        return result

    def _trunc_normal(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Record `trunc_normal_` as one call, because how often its loop runs depends on the numbers that it draws."""
        self._add(nn.init.trunc_normal_, (tensor, *args), kwargs, tensor, [tensor], reads_first=False, is_random=True)
        torch.autograd.graph.increment_version(tensor)
        return tensor

    def _add(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        written: Sequence[Tensor] = (),
        reads_first: bool = True,
        is_random: bool = False,
    ) -> None:
        if is_random and (leaves((args, kwargs), torch.Generator) or torch.initial_seed() != self._seed):
            raise RuntimeError("it seeds the generator or uses one of its own, which the ranks cannot repeat")
        given = {self._view(tensor).storage for tensor in leaves((args, kwargs), Tensor)}
        results = tuple(None if view.storage in given else view for view in map(self._view, leaves(result, Tensor)))
        changed = [*map(self._view, written), *filter(None, results)]
        if not changed:
            return
        keyword_operands = [value for name, value in kwargs.items() if name != "out"]
        read = leaves((args if reads_first else args[1:], keyword_operands), Tensor)
        read += [tensor for tensor in written if not _fills_its_storage(tensor)]
        needs = frozenset(self._last_write.get(self._view(tensor).storage) for tensor in read if tensor.numel())
        index = len(self._recorded)
        args, kwargs = dispatcher.tree_map_only(Tensor, self._view, (args, kwargs))
        call = DeferredCall(function, args, kwargs, results, self._seed + index if is_random else None)
        self._recorded.append(_RecordedCall(call, needs))
        self._last_write |= {view.storage: index for view in changed}

    def _view(self, tensor: Tensor) -> View:
        if tensor.is_conj() or tensor.is_neg():
            raise RuntimeError("it uses a lazily conjugated tensor; call resolve_conj() on that")
        storage = tensor.untyped_storage()
        number, _ = self._storages.setdefault(id(storage), (len(self._storages), storage))
        offset = int(tensor.storage_offset())
        return View(number, storage.nbytes(), tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    def _fake(self, tensor: Tensor) -> Tensor:
        """The fake for a tensor. A real one, such as `torch.tensor([1, 2])`, is recorded as a copy of its values."""
        if isinstance(tensor, tracing.FakeTensor):
            return tensor
        if id(tensor) not in self._outsiders:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if not tensor.is_meta:
                value = tracing.for_real(lambda: tensor.detach().to("cpu", copy=True))
                self._last_write[self._view(fake).storage] = len(self._recorded)
                self._recorded.append(
                    _RecordedCall(DeferredCall(torch.clone, (value,), {}, (self._view(fake),)), frozenset())
                )
            self._outsiders[id(tensor)] = tensor, fake
        return self._outsiders[id(tensor)][1]

    def _value(self, tensor: Tensor) -> Tensor:
        """Build a tensor's real value now, for `.item()` and its like."""
        if (deferred := self.deferred(tensor)) is None:
            raise RuntimeError("it reads a tensor that nothing has initialized")
        return tracing.for_real(lambda: deferred.build("a tensor that it reads"))


def _fills_its_storage(tensor: Tensor) -> bool:
    densest_first = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.nbytes == tensor.untyped_storage().nbytes() and densest_first.is_contiguous()
