"""One rank and the commands that it takes. A worker and a torchrun process run this same object."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ir.program import Program
from pipecompile.runtime.blueprint import Blueprint
from pipecompile.runtime.context import StepData
from pipecompile.runtime.eager import adopt_globals
from pipecompile.runtime.executor import Executor, StepSizes, TaskError
from pipecompile.runtime.foreign_operators import ForeignOperator
from pipecompile.runtime.heap import returning_freed_memory
from pipecompile.runtime.host_store import HostStore
from pipecompile.runtime.loader import LoadedProgram
from pipecompile.runtime.optimizer import Group, OptimizerShard, Recipe
from pipecompile.runtime.probe import MemoryGauge, Span, Stopwatch
from pipecompile.runtime.state import State, renamed
from pipecompile.runtime.transport import Transport


class Move(NamedTuple):
    """Every rank is given the same list of moves, which makes it their global order."""

    name: str
    source: int
    target: int


class OutOfStepError(Exception):
    """Its `__cause__` struck between transfers, so the ranks no longer agree on which comes next."""


class Rank:
    def __init__(self, index: int, device: torch.device, transport: Transport) -> None:
        self.index, self._transport = index, transport
        self.state = State(device)
        self._host = HostStore(device)
        self._programs: dict[int, LoadedProgram] = {}
        self.optimizers: dict[int, OptimizerShard] = {}
        self._eager: Mapping[str, EagerCall] = {}
        self._replaced: dict[str, Tensor] = {}
        self._executor: Executor | None = None

    @property
    def instruction(self) -> str | None:
        """Where its program is, during a step. Another thread may ask."""
        return None if (executor := self._executor) is None else executor.instruction

    # Weights

    def store(self, tensors: Mapping[str, Tensor], parameters: frozenset[str]) -> None:
        for name, tensor in tensors.items():
            self.state.store(name, tensor, name in parameters)

    def build(self, blueprints: Mapping[str, Blueprint], parameters: frozenset[str]) -> None:
        for name, blueprint in blueprints.items():
            self.state.store(name, blueprint.build(name), name in parameters, is_shared=False)

    def fetch(self, names: Sequence[str], gradients: bool) -> dict[str, Tensor]:
        tensors = self.state.gradients() if gradients else self.state.tensors
        return {name: tensors[name] for name in names if name in tensors}

    def rename(self, names: Mapping[str, str]) -> None:
        self.state.tensors = renamed(self.state.tensors, names)

    def copy_weights(self, moves: Sequence[Move]) -> None:
        with _in_step():
            for name, source, target in moves:
                if self.index == source:
                    self._send(self.state.tensors[name], target)
                elif self.index == target:
                    self.state.tensors[name].copy_(self._recv(self.state.tensors[name], source))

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

    def connect(self, pairs: Sequence[tuple[int, int]]) -> None:
        """NCCL opens a connection at its first use, which takes memory and blocks both ends."""
        token = torch.zeros(1, device=self.state.device)
        with _in_step():
            for low, high in pairs:
                if self.index == low:
                    self._send(token, high)
                elif self.index == high:
                    self._recv(token, low)

    def run(self, key: int, inputs: Mapping[str, Tensor], sizes: StepSizes, seeds: Seeds) -> dict[int, list[Tensor]]:
        """Run one step. Returns, for each output that this rank computes, its value in each micro-batch."""
        self._replaced = {}
        data = self._execute(key, inputs, sizes, seeds)
        tensors = self.state.tensors
        self._replaced = {name: tensors[name] for name in data.updates}
        tensors.update({name: torch.empty_like(tensors[name]).copy_(value) for name, value in data.updates.items()})
        return data.outputs

    def profile(
        self, key: int, inputs: Mapping[str, Tensor], sizes: StepSizes, trained: Sequence[str]
    ) -> tuple[list[Span], int]:
        """Returns the tasks' times and the peak of memory. Gauging is slow, so the step runs once for each."""
        state = self.state
        with state.other_gradients(trained):
            shards = self.optimizers.values()
            moments = [each for shard in shards for entry in shard.optimizer.state.values() for each in entry.values()]
            held = [*state.tensors.values(), *state.gradients().values(), *moments, *inputs.values()]
            failure: TaskError | None = None
            try:
                with MemoryGauge(state.device, [*held, *self._programs[key].constants.values()]) as gauge:
                    self._execute(key, inputs, sizes, Seeds())
            except TaskError as error:  # the other ranks go on to the second run
                failure = error
            peak, stopwatch = gauge.peak, Stopwatch(state.device)
            self._execute(key, inputs, sizes, Seeds(), stopwatch)
        if failure is not None:
            raise failure
        return stopwatch.spans(), peak

    def _execute(
        self,
        key: int,
        inputs: Mapping[str, Tensor],
        sizes: StepSizes,
        seeds: Seeds,
        stopwatch: Stopwatch | None = None,
    ) -> StepData:
        device = self.state.device
        with _in_step():
            loaded = self._programs[key]
            inputs = {name: tensor.detach().to(device).contiguous() for name, tensor in inputs.items()}
            program, rows = loaded.program, sizes["batch"]
            assert isinstance(rows, int)
            data = StepData(
                self.state, self._host, loaded.constants, inputs, program.split_inputs, rows, seeds, self._eager
            )
            with (
                torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=bool(program.draws)),
                returning_freed_memory() if program.is_frugal and device.type == "cpu" else nullcontext(),
            ):
                self._executor = Executor(loaded, data, self._transport, sizes, stopwatch)
                self._executor.run()
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # so that a fault is reported with the step that caused it
        self._executor = None
        return data

    def undo(self, gradients: bool) -> None:
        """After a step that failed on some rank: put the buffers back, and drop gradients that are incomplete."""
        self.state.tensors.update(self._replaced)
        if gradients:
            self.zero_grad(list(self.state.tensors), set_to_none=True)

    # Gradients

    def collect_gradients(self, moves: Sequence[Move]) -> None:
        """The source gives its gradient up, so that a further step does not count it twice."""
        with _in_step():
            for name, source, target in moves:
                if self.index == source:
                    parameter = self.state.tensors[name]
                    self._send(torch.tensor(parameter.grad is not None, device=parameter.device), target)
                    if parameter.grad is not None:  # a module that runs eagerly may not have used it
                        self._send(parameter.grad, target)
                    parameter.grad = None
                elif self.index == target and self._recv(
                    self.state.tensors[name].new_empty((), dtype=torch.bool), source
                ):
                    self.state.accumulate(name, self._recv(self.state.tensors[name], source))

    def gradient_norms(self, norm_type: float, names: Container[str] | None = None) -> Tensor:
        norms = [
            torch.linalg.vector_norm(gradient, norm_type, dtype=torch.promote_types(gradient.dtype, torch.float32))
            for name, gradient in self.state.gradients().items()
            if gradient.numel() and (names is None or name in names)
        ]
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

    def start_optimizer(self, key: int, recipe: Recipe, groups: Sequence[Group], state: Mapping[str, Any]) -> None:
        shard = self.optimizers[key] = OptimizerShard(recipe)
        shard.set_groups(groups, self.state.tensors)
        shard.load_state(state)

    def step_optimizer(self, key: int, groups: Sequence[Group]) -> None:
        shard = self.optimizers[key]
        shard.set_groups(groups, self.state.tensors)
        if any(group.names for group in groups):
            shard.optimizer.step()

    def optimizer_state(self, key: int) -> dict[str, Any]:
        return self.optimizers[key].state(self.state.tensors)

    def keep_optimizers(self, keys: Sequence[int]) -> None:
        self.optimizers = {key: shard for key, shard in self.optimizers.items() if key in keys}

    def _send(self, tensor: Tensor, peer: int) -> None:
        self._transport.send(tensor.contiguous(), peer)()

    def _recv(self, like: Tensor, peer: int) -> Tensor:
        buffer = torch.empty_like(like, memory_format=torch.contiguous_format)
        self._transport.recv(buffer, peer)()
        return buffer


@contextmanager
def _in_step() -> Iterator[None]:
    try:
        yield
    except TaskError:
        raise
    except Exception as error:
        raise OutOfStepError from error
