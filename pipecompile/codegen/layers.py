"""Find a model's layers in its graph, and divide a list of operators into runs that can be compared."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import Any

from torch.fx import Node

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ancestors, ctx_op, info, operands
from pipecompile.ir.operators import has_effect, is_getitem, is_random, is_view

MIN_OPERATORS = 2
"""Fewer are not worth a function."""
MIN_LEAF_OPERATORS = 12
"""A module without submodules is a layer only if it has this many. A lone norm or activation has fewer."""
LAYER = "<layer>"
"""Stands for the layer's own path in the path of one of its modules."""

_FROM_THE_BATCH = (Op.INPUT, Op.BUFFER, Op.CONSTANT, Op.PREPARED)


@dataclass(frozen=True, eq=False)
class Run:
    """Operators that run one after the other: one call of the layer `module`, or with "" what lies between layers."""

    module: str
    nodes: Sequence[Node]

    @cached_property
    def inputs(self) -> list[Node]:
        """In the order in which they are first read."""
        own = set(self.nodes)
        read = dict.fromkeys(operand for node in self.nodes for operand in operands(node))
        return [operand for operand in read if operand not in own]

    @cached_property
    def outputs(self) -> list[Node]:
        own = set(self.nodes)
        return [node for node in self.nodes if not own.issuperset(node.users)]

    @cached_property
    def places(self) -> dict[Node, int]:
        """A number for each input and node, which is the same in an equal run."""
        return {node: place for place, node in enumerate([*self.inputs, *self.nodes])}

    @cached_property
    def key(self) -> Hashable:
        """Runs with equal keys compute the same from their inputs, on the same lines of the model."""
        steps = []
        for node in self.nodes:
            facts = info(node)
            arguments = _comparable((node.args, tuple(node.kwargs.items())), self.places)
            origin = relative_path(facts.origin.module, self.module), facts.origin.file, facts.origin.line
            steps.append((node.target, arguments, facts.type, origin))
        input_types = tuple(info(node).type for node in self.inputs)
        return input_types, tuple(steps), tuple(self.places[node] for node in self.outputs)


def relative_path(path: str, layer: str) -> str:
    """ "<layer>.mlp" for the path "layers.3.mlp" in the layer "layers.3". A path outside the layer stays as it is."""
    is_inside = layer and (path == layer or path.startswith(f"{layer}."))
    return LAYER + path.removeprefix(layer) if is_inside else path


def count_operators(nodes: Sequence[Node]) -> int:
    """Those that do work."""
    return sum(not is_getitem(node) and not is_view(node) for node in nodes)


def find_layers(operators: Sequence[Node]) -> frozenset[str]:
    """The paths of the outermost modules that repeat, or that are numbered as if they did.

    So the one layer of a short stage counts too. But a numbered module that consists mostly of equal modules, as a
    stage of a ResNet does, gives way to those.
    """
    work: dict[str, list[Node]] = defaultdict(list)
    children: dict[str, dict[str, None]] = defaultdict(dict)
    weight_free = _weight_free(operators)  # the first layer may make these for all the others
    for node in operators:
        if node in weight_free or is_getitem(node) or is_view(node):
            continue
        for parent, module in pairwise(("", *info(node).origin.modules)):
            work[module].append(node)
            children[parent][module] = None

    def is_large(module: str) -> bool:
        return len(work[module]) >= (MIN_OPERATORS if children[module] else MIN_LEAF_OPERATORS)

    def repeated_children(parent: str) -> set[str]:
        large = filter(is_large, children[parent])
        outlines = {module: _outline(work[module]) for module in large}
        counts = Counter(outlines.values())
        return {module for module, outline in outlines.items() if counts[outline] > 1}

    layers: set[str] = set()
    parents, seen = [""], {""}
    while parents:
        repeated = repeated_children(parent := parents.pop())
        for module in children[parent]:
            if module in seen or not is_large(module):
                continue
            seen.add(module)
            if module in repeated:
                layers.add(module)
            elif _is_numbered(module):
                in_repeats = sum(len(work[child]) for child in repeated_children(module) if _is_numbered(child))
                if 2 * in_repeats > len(work[module]):
                    parents.append(module)
                else:
                    layers.add(module)
            else:
                parents.append(module)
    return frozenset(layers)


def layer_of(node: Node, layers: Container[str]) -> str:
    """The layer that a node is part of, or "" if it lies between them."""
    maker = operands(node)[0] if is_getitem(node) else node
    return next((module for module in info(maker).origin.modules if module in layers), "")


