"""The ways to run a training step that the benchmarks compare, and how they take turns under torchrun.

Each step clears the gradients and leaves those of the batch's mean loss, ready for an optimizer.
"""

import copy
import os
import statistics
import subprocess
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pipecompile
from benchmarks.workloads import Workload, token_loss
from tests.support import launching
from tests.support.jobs import search_path

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Task:
    """What every contender is given."""

    workload: Workload
    model: nn.Module
    device: torch.device
    autocast: torch.dtype | None = None

    def precision(self):
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)

    def batch(self):
        return [tensor.to(self.device) for tensor in self.workload.batch()]


class Ideal:
    """No pipeline: each rank runs the whole eager model on its share of the micro-batches, and sends nothing."""

    def __init__(self, task):
        self.task, self.model = task, copy.deepcopy(task.model).to(task.device)
        microbatches = list(zip(*(tensor.chunk(task.workload.microbatches) for tensor in task.batch()), strict=True))
        self.share = microbatches[dist.get_rank() :: dist.get_world_size()]

    def step(self):
        self.model.zero_grad()
        for tokens, labels in self.share:
            with self.task.precision():
                loss = self.model(tokens, labels)
            (loss / self.task.workload.microbatches).backward()

    def gradients(self):
        gradients = {name: parameter.grad.clone() for name, parameter in self.model.named_parameters()}
        for gradient in gradients.values():
            dist.all_reduce(gradient)
        return gradients


def fully_sharded(model, layers, device):
    """FSDP2, with a group of weights for each of the layers and one for the rest."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


class Sharded:
    """FSDP2. Each rank runs its share of the rows at once, and so gathers each layer's weights only twice."""

    def __init__(self, task):
        model = copy.deepcopy(task.model).to(task.device)
        self.task, self.model = task, fully_sharded(model, model.layers, task.device)
        self.share = [tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in task.batch()]

    def step(self):
        self.model.zero_grad()
        with self.task.precision():
            loss = self.model(*self.share)
        loss.backward()

    def gradients(self):
        return {name: parameter.grad.full_tensor() for name, parameter in self.model.named_parameters()}


class Setup(NamedTuple):
    """One of the peer's schedules, and the indices in `model.layers` at which its later stages begin."""

    schedule: str
    cuts: tuple[int, ...]

    def __str__(self):
        return f"{self.schedule}:{','.join(map(str, self.cuts))}"

    def placement(self, ranks):
        if self.schedule == "ZBVZeroBubble":
            return [*range(ranks), *reversed(range(ranks))]
        return [stage % ranks for stage in range(len(self.cuts) + 1)]


def equal_cuts(layers, stages):
    return tuple(layers * stage // stages for stage in range(1, stages))


class PeerStage(nn.Module):
    def __init__(self, layers, task):
        super().__init__()
        self.layers, self.precision = copy.deepcopy(layers).to(task.device), task.precision

    def forward(self, x):
        with self.precision():
            return self.layers(x)


class Peer:
    """torch.distributed.pipelining. Dividing the loss spares it the pass that `scale_grads` makes."""

    def __init__(self, task, setup):
        self.task, layers = task, task.model.layers
        bounds, placement = list(pairwise([0, *setup.cuts, len(layers)])), setup.placement(dist.get_world_size())
        mine = [stage for stage, rank in enumerate(placement) if rank == dist.get_rank()]
        self.modules = {stage: PeerStage(layers[slice(*bounds[stage])], task) for stage in mine}
        stages = [pipelining.PipelineStage(self.modules[stage], stage, len(bounds), task.device) for stage in mine]
        self.schedule = getattr(pipelining, f"Schedule{setup.schedule}")(
            stages if len(stages) > 1 else stages[0], task.workload.microbatches, loss_fn=self.loss, scale_grads=False
        )
        tokens, labels = task.batch()
        self.inputs, self.target = [tokens] if 0 in mine else [], labels if len(bounds) - 1 in mine else None

    def loss(self, logits, labels):
        with self.task.precision():
            return token_loss(logits, labels) / self.task.workload.microbatches

    def step(self):
        for module in self.modules.values():
            module.zero_grad()
        self.schedule.step(*self.inputs, target=self.target, return_outputs=False)

    def gradients(self):
        return {name: each.grad for module in self.modules.values() for name, each in module.named_parameters()}


class Ours:
    def __init__(self, task, ranks, **options):
        self.batch = task.workload.batch()
        options |= {"microbatches": task.workload.microbatches, "autocast": task.autocast}
        self.pipe = pipecompile.compile(task.model, gpus=ranks, device=task.device.type, **options)

    def step(self):
        self.pipe.zero_grad()
        self.pipe.step(*self.batch)
        wait_for_gradients(self.pipe)

    def gradients(self):
        return self.pipe.gradients()


def wait_for_gradients(pipe):
    pipe._session.gradients.reduce()  # otherwise put off until the gradients are first read
    pipe._session.commands.flush()


def timed(contender, device, over_ranks=dist.ReduceOp.MAX):
    """Seconds from a common start, by default until the last rank has ended."""
    dist.barrier()
    start = clock(device)
    contender.step()
    seconds = torch.tensor(clock(device) - start, device=device)
    dist.all_reduce(seconds, over_ranks)
    return seconds.item()


def clock(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def take_turns(timers, steps, warm_up=WARM_UP_STEPS):
    """The median of what each function returns."""
    return {name: statistics.median(times[warm_up:]) for name, times in times_in_turns(timers, warm_up + steps).items()}


def times_in_turns(timers, rounds):
    """What each function returns in each round. Each round starts with another of them."""
    names, times = list(timers), {name: [] for name in timers}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(timers[name]())
    return times


def check_gradients(contenders, task):
    """Exit unless all have the gradients of the eager model."""
    eager = Ideal(task)
    eager.step()
    expected, tolerance = eager.gradients(), 1e-4 if task.autocast is None else 5e-2
    for who, contender in contenders.items():
        gradients = contender.gradients()
        for name in gradients if isinstance(contender, Peer) else expected:
            error = float((gradients[name].to(task.device) - expected[name]).norm() / expected[name].norm())
            if not error <= tolerance:
                raise SystemExit(f"{who}: the gradient of {name} differs from eager's by {error:.1e}")


def torchrun(ranks, arguments, **streams):
    """Start a script with one thread per rank."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": search_path()}
    return subprocess.Popen([*launching.torchrun(ranks), *arguments], env=environment, **streams)


def join_ranks(kind):
    """Under torchrun. Returns this rank's device."""
    torch.set_num_threads(1)
    if kind == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def say(*words):
    if os.environ.get("RANK", "0") == "0":
        print(*words, flush=True)


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_machine_options(parser):
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=positive, default=int(os.environ.get("WORLD_SIZE", 2)))


def check_machine(parser, args):
    if args.device == "cuda" and "RANK" not in os.environ and torch.cuda.device_count() < args.ranks:
        parser.error(f"{args.ranks} ranks need a GPU each, and this machine has {torch.cuda.device_count()}")
