"""See what a script does with the model's own tensors, and change none of its results.

A watched tensor is the same object with the same memory. Only its class is swapped, for one that tells a `Watcher` of
each use and then runs the function on the plain tensor. Its views and its `.data` are watched with it.

The library's own work runs in `unwatched()`, where every tensor has its plain class again.
"""

from __future__ import annotations

import copy
import sys
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pipecompile.capture.places import Unwatched
from pipecompile.compat import subclasses, tensor_uses, tracing
from pipecompile.compat.tensor_uses import without_overrides

_WATCH = "_pipecompile_watch"
"""The attribute in which a tensor has its `Watch`."""


class Watcher(Protocol):
    def before_read(self, watch: Watch, is_kept: bool) -> None:
        """The values are about to be computed with, or to be kept, as by a state dict, a copy or a pickle."""

    def before_gradient(self, watch: Watch, caller: CodeType) -> None:
        """This code is about to set `grad`, or to find it None."""

    def after_write(self, watch: Watch) -> None: ...


class Watch(Unwatched):
    """Of one tensor of a model, and of those that the script has made from it and that share its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.watchers: list[Watcher] = []
        """One for each pipeline of the model."""
        self.is_written = False
        """In a way that its version may not show, as through `.data`."""
        self.may_be_stale = False
        """For `torch.compile`, which checks it before each call and cannot ask a watcher."""
        self._aliases: dict[int, weakref.ref[Tensor]] = {}
        self._holders: list[_Source | _Arrays] = []
        """Of its memory, which cannot be watched. They are asked for writes instead."""
        _watches.add(self)
        _attach(tensor, self)

    @staticmethod
    def of(tensor: Tensor) -> Watch | None:
        """Also for an alias."""
        return vars(tensor).get(_WATCH)

    @staticmethod
    def begin(tensor: Tensor, watcher: Watcher) -> Watch | None:
        """None for a tensor of another class, such as a quantized weight."""
        if _PLAIN.get(type(tensor), type(tensor)) not in _WATCHED or tensor.layout != torch.strided:
            return None
        watch = Watch.of(tensor)
        if watch is None or watch.tensor is not tensor:
            stop_watching(tensor)
            watch = Watch(tensor)
        watch.watchers.append(watcher)
        return watch

    def end(self, watcher: Watcher) -> None:
        if watcher in self.watchers:
            self.watchers.remove(watcher)
        if not self.watchers:
            _watches.discard(self)
            if Watch.of(self.tensor) is self:
                stop_watching(self.tensor)

    def settle(self) -> None:
        """Let the tensor's version show every write so far."""
        for holder in list(self._holders):
            if not holder.is_alive:
                self._holders.remove(holder)
            self.is_written |= holder.has_written()
        if self.is_written:
            self.is_written = False
            torch.autograd.graph.increment_version(self.tensor)

    def add_alias(self, alias: Tensor) -> None:
        aliases, key = self._aliases, id(alias)
        aliases[key] = weakref.ref(alias, lambda _: aliases.pop(key, None))
        _attach(alias, self)

    def add_source(self, source: Tensor) -> None:
        """The tensor has been given this one's memory."""
        self._holders = [_Source(source)]

    def add_array(self, array: Any) -> None:
        if not self._holders or not isinstance(arrays := self._holders[-1], _Arrays):
            self._holders.append(arrays := _Arrays(self.tensor))
        arrays.add(array)

    def _aliases_alive(self) -> list[Tensor]:
        return [alias for reference in list(self._aliases.values()) if (alias := reference()) is not None]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy that is made within `unwatched()` has None in this place."""
        return type(None), ()


class _Source:
    """A tensor that was assigned to `.data`. It counts its writes in a version of its own."""

    is_alive = True

    def __init__(self, source: Tensor) -> None:
        self._source = source.detach()
        self._version = tracing.version(self._source)

    def has_written(self) -> bool:
        before, self._version = self._version, tracing.version(self._source)
        return self._version != before


class _Arrays:
    """NumPy counts no writes, so all of the tensor is read, for as long as an array of it lives."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._checksum = self._measure()

    @property
    def is_alive(self) -> bool:
        return bool(self._arrays)

    def add(self, array: Any) -> None:
        self._arrays[id(array)] = array

    def has_written(self) -> bool:
        before, self._checksum = self._checksum, self._measure()
        return self._checksum != before

    def _measure(self) -> int:
        return zlib.crc32(subclasses.plain_data(self._tensor).contiguous().view(-1).view(torch.uint8).numpy().data)


