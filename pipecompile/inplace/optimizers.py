"""Let a plain optimizer step a model in place.

A hook before each `step()` does the update on the ranks. The optimizer's own code then runs on a copy of itself that
lacks the model's parameters, and so steps only those that are in this process, if it has any.

An optimizer that no rank could run, such as L-BFGS, is left alone. It works on the handles: right, and slow.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pipecompile.compat import optimizers as compat
from pipecompile.compat.bitsandbytes import settle_overrides
from pipecompile.compat.subclasses import outside_torch_compile
from pipecompile.driver.optimizer import MASTER_WEIGHT, PipelineOptimizer, undo_rounding
from pipecompile.driver.optimizer_spec import only_begins_with_closure
from pipecompile.driver.session import Session
from pipecompile.errors import OnceWarner, PipeCompileError
from pipecompile.inplace.handles import Handle
from pipecompile.launch.interrupts import uninterrupted

MUCH_TO_FETCH = 10**8
"""Bytes of parameters, from which on an optimizer that steps in this process is worth a warning."""
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Optimizers:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._on_ranks: weakref.WeakKeyDictionary[Optimizer, PipelineOptimizer | None] = weakref.WeakKeyDictionary()
        """None for one that has to step in this process."""
        self._hooks: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()
        self._loading: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._begins_with_closure: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._warn_once = OnceWarner()
        # PyTorch's table of hooks must not keep the model alive.
        notice = weakref.WeakMethod(self._notice)
        self._handle = register_optimizer_step_pre_hook(lambda *arguments: (notice() or _ignore)(*arguments))

    def adopt(self, optimizer: Optimizer) -> None:
        """Before its first step, so that `load_state_dict` does not round the state of master weights."""
        if optimizer not in self._loading:
            self._loading.add(optimizer)
            loaded: list[Any] = []
            precision = self._session.precision
            optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: loaded.append(state_dict))
            optimizer.register_load_state_dict_post_hook(lambda own: undo_rounding(own, loaded.pop(), precision))

    def on_ranks(self, optimizer: Optimizer) -> PipelineOptimizer | None:
        """Its part for the model's parameters, with its present groups and settings."""
        groups = [{**group, "params": list(filter(self._is_ours, group["params"]))} for group in optimizer.param_groups]
        part = self._on_ranks.get(optimizer)
        if optimizer not in self._on_ranks or (part is not None and part.state is not optimizer.state):
            return self._start(optimizer, groups)
        if part is not None:
            part.param_groups[:] = groups
            vars(part.original).update(compat.own_attributes(optimizer))
        return part

    def for_checkpoint(self, optimizer: Any) -> Any:
        """What is not an optimizer is left for the checkpoint to refuse."""
        if not isinstance(optimizer, Optimizer):
            return optimizer
        is_whole = all(self._is_ours(parameter) for group in optimizer.param_groups for parameter in group["params"])
        if not is_whole or (part := self.on_ranks(optimizer)) is None:
            raise ValueError(
                f"this {type(optimizer).__name__} does not step on the ranks alone, so they cannot save it. Pass its "
                "state_dict() in extra=."
            )
        return part

    def show_loaded(self, optimizers: Iterable[Optimizer]) -> None:
        """After their parts have taken a checkpoint's state."""
        for optimizer in optimizers:
            part = self._on_ranks[optimizer]
            assert part is not None
            optimizer.state = part.state
            self._show_changes(optimizer, part)

    def close(self, with_state: bool) -> None:
        self._handle.remove()
        for handle in self._hooks.values():
            handle.remove()
        for optimizer, part in self._on_ranks.items():
            if part is not None and part.state is optimizer.state and with_state:
                optimizer.state = _without_masters(optimizer.state.copy())

    def _is_ours(self, tensor: Tensor) -> bool:
        return (
            isinstance(tensor, Handle)
            and bool(tensor.record)
            and tensor.view_of.source.sources.session is self._session
        )

    @outside_torch_compile
    def _notice(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """This runs first, for every optimizer. Ours has to come after the optimizer's own hooks."""
        if isinstance(optimizer, PipelineOptimizer):
            return
        if any(self._is_ours(parameter) for group in optimizer.param_groups for parameter in group["params"]):
            if (earlier := self._hooks.get(optimizer)) is not None:
                earlier.remove()
            self._hooks[optimizer] = optimizer.register_step_pre_hook(self._step)

    @outside_torch_compile
    def _step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        rest, *others = args  # another model in place may have taken its own parameters out already
        if self._on_ranks.get(optimizer, True) is None:
            return None
        closure: Callable[[], Any] | None = others[0] if others else kwargs.get("closure")
        if closure is not None and (self.on_ranks(optimizer) is None or not self._can_call_closure(optimizer)):
            return None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            others, kwargs = [], kwargs | {"closure": lambda: loss}

        session = self._session
        with uninterrupted():
            session.begin()
            if session.latest is None or not session.weights.shards or (part := self.on_ranks(optimizer)) is None:
                return (rest, *others), kwargs  # no rank has a weight yet
            if not all(record.is_placed for record in session.weights.records() if record.is_handle):
                session.weights.place(session.latest)
                session.begin()
            groups = [
                group | {"params": [p for p in group["params"] if not self._is_ours(p)]} for group in rest.param_groups
            ]
            rest = compat.copy_of(rest, groups, part.state.here)
            part.update()
            self._show_changes(optimizer, part)
        return (rest, *others), kwargs

    def _can_call_closure(self, optimizer: Optimizer) -> bool:
        """Whether that may be done here, before the ranks step."""
        if optimizer not in self._begins_with_closure:
            self._begins_with_closure[optimizer] = only_begins_with_closure(optimizer)
        if not self._begins_with_closure[optimizer]:
            self._note_stepping_here(optimizer, f"{type(optimizer).__name__} calls its closure within its step.")
        return self._begins_with_closure[optimizer]

    def _note_stepping_here(self, optimizer: Optimizer, reason: object) -> None:
        if self._session.precision.master_weights:
            raise PipeCompileError(f"master weights need an optimizer that steps on the ranks. {reason}") from None
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if sum(parameter.nbytes for parameter in filter(self._is_ours, parameters)) > MUCH_TO_FETCH:
            self._warn_once(f"the optimizer steps in this process, which is exact but slow. {reason}")

    def _start(self, optimizer: Optimizer, groups: list[dict[str, Any]]) -> PipelineOptimizer | None:
        self._check_masters(optimizer)
        self.adopt(optimizer)
        try:
            settle_overrides(optimizer)
            part = PipelineOptimizer(compat.copy_of(optimizer, groups, dict(optimizer.state)), self._session)
        except ValueError as reason:
            self._note_stepping_here(optimizer, reason)  # with master weights, every step raises
            self._on_ranks[optimizer] = None
            return None
        self._on_ranks[optimizer], optimizer.state = part, part.state
        return part

    def _show_changes(self, optimizer: Optimizer, part: PipelineOptimizer) -> None:
        """What it has written on the ranks to its own attributes and groups."""
        part.follow_ranks()
        for group, own in zip(optimizer.param_groups, part.param_groups, strict=True):
            group.update({key: value for key, value in own.items() if key not in ("params", "param_names")})
            torch.autograd.graph.increment_version(own["params"])
        vars(optimizer).update(compat.own_attributes(part.original))

    def _check_masters(self, optimizer: Optimizer) -> None:
        for parameter, state in optimizer.state.items():
            with suppress(KeyError, TypeError):
                if self._session.precision.has_master(parameter) and state[MASTER_WEIGHT].dtype == parameter.dtype:
                    raise PipeCompileError(
                        "load_state_dict() has rounded the optimizer's master weights to 16 bits. Call "
                        "pipe.optimizer(opt) first, and load the state again."
                    )


def _without_masters(state: Any) -> Any:
    """A plain optimizer needs its state in its parameters' dtype."""
    for parameter, entries in state.items():
        if isinstance(entries, dict) and entries.pop(MASTER_WEIGHT, None) is not None:
            entries.update(
                {key: v.to(parameter.dtype) for key, v in entries.items() if isinstance(v, Tensor) and v.ndim}
            )
        if isinstance(entries, dict) and isinstance(parameter, Tensor):
            entries.update(
                {key: v.to(parameter.device) for key, v in entries.items() if isinstance(v, Tensor) and v.ndim}
            )
    return state


def _ignore(*arguments: Any) -> None:
    pass
