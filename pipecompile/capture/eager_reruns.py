"""Let the model's own `checkpoint` treat a module that runs eagerly as it treats any other.

A checkpoint's second run goes as far as the last tensor that was saved for the backward pass, which then reads that
run's values. Those differ from the first run's if a buffer has changed in between. So such a module saves a tensor too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pipecompile.capture.recorder import Recorder
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.graph import Phase, ancestors
from pipecompile.ops.eager import partial_rerun_error

_OPERANDS = "eager_operands"


def save_operands(ctx: Any, recorder: Recorder, operands: Sequence[Any]) -> None:
    """An empty tensor stands for them, since autograd would refuse to give back one that has been written to."""
    token = torch.empty(0, device="cpu")
    recorder.node_of(token).meta[_OPERANDS] = operands
    ctx.save_for_backward(token)


def saved_operands(ctx: Any, recorder: Recorder) -> Sequence[Any] | None:
    """Those of the module's latest run. None if a hook of the model's has put another tensor in the token's place."""
    (token,) = ctx.saved_tensors
    return next((node.meta[_OPERANDS] for node in ancestors([recorder.node_of(token)]) if _OPERANDS in node.meta), None)


@contextmanager
def refusing_partial_rerun(
    recorder: Recorder, module: nn.Module, calls: dict[str, EagerCall], label: str, changed: Sequence[Any]
) -> Iterator[None]:
    """Goes around the call of a module that runs eagerly, and has been seen to write to the `changed` operands.

    A checkpoint ends its second run with an exception, at the last tensor that is saved. If that is inside this module,
    the trace cannot tell whether the module has written to its buffers by then. One that was not seen to write may
    still do so on another branch, so its `calls` are marked for the ranks to check.
    """
    call, written = calls[label], set(map(id, changed))
    buffers = [name for name, buffer in module.named_buffers(call.module) if id(buffer) in written]
    try:
        yield
    except Exception:
        if recorder.phase is not Phase.B:
            raise
        if buffers:
            raise partial_rerun_error(call, buffers[0]) from None
        for name, other in calls.items():
            if other.module == call.module:
                calls[name] = replace(other, is_rerun_in_part=True)
        raise
