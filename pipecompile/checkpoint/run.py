"""The object in a checkpoint that says what its other entries are, with all of the state that is small."""

from __future__ import annotations

from typing import Any, NotRequired, TypedDict

from torch import Tensor

from pipecompile.checkpoint.manifest import OURS

RUN, EXTRA = f"{OURS}run", f"{OURS}extra"


class SavedOptimizer(TypedDict):
    kind: str
    groups: list[list[str]]
    """The parameters' keys."""
    common: dict[str, Any]
    """The fields of a `Common`."""
    state: dict[str, dict[Any, str]]
    """By a parameter's key and the name of an entry of its state, the key that this has in the checkpoint."""


class RunState(TypedDict):
    tensors: list[str]
    """The keys of the parameters and the persistent buffers, with every alias."""
    masters: NotRequired[list[str]]
    """The keys under which a master weight stands in its weight's place."""
    module_states: dict[str, Any]
    """By a module's name, what its `get_extra_state` returned."""
    optimizers: list[SavedOptimizer]
    loss_scale: dict[str, Any]
    steps: int
    script_generators: list[dict[str, Any]]
    """For each process that ran the script."""
    rank_generators: list[dict[str, Tensor]]
