"""Move a stage's operators into blocks, and leave its graphs with the calls and the operations on `ctx`."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from pipecompile.codegen.block_names import block_names
from pipecompile.codegen.bundles import MIN_BUNDLE, SAVES, SavedBundle, saved_bundles
from pipecompile.codegen.layers import (
    MIN_OPERATORS,
    Run,
    count_operators,
    find_layers,
    split_into_runs,
    with_parts_after_makers,
)
from pipecompile.codegen.variables import Names, mark, parameter_name, without_layer
from pipecompile.ir.block import Block, BlockCall, Bundle, OutlinedStage, unbundled
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import (
    Phase,
    body,
    call_ctx,
    context,
    ctx_key,
    ctx_op,
    info,
    is_eager,
    new_graph,
    operands,
    result_types,
    tensor_type,
)
from pipecompile.ir.operators import is_getitem, is_random, is_view, op_name, storage_of
from pipecompile.ir.stage import StageGraphs, last_additions
from pipecompile.ops.head import HEADS

MAX_SINGLES = 10
"""More tensors go into a list, since CPython holds the arguments of a call that has over 30 until it returns."""

_FETCHES = (*SOURCES, Op.LOAD, Op.PREPARED)
_HANDOVERS = (*SAVES, Op.PUBLISH, Op.OUTPUT, Op.UPDATE, Op.GATHER, Op.SCATTER)
"""`ctx` keeps their values beyond the function's end, so it costs no memory that they wait for a block to return."""
_INPUTS = "inputs"
_STATE = (Op.WEIGHT, Op.GRAD, Op.BUFFER, Op.CONSTANT)


@dataclass(frozen=True, eq=False)
class _BoundRun:
    """A run, with the flat graph's values that its function takes and returns."""

    run: Run
    phase: Phase
    arguments: tuple[Node | Bundle, ...]
    results: tuple[Node | Bundle, ...]
    loaded: Sequence[SavedBundle]
    saved: Sequence[SavedBundle]
    names: Names
    """Its stage's."""

    def key(self) -> Hashable:
        """Calls with equal keys share a function."""
        places = self.run.places

        def wiring(value: Node | Bundle) -> Hashable:
            if isinstance(value, Bundle):
                return value.name, tuple(map(wiring, value.nodes))
            return places[value], ctx_op(value) in _STATE

        return self.phase, self.run.key, tuple(map(wiring, self.arguments)), tuple(map(wiring, self.results))


def outline_blocks(
    stages: Sequence[StageGraphs],
    symbols: Sequence[sympy.Symbol],
    gradient_dtypes: Mapping[str, torch.dtype],
    marks_ready: bool = False,
) -> list[OutlinedStage]:
    """Make each layer, and what lies between layers, a call of a block. Equal layers call the same one, in any stage.

    h = relu(mm(x, weight("0.w"))); save("h", h); y = relu(mm(h, weight("1.w"))); send("y", y)
    becomes   h = layer(x, weight("0.w")); save("h", h); y = layer(h, weight("1.w")); send("y", y)

    The operators keep their order. A send, a recv, a random operator, an eager module and a chunked head
    each end a block.
    `gradient_dtypes` only serves to give the gradients that blocks add into their right types. With `marks_ready`
    the code says when it has done with a gradient, so that replicas can reduce it while the task goes on.
    """
    forward = [node for stage in stages for node in body(stage.graphs[Phase.F]) if not ctx_op(node)]
    layers = find_layers(forward)
    divided = [_DividedStage(stage, layers, gradient_dtypes) for stage in stages]
    groups = _equal_calls([call for stage in divided for call in stage.calls])

    names = block_names([(group[0].phase, [call.run for call in group]) for group in groups], forward)
    block_of: dict[_BoundRun, Block] = {}
    for name, group in zip(names, groups, strict=True):
        block_of.update(dict.fromkeys(group, _block(name, group, symbols)))
    return [stage.outlined(block_of, marks_ready) for stage in divided]


