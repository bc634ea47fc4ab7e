"""Describe an optimizer so that each rank can build its own, or refuse one whose shards would not add up to it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipecompile.compat.dispatcher import version
from pipecompile.compat.optimizers import has_hooks, own_attributes
from pipecompile.ir.structure import take_apart
from pipecompile.runtime.optimizer import OptimizerSpec, settings_of

_USE_A_PLAIN_ONE = "Use one that updates each parameter by itself, such as AdamW, SGD, Adafactor or Muon."


def spec_for(optimizer: Optimizer) -> OptimizerSpec:
    name = type(optimizer).__name__
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ValueError(f"{name} evaluates the loss again within its step, which a rank cannot. {_USE_A_PLAIN_ONE}")

    if has_hooks(optimizer):
        raise ValueError(f"{name} has hooks; register them on the optimizer that pipe.optimizer() returns")
    attributes = own_attributes(optimizer)
    parameters = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if any(id(leaf) in parameters for leaf in take_apart(attributes)[1]):
        raise ValueError(f"{name} holds parameters outside its groups, as wrappers do. {_USE_A_PLAIN_ONE}")

    spec = OptimizerSpec(type(optimizer), optimizer.defaults, attributes)
    if not type(optimizer).__module__.startswith("torch.optim.") and _couples_parameters(spec, optimizer):
        raise ValueError(
            f"{name}'s update of one parameter depends on the others, and a rank has only some. {_USE_A_PLAIN_ONE}"
        )
    return spec


def only_begins_with_closure(optimizer: Optimizer) -> bool:
    """Whether `step(closure)` is `closure()` and then `step()`. A line search, for one, calls it with other weights."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return not isinstance(optimizer, torch.optim.LBFGS)
    probe = copy.deepcopy(OptimizerSpec(type(optimizer), optimizer.defaults, own_attributes(optimizer))).build()
    weights, is_untouched = [], []
    for group in (group for group in optimizer.param_groups if group["params"]):
        weights.append(nn.Parameter(torch.ones([4] * group["params"][0].ndim)))
        probe.param_groups.append({**copy.deepcopy(settings_of(group)), "params": weights[-1:]})
    versions = list(map(version, weights))

    def closure() -> Any:
        is_untouched.append(list(map(version, weights)) == versions and all((each == 1).all() for each in weights))
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        return torch.ones(())

    closure()
    with torch.random.fork_rng([]), suppress(Exception):  # it may need real shapes or a GPU, after the closure
        probe.step(closure)
    return is_untouched == [True, True]


def _couples_parameters(spec: OptimizerSpec, optimizer: Optimizer) -> bool:
    """Try a few steps on two small parameters per group, once all in one optimizer and once each in its own."""
    groups = [group for group in optimizer.param_groups if group["params"]]
    everyone = range(2 * len(groups))

    def train(members: Sequence[int]) -> list[Tensor]:
        probe = copy.deepcopy(spec).build()
        for group in groups:
            settings = copy.deepcopy(settings_of(group)) | ({"lr": 0.1} if group.get("lr") == 0 else {})
            probe.param_groups.append({**settings, "params": []})
        generators = [torch.Generator().manual_seed(member) for member in members]
        weights = []
        for member, generator in zip(members, generators, strict=True):
            weights.append(nn.Parameter(torch.randn([4] * groups[member // 2]["params"][0].ndim, generator=generator)))
            probe.param_groups[member // 2]["params"].append(weights[-1])
        starts = [weight.detach().clone() for weight in weights]
        for _ in range(4):
            for weight, member, generator in zip(weights, members, generators, strict=True):
                weight.grad = 10.0 ** (1 + member % 3) * torch.rand(weight.shape, generator=generator)
            probe.step()
        return [weight.detach() - start for weight, start in zip(weights, starts, strict=True)]

    with torch.random.fork_rng([]):
        try:
            together, again = train(everyone), train(everyone)
            apart = [train([member])[0] for member in everyone]
        except Exception:  # it needs real shapes or a GPU, so the probe tells nothing
            return False
    is_repeatable = all(map(torch.equal, together, again))
    return is_repeatable and not all(
        torch.allclose(a, b, rtol=1e-4, atol=0) for a, b in zip(together, apart, strict=True)
    )
