"""Write the prologue while the model is traced, and give the joint graph an input for each of its results."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from pipecompile.capture.draws.numbering import Branch
from pipecompile.capture.draws.prologue import GradientPaths, Prologue
from pipecompile.capture.draws.stand_in import Draw, stand_in_for
from pipecompile.capture.draws.trials import Script
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.retry_state import DrawAnotherWay, GlobalName, RetryState, Site
from pipecompile.capture.values import Values
from pipecompile.compat import tracing
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import (
    DRAWN,
    Phase,
    ancestors,
    call_ctx,
    context,
    ctx_key,
    info,
    new_graph,
)


class PrologueWriter:
    def __init__(
        self, recorder: Recorder, values: Values, retry: RetryState, script: Script, device: torch.device
    ) -> None:
        self._recorder, self._values, self._retry, self._script, self._device = recorder, values, retry, script, device
        self.graph = new_graph()
        self._copies = {context(recorder.graph): context(self.graph)}
        self.branches: dict[Node, Branch] = {}
        """By their questions."""
        self.arrays: dict[Node, Node] = {}
        """For each array that has become a tensor, the joint graph's input."""
        self.latest: Draw | None = None
        """That of the latest stand-in."""
        self.is_closed = False
        """Whether the call has ended. The model may still hold a stand-in from it."""
        self.has_given_up = False

    def copy(self, node: Node) -> Node:
        """The same value in the prologue."""
        if node not in self._copies:
            for earlier in ancestors([node], skip=self._copies.__contains__):
                self._copies[earlier] = self.graph.node_copy(earlier, self._copies.__getitem__)
        return self._copies[node]

    def stand_in(
        self, node: Node, shape: Any, example: Any, is_unit: bool, site: Site, around: GlobalName | None
    ) -> Any:
        give_up = partial(self.draw_another_way, site, around)
        self.latest = Draw(node, shape, example, is_unit, partial(self.decide, site), give_up)
        return stand_in_for(self.latest)

    def decide(self, site: Site, question: Node) -> bool:
        """Answer a branch as the script says. The same question gets the same answer."""
        if self.is_closed or self._recorder.phase is not Phase.F:
            self.draw_another_way(site, None)
        if question not in self.branches:
            gate = self._input((), torch.bool)
            answer = self._script.answer(len(self.branches))
            self.branches[question] = Branch(site, info(gate).origin, question, answer, gate)
        return self.branches[question].answer

    def as_tensor(self, draw: Draw, *others: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        """An array becomes an input of the graph. Its example joins the batch, for modules that are probed."""
        if draw.shape is None or others or options or draw.node.graph is not self.graph:
            draw.give_up()
        if draw.node not in self.arrays:
            example = tracing.for_real(lambda: torch.tensor(draw.example, device="cpu"))
            source = self.arrays[draw.node] = self._input(draw.shape, example.dtype)
            name, shape = ctx_key(source), tuple(int(size) if size.is_Integer else size for size in draw.shape)
            self._values.batch = self._values.batch.with_tensors({name: example}, {name: shape})
        fake = self._recorder.fake_of(self.arrays[draw.node])
        assert fake is not None
        return tracing.wrap(fake).to(device or "cpu", dtype, copy=True)

    def draw_another_way(self, site: Site, around: GlobalName | None) -> NoReturn:
        """Let the driver call the function `around` the draw. Failing that, the draw is made while tracing."""
        if around is not None and not any(map(around.is_same, self._retry.host_functions)):
            self._retry.host_functions.append(around)
        else:
            self._retry.unfollowed_draws.add(site)
        self.has_given_up = True
        raise DrawAnotherWay

    def finish(self, paths: GradientPaths | None) -> Prologue | None:
        """None if the graph has no drawn input."""
        if not self.branches and not self.arrays:
            return None
        graph, shapes = self.graph, {}
        for branch in self.branches.values():
            truth = graph.call_function(bool, (branch.question,))
            call_ctx(graph, Op.OUTPUT, ctx_key(branch.gate), graph.call_function(operator.eq, (truth, branch.answer)))
        for array, source in self.arrays.items():
            call_ctx(graph, Op.OUTPUT, ctx_key(source), array)
            shapes[ctx_key(source)] = self._values.batch.shapes[ctx_key(source)]
        return Prologue(graph, shapes, paths)

    def _input(self, shape: Any, dtype: torch.dtype) -> Node:
        recorder = self._recorder
        fake = recorder.shapes.empty([recorder.shapes.size(size) for size in shape], None, dtype, self._device)
        recorder.source(Op.INPUT, f"{DRAWN}{len(self.branches) + len(self.arrays)}", fake)
        return recorder.node_of(fake)
