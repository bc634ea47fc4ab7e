"""Give the caller's tensors the model's writes, and refuse inputs whose shared memory the ranks could not follow.

Each rank gets its own copy of an input. So a write to one would not show in another that overlaps it:

    pipe.step(tokens[:, :-1], tokens[:, 1:])      with labels.clamp_(max=2) in forward

Any batch may be laid out so, whatever the traced one was, and these checks run before every call.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Reader
from pipecompile.capture.trace import Trace
from pipecompile.compat import tracing
from pipecompile.compat.subclasses import RemoteTensor
from pipecompile.driver.weights import Weights
from pipecompile.errors import CaptureError
from pipecompile.utils.addresses import extent

MOST_LOST_WRITES = 256
"""That are remembered for one storage, such as a data set from which batches are sliced."""
_MOST_WORK: Any = 10**5
"""For NumPy's exact test of overlap. Layouts that need more count as overlapping."""


def check_aliases(trace: Trace, batch: Batch, weights: Weights) -> None:
    effects = trace.effects
    for name, write in effects.written_inputs.items():
        for other, tensor in _tensors_beside(name, trace, batch, weights):
            if overlap(batch.tensors[name], tensor):
                raise CaptureError(
                    f"the model writes to input {name!r} at {write.origin}, and that shares memory with {other}, which "
                    "would not see the write. Pass a clone, or compute a new tensor there."
                )

    by_storage = {_storage(tensor): name for name, tensor in batch.tensors.items() if tensor.numel()}
    for record in weights.records():
        if record.is_dirty or record.name in effects.updated_buffers:
            name = by_storage.get(_storage(record.tensor), "")
            if name and (record.name in effects.updated_buffers or record.is_stale(record.tensor)):
                raise CaptureError(
                    f"input {name!r} shares memory with {record.name}, which changes on the ranks and not in the "
                    "model. Read it inside forward, or pass its value from pipe.state_dict()."
                )

    for name, tensor in batch.tensors.items():
        if effects.tests_identity and trace.snapshot.reaches(tensor):
            raise CaptureError(
                f"input {name!r} is a tensor that the model also holds, and the model compares objects with `is` at "
                f"{effects.tests_identity}. In a trace the two are different objects. Pass a flag to choose the "
                "branch, or pass a clone."
            )


def _tensors_beside(name: str, trace: Trace, batch: Batch, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    for other in sorted({*trace.effects.read_inputs, *trace.effects.written_inputs} - {name}):
        yield f"input {other!r}", batch.tensors[other]
    for record in weights.records():
        if not record.is_handle:
            yield record.name, record.tensor
    for constant in trace.constants.values():
        yield "a tensor that the model holds", constant


class InputWrites:
    """The writes of one call after another."""

    def __init__(self) -> None:
        self._lost = WeakIdKeyDictionary()
        """By storage, the versions and extents of the inputs whose new values only the ranks had."""
        self._shrunk: dict[str, tuple[Any, Any]] = {}
        """By name, the first and the latest argument from which eager would have removed an entry."""

    def new_values(self, trace: Trace, batch: Batch, read: Reader) -> dict[str, Tensor]:
        """Call this before the step, which may change the buffers that they depend on."""
        writes = trace.effects.written_inputs.items()
        return {name: write.value.evaluate(read, batch.sizes).clone() for name, write in writes if write.value}

    def warnings(self, trace: Trace, batch: Batch) -> Iterator[str]:
        """About inputs that eager would have changed in an earlier call."""
        for change in trace.effects.argument_changes:
            given = batch.arguments.get(change.argument)
            if change.is_removal and any(given is earlier for earlier in self._shrunk.get(change.argument, ())):
                yield (
                    f"an earlier call was given the same {change.argument!r}, and removed {change.path}{change.at}. In "
                    "eager it would be missing now, but yours still has it. Pass a copy to each call."
                )
        for name, tensor in batch.tensors.items() if self._lost else ():
            start, end = extent(tensor)
            for version, (first, last), origin in self._lost.get(tensor.untyped_storage(), ()):
                if version == tracing.version(tensor) and start < last and first < end:
                    yield (
                        f"an earlier call wrote to the memory of input {name!r} at {origin}. The value needs the "
                        "parameters or random numbers, so it did not reach your tensor, as it would have in eager. "
                        "Compute a new tensor there."
                    )

    def apply(self, trace: Trace, batch: Batch, values: dict[str, Tensor]) -> None:
        for name in {change.argument for change in trace.effects.argument_changes if change.is_removal}:
            if (given := batch.arguments.get(name)) is not None:
                self._shrunk[name] = self._shrunk.get(name, (given,))[0], given
        for name, write in trace.effects.written_inputs.items():
            tensor = batch.tensors[name]
            if name in values:
                _overwrite(tensor, values[name])
            else:
                lost = self._lost.setdefault(tensor.untyped_storage(), deque(maxlen=MOST_LOST_WRITES))
                lost.append((tracing.version(tensor), extent(tensor), write.origin))


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if value.shape != tensor.shape:  # as after `squeeze_`
            tensor.data = value.to(tensor.device)
        elif not torch.equal(tensor, value.to(tensor.device)):
            tensor.copy_(value)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether they have an element in common. Two columns of one table lie in the same range, and have none."""
    if first.device != second.device or first.is_meta or not first.numel() or not second.numel():
        return False
    (start, end), (other_start, other_end) = extent(first), extent(second)
    if end <= other_start or other_end <= start:
        return False
    try:
        return bool(np.shares_memory(_layout(first), _layout(second), max_work=_MOST_WORK))
    except RuntimeError:
        return True


def _layout(tensor: Tensor) -> np.ndarray:
    """An array at the tensor's addresses. They may be a GPU's, so it must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _storage(tensor: Tensor) -> int:
    return 0 if tensor.is_meta or isinstance(tensor, RemoteTensor) else tensor.untyped_storage().data_ptr()
