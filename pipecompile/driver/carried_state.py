"""Follow the Python state that one call of the model leaves for the next, such as a running maximum or a cache.

A trace starts from the state that is in the model, and puts that back. What eager would have left is kept here. Most of
it never matters: a cache gives the table that would have been computed anyway. So before a call that might depend on
it, a *trial* traces the call with and without it. Only if the two differ is it written to the model, and the call
compiled again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import Condition, Reader
from pipecompile.capture.equivalence import compute_the_same
from pipecompile.capture.leftovers import Leftover, Leftovers
from pipecompile.capture.places import Place, assign
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.retry import capture
from pipecompile.capture.trace import Trace
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.driver.lost_activations import with_lost_activations
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import body, ctx_key, ctx_op
from pipecompile.ir.sizes import Sizes

MOST_TRIALS = 64
"""That a trace remembers."""


@dataclass(frozen=True)
class _Kept:
    leftover: Leftover
    sizes: Sizes
    """Of the batch that left it."""
    original: Any
    """What the model holds in its place."""

    @property
    def numbers(self) -> list[int]:
        """Those that the model may compare with the next batch's sizes."""
        if type(self.leftover.value) is int:
            return [self.leftover.value]
        return sorted(self.sizes[symbol] for symbol in self.leftover.symbols)


class CarriedState:
    def __init__(self, model_and_loss: ModelAndLoss, marks_activations: bool = False) -> None:
        self._model_and_loss, self._marks_activations = model_and_loss, marks_activations
        self._kept: dict[Place, _Kept] = {}
        self._shown: dict[Place, Any] = {}
        """Between calls, state that has no tensors is in the model, so that a script can read and reset it."""

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Give the model the state that its traces start from. What the script has set since then stays."""
        expected = {place: self._shown.get(place, kept.original) for place, kept in self._kept.items()}
        self._kept = {place: kept for place, kept in self._kept.items() if place.holds(expected[place])}
        assign({place: self._kept[place].original for place in self._shown if place in self._kept})
        try:
            yield
        finally:
            are_plain = all(kept.leftover.is_plain for kept in self._kept.values())
            self._shown = self._values(_reads_nothing) if are_plain else {}
            for place, kept in self._kept.items():
                if self._marks_activations and kept.leftover.has_activations:
                    self._shown[place] = with_lost_activations(kept.leftover, place.path, kept.sizes)
            assign(self._shown)

    def keep(self, leftovers: Leftovers, sizes: Sizes) -> None:
        """Note what a call has left."""
        if leftovers.values:
            with self.hidden():
                self._kept |= {
                    place: _Kept(leftover, sizes, place.get()) for place, leftover in leftovers.values.items()
                }

    def leftovers(self, trace: Trace, batch: Batch, training: bool, read: Reader) -> Leftovers | None:
        """What eager would leave after this call. None if it would not compute what the trace does."""
        own = trace.effects.leftovers
        if not self._kept:
            return own
        sizes = trace.bind(batch).sizes
        if own.suit_next_call and self._is_left_by(own.values, sizes):
            return own

        # One trial stands for all that follow a longer batch, say, if it has shown that the earlier length is dropped.
        numbers = [number for kept in self._kept.values() for number in kept.numbers]
        order = tuple((size > number) - (size < number) for size in sizes.values() for number in numbers)
        general: Hashable = tuple((place, kept.leftover.label) for place, kept in self._kept.items()), order
        exact, trials = (general, tuple(numbers)), trace.effects.trials
        if general in trials:
            return trials[general].effects.leftovers
        if exact in trials and trials[exact].mismatch(batch, read) is None:
            return trials[exact].effects.leftovers

        trial = self._trial(trace, batch, training, read)
        if trial is None:
            return None
        sized = [place for place, kept in self._kept.items() if kept.leftover.symbols]
        drops_sizes = sized and all(place in trial.effects.leftovers.values for place in sized)
        if len(trials) == MOST_TRIALS:
            trials.clear()
        # Of the trial only the guards and the conditions are needed again.
        trials[general if drops_sizes else exact] = replace(trial, snapshot=Snapshot({}), joint=trace.joint)
        return trial.effects.leftovers

    def commit(self, read: Reader) -> None:
        """Write the state to the model. Activations cannot be, as their values were never kept."""
        lost = {place: kept for place, kept in self._kept.items() if kept.leftover.has_activations}
        if len(lost) == len(self._kept):
            raise _activations_are_lost(next(iter(lost)), lost)
        assign({place: value for place, value in self._values(read).items() if place not in lost})
        self._kept = lost

    def _is_left_by(self, leftovers: Mapping[Place, Leftover], sizes: Sizes) -> bool:
        for place, kept in self._kept.items():
            if place not in leftovers or leftovers[place].label != kept.leftover.label:
                return False
            if any(sizes[symbol] != kept.sizes[symbol] for symbol in kept.leftover.symbols):
                return False
        return len(leftovers) == len(self._kept)

    def _values(self, read: Reader, stand_in: Callable[[Place, Tensor], object] = lambda *_: None) -> dict[Place, Any]:
        values = {}
        for place, kept in self._kept.items():
            values[place] = kept.leftover.build(read, kept.sizes, partial(stand_in, place))
        return values

    def _trial(self, trace: Trace, batch: Batch, training: bool, read: Reader) -> Trace | None:
        """The trace from the kept state, if it computes the same as one from the model's."""
        stand_ins: dict[int, Place] = {}
        values = self._values(read, lambda place, zeros: stand_ins.setdefault(id(zeros), place))
        made = Snapshot({str(index): value for index, value in enumerate(values.values())}, follows_code=False)
        known_to_ranks = frozenset(name for name, _ in self._model_and_loss.model.named_buffers())
        as_traced = trace.as_traced(batch)

        with torch.autocast(self._model_and_loss.device.type, trace.autocast, enabled=trace.autocast is not None):
            without = capture(self._model_and_loss, as_traced, training, read)
            assign(values)
            try:
                model_and_loss = replace(self._model_and_loss, buffers=known_to_ranks)
                trial = capture(model_and_loss, as_traced, training, read)
            except CaptureError:
                return None
            finally:
                assign({place: kept.original for place, kept in self._kept.items()})

        for tensor in _constants_read(trial):
            if id(tensor) in stand_ins:
                raise _activations_are_lost(stand_ins[id(tensor)], self._kept)
        if any(made.reaches(place.holder.owner) for place in trial.effects.leftovers.values):
            return None  # it changes an object that is not in the model yet
        sizes = without.bind(batch).sizes
        return trial if sizes == trial.bind(batch).sizes and compute_the_same(without, trial, read, sizes) else None


def _constants_read(trace: Trace) -> list[Tensor]:
    graphs = [trace.joint.graph, *(item.graph for item in trace.conditions if isinstance(item, Condition))]
    return [trace.constants[ctx_key(node)] for graph in graphs for node in body(graph) if ctx_op(node) is Op.CONSTANT]


def _reads_nothing(kind: Any, name: str) -> Tensor:
    raise AssertionError(f"plain values need no tensor, such as {name}")


def _activations_are_lost(place: Place, kept: Mapping[Place, _Kept]) -> CaptureError:
    return CaptureError(
        f"this call depends on {place.path}, a tensor that an earlier call computed at {kept[place].leftover.origin}. "
        "The ranks do not keep such attributes between calls. Register it with register_buffer()."
    )