_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
_pauses = 0
"""How many `unwatched()` are open, in all threads."""
_pausing = threading.RLock()


@contextmanager
def unwatched() -> Iterator[None]:
    """For the library's own use of any model. It also decorates a function."""
    global _pauses
    try:
        with _pausing:
            _pauses += 1
            if _pauses == 1:
                _swap_all(_PLAIN)
                for watch in [watch for watch in _watches if watch.is_written or watch._holders]:
                    watch.settle()
        yield
    finally:
        with _pausing:
            _pauses -= 1
            if not _pauses:
                _swap_all(_WATCHED)


def stop_watching(tensor: Tensor) -> None:
    """It is a plain tensor from now on. So are its aliases, unless it is one itself."""
    if (watch := Watch.of(tensor)) is None:
        return
    tensors = [tensor]
    if watch.tensor is tensor:
        with without_overrides():
            watch.settle()
        tensors += watch._aliases_alive()
        watch.watchers.clear()
        _watches.discard(watch)
    for each in tensors:
        watch._aliases.pop(id(each), None)
        vars(each).pop(_WATCH, None)
    _swap(tensors, _PLAIN)


def report_reads(tensors: Iterable[Tensor], is_kept: bool = False) -> None:
    with without_overrides():
        for watch in _watches_of(tensors):
            for watcher in list(watch.watchers):
                watcher.before_read(watch, is_kept)


def _report_writes(tensors: Iterable[Tensor]) -> None:
    with without_overrides():
        for watch in _watches_of(tensors):
            watch.is_written, watch.may_be_stale = True, False
            for watcher in list(watch.watchers):
                watcher.after_write(watch)


def _watches_of(tensors: Iterable[Tensor]) -> list[Watch]:
    """An alias is left behind when the tensor gets other memory."""
    found = ((tensor, watch) for tensor in tensors if (watch := Watch.of(tensor)) is not None)
    return [
        watch for tensor, watch in found if tensor is watch.tensor or tensor_uses.shares_memory(tensor, watch.tensor)
    ]


def _attach(tensor: Tensor, watch: Watch) -> None:
    vars(tensor)[_WATCH] = watch
    if not _pauses:
        _swap([tensor], _WATCHED)


def _swap(tensors: Iterable[Tensor], classes: dict[type, type]) -> None:
    for tensor in tensors:
        if (kind := classes.get(type(tensor))) is not None:
            tensor.__class__ = kind


def _swap_all(classes: dict[type, type]) -> None:
    watches = list(_watches)
    _swap([watch.tensor for watch in watches], classes)
    _swap([alias for watch in watches if watch._aliases for alias in watch._aliases_alive()], classes)


@contextmanager
def _as_plain(tensors: list[Tensor]) -> Iterator[None]:
    try:
        _swap(tensors, _PLAIN)
        yield
    finally:
        _swap([tensor for tensor in tensors if Watch.of(tensor) and not _pauses], _WATCHED)


