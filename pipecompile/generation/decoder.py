"""Run the calls that generation makes of a model. Their caches stay on the ranks, and all else comes back at once."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.capture.batch import NO_TARGET, Batch, named_arguments, read_batch
from pipecompile.capture.places import Unwatched
from pipecompile.capture.request import Request
from pipecompile.compat import continuous_batching, generating, subclasses
from pipecompile.compiler.executable import Executable
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import USUAL_MICROBATCHES_PER_RANK
from pipecompile.driver import agreement
from pipecompile.driver.compilation import SessionCompiler
from pipecompile.driver.session import Session
from pipecompile.driver.stand_ins import StandIn
from pipecompile.driver.step import Step, Values
from pipecompile.errors import CaptureError, PipeCompileError, PlanError, add_to_message
from pipecompile.generation.caches import Growth, OpenedCaches, overwritten
from pipecompile.generation.kept import KeptOutput, KeptTensor
from pipecompile.ir.sizes import concrete, for_whole_batch
from pipecompile.launch.interrupts import uninterrupted
from pipecompile.runtime.rank import KeptInput

TOKENS_PER_READ = {"cpu": 16, "cuda": 200}
"""A layer's arithmetic for about so many tokens takes as long as reading its weights, which each micro-batch does."""


def caches_in(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    return [value for key, value in (*enumerate(args), *kwargs.items()) if generating.is_cache(key, value)]


def is_for_generation(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call belongs to `generate`, or to a loop of the script's own that passes a cache."""
    return not torch.is_grad_enabled() and (bool(caches_in(args, kwargs)) or generating.is_generating())


class Decoder:
    def __init__(
        self,
        session: Session,
        compiler: SessionCompiler,
        options: Options,
        make_room: Callable[[Executable], None] = lambda executable: None,
    ) -> None:
        self._session, self._compiler, self._options, self._make_room = session, compiler, options, make_room
        self._growth = Growth()
        self._has_run: weakref.WeakSet[Executable] = weakref.WeakSet()
        self._outputs: weakref.WeakSet[KeptOutput] = weakref.WeakSet()
        session.before_close.append(partial(_save_all, self._outputs))
        continuous_batching.check_before_starting(_refuse_paged_cache)

    def call(self, module: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return what the submodule of this name would, and leave its caches as it would."""
        session, given = self._session, caches_in(args, kwargs)
        if any(map(generating.is_offloaded, given)):
            raise PipeCompileError("the cache stays on the ranks, and cannot be offloaded; leave out that option")
        arguments = named_arguments(session.model.get_submodule(module), args, kwargs, NO_TARGET)
        caches = {name: value for name, value in arguments.items() if any(value is each for each in given)}
        tokens = next((each for each in arguments.values() if isinstance(each, Tensor) and each.ndim > 1), None)
        opened = self._growth.opened(caches, 1 if tokens is None else len(tokens))
        batch = self._batch(module, args, kwargs, caches, opened)
        if tokens is not None:
            batch = replace(batch, most_microbatches=self._microbatches_for(tokens.shape[0] * tokens.shape[1]))
        session.commands.agree(lambda: _facts(batch, opened))

        executable = self._compile(batch, arguments)
        trace = executable.staged.trace
        with uninterrupted(), self._compiler.side_effects(trace, batch):
            values = self._run(executable, batch, torch.device("cpu") if tokens is None else tokens.device)
        for index, name in trace.unchanged_outputs.items():
            values[index] = opened.originals.get(id(batch.tensors[name]), batch.tensors[name])
        result = trace.outputs.fill([values[index] for index in range(len(values))])

        if executable not in self._has_run or trace.effects.updated_buffers:
            session.keeper.after_change()
        if caches and executable not in self._has_run:
            types = {id(values[index]): each for index, each in trace.output_types.items()}
            self._growth.learn(opened.entries, result[0], types)
        self._has_run.add(executable)
        return _with_callers_caches(result[0], result[1], caches) if caches else result

    def _batch(
        self, module: str, args: tuple[Any, ...], kwargs: dict[str, Any], caches: dict[str, Any], opened: OpenedCaches
    ) -> Batch:
        copies = {id(caches[name]): copy for name, copy in opened.copies.items()}
        args = tuple(copies.get(id(value), value) for value in args)
        kwargs = {key: copies.get(id(value), value) for key, value in kwargs.items()}
        axes = self._options.batch_axes
        batch = read_batch(self._session.model, args, kwargs, batch_axes=axes, module=module, known=opened.known)
        if meta := [name for name, tensor in batch.tensors.items() if tensor.is_meta]:
            raise ValueError(f"input {meta[0]!r} is on the meta device and has no values; pass a real batch")
        tensors = {
            name: tensor.plain() if isinstance(tensor, StandIn) and id(tensor) not in opened.known else tensor
            for name, tensor in batch.tensors.items()
        }
        return replace(batch, tensors=tensors, request=Request(with_grad=False, caches=tuple(caches)))

    def _microbatches_for(self, tokens: int) -> int:
        """Each token ends before the next begins, so m of them on p ranks take (m + p - 1) * (1 + reads / m)."""
        options = self._compiler.options
        reads = tokens / options.replicas / TOKENS_PER_READ[self._session.cluster.device.type]
        return max(1, round(math.sqrt((options.ranks - 1) * reads)))

    def _compile(self, batch: Batch, arguments: Mapping[str, Any]) -> Executable:
        if self._compiler.plan_provisionally():
            self._plan_for_all_layers(arguments)
        session = self._session
        if session.latest is not None and not session.weights.shards:
            with uninterrupted():  # an encoder's call would leave the decoder's weights on a rank that never needs them
                session.weights.place(session.latest)
        try:
            return self._compiler.compile_call(batch, training=False)
        except CaptureError as error:
            if batch.request and batch.request.caches:
                add_to_message(error, "This call has a cache. With use_cache=False the model generates without one.")
            raise

    def _plan_for_all_layers(self, arguments: Mapping[str, Any]) -> None:
        """The call at hand may be an encoder's, or have one row, for which any cuts are as good as any others."""
        model, rows = self._session.model, USUAL_MICROBATCHES_PER_RANK * self._options.gpus
        for name, generator in list(generating.generators_in(model).items())[:1]:
            with suppress(CaptureError, PlanError, TypeError, ValueError):
                guess = read_batch(model, (), generating.guessed_inputs(generator, arguments, rows), module=name)
                self._compiler.compile_call(guess, training=False)

    def _run(self, executable: Executable, batch: Batch, device: torch.device) -> Values:
        session, trace = self._session, executable.staged.trace
        if trace.effects.updated_buffers:
            session.begin()  # earlier calls that have not run yet read the old values
        self._make_room(executable)
        step = _with_kept_inputs(session.runner.step(executable, batch, session.runner.draw(trace, batch)))
        kept = [
            index
            for index in trace.cache_outputs
            if index in trace.joint.merges and len(trace.output_types[index].shape) > 1
        ]
        values = step.run({}, kept)
        values = {index: value.to(device) if isinstance(value, Tensor) else value for index, value in values.items()}
        session.runner.holding.add(step)

        @cache  # the layers' are mostly alike
        def layout(shape: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
            sizes = [concrete(for_whole_batch(size), step.batch.sizes) for size in shape]
            return torch.empty(sizes, dtype=dtype, device="meta")

        for index in kept:
            self._outputs.add(output := KeptOutput(step, index))
            kind = trace.output_types[index]
            values[index] = KeptTensor.of(output, layout(kind.shape, kind.dtype), device, None)
        return values


def _refuse_paged_cache(model: nn.Module) -> None:
    if any(isinstance(subclasses.interceptor_of(each), Unwatched) for each in model.modules()):
        raise PipeCompileError(
            'the ranks cannot keep a paged cache, which cache_implementation="paged" and generate_batch() need. Call '
            "generate() on a padded batch, without that option."
        )


def _save_all(outputs: Iterable[KeptOutput]) -> None:
    """A cache that the script still holds outlasts the ranks, unless they have failed."""
    with suppress(PipeCompileError):
        for output in list(outputs):
            output.save()


def _with_kept_inputs(step: Step) -> Step:
    """A tensor that is not where it is needed passes through this process."""
    sent: dict[str, Tensor] = {}
    by_rank: dict[int, dict[str, KeptInput]] = {}
    for name, tensor in step.batch.tensors.items():
        places = tensor.as_input(name, step.executable, step.batch) if isinstance(tensor, KeptTensor) else None
        if places is None:
            sent[name] = tensor.plain() if isinstance(tensor, StandIn) else tensor
        for rank, place in (places or {}).items():
            by_rank.setdefault(rank, {})[name] = place
    return replace(step, batch=replace(step.batch, tensors=sent, arguments={}), kept_inputs=by_rank)


def _facts(batch: Batch, opened: OpenedCaches) -> dict[str, object]:
    """Of a cache only the sizes count, since its values may be on the ranks."""
    own = {name: it for name, it in batch.tensors.items() if id(it) not in opened.known}
    return {"call": "generate", **agreement.of_batch(replace(batch, tensors=own)), "sizes": list(batch.sizes.values())}


def _with_callers_caches(new: Mapping[str, Any], output: Any, caches: Mapping[str, Any]) -> Any:
    """Update those, and put them where the output has their traced copies."""
    successors: dict[int, Any] = {}
    for name, own in caches.items():
        overwritten(own, new[name], successors)
    if type(output) in (tuple, list):
        return type(output)(successors.get(id(item), item) for item in output)
    for key, item in list(output.items()) if isinstance(output, dict) else ():
        if id(item) in successors:
            output[key] = successors[id(item)]
    return output
