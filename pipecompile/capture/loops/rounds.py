"""Run a loop's rounds, and check that three of them can stand for any number.

If Python is the same after the second round as after the first, apart from tensors and the position of the chunk, then
every later round does what the second did. What becomes of the tensors is for `roll_loops` to prove.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import sympy
from torch import Tensor
from torch.fx import Node

from pipecompile.capture.loops.chunker import Loop
from pipecompile.capture.loops.syntax import LoopSyntax, loop_syntax
from pipecompile.capture.places import Unwatched
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.recorder import Recorder
from pipecompile.compat import tracing
from pipecompile.ir.chunks import Line, LoopError, LoopMode
from pipecompile.ir.graph import last_node
from pipecompile.utils.frames import running_offset

ROUNDS = 3


@dataclass
class _Run:
    """One run of a `for` or a comprehension, which may go through several sources side by side."""

    syntax: LoopSyntax
    sources: list[Loop] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    last_node: Node | None = None


class LazySequence(Unwatched, Sequence[Any]):
    """What `range` or `split` returns: it waits to see how the model uses it."""

    def __init__(self, rounds: Rounds, loop: Loop, item: Callable[[Loop, int], Any], plain: Callable[[], Any]) -> None:
        """`item` makes what a round gets, and `plain` what the call would have returned."""
        self._rounds, self._loop, self._item, self._plain = rounds, loop, item, plain

    def __iter__(self) -> Iterator[Any]:
        frame = calling_frame()
        if opcode(frame).startswith("UNPACK"):  # as in `chosen, rejected = scores.chunk(2)`
            return iter(self._plain())
        loop = Loop(self._loop.line, self._loop.rounds)
        return self._rounds.iterate(loop, frame, self._item)

    def __len__(self) -> int:
        return int(self._loop.rounds)

    def __getitem__(self, index: Any) -> Any:
        self._loop.count = len(self)
        chosen = range(self._loop.count)[index]
        if isinstance(chosen, int):
            return self._item(self._loop, chosen)
        return tuple(self._item(self._loop, each) for each in chosen)


class Rounds:
    def __init__(self, recorder: Recorder, modes: Mapping[Line, LoopMode], positions: Collection[sympy.Symbol]) -> None:
        """`positions` are the symbols that count the rounds of a `range`."""
        self._recorder, self._modes, self._positions = recorder, modes, positions
        self._runs: dict[tuple[int, int], _Run] = {}
        """By a frame's id and its instruction."""
        self._joins: dict[Line, list[tuple[Loop, bool]]] = {}

    def iterate(self, loop: Loop, frame: FrameType, item: Callable[[Loop, int], Any]) -> Iterator[Any]:
        syntax = None if self._modes.get(loop.line) else loop_syntax(frame)
        if syntax is None:
            loop.count = int(loop.rounds)
            return (item(loop, index) for index in range(loop.count))
        loop.count, loop.stands_for_any = ROUNDS, True
        for line, shows_count in syntax.joins.items():
            self._joins.setdefault((frame.f_code.co_filename, line), []).append((loop, shows_count))
        return self._checked(loop, syntax, item)

    def joins_parts(self, frame: FrameType) -> bool:
        return (frame.f_code.co_filename, frame.f_lineno) in self._joins

    def check_join(self, frame: FrameType, parts: Sequence[Any], is_stack: bool = False) -> None:
        """Refuse `sum(1 for _ in chunks)` and its like: each part must be a value of its own round."""
        for loop, shows_count in self._joins.get((frame.f_code.co_filename, frame.f_lineno), ()):
            are_tensors = len({id(part) for part in parts if isinstance(part, Tensor)}) == len(parts)
            sizes = {chunking.size for chunking in loop.chunkings}
            are_lengths = len(parts) == ROUNDS and self._without(parts[0], sizes) == 0 and not isinstance(parts[0], int)
            if (is_stack and shows_count) or not (are_tensors or are_lengths):
                raise loop.error("the parts show how many they are", LoopMode.COUNTED)

    def _checked(self, loop: Loop, syntax: LoopSyntax, item: Callable[[Loop, int], Any]) -> Iterator[Any]:
        key = id(calling_frame()), running_offset(calling_frame())
        run = self._runs.setdefault(key, _Run(syntax))
        run.sources.append(loop)
        for index in range(ROUNDS):
            if opcode(calling_frame()) != "FOR_ITER":
                raise loop.error("the chunks go into something other than a loop", LoopMode.COUNTED)
            if index and run.sources[0] is loop:
                self._runs.pop(key, None)
                self._check_round(run, calling_frame())
            yield item(loop, index)

    def _check_round(self, run: _Run, frame: FrameType) -> None:
        lines, graph = {loop.line for loop in run.sources}, self._recorder.graph
        if not all(loop.chunkings for loop in run.sources):
            raise LoopError("the loop takes no chunk", lines)
        chunkings = {chunking for loop in run.sources for chunking in loop.chunkings}
        run.variables.clear()
        run.variables.update(self._variables(frame, run.syntax, {chunking.size for chunking in chunkings}))
        with tracing.without_function_modes():
            if run.snapshot is None:
                if len(run.sources) != run.syntax.sources or not _end_together(run.sources):
                    raise LoopError("something else may end the loop", lines, LoopMode.COUNTED)
                run.snapshot, run.last_node = Snapshot({"": run.variables}), last_node(graph)
                return
            if path := run.snapshot.change(loosely=True):
                raise LoopError(f"each round changes {path}", lines, LoopMode.COUNTED)
        nodes = list(graph.nodes)
        for chunking in chunkings:
            chunking.repeated.update(nodes[nodes.index(run.last_node) + 1 :])

    def _variables(self, frame: FrameType, syntax: LoopSyntax, sizes: set[sympy.Symbol]) -> dict[str, Any]:
        """All that the frame can reach, without what may differ from round to round."""
        found = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
        found |= {name: value for name, value in frame.f_locals.items() if name not in syntax.lists}
        return {name: self._without(value, sizes) for name, value in found.items()}

    def _without(self, value: Any, sizes: set[sympy.Symbol]) -> Any:
        """A sum of the chunks' lengths may grow, since it ends as the whole length."""
        if isinstance(value, Tensor):
            return None
        if not isinstance(value, tracing.SYMBOLIC):
            return value
        expression = self._recorder.shapes.expression(value)
        if not expression.free_symbols.isdisjoint(self._positions):
            return None
        rest = expression.xreplace(dict.fromkeys(sizes, sympy.S.Zero))
        return int(rest) if rest.is_Integer else str(rest)


def _end_together(loops: Sequence[Loop]) -> bool:
    first, *others = (loop.rounds for loop in loops)
    return all(not isinstance(first, Tensor) and not isinstance(other, Tensor) and first == other for other in others)


def calling_frame() -> FrameType:
    """The innermost frame that is not ours, and that does more than pass a call on to a function mode."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "pipecompile" and not (package == "torch" and frame.f_code.co_name in _PASSING_ON):
            break
        frame = frame.f_back
    return frame


_PASSING_ON = ("split", "__iter__", "handle_torch_function", "__torch_function__")


def opcode(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[running_offset(frame)]]
