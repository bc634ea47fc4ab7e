"""The calls of a model in place. What runs, and when, depends on what the script does with the output.

    loss = model(x).loss; loss.backward()       one step, at backward()
    logits = model(x).logits; f(logits).backward()
                                                the forward pass when `f` reads, and the rest at backward()
    with torch.no_grad(): model(x)              the forward pass, at once

A backward pass has to be compiled for the outputs that get a gradient. Those are not known when the forward pass runs,
so they are guessed from the last iteration. Whatever goes otherwise is served by a *replay*: the call runs again, with
the same random numbers and buffers.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipecompile.capture.batch import Batch, read_batch
from pipecompile.capture.request import Request
from pipecompile.capture.trace import Trace
from pipecompile.compiler.executable import Executable
from pipecompile.compiler.options import Options
from pipecompile.driver import agreement
from pipecompile.driver.compilation import SessionCompiler
from pipecompile.driver.runner import Drawn
from pipecompile.driver.session import Session
from pipecompile.driver.stand_ins import plain
from pipecompile.driver.step import Step, Values
from pipecompile.errors import CaptureError, PipeCompileError, PlanError
from pipecompile.inplace.lazy import LazyTensor, Promise
from pipecompile.inplace.room import Room
from pipecompile.inplace.surroundings import Surroundings
from pipecompile.ir.sizes import concrete, for_whole_batch
from pipecompile.runtime.rank import Retained

LARGE_OUTPUT = 2**20
"""Bytes. A larger output stays on the ranks until it is read."""
MOST_HABITS = 8
"""How many calls of one iteration are told apart."""


@dataclass
class Habit:
    """What the script has done with the output of a call like this one."""

    seeds: tuple[int, ...] = ()
    """The leaves that got a gradient, the last time."""
    late_reads: set[int] = field(default_factory=set)
    """Those that it has read although there was no room to keep them."""


@dataclass(eq=False)
class Call:
    number: int
    batch: Batch
    """With copies of the script's tensors."""
    outline: Trace
    layouts: Mapping[int, Tensor]
    """For each tensor of the output, one like it on the meta device."""
    device: torch.device
    """Where the script gets them."""
    drawn: Drawn
    surroundings: Surroundings
    habit: Habit
    writes: Mapping[str, int]
    """`TensorRecord.writes` of all that it reads."""
    promises: weakref.WeakValueDictionary[int, Promise] = field(default_factory=weakref.WeakValueDictionary)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    """The values that it read, of those that have been updated since."""
    first: Executable | None = None
    """What ran first."""
    results: tuple[int, ...] = ()
    """The leaves that this computed."""
    paused: Step | None = None
    kept: dict[int, Step] = field(default_factory=dict)
    """The leaves that wait on the ranks."""
    failure: str | None = None

    @property
    def differentiable(self) -> list[int]:
        return [index for index, output in self.outline.output_types.items() if output.requires_grad]

    @property
    def unread(self) -> list[int]:
        """The leaves that the script still holds, and that have no value in this process."""
        return sorted(index for index, promise in self.promises.items() if not promise.is_kept)

    @property
    def is_waiting(self) -> bool:
        return self.first is None and self.failure is None

    def bytes_of(self, leaves: Collection[int]) -> int:
        return sum(self.layouts[index].nbytes for index in leaves)


