"""The memory that generated programs hold, counted tensor by tensor from their graphs and instructions."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from pipecompile.costs.head import workspace
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import Phase, body, ctx_key, ctx_op, info, operands, result_types
from pipecompile.ir.operators import is_getitem, is_view, storage_of
from pipecompile.ir.program import Channel, Compute, HostTransfer, Instruction, Transfer
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.stage import StageGraphs

_KEEPING = (Op.SAVE, Op.CHECKPOINT, Op.SEND, Op.PUBLISH, Op.OUTPUT, Op.UPDATE, Op.GATHER, Op.SCATTER)


def allocated(node: Node, sizes: Sizes) -> int:
    """The bytes of a node's results, unless they look at memory that was there before."""
    if is_view(node) or ctx_op(node) in (*SOURCES, Op.PREPARED):
        return 0
    return sum(result.nbytes(sizes) for result in result_types(node))


@dataclass
class _Effect:
    """What one call of a graph does. A buffer is named by the node that allocates it."""

    peak: int = 0
    """Above what was held before."""
    gives: list[Node] = field(default_factory=list)
    """The buffers that it saves, sends or returns."""
    takes: list[Node] = field(default_factory=list)
    """Those that it loads or receives."""


class Footprint:
    """What each stage's graphs do to memory. `peak` adds that up along a rank's program."""

    def __init__(self, stages: Sequence[StageGraphs], placement: Sequence[int], sizes: Sizes, whole: Sizes) -> None:
        """`sizes` are a micro-batch's, and `whole` the batch's."""
        self._placement = placement
        self._bytes: dict[Node, int] = {}
        self._saved: dict[int, dict[str, Node]] = defaultdict(dict)
        self._offloaded: dict[int, list[Node]] = {}
        self._messages: dict[tuple[str, int, int], Node] = {}
        """By a message's name, the stage that receives it and a rank: its memory there."""
        self._effects: dict[tuple[str, int], _Effect] = {}
        for phase in Phase:
            for stage in stages[:: -1 if phase.is_backward else 1]:
                if phase in stage.graphs:
                    effect = self._effect(stage.graphs[phase], stage.index, whole if phase.sees_whole_batch else sizes)
                    self._effects[phase.value, stage.index] = effect

    def peak(
        self, rank: int, program: Iterable[Instruction], channels: Mapping[str, Channel], scales: Sequence[float] = ()
    ) -> int:
        """Beyond the weights, the inputs and what else the rank holds throughout.

        If the micro-batches differ in size, `scales` has each one's as a multiple of `sizes`.
        """
        references: Counter[tuple[Node, int | None]] = Counter()  # by buffer and micro-batch
        held = peak = 0
        for step in program:
            scale = scales[step.microbatch] if scales and step.microbatch is not None else 1
            if isinstance(step, Compute):
                peak = max(peak, held + round(scale * self._effects[step.function, step.stage].peak))
            for buffers, change in self._reference_changes(step, rank, channels):
                for buffer in buffers:
                    was_held = references[buffer, step.microbatch] > 0
                    references[buffer, step.microbatch] += change
                    if was_held != (references[buffer, step.microbatch] > 0):
                        held += change * round(scale * self._bytes[buffer])
            peak = max(peak, held)
        return peak

    def _reference_changes(
        self, step: Instruction, rank: int, channels: Mapping[str, Channel]
    ) -> list[tuple[Sequence[Node], int]]:
        """The buffers to which an instruction adds a reference (1), or from which it drops one (-1)."""
        if isinstance(step, Compute):
            effect = self._effects[step.function, step.stage]
            return [(effect.gives, 1), (effect.takes, -1)]
        if isinstance(step, HostTransfer):
            change = {"wait_offload": -1, "post_reload": 1}.get(step.action)
            return [(self._offloaded[step.stage], change)] if change else []
        if isinstance(step, Transfer) and step.action in ("post_recv", "wait_send"):
            channel = channels[step.channel]
            buffers = [self._messages[payload.name, channel.target.stage, rank] for payload in channel.payloads]
            return [(buffers, 1 if step.action == "post_recv" else -1)]
        return []

    def _effect(self, graph: Graph, stage: int, sizes: Sizes) -> _Effect:
        nodes, saved, rank = body(graph), self._saved[stage], self._placement[stage]
        effect = _Effect()
        memory: dict[Node, Node] = {}  # each node's buffer
        readers: Counter[Node] = Counter(saved.values())
        for node in nodes:
            call = ctx_op(node)
            if call is Op.LOAD:
                memory[node] = saved.pop(ctx_key(node))
            elif call is Op.RECV:
                memory[node] = self._messages.setdefault((ctx_key(node), stage, rank), node)
            else:
                memory[node] = memory[storage_of(node)] if is_view(node) else node
            is_tuple = isinstance(info(node).type, tuple)  # the nodes that take it apart hold its memory
            self._bytes.setdefault(memory[node], 0 if is_tuple else allocated(node, sizes))
            if call in (Op.LOAD, Op.RECV):
                effect.takes.append(memory[node])
                if call is Op.LOAD:
                    readers[memory[node]] -= 1
            elif call is Op.OFFLOAD:
                self._offloaded[stage] = [saved[name] for name in ctx_key(node)]
            elif call in _KEEPING:
                buffer = memory[operands(node)[0]]
                effect.gives.append(buffer)
                if call is Op.SEND:
                    self._messages[ctx_key(node), int(str(node.kwargs["to_stage"])), rank] = buffer
                elif call in (Op.SAVE, Op.CHECKPOINT):
                    saved[ctx_key(node)] = buffer
            readers.update(memory[operand] for operand in operands(node))
        readers.update(effect.gives)
        effect.peak = self._peak_within(nodes, memory, readers, sizes)
        return effect

    def _peak_within(self, nodes: list[Node], memory: Mapping[Node, Node], readers: Counter[Node], sizes: Sizes) -> int:
        """Run through a graph, and free each buffer when none of its `readers` is left."""
        live = peak = 0
        for node in nodes:
            if not ctx_op(node) and not is_getitem(node):
                peak = max(peak, live + allocated(node, sizes) + workspace(node, sizes))
            if not ctx_op(node) and memory[node] is node and readers[node]:
                live += self._bytes[node]
            for operand in operands(node):
                buffer = memory[operand]
                readers[buffer] -= 1
                if readers[buffer] == 0:
                    live -= self._bytes[buffer]
        return peak