class _DividedStage:
    """A stage, with the calls that are to replace its operators."""

    def __init__(self, stage: StageGraphs, layers: frozenset[str], gradient_dtypes: Mapping[str, torch.dtype]) -> None:
        self._index = stage.index
        self._graphs = {phase: _adding_in_place(graph, gradient_dtypes) for phase, graph in stage.graphs.items()}
        self._names = Names(self._graphs.values())
        runs = {run: phase for phase, graph in self._graphs.items() for run in _runs(graph, layers)}
        self._bundles = saved_bundles(self._graphs, {node: run for run in runs for node in run.nodes})
        self.calls = [_call(run, phase, self._bundles, self._names) for run, phase in runs.items()]

    def outlined(self, block_of: Mapping[_BoundRun, Block], marks_ready: bool) -> OutlinedStage:
        call_of = {node: call for call in self.calls for node in call.run.nodes}
        graphs = {}
        for phase, graph in self._graphs.items():
            ready = _ready_after(graph, call_of) if marks_ready else {}
            graphs[phase] = _Caller(graph, call_of, block_of, self._bundles, self._names).build(ready)
        own_calls: dict[Block, list[BlockCall]] = defaultdict(list)
        for call in self.calls:
            own_calls[block_of[call]].append(BlockCall(call.run.module, (*unbundled(call.arguments), *call.run.nodes)))
        blocks = tuple(replace(block, calls=tuple(calls)) for block, calls in own_calls.items())
        return OutlinedStage(self._index, graphs, blocks)


def _ready_after(graph: Graph, call_of: Mapping[Node, _BoundRun]) -> dict[Node, list[str]]:
    """The weights whose gradients are complete after a node. Those of one block go together."""
    additions = last_additions(graph)
    groups: dict[_BoundRun | Node, list[str]] = defaultdict(list)
    for key, node in additions.items():
        groups[call_of.get(node, node)].append(key)
    return {additions[keys[-1]]: keys for keys in groups.values()}


def _equal_calls(calls: Sequence[_BoundRun]) -> list[list[_BoundRun]]:
    groups: dict[Hashable, list[_BoundRun]] = defaultdict(list)
    lengths = Counter((call.phase, len(call.run.nodes)) for call in calls)
    for call in calls:
        may_repeat = lengths[call.phase, len(call.run.nodes)] > 1  # a key takes time
        groups[call.key() if may_repeat else call].append(call)
    return list(groups.values())


def _adding_in_place(source: Graph, dtypes: Mapping[str, torch.dtype]) -> Graph:
    """accumulate("w", g) becomes add_(grad("w"), g), so that a block need not hold g until it returns."""
    if not any(ctx_op(node) is Op.ACCUMULATE for node in source.nodes):
        return source
    graph = new_graph()
    copies = {context(source): context(graph)}
    totals: dict[str, Node] = {}
    for node in body(source):
        if ctx_op(node) is Op.GRAD and ctx_key(node) in totals:
            copies[node] = totals[ctx_key(node)]
        elif ctx_op(node) is Op.ACCUMULATE and not _is_from_eager(gradient := operands(node)[0]):
            name = ctx_key(node)
            if name not in totals:
                totals[name] = call_ctx(graph, Op.GRAD, name)
                total_type = tensor_type(gradient).dense(dtype=dtypes.get(name))
                totals[name].meta["info"] = replace(info(node), type=total_type)
            addition = graph.call_function(torch.ops.aten.add_.Tensor, (totals[name], copies[gradient]))
            addition.meta["info"] = replace(info(node), type=None)
        else:
            copies[node] = _copy_into(graph, node, copies.__getitem__)
            if ctx_op(node) is Op.GRAD:
                totals[ctx_key(node)] = copies[node]
    return graph


def _is_from_eager(gradient: Node) -> bool:
    """It may be None then, which `ctx.accumulate` skips."""
    return is_getitem(gradient) and is_eager(operands(gradient)[0])


def _runs(graph: Graph, layers: frozenset[str]) -> Iterator[Run]:
    """Those that become blocks."""

    def is_pure(node: Node) -> bool:
        maker = operands(node)[0] if is_getitem(node) else node
        return maker.op == "call_function" and not is_random(maker) and op_name(maker) not in HEADS

    nodes = [node for node in body(graph) if ctx_op(node) not in _FETCHES and ctx_op(node) not in _HANDOVERS]
    for can_move, stretch in groupby(with_parts_after_makers(nodes), is_pure):
        if can_move:
            for run in split_into_runs(list(stretch), layers):
                if count_operators(run.nodes) >= MIN_OPERATORS:
                    yield run


