"""The user's own cost estimates: `compile(costs=...)`."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Node

from pipecompile.errors import PlanError
from pipecompile.ir.costs import LayerCost
from pipecompile.ir.graph import Joint, Phase, body, info, operands, result_types
from pipecompile.ir.sizes import Sizes, concrete

Estimate = LayerCost | Callable[..., LayerCost]


@dataclass(frozen=True)
class Override:
    """What the user says that some nodes cost together."""

    nodes: Sequence[Node]
    costs: Sequence[LayerCost]
    """One for each call."""


class Overrides:
    """The user's costs. A module's cost covers all that it calls, and its name beats its class."""

    def __init__(self, costs: Mapping[Any, Estimate], model: nn.Module) -> None:
        names = {id(module): name for name, module in model.named_modules()}
        by_name = {names[id(model.get_submodule(key))]: cost for key, cost in costs.items() if isinstance(key, str)}
        self._modules: dict[str, Estimate] = {}
        for name, module in model.named_modules():
            by_class = next((costs[cls] for cls in type(module).__mro__ if cls in costs), None)
            if (cost := by_name.get(name, by_class)) is not None:
                self._modules[name] = cost
        self._named = by_name.keys()
        self._operators = {key: cost for key, cost in costs.items() if not isinstance(key, (str, type))}

    def match(self, joint: Joint, nodes: Sequence[Node], sizes: Sizes) -> list[Override]:
        """Find the nodes that each cost is for. Raises PlanError for a cost that would be ignored."""
        if not self._modules and not self._operators:
            return []
        in_module: dict[str, list[Node]] = defaultdict(list)
        at_position: dict[int, list[Node]] = defaultdict(list)
        for node in nodes:
            outermost = next((name for name in ("", *info(node).origin.modules) if name in self._modules), None)
            if outermost is None:
                at_position[info(node).position].append(node)
            else:
                in_module[outermost].append(node)
        self._check_modules(joint, in_module)

        found = []
        for name, members in in_module.items():
            costs = [_cost(self._modules[name], shapes, sizes, name) for shapes in joint.calls[name]]
            found.append(Override(members, costs))
        for members in at_position.values():  # a forward operator and its derivative
            if (cost := self._operator_cost(members, sizes)) is not None:
                found.append(Override(members, [cost]))
        self._check_operators(joint)
        return found

    def _operator_cost(self, members: Sequence[Node], sizes: Sizes) -> LayerCost | None:
        for node in members:
            estimate = self._operators.get(node.target, self._operators.get(_packet(node)))
            if estimate is not None and info(node).phase is Phase.F:
                shapes = [result.shape for operand in operands(node) for result in result_types(operand)]
                return _cost(estimate, shapes, sizes, str(node.target))
        return None

    def _check_modules(self, joint: Joint, in_module: Mapping[str, Sequence[Node]]) -> None:
        for name in self._named:
            if name not in joint.calls:
                raise PlanError(f"costs names {name!r}, which is not called on this batch; name the modules inside it")
        for name, members in in_module.items():
            inner = {module for node in members for module in info(node).origin.modules if module != name}
            if hidden := sorted(inner & self._named):
                raise PlanError(f"costs gives {hidden[0]!r} and also {name or 'the model'!r}, which calls it; drop one")

    def _check_operators(self, joint: Joint) -> None:
        called = {key for node in body(joint.graph) for key in (node.target, _packet(node))}
        for key in self._operators:
            if key not in called:
                raise PlanError(f"costs names {key}, which the model never calls; see the operators in stages[i].code")


def _packet(node: Node) -> Any:
    """aten.mm for aten.mm.default."""
    return getattr(node.target, "overloadpacket", None)


def _cost(estimate: Estimate, shapes: Sequence[Sequence[Any]], sizes: Sizes, name: str) -> LayerCost:
    """A function is given the shapes of the first tensor arguments, as many as it takes."""
    if isinstance(estimate, LayerCost):
        return estimate
    given = [tuple(concrete(size, sizes) for size in shape) for shape in shapes]
    kinds = [parameter.kind for parameter in inspect.signature(estimate).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        given = given[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)]
    cost = estimate(*given)
    if not isinstance(cost, LayerCost):
        raise TypeError(f"the function in costs for {name!r} must return a LayerCost, not {cost!r}")
    return cost
