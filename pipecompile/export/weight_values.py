"""Read a pipeline's present weights for an export: from the ranks while it is open, and then from the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from pipecompile.driver.session import Session
from pipecompile.errors import PipeCompileError
from pipecompile.runtime.deferred import DeferredTensor, Stored

WeightReader = Callable[[Sequence[str]], Mapping[str, Tensor]]
"""From names of parameters and buffers to their values."""


def come_from_files(deferred_tensors: Mapping[str, DeferredTensor | str]) -> bool:
    for deferred in deferred_tensors.values():
        if isinstance(deferred, DeferredTensor) and any(isinstance(call.function, Stored) for call in deferred.calls):
            return True
    return False


def have_values(session: Session, model: nn.Module) -> bool:
    """False for a model on the meta device whose parameters no rank has initialized yet."""
    weights = session.weights
    return all(
        name in weights.in_model and weights.has_value(name) and not weights.is_deferred(name)
        for name, _ in model.named_parameters()
    )


def weight_reader(session: Session, model: nn.Module) -> WeightReader:
    if is_open(session):
        session.begin(insist=False)
        session.weights.warn_of_conflicts()
        return session.weights.read
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    if session.weights.model_is_stale() or any(tensor.is_meta for tensor in tensors.values()):
        raise PipeCompileError(
            "the pipeline is closed, and the model does not have its weights. Export before close(), or pass "
            "weights=False for the structure alone."
        )
    return lambda names: tensors


def is_open(session: Session) -> bool:
    try:
        session.check_open()
    except PipeCompileError:
        return False
    return True