def split_into_runs(operators: Sequence[Node], layers: Container[str]) -> list[Run]:
    """A run for each call of a layer, and one for what lies between two."""
    stretches: list[tuple[str, list[Node]]] = []
    for layer, nodes in groupby(with_parts_after_makers(operators), partial(layer_of, layers=layers)):
        if layer and [module for module, _ in stretches[-2:]] == [layer, ""]:
            _, interruption = stretches.pop()
            stretches[-1][1].extend([*interruption, *nodes])
        else:
            stretches.append((layer, list(nodes)))

    runs: list[Run] = []
    for layer, stretch in stretches:
        runs += [Run(layer, call) for call in _calls(stretch)] if layer else [Run("", stretch)]
    is_backward = any(info(node).phase.is_backward for node in operators)
    saves = any(ctx_op(user) is Op.SAVE for node in operators for user in node.users)
    if is_backward or not saves:
        return runs
    return _with_tables_first(runs, _weight_free(operators))


def _with_tables_first(runs: Sequence[Run], weight_free: Container[Node]) -> list[Run]:
    """A mask or a table of positions is made where it is first read, which makes the first layer unlike the others.

    So it moves to before that layer, if that leaves a layer like a later one. The later one begins with the table
    made, and with more activations saved, so the peak stays. That does not hold in a backward pass, which frees memory
    as it goes, or in a forward pass that saves nothing.
    """
    result: list[Run] = []
    for at, run in enumerate(runs):
        shared = _made_for_later(run, weight_free) if run.module else set()
        rest = [node for node in run.nodes if node not in shared]
        if shared and any(_outline(rest) == _outline(later.nodes) for later in runs[at + 1 :]):
            result += [Run("", [node for node in run.nodes if node in shared]), Run(run.module, rest)]
        else:
            result.append(run)
    return [run for run in result if run.nodes]


def _outline(nodes: Sequence[Node]) -> Hashable:
    """A rough key, for nodes that may well be equal."""
    return tuple((node.target, info(node).type) for node in nodes)


def _is_numbered(module: str) -> bool:
    return module[-1].isdigit()


def with_parts_after_makers(operators: Sequence[Node]) -> list[Node]:
    """The nodes that take a tuple apart follow it at once."""
    given = set(operators)
    ordered: dict[Node, None] = {}
    for node in operators:
        ordered[node] = None
        if isinstance(info(node).type, tuple):
            parts = [user for user in node.users if is_getitem(user) and user in given]
            ordered.update(dict.fromkeys(sorted(parts, key=lambda part: str(part.args[1]))))
    return list(ordered)


def _calls(stretch: list[Node]) -> Iterator[list[Node]]:
    """A layer that is called several times in a row begins each time with the same operator on the same line."""
    first = stretch[0]
    starts = [
        at for at, node in enumerate(stretch) if node.target == first.target and info(node).origin == info(first).origin
    ]
    calls = [stretch[start:stop] for start, stop in pairwise([*starts, len(stretch)])]
    outlines = set(map(_outline, calls))
    if len(outlines) < len(calls) and all(count_operators(call) >= MIN_OPERATORS for call in calls):
        yield from calls
    else:
        yield stretch


def _weight_free(operators: Sequence[Node]) -> set[Node]:
    """Masks, tables of positions, and whatever else depends on the batch and the buffers alone."""
    found: set[Node] = set()
    for node in operators:
        if not all(operand in found or ctx_op(operand) in _FROM_THE_BATCH for operand in operands(node)):
            continue
        if node.op == "call_function" and not has_effect(node) and not is_random(node):
            found.add(node)
    return found


def _made_for_later(run: Run, weight_free: Container[Node]) -> set[Node]:
    """The weight-free values of a run that later operators read, with all that it takes to make them."""
    own = set(run.nodes)
    tables = (node for node in run.outputs if node in weight_free)
    read_later = [node for node in tables if any(user not in own and not ctx_op(user) for user in node.users)]
    shared = set(ancestors(read_later, skip=lambda node: node not in own))
    return shared | {user for node in shared for user in node.users if is_getitem(user)}


def _comparable(argument: Any, places: Mapping[Node, int]) -> Hashable:
    """Python takes 1, 1.0 and True for equal, and 0.0 and -0.0, but operators do not."""
    if isinstance(argument, Node):
        return Node, places.get(argument)
    if isinstance(argument, (list, tuple)):
        return tuple([_comparable(item, places) for item in argument])
    if isinstance(argument, (bool, float, complex)):
        return type(argument).__name__, repr(argument)
    return argument
