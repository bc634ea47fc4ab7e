"""What a call does beside computing its results. No graph holds these, so the driver repeats or checks them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipecompile.capture import conditions
from pipecompile.capture.argument_changes import ArgumentChange
from pipecompile.capture.fake_tensors import FakeSource
from pipecompile.capture.leftovers import Formula, Leftovers
from pipecompile.capture.observer import CallObserver
from pipecompile.capture.python_state import MAX_BYTES, Snapshot
from pipecompile.capture.recorder import Recorder
from pipecompile.compat import surroundings
from pipecompile.ir.graph import Origin, ancestors, info


class InputWrite(NamedTuple):
    """An input that the forward pass writes to."""

    origin: Origin
    value: Formula | None
    """None if only the ranks can compute it."""


@dataclass(frozen=True)
class SideEffects:
    leftovers: Leftovers
    written_inputs: Mapping[str, InputWrite]
    read_inputs: frozenset[str]
    updated_buffers: frozenset[str]
    updated_in_backward: frozenset[str]
    tests_identity: Origin | None
    """Where the user's code compares two objects with `is`."""
    warnings: tuple[str, ...]
    argument_changes: tuple[ArgumentChange, ...]
    trials: dict[Hashable, Any] = field(default_factory=dict)
    """For the driver: the states from which this trace has been found to be right."""


def input_write(source: FakeSource, recorder: Recorder) -> InputWrite:
    node = recorder.node_of(source.tensor)
    value = None if conditions.depends_on(node) else Formula.of(node, recorder)
    return InputWrite(where_computed(source.tensor, recorder), value)


def where_computed(tensor: Tensor, recorder: Recorder) -> Origin:
    """The model's last line on the way to a tensor's value. A write to a view reaches its base later, at no line."""
    origins = (info(node).origin for node in reversed(ancestors([recorder.node_of(tensor)])))
    return next((origin for origin in origins if origin.file), Origin())


def unfollowed(
    snapshot: Snapshot, observer: CallObserver, eager: Mapping[str, nn.Module], gradient_reader: Origin | None
) -> list[str]:
    """A warning for each thing that eager would follow, and that a step does not."""
    warnings = list(observer.warnings)
    if gradient_reader is not None:
        warnings.append(
            f"the model reads or clears a parameter's grad at {gradient_reader}, which is None there in every step. "
            "Between steps, use pipe.gradients() and pipe.zero_grad()."
        )
    for path in snapshot.too_large:
        warnings.append(
            f"{path} is too large to compare before each step (over {MAX_BYTES >> 20} MiB), so a change to its "
            "contents would not be noticed. Make it a buffer, or assign a new object to change it."
        )
    for mode in surroundings.dispatch_modes():
        warnings.append(
            f"the dispatch mode {type(mode).__name__} is active, and does not see or change what the ranks run. Use "
            "it around the model itself."
        )
    for name, module in eager.items():
        has_hooks = surroundings.global_module_hooks() and any(module.children())
        if has_hooks or surroundings.function_modes() or surroundings.saved_tensors_hooks():
            warnings.append(
                f"{name} runs eagerly on a rank, where this process's global hooks and modes do not apply. Register "
                "the hooks on its submodules."
            )
            break
    return warnings
