"""What users see of the compiler's work: `Pipeline.stages` and `Pipeline.ranks`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import sympy
from torch.fx import GraphModule

from pipecompile.codegen.graph_module import graph_module
from pipecompile.compiler.executable import Executable
from pipecompile.costs.formulas import flops
from pipecompile.ir.graph import Phase, info
from pipecompile.ir.shards import shard_with_key
from pipecompile.ir.sizes import ROWS
from pipecompile.ir.tokens import COUNTED, LENGTH, PADDED_ROWS, span_symbols


class Stage:
    """One stage of a compiled pipeline."""

    def __init__(self, executable: Executable, index: int) -> None:
        self._graphs = executable.staged.stages[index]
        self._joint = executable.staged.trace.joint
        self.index = index
        self.rank = executable.plan.placement[index]
        held = [shard_with_key(name, executable.staged.strategy.splits) for name in self._graphs.parameter_names]
        self.parameter_names = tuple(dict.fromkeys(shard.name for shard in held))
        """The parameters that the stage uses. A tied one is listed, under its first name, by each stage that does."""
        self.pieces = tuple((shard.name, shard.rows) for shard in held if shard.rows is not None)
        """The shards of weights that the stage uses, each as the parameter's name and a range of its rows."""
        self.code = executable.staged.code.listings[index]
        """The source of `graphs`, as the rank runs it: the stage's functions, and the blocks that they call."""

    @cached_property
    def graphs(self) -> dict[str, GraphModule]:
        """ "forward", "backward_input" and "backward_weight"; "prepare", "coupled" and "recompute" if it has them."""
        return {
            phase.value: graph_module(graph, list(self._joint.sizes), f"Stage{self.index}{phase.name.title()}")
            for phase, graph in self._graphs.graphs.items()
        }

    @property
    def module(self) -> GraphModule:
        return self.graphs[Phase.F.value]

    @cached_property
    def flops(self) -> sympy.Expr:
        """Floating-point operations per micro-batch, forward and backward, in the rows `b` and the length `s`.

        If the stage runs on tokens, this is for the tokens of `b` whole rows that all count.
        """
        total = sympy.Add(*(flops(node) for node in self._graphs.nodes() if not info(node).phase.sees_whole_batch))
        if self._joint.tokens is None:
            return total
        keys = LENGTH / 2 if self._joint.tokens.is_causal else LENGTH
        in_rows = {ROWS: ROWS * LENGTH, COUNTED: ROWS * LENGTH, PADDED_ROWS: ROWS}
        others = {symbol: sympy.Integer(size) for symbol, size in self._joint.sizes.items() if symbol != LENGTH}
        return total.xreplace(others | in_rows | dict.fromkeys(span_symbols(self._joint.sizes), keys))

    def __repr__(self) -> str:
        return f"Stage(index={self.index}, rank={self.rank}, parameters={len(self.parameter_names)})"


@dataclass(frozen=True)
class RankProgram:
    """The generated program of one rank."""

    rank: int
    code: str

    def __repr__(self) -> str:
        return f"RankProgram(rank={self.rank})"
