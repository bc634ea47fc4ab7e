"""Let a rank's programs share their equal constants, such as the scales of quantized weights."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping
from weakref import WeakValueDictionary

from torch import Tensor

from pipecompile.runtime.transport import as_bytes

_HELD: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()
"""By their layout and contents. No program writes to a constant."""


def shared(constants: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same values, in tensors that this process already has wherever it can."""
    return {name: _HELD.setdefault(_identity(tensor), tensor) for name, tensor in constants.items()}


def _identity(tensor: Tensor) -> Hashable:
    contents = as_bytes(tensor.cpu().resolve_conj().resolve_neg()).numpy().data
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), hashlib.sha256(contents).digest()