def _watched_among(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, WatchedTensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _watched_among(value)
    return found


class WatchedTensor(Tensor):
    """A buffer, or an alias. The results of its functions are plain tensors, unless they share its memory."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, tensor_uses.name_of(func)
        if name in tensor_uses.METADATA or not (operands := _watched_among([args, *kwargs.values()])):
            with without_overrides():
                return func(*args, **kwargs)

        if not torch.compiler.is_dynamo_compiling():
            return _run(func, name, operands, args, kwargs)
        tensor_uses.allow_in_compiled_graphs(WatchedTensor)
        if any(getattr(each, _WATCH).may_be_stale for each in operands):
            return torch.compiler.disable(_run)(func, name, operands, args, kwargs)  # a graph could not warn
        with without_overrides():
            return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        """What `p.data.copy_(x)` or `p.data.shape` does with the values shows only at the next name."""
        if not tensor_uses.takes_attribute_next(sys._getframe(1)):
            report_reads([self])
        with _as_plain([self]):
            _follow_memory(self, "data", alias := self.data)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:  # as in a `model.to` that has nothing to do
            return
        with _as_plain(_watched_among([self, value])):
            is_same = isinstance(value, Tensor) and _placement(value) == _placement(self)
            if not is_same and isinstance(value, Tensor):
                report_reads([value])
            self.data = value
            if not is_same and (watch := Watch.of(self)) is not None and watch.tensor is self:
                watch.add_source(value)
        if not is_same:
            _report_writes([self])

    def detach(self) -> Tensor:
        report_reads([self], is_kept=True)
        is_for_parameter = sys._getframe(1).f_code is tensor_uses.NEW_PARAMETER
        with _as_plain([self]):
            alias = self.detach()
            if is_for_parameter and isinstance(self, nn.Parameter):
                alias.__class__ = nn.Parameter
            _follow_memory(self, "detach", alias)
        return alias

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with _copied(self):
            return copy.deepcopy(self, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _copied(self):
            return copy.copy(self).__reduce_ex__(protocol)  # a pickler reads the attributes after this has returned


class WatchedParameter(WatchedTensor, nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For `type(p)(value)`."""
        return nn.Parameter(*args, **kwargs)

    @property
    def grad(self) -> Tensor | None:
        with without_overrides():
            if (gradient := subclasses.local_grad(self)) is None:
                _report_gradient(self, sys._getframe(1).f_code)
        return gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        with without_overrides():
            if subclasses.local_grad(self) is None:
                _report_gradient(self, sys._getframe(1).f_code)
            subclasses.set_local_grad(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __repr__(self) -> str:  # type: ignore[override]
        report_reads([self])
        with _as_plain([self]):
            return repr(self)


_WATCHED: dict[type, type] = {Tensor: WatchedTensor, nn.Parameter: WatchedParameter}
_PLAIN = {watched: plain for plain, watched in _WATCHED.items()}


def _run(func: Any, name: str, operands: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
    read = _watched_among(tensor_uses.read_arguments(name, args, kwargs))
    if name not in tensor_uses.CONVERTING:
        report_reads(read)
    with _as_plain(operands):
        versions = list(map(tracing.version, operands))
        result = func(*args, **kwargs)
        written = [each for each, old in zip(operands, versions, strict=True) if tracing.version(each) != old]
        if name.startswith("_fused_"):  # an optimizer's kernel, which need not raise the versions
            written += [each for each in operands if any(each is weight for weight in args[0])]
        _follow_memory(operands[0], name, result)
    if name in tensor_uses.CONVERTING and isinstance(result, Tensor) and result is not args[0]:
        report_reads(read)
    _report_writes(written)
    return result


def _report_gradient(parameter: Tensor, caller: CodeType) -> None:
    if (watch := Watch.of(parameter)) is not None and watch.tensor is parameter:
        for watcher in list(watch.watchers):
            watcher.before_gradient(watch, caller)


def _follow_memory(operand: Tensor, name: str, result: Any) -> None:
    """Watch those results that share the operand's memory."""
    if (watch := Watch.of(operand)) is None:
        return
    with without_overrides():
        if name in tensor_uses.EXPOSING:
            watch.add_array(result)
        for each in result if isinstance(result, tuple) else [result]:
            if type(each) in _WATCHED and Watch.of(each) is None and tensor_uses.shares_memory(each, operand):
                watch.add_alias(each)


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@contextmanager
def _copied(tensor: Tensor) -> Iterator[None]:
    """In here it has no trace of being watched."""
    report_reads([tensor], is_kept=True)
    with _as_plain([tensor]):
        watch = vars(tensor).pop(_WATCH, None)
        try:
            yield
        finally:
            if watch is not None:
                vars(tensor)[_WATCH] = watch