def _call(run: Run, phase: Phase, bundles: Sequence[SavedBundle], names: Names) -> _BoundRun:
    """Single tensors come first, then bundles of saved ones, then the weights and their gradients."""
    loaded = [bundle for bundle in bundles if bundle.reader is run]
    saved = [bundle for bundle in bundles if bundle.maker is run]
    loaded.sort(key=lambda bundle: run.places[bundle.loads[0]])
    saved.sort(key=lambda bundle: (bundle.loaded_in.name, run.places[operands(bundle.saves[0])[0]]))

    lists = [Bundle(f"from_{bundle.saved_in.name}", bundle.loads) for bundle in loaded]
    prefix = f"{run.module}." if run.module else ""
    for op in (Op.WEIGHT, Op.BUFFER, Op.GRAD):
        members = [node for node in run.inputs if ctx_op(node) is op and ctx_key(node).startswith(prefix)]
        if len(members) >= MIN_BUNDLE:
            lists.append(Bundle(f"{op.value}s", tuple(sorted(members, key=ctx_key))))
    in_lists = set(unbundled(lists))
    singles = sorted((node for node in run.inputs if node not in in_lists), key=lambda node: ctx_op(node) in _STATE)
    if len(singles) > MAX_SINGLES:
        singles, lists = [], [Bundle(_INPUTS, tuple(singles)), *lists]

    inside = {*run.nodes, *(save for bundle in saved for save in bundle.saves)}
    own = [*run.outputs, *(load for bundle in loaded for load in bundle.loads)]
    results: list[Node | Bundle] = [node for node in own if not inside.issuperset(node.users)]
    for bundle in saved:
        results.append(Bundle(f"for_{bundle.loaded_in.name}", tuple(operands(save)[0] for save in bundle.saves)))
    return _BoundRun(run, phase, (*singles, *lists), tuple(results), loaded, saved, names)


def _block(name: str, calls: Sequence[_BoundRun], symbols: Sequence[sympy.Symbol]) -> Block:
    first, names = calls[0], calls[0].names
    layers = [call.run.module for call in calls]
    layer = first.run.module if len(calls) > 1 else ""
    variables: dict[Node, str] = {}
    for at, value in enumerate(first.arguments):
        if isinstance(value, Node):
            variables[value] = parameter_name(
                [argument for call in calls if isinstance(argument := call.arguments[at], Node)], layers, names
            )
    for value in (*first.arguments, *first.results):
        if isinstance(value, Bundle):
            variables = names.of_bundle(value.nodes, first.run.module) | variables

    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in unbundled(first.arguments)}
    for node in first.run.nodes:
        copies[node] = _copy_into(graph, node, copies.__getitem__)
    returned = unbundled(first.results)
    output = graph.output([copies[node] for node in returned])
    output.meta["info"] = replace(info(first.run.nodes[-1]), type=None, phase=first.phase)

    def storage(node: Node) -> Node:
        """As far as the block can tell, for other calls may be given other views."""
        while first.run.places[node] >= len(first.run.inputs) and is_view(node):
            node = operands(node)[0]
        return node

    held = set(map(storage, returned)) | {node for node in first.run.inputs if ctx_op(node) in _STATE}
    for node, copy in copies.items():
        copy.meta["info"] = info(node)
        mark(copy, without_layer(variables.get(node) or names.of(node), layer), is_held=storage(node) in held)

    def copied(value: Node | Bundle) -> Node | Bundle:
        if isinstance(value, Bundle):
            return Bundle(value.name, tuple(copies[node] for node in value.nodes))
        return copies[value]

    constants = _constants(first.run.nodes, [*first.run.inputs, *returned])
    used = {symbol for size in constants if isinstance(size, sympy.Basic) for symbol in size.free_symbols}
    return Block(
        name=name,
        graph=graph,
        symbols=tuple(symbol for symbol in symbols if symbol in used),
        needs_device=any(isinstance(value, torch.device) and value.type != "cpu" for value in constants),
        parameters=tuple(map(copied, first.arguments)),
        results=tuple(map(copied, first.results)),
        layer=layer,
    )


def _copy_into(graph: Graph, node: Node, copy_of: Callable[[Node], Node]) -> Node:
    """It keeps the node's name. And it is faster than `node_copy`, which searches the arguments for symbolic ints."""
    args, kwargs = map_arg(node.args, copy_of), map_arg(node.kwargs, copy_of)
    copy = graph.create_node(node.op, node.target, name=node.name)
    copy.name, copy.args, copy.meta["info"] = node.name, args, info(node)
    if kwargs:
        copy.kwargs = kwargs
    return copy


def _constants(operators: Sequence[Node], values: Sequence[Node]) -> list[Any]:
    """The operators' arguments, and the values' sizes and strides."""
    found: list[Any] = []
    for node in operators:
        map_aggregate((node.args, node.kwargs), found.append)
    for node in values:
        for tensor in result_types(node):
            found += [*tensor.shape, *tensor.strides]
    return found


