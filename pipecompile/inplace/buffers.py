"""A call that runs late, or a second time, has to see the buffers as they were when it was made."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from pipecompile.driver.weights import Weights
from pipecompile.errors import PipeCompileError
from pipecompile.inplace.call import Call


@contextmanager
def earlier_buffers(call: Call, weights: Weights, lasting: Collection[str]) -> Iterator[None]:
    """Give the ranks the call's buffers, and the present ones again afterwards, but for the `lasting` ones."""
    present = weights.read(call.buffers)
    writes = {name: weights[name].writes for name in present}
    try:
        weights.assign(call.buffers)
        yield
        present = {name: value for name, value in present.items() if name not in lasting}
    finally:
        with suppress(PipeCompileError):  # after a fatal error there are no ranks left to tell
            weights.assign(present)
        for name in present:
            weights[name].writes = writes[name]


@contextmanager
def updating_buffers(
    call: Call, weights: Weights, live: Mapping[int, Call], lasting: Collection[str]
) -> Iterator[None]:
    """Keep the values that a run replaces, for the `live` calls that have read them.

    A first run changes all that the call updates. A replay changes only the `lasting` ones, of the backward pass.
    """
    is_first = call.first is None
    _check_latest_writer(call, weights, lasting)
    replaced = weights.read(sorted({*lasting, *(call.outline.effects.updated_buffers if is_first else ())}))
    yield
    if is_first:
        call.writes_after = {name: weights[name].writes for name in call.writes}
    for other in live.values():
        other.buffers = {name: replaced[name] for name in replaced if name in other.writes} | other.buffers


def _check_latest_writer(call: Call, weights: Weights, names: Collection[str]) -> None:
    """The trace takes such a buffer through both passes at once."""
    for name in sorted(names):
        if weights[name].writes != call.writes_after.get(name, weights[name].writes):
            raise PipeCompileError(
                f"the backward pass writes to {name}, as with batch norm under gradient checkpointing, and that buffer "
                "has changed since the forward pass. Call backward() before the next call of the model, or switch "
                "checkpointing off: the plan recomputes what does not fit."
            )
