"""`pipe.generate` for a model that is not in place: the model borrows the ranks for as long as it generates."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.capture.places import Unwatched
from pipecompile.compat import dispatcher, generating, subclasses
from pipecompile.driver.session import Session
from pipecompile.driver.weights import Weights
from pipecompile.generation.decoder import Decoder


class Borrower:
    def __init__(self, session: Session, decoder: Decoder) -> None:
        self._session, self._decoder = session, decoder
        self._redirections: dict[tuple[str, nn.Module], _Redirection] = {}
        """They are used again, which keeps the traces' check of the model quick."""
        self._mode: _PresentValues | None = None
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
            mode = _PresentValues(session.weights)
            undo.callback(setattr, self, "_mode", self._mode)
            self._mode = undo.enter_context(mode) if mode.behind else None
            yield

    def call(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_calling:  # the model is being traced
            return subclasses.call_eagerly(module, *args, **kwargs)
        with ExitStack() as undo:
            self._is_calling = True
            undo.callback(setattr, self, "_is_calling", False)
            if self._mode is not None:
                self._mode.__exit__(None, None, None)
                undo.callback(self._mode.__enter__)
            self._session.begin()
            return self._decoder.call(name, args, kwargs)


class _Redirection(Unwatched):
    def __init__(self, borrower: Borrower, name: str, module: nn.Module) -> None:
        self._borrower, self._name, self._module = weakref.proxy(borrower), name, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._borrower.call(self._name, self._module, args, kwargs)


class _PresentValues(dispatcher.TorchDispatchMode):
    """Between its calls `generate` may use weights itself, as to embed an image. It gets the ranks' values for them."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._weights = weights
        self.behind = {id(each.tensor): each for each in weights.records() if each.is_dirty or each.tensor.is_meta}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = dispatcher.tree_map_only(Tensor, self._present, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _present(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.behind:
            return tensor
        with subclasses.as_at_top_level():
            value = self._weights.peek(self.behind[id(tensor)])
            return value.to(torch.device("cpu") if tensor.is_meta else tensor.device, copy=True)
