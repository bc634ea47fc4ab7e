"""Turn a model's tensors into handles, and back. Each stays the same Python object."""

from __future__ import annotations

from torch import Tensor

from pipecompile.compat import subclasses, tracing
from pipecompile.driver.records import TensorRecord
from pipecompile.inplace.handles import Handle
from pipecompile.inplace.sources import Source, Sources, SourceView


def become_handle(sources: Sources, record: TensorRecord) -> None:
    """Turn a tensor of the model into a handle. Until the ranks have its value, that waits in the record."""
    tensor = record.tensor
    if not record.is_placed and record.pending is None:
        record.pending = tensor.detach()
    source = Source(sources, record, tensor)
    grad_dtype = tracing.own_grad_dtype(tensor) if tensor.requires_grad else None
    handle = Handle.of(SourceView(source, source.layout))
    view = handle.view_of
    subclasses.take_place_of(tensor, handle)
    vars(tensor).update(view_of=view, own_grad_dtype=grad_dtype)
    record.is_dirty = False
    record.restamp()


def become_plain(record: TensorRecord, with_value: bool, with_gradient: bool) -> None:
    """The reverse. Without its value the tensor is left on the meta device."""
    handle = record.tensor
    assert isinstance(handle, Handle)
    source, grad_dtype = handle.view_of.source, handle.own_grad_dtype
    gradient = subclasses.local_grad(handle)
    if with_gradient and source.sources.has_gradient(record):
        kept = handle.gradient_source()
        gradient = kept.release() if gradient is None else kept.release().add_(gradient)
    value = source.release() if with_value else source.layout
    for name in ("view_of", "own_grad_dtype", "_gradient", "_gradient_source"):
        vars(handle).pop(name, None)
    subclasses.take_place_of(handle, subclasses.plain_data(value))
    tensor: Tensor = handle
    if grad_dtype is not None:
        tensor.grad_dtype = grad_dtype
    if gradient is not None and with_value:
        tensor.grad = gradient.to(tensor.grad_dtype)
    if with_value:
        record.mark_clean()
