"""`torch.save` and `torch.load` for data that can be read back without running code that the file names."""

from __future__ import annotations

import io
import pickle
import re
from collections import defaultdict, deque
from pathlib import PosixPath, PurePosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_ARRAY, _SCALAR = np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]
_ALSO_ALLOWED: list[Any] = [
    *(bool, bytes, defaultdict, deque, dict, float, frozenset, int, list, range, slice, str, tuple),
    *(PosixPath, PurePosixPath, np.dtype, np.ndarray),
    *{type(np.dtype(code)) for code in np.typecodes["All"]},
    # Under the names of every release, so that a checkpoint outlives an upgrade.
    *((_ARRAY, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((path, f"{at}.{path.__name__}") for path in (PosixPath, PurePosixPath) for at in ("pathlib", "pathlib._local")),
]


class _PlainPickler(pickle.Pickler):
    """PyTorch's restricted unpickler fills only lists and dictionaries, so these two come filled."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is deque:
            return deque, (list(value), value.maxlen)
        if type(value) is defaultdict:
            return defaultdict, (value.default_factory, dict(value))
        return NotImplemented


def dumps(value: Any, what: str) -> bytes:
    """Raises TypeError for a value that `loads` would refuse."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_PlainPickler))
        loads(stream.getvalue())
    except Exception as error:  # pickling runs the value's own code
        raise TypeError(
            f"{what} cannot be saved: {reason(error)}. Use tensors, arrays, numbers, strings and containers of them, "
            "as in scheduler.state_dict() or dataclasses.asdict(config). Or allow a class, before saving and before "
            "loading, with torch.serialization.add_safe_globals([TheClass])."
        ) from None
    return stream.getvalue()


def loads(data: bytes) -> Any:
    allowed = torch.serialization.get_safe_globals()  # leaving the block must not take these away
    with torch.serialization.safe_globals([kind for kind in _ALSO_ALLOWED if kind not in allowed]):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def reason(error: Exception) -> str:
    if found := re.search(r"GLOBAL (\S+)", str(error)):
        return f"loading it would run {found[1]}"
    return str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0].rstrip(".")
