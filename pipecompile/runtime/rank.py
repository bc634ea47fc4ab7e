"""One rank and the commands that it takes. A worker and a torchrun process run this same object."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ir.program import Program
from pipecompile.ir.shards import WeightShard
from pipecompile.ops.eager import adopt_globals
from pipecompile.runtime.context import Rows, StepData
from pipecompile.runtime.deferred import DeferredTensor
from pipecompile.runtime.executor import Executor, StepSizes, TaskError, sizes_for
from pipecompile.runtime.foreign_operators import ForeignOperator
from pipecompile.runtime.host_store import HostStore
from pipecompile.runtime.loader import LoadedProgram, Progress
from pipecompile.runtime.moves import Mover
from pipecompile.runtime.optimizer import Group, OptimizerShard, OptimizerSpec
from pipecompile.runtime.probe import MemoryGauge, Span, Stopwatch
from pipecompile.runtime.state import Kind, State
from pipecompile.runtime.transport import Transport
from pipecompile.utils.heap import heap_for_step

T = TypeVar("T")
_without_autograd = torch._C._AutoDispatchBelowADInplaceOrView


class Share(NamedTuple):
    """What one rank is given of a step."""

    program: int
    inputs: Mapping[str, Tensor]
    sizes: StepSizes
    rows: Sequence[range]
    """Of each micro-batch. None at all for a replica that rests."""
    trimmed: frozenset[str]
    """The inputs that hold only those rows."""


class Outcome(NamedTuple):
    outputs: dict[int, list[Tensor]]
    """For each output that this rank computes, its value in each micro-batch."""
    shared: dict[str, list[Tensor]]
    """Results of modules that run eagerly, which must be the same in every replica."""


class OutOfStepError(Exception):
    """Its `__cause__` struck between transfers, so the ranks no longer agree on which comes next."""


class Rank:
    def __init__(self, index: int, device: torch.device, transport: Transport) -> None:
        self.index, self.transport = index, transport
        self.state = State(device)
        self._host = HostStore(device)
        self._programs: dict[int, LoadedProgram] = {}
        self.optimizers: dict[int, OptimizerShard] = {}
        self._eager: Mapping[str, EagerCall] = {}
        self._replaced: dict[int, dict[str, Tensor]] = {}
        """The buffers from before the latest step, under its number."""
        self._executor: Executor | None = None

    @property
    def instruction(self) -> str | None:
        """Where its program is, during a step. Another thread may ask."""
        return None if (executor := self._executor) is None else executor.instruction

    # Weights

    def store(self, tensors: Mapping[str, Tensor], parameters: frozenset[str], keeps_masters: bool) -> None:
        for name, tensor in tensors.items():
            master = self.state.master(name) if keeps_masters else None
            self.state.store(name, tensor, name in parameters)
            if master is not None:
                self.state.restore_master(name, master)

    def restore_masters(self, masters: Mapping[str, Tensor]) -> None:
        for name, master in masters.items():
            self.state.restore_master(name, master)

    def build_masters(self, deferred_tensors: Sequence[tuple[DeferredTensor, Sequence[WeightShard]]]) -> None:
        for deferred, pieces in deferred_tensors:
            whole = deferred.build(pieces[0].name)
            self.restore_masters({piece.label: piece.of(whole) for piece in pieces})

    def build(
        self, deferred_tensors: Sequence[tuple[DeferredTensor, Sequence[WeightShard]]], parameters: frozenset[str]
    ) -> None:
        for deferred, pieces in deferred_tensors:
            whole = deferred.build(pieces[0].name)
            for piece in pieces:
                self.state.store(piece.label, piece.of(whole), piece.label in parameters, piece.rows is not None)
            del whole

    def fetch(self, names: Sequence[str], kind: Kind) -> dict[str, Tensor]:
        tensors = self.state.read(kind)
        return {name: tensors[name] for name in names if name in tensors}

    def drop(self, names: Sequence[str]) -> None:
        for name in names:
            self.state.drop(name)

    def rename(self, names: Mapping[str, str]) -> None:
        self.state.rename(names)

    def move(self, action: Callable[[Mover, T], None], moves: T) -> None:
        with _in_step():
            action(Mover(self.index, self.state, self.transport), moves)

    # Programs

    def adopt_modules(self, calls: Mapping[str, EagerCall]) -> None:
        """Before another program runs: a worker has one copy of each of the script's classes, and of their globals."""
        self._eager = calls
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

    def compile_more(self, key: int, sizes: StepSizes, rows: Sequence[range]) -> Progress:
        return self._programs[key].compile_more(self.state.device, [sizes_for(each, sizes) for each in rows])

    def run(self, share: Share, seeds: Seeds, step: int) -> Outcome:
        """Run one step."""
        self._replaced = {}
        if not share.rows:
            return Outcome({}, {})
        data = self._execute(share, seeds)
        tensors = self.state.tensors
        self._replaced[step] = {name: tensors[name] for name in data.updates}
        tensors.update({name: torch.empty_like(tensors[name]).copy_(value) for name, value in data.updates.items()})
        return Outcome(data.outputs, data.shared)

    def profile(self, share: Share, trained: Sequence[str]) -> tuple[list[Span], int]:
        """Returns the tasks' times and the peak of memory. Gauging is slow, so the step runs once for each."""
        if not share.rows:
            return [], 0
        state, dtypes = self.state, self._programs[share.program].program.gradient_dtypes
        with state.other_gradients({name: dtypes.get(name) for name in trained}):
            shards = self.optimizers.values()
            moments = [each for shard in shards for entry in shard.optimizer.state.values() for each in entry.values()]
            held = [*state.held(), *moments, *share.inputs.values()]
            failure: TaskError | None = None
            try:
                with MemoryGauge(state.device, [*held, *self._programs[share.program].constants.values()]) as gauge:
                    self._execute(share, Seeds())
            except TaskError as error:  # the other ranks go on to the second run
                failure = error
            peak, stopwatch = gauge.peak, Stopwatch(state.device)
            self._execute(share, Seeds(), stopwatch)
        if failure is not None:
            raise failure
        return stopwatch.spans(), peak

    def _execute(self, share: Share, seeds: Seeds, stopwatch: Stopwatch | None = None) -> StepData:
        device = self.state.device
        with _in_step():
            loaded = self._programs[share.program]
            program, rows = loaded.program, share.sizes["batch"]
            assert isinstance(rows, int)
            whole, own = range(rows), range(share.rows[0].start, share.rows[-1].stop)
            inputs: dict[str, Rows] = {}

            def copy_inputs() -> None:
                for name, tensor in share.inputs.items():
                    held = own if name in share.trimmed else whole
                    inputs[name] = Rows(_on_device(tensor, device), program.split_inputs.get(name), held)

            data = StepData(
                self.state, self._host, loaded.constants, inputs, rows, seeds, self._eager, program.gradient_dtypes
            )
            with (
                torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=bool(program.draws)),
                heap_for_step(program.is_frugal) if device.type == "cpu" else nullcontext(),
                # Even with grad mode off, autograd's bookkeeping is a good part of a small operator's time.
                nullcontext() if self._eager or program.backend != "eager" else _without_autograd(),
            ):
                self._executor = Executor(loaded, data, self.transport, self.index, share.rows, share.sizes, stopwatch)
                self._executor.run(copy_inputs)
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # so that a fault is reported with the step that caused it
        self._executor = None
        return data

    def undo(self, step: int, gradients: bool) -> None:
        """After a step that failed on some rank: put the buffers back, and drop gradients that are incomplete."""
        self.state.tensors.update(self._replaced.get(step, {}))
        if gradients:
            self.zero_grad(list(self.state.tensors), set_to_none=True)

    # Gradients

    def gradient_norms(self, norm_type: float, names: Container[str] | None = None) -> Tensor:
        by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for name, gradient in self.state.gradients().items():
            if gradient.numel() and (names is None or name in names):
                by_dtype[gradient.dtype].append(gradient)
        norms: list[Tensor] = []
        for dtype, gradients in by_dtype.items():
            norms += torch._foreach_norm(gradients, norm_type, dtype=torch.promote_types(dtype, torch.float32))
        return torch.stack(norms) if norms else torch.empty(0)

    def scale_gradients(self, factor: float) -> None:
        for gradient in self.state.gradients().values():
            gradient.mul_(factor)

    def zero_grad(self, names: Sequence[str], set_to_none: bool) -> None:
        gradients = self.state.gradients()
        for name in gradients.keys() & names:
            if set_to_none:
                self.state.tensors[name].grad = None
            else:
                gradients[name].zero_()

    # Optimizers

    def start_optimizer(self, key: int, spec: OptimizerSpec, groups: Sequence[Group], state: Mapping[str, Any]) -> None:
        shard = self.optimizers[key] = OptimizerShard(spec, self.state)
        shard.set_groups(groups)
        shard.load_state(state)

    def step_optimizer(self, key: int, groups: Sequence[Group]) -> None:
        shard = self.optimizers[key]
        shard.set_groups(groups)
        shard.step()

    def optimizer_state(self, key: int) -> dict[str, Any]:
        return self.optimizers[key].state()

    def keep_optimizers(self, keys: Sequence[int]) -> None:
        self.optimizers = {key: shard for key, shard in self.optimizers.items() if key in keys}


def _on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, since a copy from any other would make the host wait for the last update."""
    tensor = tensor.detach().contiguous()
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def _in_step() -> Iterator[None]:
    try:
        yield
    except TaskError:
        raise
    except Exception as error:
        raise OutOfStepError from error
