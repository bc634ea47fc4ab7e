"""What a model's state dict calls each of its tensors, found without reading one."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from pipecompile.checkpoint.manifest import OURS
from pipecompile.compat import bitsandbytes, tracing
from pipecompile.driver.session import Session
from pipecompile.driver.state_dict import read_state_dict
from pipecompile.errors import CheckpointError


class Keys:
    """A *name* is one of `named_parameters()` or `named_buffers()`. A tied tensor has one name and several *keys*."""

    def __init__(self, session: Session) -> None:
        self._session = session
        tensors = session.weights.in_model
        if lazy := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
            raise CheckpointError(
                f"{lazy[0]} has no shape yet. RunState the model once, so that its lazy modules initialize."
            )
        names = {id(tensor): name for name, tensor in tensors.items()}
        self._state = session.model.state_dict(keep_vars=True)
        self.names = {key: names[id(value)] for key, value in self._state.items() if id(value) in names}
        """By key."""
        first = {name: key for key, name in reversed(self.names.items())}
        self.of = {name: first.get(name, f"{OURS}unlisted.{name}") for name in tensors}
        """By name: the first key, or one of ours for a tensor that the state dict leaves out."""
        self.optional = {names[id(buffer)] for buffer in tracing.unsaved_buffers(session.model)} - first.keys()
        """The names of the non-persistent buffers."""
        self.required = self.names | {key: name for name, key in self.of.items() if name not in self.optional}
        """By key, the names of the tensors that every checkpoint of this model has."""
        quantized = filter(self._state.__contains__, bitsandbytes.quantization_keys(session.model))
        self.quantization: dict[str, Tensor] = {key: self._state[key] for key in quantized}
        """By key, the scales and settings of quantized weights. They never change, so the model's are up to date."""

    def others(self) -> dict[str, Any]:
        """The rest of the state dict: extra state, and what hooks compute. Only for those is the model gathered."""
        keys = [key for key in self._state if key not in self.names and key not in self.quantization]
        is_computed = any(isinstance(self._state[key], Tensor) and not key.endswith("_extra_state") for key in keys)
        state = read_state_dict(self._session) if is_computed else self._state
        return {key: state[key] for key in keys} | self.quantization


def stateful_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those that have extra state."""
    default = nn.Module.get_extra_state
    return {name: module for name, module in model.named_modules() if type(module).get_extra_state is not default}
