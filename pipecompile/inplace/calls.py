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
from dataclasses import replace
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
from pipecompile.inplace.buffers import earlier_buffers, updating_buffers
from pipecompile.inplace.call import Call, Habit
from pipecompile.inplace.lazy import LazyTensor, Promise
from pipecompile.inplace.room import Room
from pipecompile.inplace.script_reads import unnamed_leaves
from pipecompile.inplace.surroundings import Surroundings
from pipecompile.inplace.wishes import Wishes, agreed_wishes
from pipecompile.ir.sizes import concrete, for_whole_batch

LARGE_OUTPUT = 2**20
"""Bytes. A call's smallest outputs travel at once, up to this many in all. The others stay until they are read."""
MOST_HABITS = 8
"""How many calls of one iteration are told apart."""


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
        self._session.check_open()
        call.check_can_run(self._session.weights, "its backward pass cannot run. Call backward() before you change it")
        call.habit.seeds, self._since_backward = tuple(seeds), 0
        if call.is_waiting:
            wishes = agreed_wishes(self._session.commands, call, (), tuple(seeds), is_backward=True)
            if not wishes.is_backward:  # another process reads an output first
                self._run_forward(call, wishes)
        if call.is_waiting:
            step, values = self._run_whole(call, self._results(call, wishes), seeds, frozen)
        else:
            step, values = self._run_backward(call, seeds, frozen)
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
        """Before the ranks run this executable. None is one that is not known yet."""
        self._room.make(list(self._live.values()), executable, new_bytes)

    def fetch_all(self) -> None:
        """Before the ranks end."""
        self.run_all()
        for call in list(self._live.values()):
            for index in set(call.unread) & call.kept.keys():
                call.promises[index].value()

    # The backward pass

    def _run_whole(
        self, call: Call, results: tuple[int, ...], seeds: Mapping[int, Tensor], frozen: Collection[str]
    ) -> tuple[Step, Values]:
        """Both passes as one step."""
        with self._running(call, Request(True, results, tuple(seeds))) as (step, kept):
            values = step.run(seeds, kept, frozen)
            self._deliver(call, step, values, kept)
        return step, values

    def _run_backward(self, call: Call, seeds: Mapping[int, Tensor], frozen: Collection[str]) -> tuple[Step, Values]:
        """After the forward pass. If its step does not wait for just these gradients, this is a replay."""
        step, call.paused = call.paused, None
        if step is not None and step.executable.staged.trace.joint.differentiated == set(seeds):
            with self._as_called(call):
                values = step.backward(seeds, frozen)
            self._after_run()
            return step, values
        results = tuple(sorted({*call.results, *seeds}))
        request = Request(True, results, tuple(seeds), awaits_gradients=True)
        if not self._can_pause(call, request):
            return self._run_whole(call, results, seeds, frozen)
        with self._running(call, request) as (step, _):
            step.forward(kept=results)
            return step, step.backward(seeds, frozen)

    # The forward pass

    def _read(self, call: Call, index: int) -> Tensor:
        if index not in call.kept:
            if call.first is not None:
                call.habit.late_reads.add(index)
            self._session.check_open()
            call.check_can_run(
                self._session.weights,
                "this output, which was too large to keep or which the script's source never names, cannot be "
                "computed. Read it before the optimizer's step",
            )
            self._forward(call, (index,))
        if index not in call.kept:
            return call.promises[index].value()
        return call.kept[index].fetch(index).contiguous().to(call.device)

    def _forward(self, call: Call, needed: tuple[int, ...]) -> None:
        differentiable = call.differentiable
        guess = [index for index in needed if index in differentiable] or differentiable[:1]
        seeds = tuple(index for index in call.habit.seeds if index in differentiable) or tuple(guess)
        self._run_forward(call, agreed_wishes(self._session.commands, call, needed, seeds, is_backward=False))

    def _run_forward(self, call: Call, wishes: Wishes) -> None:
        results = self._results(call, wishes)
        request = Request(True, results, wishes.seeds, awaits_gradients=True)
        pauses = bool(wishes.seeds) and self._can_pause(call, request)
        if not pauses:
            assert call.batch.request is not None
            request = replace(call.batch.request, results=None if len(results) == len(call.layouts) else results)
        call.paused = None
        with self._running(call, request, wishes.needed) as (step, kept):
            self._deliver(call, step, step.forward(kept, goes_on=False) if pauses else step.run({}, kept), kept)
            if pauses and not step.executable.staged.trace.joint.eager:  # their check has used up what a rank logged
                call.paused = step

    def _can_pause(self, call: Call, request: Request) -> bool:
        """A buffer that the backward pass writes to has no value between the passes."""
        return not self._compiled(call, request).staged.trace.effects.updated_in_backward

    def _results(self, call: Call, wishes: Wishes) -> tuple[int, ...]:
        """All that the script holds; or what it is likely to read, if the ranks have no room for that."""
        results = {*wishes.unread, *wishes.needed, *wishes.seeds, *call.results}
        likely = {*wishes.needed, *wishes.seeds, *wishes.read_late}
        large = results & _large_outputs(call)
        has_loss = any(call.layouts[index].numel() == 1 for index in results)
        if (wishes.seeds or has_loss) and call.bytes_of(large - likely) > self._room.for_outputs:
            results -= large - likely
            if call.outline.generators and call.is_waiting:  # a replay for those has to draw the same numbers
                call.batch = replace(call.batch, keeps_rows=True)
        self._room.note_planned(call.bytes_of(results & large))
        return tuple(sorted(results))

    # Either pass

    def _compiled(self, call: Call, request: Request) -> Executable:
        """The trace may read buffers."""
        if request not in call.executables:
            with self._as_called(call):
                batch = replace(call.batch, request=request)
                call.executables[request] = self._compiler.compile_request(batch, call.surroundings.restored())
        return call.executables[request]

    @contextmanager
    def _running(self, call: Call, request: Request, needed: Collection[int] = ()) -> Iterator[tuple[Step, set[int]]]:
        """Gives a step to run, and the leaves that are to stay on the ranks."""
        executable = self._compiled(call, request)
        self._check_same_split(call, executable)
        trace = executable.staged.trace
        results = call.layouts if request.results is None else request.results
        on_ranks = trace.joint.merges.keys() - needed  # the driver computes the others
        kept = _large_outputs(call) & set(results) & on_ranks
        lasting = trace.effects.updated_in_backward
        with updating_buffers(call, self._session.weights, self._live, lasting), self._as_called(call, lasting):
            self.make_room(executable, call.bytes_of(kept))
            batch, scales_loss = replace(call.batch, request=request), self._options.autocast is torch.float16
            yield self._session.runner.step(executable, batch, call.drawn, scales_loss), kept
        self._after_run()

    def _check_same_split(self, call: Call, executable: Executable) -> None:
        """Random numbers and batch statistics belong to a micro-batch."""
        if call.first is None or call.first is executable:
            return
        both = call.first, executable
        joints = [each.staged.trace.joint for each in both]
        if not (call.outline.generators or any(joint.cross_sample or joint.local_terms for joint in joints)):
            return
        read = partial(self._compiler.read, call.batch)
        if len({each.microbatch_contents(call.batch, read) for each in both}) > 1:
            raise PipeCompileError(
                "the model has to run again for these outputs, with other micro-batches, which would change its random "
                "numbers or statistics. Call it again, or compile with microbatches=1 and schedule_tokens=False."
            )

    @contextmanager
    def _as_called(self, call: Call, lasting: Collection[str] = ()) -> Iterator[None]:
        """With the buffers of that time. A call that fails before it has first run is given up."""
        self._session.check_open()
        if call is self._updating:
            self._updating = None
        try:
            with earlier_buffers(call, self._session.weights, lasting):
                yield
        except BaseException as error:
            if call.first is None:
                call.failure = f"{type(error).__name__}: {error}".partition("\n\n")[0]
            raise

    def _deliver(self, call: Call, step: Step, values: Values, kept: Collection[int]) -> None:
        assert step.batch.request is not None
        call.first, call.results = call.first or step.executable, step.batch.request.results or tuple(call.layouts)
        call.kept |= dict.fromkeys(kept, step)
        for index, promise in list(call.promises.items()):
            if index in values:
                promise.keep(values[index].contiguous().to(call.device))

    def _new_call(self, batch: Batch, outline: Trace, drawn: Drawn) -> Call:
        weights, sizes = self._session.weights, outline.bind(batch).sizes
        layouts = {
            index: torch.empty([concrete(for_whole_batch(size), sizes) for size in shape], dtype=dtype, device="meta")
            for index, (shape, dtype, *_) in outline.output_types.items()
        }
        unnamed = unnamed_leaves(outline.outputs, {**dict.fromkeys(outline.output_sizes, 0), **layouts})
        repeated = (output.same_as for index, output in outline.output_types.items() if index not in unnamed)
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
            unnamed=unnamed.difference(repeated),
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


def _large_outputs(call: Call) -> set[int]:
    by_size = sorted(call.layouts, key=lambda index: call.bytes_of([index]))
    totals = itertools.accumulate(call.bytes_of([index]) for index in by_size)
    return {index for index, total in zip(by_size, totals, strict=True) if total > LARGE_OUTPUT}


def _copy(name: str, tensor: Tensor) -> Tensor:
    """The script may reuse its memory before the call runs."""
    if tensor.is_meta:
        raise ValueError(f"input {name!r} is on the meta device and has no values; pass a real batch")
    with torch.inference_mode(False):
        return plain(tensor).clone().requires_grad_(tensor.requires_grad)
