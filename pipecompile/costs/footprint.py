"""The memory that generated programs hold, counted tensor by tensor from their graphs and instructions."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import Phase, body, ctx_key, ctx_op, info, operands, result_types
from pipecompile.ir.operators import is_getitem, is_view, storage_of
from pipecompile.ir.program import Channel, Compute, HostTransfer, Instruction
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.stage import StageGraphs


def allocated(node: Node, sizes: Sizes) -> int:
    """The bytes of a node's results, unless they look at memory that was there before."""
    if is_view(node) or ctx_op(node) in (*SOURCES, Op.PREPARED):
        return 0
    return sum(result.nbytes(sizes) for result in result_types(node))


@dataclass
class _Effect:
    """What one call of a graph does. A piece of memory goes by the node that allocates it."""

    peak: int = 0
    """Above what was held before."""
    gives: list[Node] = field(default_factory=list)
    takes: list[Node] = field(default_factory=list)


class Footprint:
    def __init__(self, stages: Sequence[StageGraphs], placement: Sequence[int], sizes: Sizes, whole: Sizes) -> None:
        """`sizes` are a micro-batch's, and `whole` the batch's."""
        self._placement = placement
        self._bytes: dict[Node, int] = {}
        self._saved: dict[int, dict[str, Node]] = defaultdict(dict)
        self._parcels: dict[int, list[Node]] = {}
        self._ends: dict[tuple[str, int, int], Node] = {}
        """By a message's name, the stage that receives it and a rank: its memory there."""
        self._effects: dict[tuple[str, int], _Effect] = {}
        for phase in Phase:
            for stage in stages[:: -1 if phase.is_backward else 1]:
                if phase in stage.graphs:
                    effect = self._effect(stage.graphs[phase], stage.index, whole if phase is Phase.PREPARE else sizes)
                    self._effects[phase.value, stage.index] = effect

    def peak(self, rank: int, program: Iterable[Instruction], channels: Mapping[str, Channel]) -> int:
        """Beyond the weights, the inputs and what else the rank holds throughout."""
        holders: Counter[tuple[Node, int | None]] = Counter()
        held = peak = 0
        for step in program:
            changes: list[tuple[Sequence[Node], int]] = []
            if isinstance(step, Compute):
                effect = self._effects[step.function, step.stage]
                peak, changes = max(peak, held + effect.peak), [(effect.gives, 1), (effect.takes, -1)]
            elif isinstance(step, HostTransfer):
                changes = [(self._parcels[step.stage], {"wait_offload": -1, "post_reload": 1}.get(step.action, 0))]
            elif step.action in ("post_recv", "wait_send"):
                channel = channels[step.channel]
                ends = [self._ends[payload.name, channel.target.stage, rank] for payload in channel.payloads]
                changes = [(ends, 1 if step.action == "post_recv" else -1)]
            for pieces, change in changes:
                for piece in pieces:
                    before = holders[piece, step.microbatch]
                    holders[piece, step.microbatch] = before + change
                    held += self._bytes[piece] * ((before + change > 0) - (before > 0))
            peak = max(peak, held)
        return peak

    def _effect(self, graph: Graph, stage: int, sizes: Sizes) -> _Effect:
        nodes, saved, rank = body(graph), self._saved[stage], self._placement[stage]
        effect, live = _Effect(), 0
        memory: dict[Node, Node] = {}
        readers: Counter[Node] = Counter(saved.values())
        for node in nodes:
            call = ctx_op(node)
            if call is Op.LOAD:
                memory[node] = saved.pop(ctx_key(node))
            elif call is Op.RECV:
                memory[node] = self._ends.setdefault((ctx_key(node), stage, rank), node)
            else:
                memory[node] = memory[storage_of(node)] if is_view(node) else node
            is_tuple = isinstance(info(node).type, tuple)  # the nodes that take it apart hold its memory
            self._bytes.setdefault(memory[node], 0 if is_tuple else allocated(node, sizes))
            if call in (Op.LOAD, Op.RECV):
                effect.takes.append(memory[node])
                readers[memory[node]] -= call is Op.LOAD
            elif call is Op.OFFLOAD:
                self._parcels[stage] = [saved[name] for name in ctx_key(node)]
            elif call in (Op.SAVE, Op.CHECKPOINT, Op.SEND, Op.PUBLISH, Op.OUTPUT, Op.UPDATE):
                effect.gives.append(piece := memory[operands(node)[0]])
                if call is Op.SEND:
                    self._ends[ctx_key(node), int(str(node.kwargs["to_stage"])), rank] = piece
                elif call in (Op.SAVE, Op.CHECKPOINT):
                    saved[ctx_key(node)] = piece
            readers.update(memory[operand] for operand in operands(node))
        readers.update(effect.gives)

        for node in nodes:
            if not ctx_op(node) and not is_getitem(node):
                effect.peak = max(effect.peak, live + allocated(node, sizes))
            if not ctx_op(node) and memory[node] is node and readers[node]:
                live += self._bytes[node]
            for piece in (memory[operand] for operand in operands(node)):
                readers[piece] -= 1
                live -= self._bytes[piece] * (readers[piece] == 0)
        return effect
