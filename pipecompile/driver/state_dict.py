"""Whole-model dictionaries. They pass through the model's own methods, so its hooks and aliases apply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.capture import private
from pipecompile.driver.session import Session


def read_state_dict(session: Session) -> dict[str, Any]:
    with session.model_guard.paused(), private.swapped(session.model, _by_identity(session, _copies(session))):
        return session.model.state_dict()


def write_state_dict(session: Session, state_dict: Mapping[str, Any], strict: bool) -> Any:
    """Nothing reaches the ranks unless the whole dictionary fits."""
    values = _copies(session)
    versions = {name: private.version(value) for name, value in values.items()}
    with private.swapped(session.model, _by_identity(session, values)):
        try:
            result = session.model.load_state_dict(state_dict, strict=strict)
        except RuntimeError as error:
            raise ValueError(f"the state dict does not fit the model, and nothing was loaded. {error}") from None
    session.weights.load({name: value for name, value in values.items() if private.version(value) != versions[name]})
    return result


def _copies(session: Session) -> dict[str, Tensor]:
    weights = session.weights
    originals = weights.in_model
    copies = {}
    with torch.inference_mode(False):
        for name, value in weights.read(originals).items():
            if value.is_meta:
                value = torch.empty_like(value)
            elif name not in weights.holders:
                value = value.to("cpu", copy=True)
            copies[name] = nn.Parameter(value, False) if isinstance(originals[name], nn.Parameter) else value
    return copies


def _by_identity(session: Session, values: Mapping[str, Tensor]) -> dict[int, Tensor]:
    return {id(tensor): values[name] for name, tensor in session.weights.in_model.items()}
