"""`pipe.generate` for a model that is not in place: the model borrows the ranks for as long as it generates."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipecompile.capture.places import Unwatched
from pipecompile.compat import dispatcher, generating, subclasses, tensor_uses
from pipecompile.driver.records import TensorRecord
from pipecompile.driver.session import Session
from pipecompile.driver.weights import Weights
from pipecompile.generation.decoder import Decoder


class Borrower:
    def __init__(self, session: Session, decoder: Decoder) -> None:
        self._session, self._decoder = session, decoder
        self._redirections: dict[tuple[str, nn.Module], _Redirection] = {}
        """They are used again, which keeps the traces' check of the model quick."""
        self._modes = ExitStack()
        self._is_calling = False

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        session = self._session
        called = {session.model, *generating.called_by_generate(session.model)}
        with ExitStack() as undo:
            for name, module in session.model.named_modules():
                if module in called:
                    redirection = self._redirections.setdefault((name, module), _Redirection(self, name, module))
                    undo.callback(subclasses.intercept_calls, module, subclasses.interceptor_of(module))
                    subclasses.intercept_calls(module, redirection)
            undo.callback(self._modes.close)
            self._show_present_values()
            yield

    def call(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_calling:  # the model is being traced
            return subclasses.call_eagerly(module, *args, **kwargs)
        with ExitStack() as undo:
            self._is_calling = True
            undo.callback(setattr, self, "_is_calling", False)
            self._modes.close()
            undo.callback(self._show_present_values)  # the call may update buffers
            self._session.begin()
            return self._decoder.call(name, args, kwargs)

    def _show_present_values(self) -> None:
        """Between its calls `generate` may use the model's tensors itself, as to embed an image or to reset a state."""
        self._modes.close()
        weights = self._session.weights
        if stale := [each for each in weights.records() if each.is_dirty and not each.tensor.is_meta]:
            self._modes.enter_context(_CopyingBack(weights, stale))
        if meta := [each for each in weights.records() if each.tensor.is_meta]:
            self._modes.enter_context(_PresentValues(weights, meta))


class _Redirection(Unwatched):
    def __init__(self, borrower: Borrower, name: str, module: nn.Module) -> None:
        self._borrower, self._name, self._module = weakref.proxy(borrower), name, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._borrower.call(self._name, self._module, args, kwargs)


class _CopyingBack(TorchFunctionMode):
    """A stale tensor gets the ranks' value before it is used. So its views work, and the next call takes a write."""

    def __init__(self, weights: Weights, records: Iterable[TensorRecord]) -> None:
        super().__init__()
        self._weights, self._records = weights, {id(record.tensor): record for record in records}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if tensor_uses.name_of(func) not in tensor_uses.METADATA:
            for value in subclasses.leaves_of((args, kwargs)):
                if (record := self._records.pop(id(value), None)) is not None:
                    with subclasses.as_at_top_level():
                        record.tensor.copy_(self._weights.peek(record))
                        record.mark_clean()
        return func(*args, **kwargs or {})


class _PresentValues(dispatcher.TorchDispatchMode):
    """A tensor on the meta device cannot take a value, so each operator gets the ranks' in its place."""

    def __init__(self, weights: Weights, records: Iterable[TensorRecord]) -> None:
        super().__init__()
        self._weights, self._records = weights, {id(record.tensor): record for record in records}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = dispatcher.tree_map_only(Tensor, self._present, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _present(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._records:
            return tensor
        with subclasses.as_at_top_level():
            return self._weights.peek(self._records[id(tensor)]).to("cpu", copy=True)
