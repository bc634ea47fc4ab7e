"""Take over the calls by which a model goes through its rows in chunks."""

from __future__ import annotations

import builtins
import dis
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.overrides import TorchFunctionMode

from pipecompile.capture.conditions import Condition, depends_on
from pipecompile.capture.loops.chunker import Chunker, Loop
from pipecompile.capture.loops.rounds import LazySequence, Rounds, calling_frame
from pipecompile.capture.loops.slices import Slices
from pipecompile.capture.python_sizes.patching import callable_as, model_frame
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.values import Values
from pipecompile.compat import tracing
from pipecompile.ir.chunks import Chunking, Line, LoopError, LoopMode
from pipecompile.ir.graph import operands
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import concrete, has_rows
from pipecompile.utils.attributes import patched

_range, _min, _sum = range, min, sum
_CUTTING = {
    name: (getattr(torch, name), getattr(Tensor, name)) for name in ("split", "chunk", "tensor_split", "unbind")
}
_CUTS = {function: name for name, functions in _CUTTING.items() for function in functions}
_JOINS = (torch.cat, torch.concat, torch.stack)
_LARGE = 2**30


@lru_cache(maxsize=256)
def has_loop(code: CodeType) -> bool:
    return any(step.opname == "GET_ITER" for step in dis.get_instructions(code))