class Calls:
    def __init__(
        self, session: Session, compiler: SessionCompiler, options: Options, after_run: Callable[[], None]
    ) -> None:
        self._session, self._compiler, self._options, self._after_run = session, compiler, options, after_run
        self._room = Room(session, options)
        self._live: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()
        self._updating: Call | None = None
        """A call that changes buffers and has not run. It has to, even if the script drops its output."""
        self._numbers, self._since_backward = itertools.count(), 0
        self._habits: dict[object, Habit] = {}
        self.before_first_plan: Callable[[Batch], None] = partial(plan_for_training, session, compiler)
        """Is called if the first call is one without gradients."""

    def begin(self, module: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, Batch]:
        """Trace a call and draw its random numbers. Also returns the batch with the script's own tensors."""
        session, with_grad = self._session, torch.is_grad_enabled()
        self.run_updates()
        given = read_batch(session.model, args, kwargs, batch_axes=self._options.batch_axes, module=module)
        given = replace(given, request=Request(with_grad))
        batch = replace(given, tensors={name: _copy(name, tensor) for name, tensor in given.tensors.items()})
        session.commands.agree(lambda: {"call": f"a call of {module or 'the model'}", **agreement.of_batch(batch)})
        if session.latest is None and not with_grad:
            self.before_first_plan(batch)
        outline = self._compiler.outline(batch)
        with self._compiler.side_effects(outline, given):
            call = self._new_call(batch, outline, session.runner.draw(outline, batch))
        self._live[call.number] = call
        self._since_backward += bool(call.differentiable)
        if outline.effects.updated_buffers:
            self._updating = call
        return call, given

    def leaves(self, call: Call) -> Values:
        """The output's, without history. A call that no backward pass can follow runs now."""
        sizes = call.outline.bind(call.batch).sizes
        leaves: Values = {index: concrete(size, sizes) for index, size in call.outline.output_sizes.items()}
        promises = {index: Promise(partial(self._read, call, index), lambda: call.is_waiting) for index in call.layouts}
        call.promises.update(promises)
        if not call.differentiable:
            self._forward(call, ())
        for index, promise in promises.items():
            lazy = LazyTensor.of(promise, call.layouts[index], call.device)
            leaves[index] = promise.value() if promise.is_kept else lazy
        return leaves

    def backward(self, call: Call, seeds: Mapping[int, Tensor], frozen: Collection[str]) -> dict[str, Tensor]:
        """Add to the gradients of all weights but the `frozen` ones. Returns those of the inputs."""
        self._check_unchanged(call, "its backward pass cannot run. Call backward() before you change it")
        call.habit.seeds, self._since_backward = tuple(seeds), 0
        wishes = self._agree(call, (), tuple(seeds), is_backward=True) if call.is_waiting else None
        if wishes is not None and not wishes.is_backward:  # another process reads an output first
            self._run_forward(call, wishes)
        with self._running(call):
            if call.first is None and wishes is not None:
                step, kept = self._step(call, Request(True, self._results(call, wishes), tuple(seeds)))
                values = step.run(seeds, kept, frozen)
                self._deliver(call, step, values, kept)
            else:
                paused, call.paused = call.paused, None
                if paused is not None and paused.executable.staged.trace.joint.differentiated == set(seeds):
                    step = paused
                else:
                    results = tuple(sorted({*call.results, *seeds}))
                    step, _ = self._step(call, Request(True, results, tuple(seeds), awaits_gradients=True))
                    step.forward(kept=results)
                values = step.backward(seeds, frozen)
        return {name: values[index] for name, index in step.executable.staged.trace.joint.input_gradients.items()}

    def run_updates(self) -> None:
        """Before a buffer is read."""
        if self._updating is not None and self._updating.is_waiting:
            self._forward(self._updating, ())

    def run_all(self) -> None:
        """Before a weight changes, or the ranks do other work."""
        for call in list(self._live.values()):
            if call.is_waiting and (call.unread or call is self._updating):
                self._forward(call, ())

    def make_room(self, executable: Executable | None, new_bytes: int = 0) -> None:
        """Say what the ranks keep of earlier calls while they run this executable."""
        calls = list(self._live.values())
        paused = {call: call.paused.executable for call in calls if call.paused and not self._changed(call)}
        if not self._room.fits_beside(executable, list(paused.values())):
            paused = {}
        waiting = [(call, index) for call in calls for index in call.unread if index in call.kept]
        while waiting and new_bytes + sum(call.bytes_of([index]) for call, index in waiting) > self._room.for_outputs:
            call, index = waiting.pop(0)
            call.promises[index].value()
        for call in calls:
            call.paused = call.paused if call in paused else None
        self._session.runner.retained = Retained(
            paused=frozenset(call.paused.number for call in paused if call.paused),
            outputs=frozenset(call.kept[index].number for call, index in waiting),
        )

    def fetch_all(self) -> None:
        """Before the ranks end."""
        self.run_all()
        for call in list(self._live.values()):
            for index in set(call.unread) & call.kept.keys():
                call.promises[index].value()

    # The forward pass

    def _read(self, call: Call, index: int) -> Tensor:
        if index not in call.kept:
            if call.first is not None:
                call.habit.late_reads.add(index)
            self._check_unchanged(
                call,
                "this output, which was too large to keep, cannot be computed. Read it before the optimizer's step",
            )
            self._forward(call, (index,))
        if index not in call.kept:
            return call.promises[index].value()
        return call.kept[index].fetch(index).contiguous().to(call.device)

    def _forward(self, call: Call, needed: tuple[int, ...]) -> None:
        differentiable = call.differentiable
        guess = [index for index in needed if index in differentiable] or differentiable[:1]
        seeds = tuple(index for index in call.habit.seeds if index in differentiable) or tuple(guess)
        self._run_forward(call, self._agree(call, needed, seeds, is_backward=False))

    def _run_forward(self, call: Call, wishes: _Wishes) -> None:
        results, seeds = self._results(call, wishes), wishes.seeds
        if seeds:
            request = Request(True, results, seeds, awaits_gradients=True)
        else:
            assert call.batch.request is not None
            request = replace(call.batch.request, results=None if len(results) == len(call.layouts) else results)
        with self._running(call):
            call.paused = None
            step, kept = self._step(call, request, wishes.needed)
            self._deliver(call, step, step.forward(kept, goes_on=False) if seeds else step.run({}, kept), kept)
            if seeds and not step.executable.staged.trace.joint.eager:  # their check has used up what a rank logged
                call.paused = step

    def _results(self, call: Call, wishes: _Wishes) -> tuple[int, ...]:
        """All that the script holds; or if the ranks have no room for that, what it is likely to read."""
        results = {*wishes.unread, *wishes.needed, *wishes.seeds, *call.results}
        likely = {*wishes.needed, *wishes.seeds, *call.habit.late_reads}
        large = {index for index in results if call.bytes_of([index]) > LARGE_OUTPUT}
        has_loss = any(call.layouts[index].numel() == 1 for index in results)
        if (wishes.seeds or has_loss) and call.bytes_of(large - likely) > self._room.for_outputs:
            results -= large - likely
        self._room.note_planned(call.bytes_of(results & large))
        return tuple(sorted(results))

    def _step(self, call: Call, request: Request, needed: Collection[int] = ()) -> tuple[Step, set[int]]:
        """Also returns the leaves that are to stay on the ranks."""
        batch = replace(call.batch, request=request)
        executable = self._compiler.compile_request(batch, call.surroundings.restored())
        _check_same_split(call, executable)
        results = call.layouts if request.results is None else request.results
        on_ranks = executable.staged.trace.joint.merges  # the driver computes the others
        kept = {index for index in results if call.bytes_of([index]) > LARGE_OUTPUT and index in on_ranks} - {*needed}
        self.make_room(executable, call.bytes_of(kept))
        return self._session.runner.step(executable, batch, call.drawn, self._options.autocast is torch.float16), kept

    def _deliver(self, call: Call, step: Step, values: Values, kept: Collection[int]) -> None:
        assert step.batch.request is not None
        call.first, call.results = call.first or step.executable, step.batch.request.results or tuple(call.layouts)
        call.kept |= dict.fromkeys(kept, step)
        for index, promise in list(call.promises.items()):
            if index in values:
                promise.keep(values[index].contiguous().to(call.device))

    @contextmanager
    def _running(self, call: Call) -> Iterator[None]:
        """Give the ranks the buffers that the call has to see, and the present ones again afterwards."""
        session, is_first = self._session, call.first is None
        session.check_open()
        weights = session.weights
        updated = weights.read(sorted(call.outline.effects.updated_buffers) if is_first else ())
        present = weights.read(call.buffers)
        writes = {name: weights[name].writes for name in present}
        if is_first and call is self._updating:
            self._updating = None
        try:
            weights.assign(call.buffers)
            yield
        except BaseException as error:
            if call.first is None:
                call.failure = f"{type(error).__name__}: {error}".partition("\n\n")[0]
            raise
        finally:
            with suppress(PipeCompileError):  # after a fatal error there are no ranks left to tell
                weights.assign(present)
            for name, count in writes.items():
                weights[name].writes = count
        for other in self._live.values():
            other.buffers = {name: updated[name] for name in updated if name in other.writes} | other.buffers
        self._after_run()

    def _agree(self, call: Call, needed: tuple[int, ...], seeds: tuple[int, ...], is_backward: bool) -> _Wishes:
        """Under torchrun one process may print a loss while the others go on to its backward pass."""
        everyone = self._session.commands.gather(_Wishes(call.number, tuple(call.unread), needed, seeds, is_backward))
        if len({wishes.call for wishes in everyone}) > 1:
            raise PipeCompileError(
                "the processes read the outputs of different calls. Read them in the same order in every process."
            )
        return _Wishes(
            call.number,
            unread=tuple({index for wishes in everyone for index in wishes.unread}),
            needed=tuple({index for wishes in everyone for index in wishes.needed}),
            seeds=max(everyone, key=lambda wishes: wishes.is_backward).seeds,
            is_backward=all(wishes.is_backward for wishes in everyone),
        )

    def _changed(self, call: Call) -> str | None:
        """A tensor that the call reads, and whose value of that time is gone."""
        weights = self._session.weights
        for name, count in call.writes.items():
            if name not in call.buffers and (name not in weights.in_model or weights[name].writes != count):
                return name
        return None

    def _check_unchanged(self, call: Call, consequence: str) -> None:
        self._session.check_open()
        if call.failure is not None:
            raise PipeCompileError(f"this call of the model has failed, with {call.failure}")
        if (name := self._changed(call)) is not None:
            raise PipeCompileError(f"{name} has been modified since the model was called, so {consequence}.")

    def _new_call(self, batch: Batch, outline: Trace, drawn: Drawn) -> Call:
        weights, sizes = self._session.weights, outline.bind(batch).sizes
        layouts = {
            index: torch.empty([concrete(for_whole_batch(size), sizes) for size in shape], dtype=dtype, device="meta")
            for index, (shape, dtype, _) in outline.output_types.items()
        }
        kind = batch.module, batch.request, len(layouts), min(self._since_backward, MOST_HABITS)
        return Call(
            number=next(self._numbers),
            batch=batch,
            outline=outline,
            layouts=layouts,
            device=next(iter(batch.tensors.values())).device,
            drawn=drawn,
            surroundings=Surroundings(outline.snapshot, weights.in_model.values(), self._session.cluster.device),
            habit=self._habits.setdefault(kind, Habit()),
            writes={name: weights[name].writes for name in outline.state},
        )


