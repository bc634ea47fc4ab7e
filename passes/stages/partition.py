"""Cut the joint graph into stages, and make every value that leaves a graph a visible node."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Node

from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import (
    Joint,
    Phase,
    TensorType,
    ancestors,
    body,
    call_ctx,
    context,
    ctx_op,
    info,
    new_graph,
    tensor_type,
)
from pipecompile.ir.interpreter import copied
from pipecompile.ir.operators import storage_of
from pipecompile.ir.program import Channel, Endpoint, Payload
from pipecompile.ir.sizes import selection_symbols
from pipecompile.ir.stage import StageGraphs
from pipecompile.passes.analysis.placements import BATCH_AXIS
from pipecompile.passes.analysis.units import floating_nodes
from pipecompile.passes.analysis.value_names import value_names

_EARLIER_PHASES = {Phase.B: (Phase.F,), Phase.W: (Phase.B, Phase.F)}
"""The phases that may have saved a value for each, the latest first."""


class _Task(NamedTuple):
    """Each gets a graph of its own."""

    stage: int
    phase: Phase

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.phase.name, self.stage)


def partition(joint: Joint, cuts: Sequence[int]) -> tuple[tuple[StageGraphs, ...], tuple[Channel, ...]]:
    """Give each stage a graph per phase, with send and recv between stages and save and load between phases.

    h = relu(x) | y = mm(h, w)
    becomes   stage 0: h = relu(x); ctx.send("h", h, to_stage=1)
              stage 1: h = ctx.recv("h", from_stage=0); y = mm(h, ctx.weight("w"))

    A value goes straight to each stage that reads it, once. Floating nodes are copied instead of sent.
    """
    builder = _Builder(joint, cuts)
    for phase in (Phase.F, Phase.B, Phase.W):
        for node, task in builder.tasks.items():
            if task.phase is phase:
                builder.place(node, task)
    return builder.finish()


def _rows_in(value: TensorType) -> dict[str, Any]:
    """The keywords of `ctx.publish` that say which part of a value is whose."""
    keywords: dict[str, Any] = {"axis": BATCH_AXIS.dim(value)}
    for symbol in selection_symbols(value.numel):
        keywords["counted_by"] = symbol.name
    return keywords


class _Builder:
    def __init__(self, joint: Joint, cuts: Sequence[int]) -> None:
        self._joint, self._count = joint, len(cuts) + 1
        self._floating = floating_nodes(joint)
        self.tasks = {
            node: _Task(bisect_right(cuts, info(node).position), info(node).phase)
            for node in body(joint.graph)
            if node not in self._floating
        }
        self._names = value_names(body(joint.graph))
        self._graphs: dict[_Task, Any] = defaultdict(new_graph)
        self._values: dict[_Task, dict[Node, Node]] = defaultdict(dict)
        self._crossing: dict[tuple[_Task, _Task], list[Node]] = defaultdict(list)

    def place(self, node: Node, task: _Task) -> None:
        """Copy a node into a graph, after fetching or computing what it reads."""
        values = self._values[task]
        for needed in ancestors([node], skip=lambda operand: self._obtain(operand, task)):
            graph = self._graphs[task]
            copy = graph.node_copy(needed, lambda operand, graph=graph: values.get(operand, context(graph)))
            copy.name = self._names[needed]
            values[needed] = copy

    def _obtain(self, node: Node, task: _Task) -> bool:
        """Make a value available in a graph if it is made elsewhere. False if the graph has to compute it."""
        if node in self._values[task]:
            return True
        stage, phase = task
        if info(node).phase is Phase.PREPARE:
            if phase is not Phase.PREPARE:
                self._fetch_prepared(node, task)
            return phase is not Phase.PREPARE
        if node in self._floating and ctx_op(storage_of(node)) in SOURCES:
            return False
        earlier = [_Task(stage, before) for before in _EARLIER_PHASES.get(phase, ())]
        source = next((place for place in earlier if node in self._values[place]), None)
        if source is None and node in self._floating:
            return False
        if source is None:
            source = _Task(stage, Phase.F if phase is Phase.F else Phase.B)
            self._crossing[self.tasks[node], source].append(node)
            self._bring(node, source, Op.RECV, from_stage=self.tasks[node].stage)
        if source != task:
            self._hand_over(node, source, Op.SAVE)
            self._bring(node, task, Op.LOAD)
        return True

    def _fetch_prepared(self, node: Node, task: _Task) -> None:
        prepare = _Task(task.stage, Phase.PREPARE)
        if node not in self._values[prepare]:
            self.place(node, prepare)
        if not any(ctx_op(user) is Op.PUBLISH for user in self._values[prepare][node].users):
            self._hand_over(node, prepare, Op.PUBLISH, **_rows_in(tensor_type(node)))
        self._bring(node, task, Op.PREPARED)

    def _bring(self, node: Node, task: _Task, op: Op, **keywords: Any) -> None:
        graph = self._graphs[task]
        made = self._values[task][node] = call_ctx(graph, op, self._names[node], **keywords)
        made.name = self._names[node]
        made.meta["info"] = replace(info(node), phase=task.phase)

    def _hand_over(self, node: Node, task: _Task, op: Op, **keywords: Any) -> None:
        graph, value = self._graphs[task], self._values[task][node]
        with graph.inserting_after(value):
            made = call_ctx(graph, op, self._names[node], value, **keywords)
        made.meta["info"] = replace(info(value), type=None)

    def finish(self) -> tuple[tuple[StageGraphs, ...], tuple[Channel, ...]]:
        channels = []
        for (source, target), nodes in self._crossing.items():
            for node in nodes:
                self._hand_over(node, source, Op.SEND, to_stage=target.stage)
            channels.append(Channel(source.endpoint, target.endpoint, tuple(map(self._payload, nodes))))
        training = any(task.phase.is_backward for task in self.tasks.values())
        always = (Phase.F, Phase.B, Phase.W) if training else (Phase.F,)
        if self._joint.coupled is not None:
            self._graphs[_Task(self._count - 1, Phase.COUPLED)] = copied(body(self._joint.coupled.graph))
        stages = []
        for stage in range(self._count):
            phases = [phase for phase in Phase if phase in always or _Task(stage, phase) in self._graphs]
            stages.append(StageGraphs(stage, {phase: self._graphs[_Task(stage, phase)] for phase in phases}))
        return tuple(stages), tuple(channels)

    def _payload(self, node: Node) -> Payload:
        return Payload.of(self._names[node], tensor_type(node), self._joint.sizes)