class _Caller:
    """Copies a graph, with a call where each run's first node stands. What `ctx` holds is fetched when it is needed."""

    def __init__(
        self,
        source: Graph,
        call_of: Mapping[Node, _BoundRun],
        block_of: Mapping[_BoundRun, Block],
        bundles: Sequence[SavedBundle],
        names: Names,
    ) -> None:
        self._nodes, self._call_of, self._block_of, self._names = body(source), call_of, block_of, names
        self._bundle_of = {save: bundle for bundle in bundles for save in bundle.saves}
        self._with_calls = {*self._bundle_of}
        """The saves that follow a call, wherever they stood."""
        for bundle in bundles:
            self._with_calls.update(user for load in bundle.loads for user in load.users if ctx_op(user) in SAVES)
        self._graph = new_graph()
        self._copies = {context(source): context(self._graph)}
        self._called: set[_BoundRun] = set()
        kept = (node for node in self._nodes if ctx_op(node) in (*_HANDOVERS, Op.SEND))
        self._held = {storage_of(operands(node)[0]) for node in kept}

    def build(self, ready: Mapping[Node, Sequence[str]]) -> Graph:
        for node in self._nodes:
            if node in self._call_of:
                self._add_call(self._call_of[node])
            elif ctx_op(node) is Op.OFFLOAD:
                self._copy(node).update_arg(1, self._offloaded(ctx_key(node)))
            elif node not in self._with_calls and not (ctx_op(node) in _FETCHES and node.users):
                self._copy(node)
            if node in ready:
                self._mark_ready(ready[node], node)
        return self._graph

    def _mark_ready(self, keys: Sequence[str], after: Node) -> None:
        module = self._call_of[after].run.module if after in self._call_of else ""
        prefix = f"{module}." if all(key.startswith(f"{module}.") for key in keys) else ""
        names = [key.removeprefix(prefix) for key in keys]
        marker = self._graph.call_method(Op.MARK_READY.value, (context(self._graph), prefix, names))
        marker.meta["info"] = replace(info(after), type=None)

    def _copy(self, node: Node) -> Node:
        if node in self._call_of:
            self._add_call(self._call_of[node])
        elif node not in self._copies:
            self._copies[node] = _copy_into(self._graph, node, self._copy)
            if node.users:
                mark(self._copies[node], self._names.of(node), self._is_held(node))
        return self._copies[node]

    def _add_call(self, call: _BoundRun) -> None:
        if call in self._called:
            return
        self._called.add(call)
        block, facts = self._block_of[call], info(call.run.nodes[0])
        loaded = {bundle.loads: bundle for bundle in call.loaded}
        arguments: list[Any] = [block, call.run.module]
        for value in call.arguments:
            if isinstance(value, Node):
                arguments.append(self._argument(value))
            elif value.nodes in loaded:
                arguments.append(call_ctx(self._graph, Op.LOAD, loaded[value.nodes].key))
                arguments[-1].meta["info"] = replace(facts, type=None)
            else:
                members = [self._argument(node) for node in value.nodes]
                arguments.append(members if value.name == _INPUTS else tuple(members))
        result = self._graph.call_function(operator.call, tuple(arguments))
        result.meta["info"] = replace(facts, type=(None,) * len(call.results))

        saved = iter(call.saved)
        for index, value in enumerate(call.results):
            part = self._graph.call_function(operator.getitem, (result, index))
            if isinstance(value, Node):
                part.meta["info"], self._copies[value] = info(value), part
                mark(part, value.name if call.run.module else self._names.of(value), self._is_held(value))
                for user in value.users:
                    if user in self._with_calls and user not in self._bundle_of:
                        self._copy(user)
            else:
                bundle = next(saved)
                save = self._graph.call_method(str(bundle.saves[0].target), (context(self._graph), bundle.key, part))
                part.meta["info"] = save.meta["info"] = replace(facts, type=None)
                mark(part, value.name, is_held=True)

    def _argument(self, node: Node) -> Node:
        """Each call fetches its own weights, so that they need no variables."""
        if ctx_op(node) in _STATE:
            return _copy_into(self._graph, node, self._copy)
        return self._copy(node)

    def _is_held(self, node: Node) -> bool:
        storage = storage_of(node)
        return storage in self._held or ctx_op(storage) in SOURCES

    def _offloaded(self, keys: Sequence[str]) -> list[str]:
        saves = (node for node in self._nodes if node in self._bundle_of)
        bundle_keys = {ctx_key(save): self._bundle_of[save].key for save in saves}
        return list(dict.fromkeys(bundle_keys.get(key, key) for key in keys))