def plan_for_training(session: Session, compiler: SessionCompiler, batch: Batch) -> None:
    """The cuts are chosen once. An evaluation that comes first must not choose them for a forward pass alone."""
    if not any(parameter.requires_grad for parameter in session.model.parameters()):
        return
    with suppress(CaptureError, PlanError), torch.inference_mode(False):
        outline = compiler.outline(replace(batch, request=Request(with_grad=True)))
        types = {index: output for index, output in outline.output_types.items() if output.requires_grad}
        if seeds := tuple([index for index in types if not types[index].shape] or types)[:1]:
            request = Request(True, seeds, seeds, awaits_gradients=bool(types[seeds[0]].shape))
            compiler.compile_request(replace(batch, request=request), nullcontext())


@dataclass(frozen=True)
class _Wishes:
    """What a process wants of a call that is about to run."""

    call: int
    unread: tuple[int, ...]
    needed: tuple[int, ...]
    """The leaves that it reads now."""
    seeds: tuple[int, ...]
    is_backward: bool
    """Whether it has their gradients already."""


def _copy(name: str, tensor: Tensor) -> Tensor:
    """The script may reuse its memory before the call runs."""
    if tensor.is_meta:
        raise ValueError(f"input {name!r} is on the meta device and has no values; pass a real batch")
    with torch.inference_mode(False):
        return plain(tensor).clone().requires_grad_(tensor.requires_grad)


def _check_same_split(call: Call, executable: Executable) -> None:
    """Random numbers and batch statistics belong to a micro-batch."""
    if call.first is None or call.first.plan.microbatches == executable.plan.microbatches:
        return
    joints = call.first.staged.trace.joint, executable.staged.trace.joint
    if call.outline.generators or any(joint.cross_sample or joint.local_terms for joint in joints):
        raise PipeCompileError(
            "the model has to run again for these outputs, with another number of micro-batches, which would change "
            "its random numbers or statistics. Call it again, or compile with microbatches=1."
        )
