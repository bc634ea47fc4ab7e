"""A lazy call may be compiled later than it was made. It must then find everything as it was."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from pipecompile.capture.places import MISSING, assign
from pipecompile.capture.python_state import Snapshot
from pipecompile.compat.settings import apply_settings, read_settings
from pipecompile.compat.surroundings import only_saved_tensors_hooks, saved_tensors_hooks
from pipecompile.errors import PipeCompileError


class Surroundings:
    """The model's modes and attributes, which parameters are frozen, autocast, hooks, and PyTorch's settings."""

    def __init__(self, snapshot: Snapshot, tensors: Iterable[Tensor], device: torch.device) -> None:
        """`snapshot` is that of a trace which is right for the call."""
        self._snapshot, self._settings = snapshot, read_settings()
        self._requires_grad = [(tensor, tensor.requires_grad) for tensor in tensors]
        self._hooks, kind = saved_tensors_hooks(), device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(torch.autocast(*self._autocast))
            undo.enter_context(only_saved_tensors_hooks(self._hooks))
            undo.callback(apply_settings, read_settings())
            apply_settings(self._settings)
            for tensor, requires_grad in self._requires_grad:
                if tensor.requires_grad != requires_grad:
                    undo.callback(tensor.requires_grad_, not requires_grad)
                    tensor.requires_grad_(requires_grad)
            if self._snapshot.change():
                places = self._snapshot.changed_places()
                undo.callback(assign, {place: place.get() for place in places})
                assign({place: place.holder.saved.get(place.key, MISSING) for place in places})
                if path := self._snapshot.change():
                    raise PipeCompileError(
                        f"{path} has changed since the model was called, and that call has yet to run. Call backward() "
                        "or read the outputs before you change it."
                    )
            yield


def outside_checkpoint() -> AbstractContextManager[None]:
    """A `checkpoint` around a call would collect the trace's tensors. What the ranks recompute is up to the plan."""
    is_inside = any(getattr(hook, "__module__", "") == "torch.utils.checkpoint" for hook in saved_tensors_hooks())
    return only_saved_tensors_hooks(()) if is_inside else nullcontext()
