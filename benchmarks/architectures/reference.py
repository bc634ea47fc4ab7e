"""What a step should give: eager's loss and gradients, with batch norm as GPipe has it."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from benchmarks.architectures.batches import Inputs
from pipecompile.ir.replicas import split_rows
from tests.support.eager import eager_step, gradients_of

TOLERANCE = 1e-4
SEEDS = 40
"""Enough to see a layer dropped, at the rates that configs have."""


class BatchNormByMicrobatch(TorchFunctionMode):
    """Normalize each micro-batch's rows by their own statistics. All else sees the whole batch."""

    def __init__(self, rows: int, microbatches: int) -> None:
        super().__init__()
        self._rows, self._parts = rows, split_rows(rows, microbatches)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.batch_norm:
            return function(*args, **kwargs or {})
        x, *others = args
        parts = x.split([len(part) * len(x) // self._rows for part in self._parts])
        return torch.cat([function(part, *others, **kwargs or {}) for part in parts])


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def eager_results(model: nn.Module, batch: Inputs) -> dict[str, Tensor]:
    """The loss and the gradients, by name."""
    model.zero_grad()
    return {"loss": eager_step(model, **copy.deepcopy(batch)), **gradients_of(model)}


def difference(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    """The worst tensor, if any is off. A gradient that is zero in theory holds only rounding, and must stay small."""
    if names := sorted(actual.keys() ^ expected.keys()):
        return f"only {'the pipeline' if names[0] in actual else 'eager'} has a gradient for {names[0]}"
    norms = {name: tensor.double().norm() for name, tensor in expected.items()}
    noise = 1e-7 * max(norm for name, norm in norms.items() if name != "loss")
    errors = {}
    for name, tensor in expected.items():
        error = (actual[name].double() - tensor.double()).norm()
        if not error <= max(TOLERANCE * norms[name], noise):
            errors[name] = (error / norms[name]).nan_to_num(torch.inf).item()
    if not errors:
        return None
    worst = max(errors, key=errors.__getitem__)
    return f"{len(errors)} of {len(expected)} results are off, {worst} by {errors[worst]:.1e}"


def is_random(model: nn.Module, batch: Inputs) -> bool:
    """Whether the loss depends on the seed."""
    losses = set()
    for seed in range(SEEDS):
        seed_all(seed)
        state = torch.get_rng_state()
        with torch.no_grad():
            losses.add(copy.deepcopy(model)(**copy.deepcopy(batch))["loss"].item())
        if len(losses) > 1 or (seed > 0 and torch.equal(state, torch.get_rng_state())):
            break
    return len(losses) > 1
