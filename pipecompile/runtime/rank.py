"""One rank and the commands that it takes. A worker and a torchrun process run this same object."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipecompile.compat.execution import foreach_norm, without_autograd
from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ir.program import Program
from pipecompile.ir.shards import WeightShard
from pipecompile.ops.eager import adopt_globals
from pipecompile.runtime.context import BatchRows, Handed, KeptRows, OutputKey, StepData
from pipecompile.runtime.deferred import DeferredTensor
from pipecompile.runtime.eager_log import EagerLog
from pipecompile.runtime.exchange import Exchange, GatheredWeight, Route
from pipecompile.runtime.executor import Executor, StepSizes, TaskError, sizes_for
from pipecompile.runtime.foreign_operators import ForeignOperator
from pipecompile.runtime.host_memory import HostMemory
from pipecompile.runtime.loader import CompileProgress, LoadedProgram
from pipecompile.runtime.optimizer import Group, OptimizerShard, OptimizerSpec, UpdateProgress
from pipecompile.runtime.profiling import MemoryGauge, Span, Stopwatch
from pipecompile.runtime.reduction import GroupTransfer, Reduction
from pipecompile.runtime.state import Kind, State
from pipecompile.runtime.transport import Transport
from pipecompile.utils.heap import heap_for_step


class Retained(NamedTuple):
    """What a rank goes on holding of earlier steps, by their numbers. The rest is freed when a step begins."""

    paused: frozenset[int] = frozenset()
    """Activations, for a backward pass that is still to come."""
    outputs: frozenset[int] = frozenset()


class KeptInput(NamedTuple):
    """An input that is a kept output of an earlier step. The last three fields are as in `KeptRows`."""

    step: int
    output: int
    has_rows: bool
    first_row: int
    order: Sequence[int] | None


class Share(NamedTuple):
    """What one rank is given of a step."""

    program: int
    inputs: Mapping[str, BatchRows]
    sizes: StepSizes
    rows: Sequence[range]
    """Of each micro-batch. None at all for a replica that rests."""
    skipped: frozenset[str] = frozenset()
    """The weights that get no gradient, as when the step drops their layers."""
    kept: frozenset[int] = frozenset()
    """The outputs that stay here until they are asked for."""
    retained: Retained = Retained()
    kept_inputs: Mapping[str, KeptInput] = {}
    reduction: GroupTransfer | None = None
    """As for `Rank.resume`."""


class StepOutputs(NamedTuple):
    outputs: dict[OutputKey, list[Tensor]]
    """For each output that this rank computes, its value in each micro-batch."""
    shared: dict[str, list[Tensor]]
    """Results of modules that run eagerly, which must be the same in every replica."""
    exchanged: dict[str, list[Tensor]]
    """In place of those two at a pause: what goes to the coupled part, or comes from it."""


class GradientNorms(NamedTuple):
    norms: Tensor
    """Of each gradient that a rank has."""
    peaks: dict[str, float]
    """By shard key, the largest magnitude."""


class DeferredCommand(NamedTuple):
    """A command that the driver has put off until its next one."""

    number: int
    command: Callable[..., None]
    arguments: tuple[Any, ...]


class OutOfStepError(Exception):
    """Its `__cause__` struck between transfers, so the ranks no longer agree on which comes next."""


class Rank:
    def __init__(self, index: int, device: torch.device, transport: Transport) -> None:
        self.index, self.transport = index, transport
        self.state = State(device)
        self._host = HostMemory(device)
        self._programs: dict[int, LoadedProgram] = {}
        self.optimizers: dict[int, OptimizerShard] = {}
        self.eager_calls: Mapping[str, EagerCall] = {}
        self.eager_log = EagerLog()
        """The latest step's, until the driver has had it checked."""
        self._replaced: dict[int, dict[str, Tensor]] = {}
        """The buffers from before the latest step, under its number."""
        self._executors: dict[int, Executor] = {}
        """Of the steps that have begun and not ended, by their numbers."""
        self._running: Executor | None = None
        self._kept: dict[int, dict[OutputKey, list[Tensor]]] = {}
        """Outputs, by the step's number."""
        self._exchange = Exchange(index, self.state, transport)
        self._caught_up_to = 0
        """The number of the latest deferred command that has run."""

    @property
    def instruction(self) -> str | None:
        """Where its program is, during a step. Another thread may ask."""
        return None if (executor := self._running) is None else executor.instruction

    def catch_up(self, deferred: Sequence[DeferredCommand]) -> None:
        """A failure is fatal: the driver counts these as done, and the next command may have transfers."""
        for number, command, arguments in deferred:
            if number > self._caught_up_to:
                with _fatal_on_error():
                    command(self, *arguments)
                self._caught_up_to = number

    # Weights

    def store(self, tensors: Mapping[str, Tensor], parameters: frozenset[str], keeps_masters: bool) -> None:
        for key, tensor in tensors.items():
            master = self.state.master(key) if keeps_masters else None
            self.state.store(key, tensor, key in parameters)
            if master is not None:
                self.state.restore_master(key, master)

    def restore_masters(self, masters: Mapping[str, Tensor]) -> None:
        for key, master in masters.items():
            self.state.restore_master(key, master)

    def build_masters(self, deferred_tensors: Sequence[tuple[DeferredTensor, Sequence[WeightShard]]]) -> None:
        for deferred, shards in deferred_tensors:
            whole = deferred.build(shards[0].name)
            self.restore_masters({shard.key: shard.of(whole) for shard in shards})

    def build(
        self, deferred_tensors: Sequence[tuple[DeferredTensor, Sequence[WeightShard]]], parameters: frozenset[str]
    ) -> None:
        for deferred, shards in deferred_tensors:
            whole = deferred.build(shards[0].name)
            for shard in shards:
                is_view = shard.rows is not None
                self.state.store(shard.key, shard.of(whole), shard.key in parameters, is_shared=is_view)
            del whole

    def fetch(self, keys: Sequence[str], kind: Kind) -> dict[str, Tensor]:
        tensors = self.state.read(kind)
        return {key: tensors[key] for key in keys if key in tensors}

    def drop(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.state.drop(key)

    def rename(self, keys: Mapping[str, str]) -> None:
        self.state.rename(keys)

    def broadcast(self, route: Route | None) -> None:
        if route is not None:
            with _fatal_on_error():
                self._exchange.broadcast(route)

    # Programs

    def adopt_modules(self, calls: Mapping[str, EagerCall]) -> None:
        """Before another program runs: a worker has one copy of each of the script's classes, and of their globals."""
        self.eager_calls = calls
        for call in calls.values():
            adopt_globals(call)

    def register(self, operators: Sequence[ForeignOperator]) -> None:
        for operator in operators:
            operator.register()

    def load(self, key: int, program: Program, constants: Mapping[str, Tensor], drop: Sequence[int]) -> None:
        for old in drop:
            del self._programs[old]
        on_device = {
            name: tensor.detach().to("cpu" if name in program.cpu_constants else self.state.device, copy=True)
            for name, tensor in constants.items()
        }
        self._programs[key] = LoadedProgram(program, on_device)

    def compile_more(self, key: int, sizes: StepSizes, rows: Sequence[range]) -> CompileProgress:
        return self._programs[key].compile_more(self.state.device, [sizes_for(part, sizes) for part in rows])

    def run(self, share: Share, seeds: Seeds, step: int) -> StepOutputs:
        """Run one step, as far as its first pause if it has any."""
        self._replaced = {}
        self._free_all_but(share.retained)
        if share.rows:
            self._executors[step] = self._begin(share, seeds)
        elif self.eager_calls:  # a replica that rests may own the gradients of earlier steps
            self.eager_log = EagerLog()
            self.eager_log.with_gradient.update(self.state.gradients())
        return self.resume(step, {}, share.inputs, reduction=share.reduction)

    def resume(
        self,
        step: int,
        handed: Handed,
        inputs: Mapping[str, BatchRows] | None = None,
        skipped: frozenset[str] | None = None,
        reduction: GroupTransfer | None = None,
    ) -> StepOutputs:
        """Go on to the next pause, or to the end. Only the last part of a step may come with a `reduction`.

        A replica that rests has no step to resume, but it has its part in that.
        """
        reducing = None if reduction is None else Reduction(reduction, self.index, self.state, self.transport)
        if (executor := self._executors.get(step)) is None:
            if reducing is not None:
                with _fatal_on_error():
                    reducing.finish()
            return StepOutputs({}, {}, {})
        data = executor.data
        data.reduction = reducing
        if skipped is not None:
            data.skipped = skipped
        if not self._execute(executor, inputs or {}, handed):
            exchanged, data.for_driver = data.for_driver, {}
            return StepOutputs({}, {}, exchanged)
        results = self.deliver(step)
        del self._executors[step]
        return results

    def deliver(self, step: int) -> StepOutputs:
        """Give buffers their new values, and hand over the outputs so far."""
        if (executor := self._executors.get(step)) is None:
            return StepOutputs({}, {}, {})
        data, tensors = executor.data, self.state.tensors
        self._replaced = {step: {name: tensors[name] for name in data.updates}}
        for name, value in data.updates.items():
            self.state.replace(name, torch.empty_like(tensors[name]).copy_(value))
        outputs = {key: [parts[row] for row in sorted(parts)] for key, parts in data.outputs.items()}
        kept = {key: outputs.pop(key) for key in list(outputs) if _index(key) in data.kept}
        self._kept[step] = kept | self._kept.get(step, {})
        data.outputs, data.updates = {}, {}
        return StepOutputs(outputs, data.shared, {})

    def kept_output(self, step: int, index: int) -> dict[OutputKey, list[Tensor]]:
        return {key: parts for key, parts in self._kept[step].items() if _index(key) == index}

    def forget_outputs(self, outputs: Sequence[tuple[int, int]]) -> None:
        """Each is a step's number and an index."""
        unwanted = set(outputs)
        self._kept = {
            step: {key: parts for key, parts in kept.items() if (step, _index(key)) not in unwanted}
            for step, kept in self._kept.items()
        }

    def profile(self, share: Share, trained: Sequence[str], handed: Handed) -> tuple[list[Span], int]:
        """Returns the tasks' times and the peak of memory. Gauging is slow, so the step runs once for each.

        It does not stop at pauses, since all that the driver would send in them is `handed` now.
        """
        self._free_all_but(share.retained)
        if not share.rows:
            return [], 0
        state, dtypes = self.state, self._programs[share.program].program.gradient_dtypes
        with state.other_gradients({name: dtypes.get(name) for name in trained}):
            held = [*state.held(), *(rows.tensor for rows in share.inputs.values())]
            for shard in self.optimizers.values():
                held += [value for entries in shard.optimizer.state.values() for value in entries.values()]
            failure: TaskError | None = None
            try:
                with MemoryGauge(state.device, [*held, *self._programs[share.program].constants.values()]) as gauge:
                    self._run_through(share, handed)
            except TaskError as error:  # the other ranks go on to the second run
                failure = error
            peak, stopwatch = gauge.peak, Stopwatch(state.device)
            self._run_through(share, handed, stopwatch)
        self.eager_log = EagerLog()
        if failure is not None:
            raise failure
        return stopwatch.spans(), peak

    def _run_through(self, share: Share, handed: Handed, stopwatch: Stopwatch | None = None) -> None:
        executor = self._begin(share, Seeds(), stopwatch)
        has_ended = self._execute(executor, share.inputs, handed)
        while not has_ended:
            has_ended = self._execute(executor, {}, {})

    def _begin(self, share: Share, seeds: Seeds, stopwatch: Stopwatch | None = None) -> Executor:
        with _fatal_on_error():
            loaded = self._programs[share.program]
            program, rows = loaded.program, share.sizes["batch"]
            assert isinstance(rows, int)
            data = StepData(
                self.state, self._host, loaded.constants, {}, rows, seeds, self.eager_calls, program.gradient_dtypes
            )
            self.eager_log, data.skipped, data.kept = data.eager_log, share.skipped, share.kept
            for name, (step, output, has_rows, first_row, order) in share.kept_inputs.items():
                data.inputs[name] = KeptRows(self._kept[step][output], has_rows, first_row, order)
            data.counts = {name: size for name, size in share.sizes.items() if not isinstance(size, int)}
            self.eager_log.with_gradient.update(self.state.gradients() if self.eager_calls else ())
            return Executor(loaded, data, self.transport, self.index, share.rows, share.sizes, stopwatch)

    def _execute(self, executor: Executor, inputs: Mapping[str, BatchRows], handed: Handed) -> bool:
        """As `Executor.advance`."""
        device, program = self.state.device, executor.program
        self._running = executor
        try:
            with _fatal_on_error():
                with (
                    torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=bool(program.draws)),
                    heap_for_step(program.is_frugal) if device.type == "cpu" else nullcontext(),
                    nullcontext() if executor.data.eager else without_autograd(),
                ):
                    has_ended = executor.advance(inputs, handed)
                if device.type == "cuda":
                    torch.cuda.synchronize(device)  # so that a fault is reported with the step that caused it
        finally:
            self._running = None
        return has_ended

    def _free_all_but(self, retained: Retained) -> None:
        for step in self._executors.keys() - retained.paused:
            self._executors.pop(step).abandon()
        self._kept = {step: outputs for step, outputs in self._kept.items() if step in retained.outputs}

    def undo(self, step: int, gradients: bool) -> None:
        """After a step that failed on some rank: put the buffers back, and drop gradients that are incomplete."""
        if step in self._executors:
            self._executors.pop(step).abandon()
        for name, value in self._replaced.get(step, {}).items():
            self.state.replace(name, value)
        if gradients:
            self.zero_grad(list(self.state.tensors), set_to_none=True)

    # Gradients

    def reduce_gradients(self, route: Route) -> None:
        with _fatal_on_error():
            self._exchange.reduce_gradients(route)

    def gradient_norms(self, norm_type: float | None, with_peaks: bool) -> GradientNorms:
        """Without a `norm_type` only the peaks are wanted."""
        gradients = self.state.gradients()
        norms = {} if norm_type is None else norms_of(gradients, norm_type)
        peaks = norms_of(gradients, math.inf) if with_peaks else {}
        return GradientNorms(_stacked(norms), dict(zip(peaks, _stacked(peaks).tolist(), strict=True)))

    def scale_gradients(self, factor: float) -> None:
        for gradient in self.state.gradients().values():
            gradient.mul_(factor)

    def zero_grad(self, keys: Sequence[str], set_to_none: bool) -> None:
        gradients = self.state.gradients()
        for key in gradients.keys() & keys:
            if set_to_none:
                self.state.tensors[key].grad = None
            else:
                gradients[key].zero_()

    # Optimizers

    def start_optimizer(
        self,
        key: int,
        spec: OptimizerSpec,
        groups: Sequence[Group],
        state: Mapping[str, Any],
        gathered: Sequence[GatheredWeight],
    ) -> None:
        with self._gathering(gathered):
            shard = self.optimizers[key] = OptimizerShard(spec, self.state)
            shard.set_groups(groups)
            shard.load_state(state)

    def step_optimizer(
        self,
        key: int,
        groups: Sequence[Group],
        gathered: Sequence[GatheredWeight],
        broadcast: Route | None,
        attributes: Mapping[str, Any],
    ) -> tuple[list[str], bool]:
        """Update and broadcast this rank's weights. Returns what `OptimizerShard.step` does, and whether it has state.

        A rank whose optimizer raises still takes part in the transfers, so no peer waits and the copies stay equal.
        """
        try:
            with self._gathering(gathered):
                shard = self.optimizers[key]
                shard.progress = UpdateProgress([], [])
                shard.set_groups(groups)
                shard.set_attributes(attributes)
                written = shard.step()
        except OutOfStepError:
            raise
        except Exception:
            self.broadcast(broadcast)
            raise
        self.broadcast(broadcast)
        return written, any(shard.optimizer.state.values())

    def optimizer_progress(self, key: int) -> UpdateProgress:
        return self.optimizers[key].progress

    def optimizer_state(self, key: int) -> dict[str, Any]:
        return self.optimizers[key].state()

    def keep_optimizers(self, keys: Sequence[int]) -> None:
        self.optimizers = {key: shard for key, shard in self.optimizers.items() if key in keys}

    @contextmanager
    def _gathering(self, weights: Sequence[GatheredWeight]) -> Iterator[None]:
        with _fatal_on_error():
            self._exchange.gather(weights)
        try:
            yield
        finally:
            with _fatal_on_error():
                self._exchange.scatter(weights)


def _index(key: OutputKey) -> int:
    return key if isinstance(key, int) else key[0]


def norms_of(gradients: Mapping[str, Tensor], norm_type: float) -> dict[str, Tensor]:
    """In float32 at least. A gradient without elements is left out."""
    keys_by_dtype: dict[torch.dtype, list[str]] = defaultdict(list)
    for key, gradient in gradients.items():
        if gradient.numel():
            keys_by_dtype[gradient.dtype].append(key)
    norms: dict[str, Tensor] = {}
    for dtype, keys in keys_by_dtype.items():
        values = foreach_norm([gradients[key] for key in keys], norm_type, torch.promote_types(dtype, torch.float32))
        norms.update(zip(keys, values, strict=True))
    return norms


def _stacked(scalars: Mapping[str, Tensor]) -> Tensor:
    return torch.stack(list(scalars.values())) if scalars else torch.empty(0)


@contextmanager
def _fatal_on_error() -> Iterator[None]:
    """For work with transfers. After an error in it the peers cannot know which transfer comes next."""
    try:
        yield
    except (TaskError, OutOfStepError):
        raise
    except Exception as error:
        raise OutOfStepError from error