class Loops(TorchFunctionMode):
    def __init__(self, recorder: Recorder, values: Values, modes: Mapping[Line, LoopMode] | None) -> None:
        """Without `modes` it does nothing. A loop that they do not name is traced in the most general way."""
        super().__init__()
        self._recorder, self._shapes, self._values, self._modes = recorder, recorder.shapes, values, modes
        self._chunker = Chunker(recorder)
        self._slices = Slices(recorder.shapes, self._chunker)
        self._rounds = Rounds(recorder, modes or {}, self._slices.positions)
        self._thread = threading.get_ident()
        self._latest: set[Line] = set()
        """The line of the latest loop, which is blamed for whatever then fails."""

    @property
    def chunkings(self) -> tuple[Chunking, ...]:
        return tuple(self._chunker.chunkings.values())

    @contextmanager
    def following(self, compared: set[sympy.Symbol]) -> Iterator[None]:
        """`compared` will hold the symbols that the model has compared."""
        if self._modes is None:
            yield
            return
        try:
            with (
                self,
                patched(builtins, {"range": callable_as(_range, self._range), "min": self._min, "sum": self._sum}),
            ):
                yield
        except Exception as error:
            if isinstance(error, LoopError) or not self._latest:
                raise
            raise LoopError(f"the model fails on symbolic chunks: {error}", self._latest) from error
        self._chunker.check_copies()
        observed = compared.union(*(size.free_symbols for size in self._recorder.sizes_read))
        self._slices.check_unobserved(observed)
        for chunking in self.chunkings:
            if chunking.size in observed or not self._serves_any_size(chunking):
                raise LoopError("what is computed depends on a chunk's size", chunking.lines)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._slices.has_position((args, tuple(kwargs.values()))):
            return self._slices.call(func, args, kwargs)
        if func in _CUTS and (chunks := self._cut(func, args, kwargs)) is not None:
            return chunks
        if func is Tensor.item and (count := self._selected_count(args[0])) is not None:
            return count
        if func in _JOINS and self._latest and args:
            if func is torch.stack and (rows := self._stacked_rows(*args, **kwargs)) is not None:
                return rows
            self._rounds.check_join(calling_frame(), args[0], is_stack=func is torch.stack)
        result = func(*args, **kwargs)
        if func is Tensor.__getitem__ and isinstance(args[1], Tensor):
            self._chunker.note_lookup(result, args[0], args[1])
        elif func in (torch.index_select, Tensor.index_select) and len(args) == 3 and args[1] == 0:
            self._chunker.note_lookup(result, args[0], args[2])
        return result

    def _line(self, frame: FrameType) -> Line | None:
        """The line of a loop that the model begins in this frame, unless it is to be left alone."""
        line = frame.f_code.co_filename, frame.f_lineno
        if threading.get_ident() != self._thread or model_frame(frame) is not frame or not has_loop(frame.f_code):
            return None
        return None if self._modes is None or self._modes.get(line) is LoopMode.PLAIN else line

    def _has_rows(self, size: Any) -> bool:
        return isinstance(size, SymInt) and has_rows(self._shapes.expression(size))

    def _may_count_rows(self, stop: Any, has_step: bool) -> bool:
        if isinstance(stop, Tensor):
            return stop.ndim == 0 and stop.dtype in (torch.int64, torch.int32)
        if type(stop) is not int:
            return self._has_rows(stop)
        if not has_step or self._line(calling_frame()) is None:
            return False
        sizes = self._values.batch.sizes  # a number that Python has read, as by `int(mask.sum())`
        read = [concrete(size, sizes) for size in self._recorder.sizes_read if size.free_symbols <= sizes.keys()]
        read += [condition.value for condition in self._values.conditions if isinstance(condition, Condition)]
        return any(type(number) is int and number == stop for number in read)

    def _selected_count(self, total: Tensor) -> Any:
        """`mask.sum().item()` is the size of what the mask selects, and so can stay symbolic. Otherwise None."""
        node = self._recorder.node_of(total)
        mask = self._recorder.fake_of(operands(node)[0], torch.bool) if op_name(node) == "sum" else None
        if mask is None or total.ndim or total.is_floating_point() or depends_on(node):
            return None
        return tracing.wrap(mask).nonzero().shape[0]

    def _range(self, *args: Any) -> Any:
        """`range(0, stop, step)`, where `stop` counts rows or comes from the batch."""
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1, 1, 1)[:3]
        if type(start) is not int or start or not self._may_count_rows(stop, has_step=len(args) == 3):
            return _range(*args)
        if (line := self._line(calling_frame())) is None or isinstance(step, Tensor) or not (step > 0 and stop > 0):
            return _range(*args)
        self._latest = {line}
        item = partial(self._slices.position, step)
        return LazySequence(self._rounds, Loop(line, (stop + step - 1) // step), item, partial(_range, *args))

    def _cut(self, func: Any, args: Any, kwargs: dict[str, Any]) -> LazySequence | None:
        """`split`, `chunk` and `tensor_split` by a number, and `unbind`, along an axis with rows."""
        name, given = _CUTS[func], [*args, *(value for key, value in kwargs.items() if key != "dim")]
        tensor, amount = given[0], 1 if name == "unbind" else given[1]
        dim = kwargs.get("dim", next(iter(given[1 if name == "unbind" else 2 :]), 0))
        if not isinstance(amount, (int, SymInt)) or not self._has_rows(length := tensor.shape[dim]) or not amount > 0:
            return None
        if (line := self._line(calling_frame())) is None or (name == "unbind" and (dim != 0 or tensor.ndim < 2)):
            return None
        self._latest = {line}
        step = (length + amount - 1) // amount if name == "chunk" else amount
        rounds = amount if name == "tensor_split" else (length + step - 1) // step
        key = (name, amount) if name == "tensor_split" else self._shapes.expression(step)
        has_grad_mode = torch.is_grad_enabled()

        def item(loop: Loop, index: int) -> Tensor:
            with torch.set_grad_enabled(has_grad_mode):
                if name == "unbind":
                    return self._chunker.row(loop, index, tensor)
                return self._chunker.chunk(loop, index, tensor, dim % tensor.ndim, key)

        def plain() -> Any:
            return func(*args, **kwargs)

        return LazySequence(self._rounds, Loop(line, rounds), item, plain)

    def _stacked_rows(self, parts: Sequence[Tensor], dim: int = 0) -> Tensor | None:
        """Chunks that stand for rows are stacked by joining them, and parting the two axes again."""
        lengths = [self._shapes.expression(part.shape[0]) if part.ndim else None for part in parts]
        for chunking, shape in self._chunker.row_shapes.items():
            bounds = map(chunking.bounds, _range(chunking.count))
            if dim == 0 and lengths == [stop - start for start, stop in bounds]:
                return torch.cat(list(parts)).unflatten(0, shape)
        return None

    def _min(self, *args: Any, **kwargs: Any) -> Any:
        """`min(start + 256, length)` stays an expression, which shows that it is the end of a chunk."""
        is_pair = self._slices.positions and len(args) == 2 and all(isinstance(arg, (int, SymInt)) for arg in args)
        if is_pair and self._slices.has_position(args):
            with tracing.without_function_modes():
                least = torch.sym_min(*args)
            if len(tracing.alternatives_of_minimum(self._shapes.expression(least))) == 2:  # SymPy takes j for positive
                return least
        return _min(*args, **kwargs)

    def _sum(self, parts: Any, /, start: Any = 0) -> Any:
        if self._latest and self._rounds.joins_parts(calling_frame()):
            parts = list(parts)
            self._rounds.check_join(calling_frame(), parts)
        return _sum(parts, start)

    def _serves_any_size(self, chunking: Chunking) -> bool:
        """Whether all that PyTorch assumed of the chunks holds for the shortest and the longest of a very large batch.

        `chunk[:100]`, for one, does nothing to a chunk that is assumed to be shorter.
        """
        large = {
            symbol: size * _LARGE if has_rows(symbol) else size for symbol, size in self._values.batch.sizes.items()
        }
        longest = (concrete(chunking.length, large) - 2) // max(chunking.count - 1, 1)
        for guard in self._shapes.temporary_guards():
            if chunking.size in guard.free_symbols and not isinstance(guard, sympy.Ne):
                if isinstance(guard, sympy.Eq) or not guard.free_symbols <= {chunking.size, *large}:
                    return False
                if not all(concrete(guard, {**large, chunking.size: size}) for size in (2, longest)):
                    return False
        return True
