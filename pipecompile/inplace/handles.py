"""The tensors of a model in place. Each stands for a weight, a buffer or a gradient that only the ranks have."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from pipecompile.compat import dispatcher, subclasses
from pipecompile.driver.records import TensorRecord
from pipecompile.driver.stand_ins import StandIn, from_shape, needs_only_shape, plain
from pipecompile.errors import PipeCompileError
from pipecompile.inplace import operators
from pipecompile.inplace.sources import Source, SourceView

aten = torch.ops.aten


class Handle(StandIn):
    """Its views, such as `.data` and the entries of a state dict, are handles too. So writes to them take effect."""

    view_of: SourceView
    _gradient: weakref.ref[Handle] | None = None
    _gradient_source: weakref.ref[Source] | None = None

    @classmethod
    def of(cls, view: SourceView) -> Handle:
        handle = cls.like(view.layout, view.source.device)
        handle.view_of = view
        return handle

    @classmethod
    def dispatch(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator is aten.detach.default:
            return cls.of(args[0].view_of)
        if needs_only_shape(operator):
            return from_shape(operator, args, kwargs)
        if operator.is_view and isinstance(args[0], Handle) and not args[0].is_complex():
            source = args[0].view_of.source
            layouts = operator(args[0].view_of.layout, *args[1:], **kwargs)
            return dispatcher.tree_map_only(Tensor, lambda layout: cls.of(SourceView(source, layout)), layouts)
        if torch.Tag.inplace_view in operator.tags and operator is not aten.detach_.default:
            raise PipeCompileError(
                f"{operator.overloadpacket.__name__}() cannot change the shape or the memory of a model in place. "
                "Assign the new tensor to the parameter's .data."
            )
        views = tuple(map(_as_view, args)), {name: _as_view(value) for name, value in kwargs.items()}
        result = operators.run(operator, *views)
        if not dispatcher.is_mutable(operator) or result is None:
            return result
        handles = {each.view_of: each for each in subclasses.leaves_of((args, kwargs)) if isinstance(each, Handle)}
        return dispatcher.tree_map_only(SourceView, handles.__getitem__, result)

    def local(self) -> Tensor | None:
        source = self.view_of.source
        is_pending = source.released is None and not source.is_gradient and isinstance(source.record.pending, Tensor)
        return source.record.pending if is_pending else None  # type: ignore[return-value]

    def plain(self) -> Tensor:
        return self.view_of.of(self.view_of.source.lend())

    def pinned(self) -> Tensor:
        value = self.plain()
        self.view_of.source.sources.pinned.append(lambda: value)
        return value

    def take_memory(self) -> None:
        handle = weakref.ref(self)

        def give_back() -> None:
            if isinstance(alive := handle(), Handle):
                alive._show(alive.view_of)

        subclasses.set_layout(self, self.plain())
        self.view_of.source.sources.pinned.append(give_back)

    @property
    def record(self) -> TensorRecord | None:
        """If this is the model's own tensor, and not a view of it or a gradient."""
        record = self.view_of.source.record
        return record if record.tensor is self else None

    # The data

    @property
    def data(self) -> Tensor:
        return subclasses.plain_data(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """As in eager, earlier views keep the old value."""
        sources, record = self.view_of.source.sources, self.view_of.source.record
        if isinstance(value, Handle):
            if value.view_of.source is self.view_of.source and value.view_of.is_whole and self.view_of.is_whole:
                return
            _check_not_shared(self, value.view_of.source)
        value, owner = plain(value), record.tensor
        is_gradient = isinstance(owner, Handle) and owner._gradient is not None and owner._gradient() is self
        source, earlier = Source(sources, record, value, is_gradient), weakref.ref(self.view_of.source)
        if not is_gradient and self.record is None:
            source.released = torch.empty_like(source.layout, device=source.device).copy_(value)
            self._show(SourceView(source, source.layout))
            return
        sources.before_write(source)
        self._show(SourceView(source, source.layout))
        _release(earlier)
        if is_gradient:
            owner._gradient_source = weakref.ref(source)  # type: ignore[attr-defined]
        source.write(value)
        source.follow(value)

    def _show(self, view: SourceView) -> None:
        subclasses.set_layout(self, Handle.like(view.layout, view.source.device))
        self.view_of = view

    # The gradient

    @property
    def grad(self) -> Tensor | None:
        record, sources = self.record, self.view_of.source.sources
        if record is None or not record.is_placed:
            return subclasses.local_grad(self)
        if subclasses.local_grad(self) is not None:
            sources.collect_gradients([record])
        if not sources.has_gradient(record):
            return None
        if (handle := self._gradient() if self._gradient else None) is None:
            source = self.gradient_source()
            handle = Handle.of(SourceView(source, source.layout))
            self._gradient = weakref.ref(handle)
        return handle

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        record, sources = self.record, self.view_of.source.sources
        if record is None or not record.is_placed:
            subclasses.set_local_grad(self, value)
            return
        present = self._gradient_source
        if isinstance(value, Handle) and present and value.view_of.source is present() and value.view_of.is_whole:
            return
        if value is not None:
            if value.shape != self.shape:
                raise RuntimeError(f"a gradient of shape {list(value.shape)} does not fit {record.name}")
            value = plain(value)
        self.forget_gradient()
        subclasses.set_local_grad(self, None)
        sources.clear_gradient(record)
        if value is not None:
            source = self.gradient_source()
            source.write(value)
            source.follow(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    @property
    def grad_dtype(self) -> torch.dtype | None:
        return self.own_grad_dtype or self.dtype

    @grad_dtype.setter
    def grad_dtype(self, dtype: torch.dtype | None) -> None:
        self.own_grad_dtype = dtype

    def forget_gradient(self) -> None:
        """Before it is cleared. The handles that the script still has of it keep its value."""
        if self._gradient_source is not None and self.view_of.source.sources.has_gradient(self.view_of.source.record):
            _release(self._gradient_source)
        self._gradient = self._gradient_source = None

    def gradient_source(self) -> Source:
        """It lives only while the script has a handle of it. So a gradient that nobody holds is cleared unfetched."""
        if self._gradient_source and (alive := self._gradient_source()) is not None:
            return alive
        own = self.view_of.source
        source = Source(own.sources, own.record, own.layout.to(own.sources.session.precision.visible_dtype(self)), True)
        source.device, self._gradient_source = own.device, weakref.ref(source)
        return source


subclasses.allow_foreach(Handle)


def _as_view(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return list(map(_as_view, argument))
    return argument.view_of if isinstance(argument, Handle) else argument


def _check_not_shared(handle: Handle, source: Source) -> None:
    is_another_weight = source.released is None and not source.is_gradient and source.record is not handle.record
    if handle.record and is_another_weight:
        raise PipeCompileError(
            f"{handle.record.name} cannot share memory with {source.record.name}. Assign a clone(), or tie the two by "
            "using one Parameter in both places."
        )


def _release(source: weakref.ref[Source]) -> None:
    if (alive := source()) is not None and alive.released is None:
        alive.release()
