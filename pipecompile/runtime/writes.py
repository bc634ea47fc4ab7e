"""Find which of some tensors a piece of code writes to. Their version counters would miss a write through `.data`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pipecompile.compat.dispatcher import TorchDispatchMode, written_arguments


class WriteWatch(TorchDispatchMode):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors
        self._storages = {key: tensor.untyped_storage() for key, tensor in tensors.items()}
        self._written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        for written in written_arguments(func, args, kwargs or {}):
            for tensor in written if isinstance(written, (list, tuple)) else [written]:
                if isinstance(tensor, Tensor) and not tensor.is_sparse:
                    self._written.add(tensor.untyped_storage().data_ptr())
        return func(*args, **(kwargs or {}))

    def written(self) -> list[str]:
        """The keys of those that have been written to, or given other memory."""
        return [
            key
            for key, storage in self._storages.items()
            if storage.data_ptr() in self._written or self._tensors[key].untyped_storage() is not storage
        ]
