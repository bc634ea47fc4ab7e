"""Whole-model dictionaries. They pass through the model's own methods, so its hooks and aliases apply."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.compat import tracing
from pipecompile.driver.session import Session


def read_state_dict(session: Session) -> dict[str, Any]:
    """A meta model's parameters stay Parameters, so that `load_state_dict(assign=True)` keeps tied ones tied."""
    tensors = session.weights.in_model
    is_meta = any(tensor.is_meta for tensor in tensors.values())
    unsaved = set(map(id, tracing.unsaved_buffers(session.model)))
    unread = [name for name in tensors if id(tensors[name]) in unsaved and not session.weights.has_value(name)]
    with tracing.swapped(session.model, _by_identity(session, _copies(session, unread))):
        return session.model.state_dict(keep_vars=is_meta)


def write_state_dict(session: Session, state_dict: Mapping[str, Any], strict: bool) -> Any:
    """Nothing reaches the ranks unless the whole dictionary fits."""
    weights = session.weights
    # Unless a hook may look at the old values, a meta model's need not be gathered. Unwritten memory costs nothing.
    has_hooks = any(map(tracing.has_own_loading, session.model.modules()))
    meta = (name for name, tensor in weights.in_model.items() if tensor.is_meta)
    values = _copies(session, [name for name in meta if not (has_hooks and weights.has_value(name))])
    versions = {name: tracing.version(value) for name, value in values.items()}
    with tracing.swapped(session.model, _by_identity(session, values)):
        try:
            result = session.model.load_state_dict(state_dict, strict=strict)
        except RuntimeError as error:
            raise ValueError(f"the state dict does not fit the model, and nothing was loaded. {error}") from None
    weights.load({name: value for name, value in values.items() if tracing.version(value) != versions[name]})
    return result


def copy_to_model(session: Session) -> None:
    weights = session.weights
    with torch.inference_mode(False), torch.no_grad():
        for name, value in _copies(session).items():
            if (tensor := weights.in_model[name]).is_meta:
                tracing.become(tensor, value)
            else:
                tensor.copy_(value)
    for record in weights.records():
        record.mark_clean()


def _copies(session: Session, unread: Collection[str] = ()) -> dict[str, Tensor]:
    """The present values on the CPU; for those that are `unread`, uninitialized memory."""
    weights = session.weights
    originals = weights.in_model
    with torch.inference_mode(False):
        copies = {name: torch.empty_like(originals[name], device="cpu") for name in unread}
        for name, value in weights.read([name for name in originals if name not in copies]).items():
            is_fresh = weights[name].is_placed or weights[name].is_deferred
            copies[name] = value if is_fresh else value.to("cpu", copy=True)
        return {
            name: nn.Parameter(copies[name], False) if isinstance(original, nn.Parameter) else copies[name]
            for name, original in originals.items()
        }


def _by_identity(session: Session, values: Mapping[str, Tensor]) -> dict[int, Tensor]:
    return {id(tensor): values[name] for name, tensor in session.weights.in_model.items()}
