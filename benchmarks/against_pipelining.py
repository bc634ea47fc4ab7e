"""Time a training step against torch.distributed.pipelining's 1F1B with equal layer counts.

    python benchmarks/against_pipelining.py [--workloads uniform big_vocab hybrid] [--steps 9]

Two one-thread CPU ranks under torchrun. The contenders take turns, step by step, in the same processes, and each
figure is the median. Both get the same model, batch and number of micro-batches, and must give the same gradients.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from workloads import WORKLOADS, token_loss

import pipecompile

RANKS = 2
WARM_UP_STEPS = 2
TARGET = 1.15


class Peer:
    def __init__(self, model, workload):
        self.rank = dist.get_rank()
        count = len(model.layers)
        self.layers = copy.deepcopy(model.layers[count * self.rank // RANKS : count * (self.rank + 1) // RANKS])
        stage = PipelineStage(self.layers, self.rank, RANKS, torch.device("cpu"))
        self.schedule = Schedule1F1B(stage, workload.microbatches, loss_fn=token_loss)

    def step(self, tokens, labels):
        self.layers.zero_grad()
        if self.rank == 0:
            self.schedule.step(tokens)
        else:
            self.schedule.step(target=labels, return_outputs=False)

    def gradients(self):
        return {f"layers.{name}": parameter.grad for name, parameter in self.layers.named_parameters()}


class Ours:
    def __init__(self, model, workload):
        self.pipe = pipecompile.compile(model, gpus=RANKS, microbatches=workload.microbatches, device="cpu")

    def step(self, tokens, labels):
        self.pipe.zero_grad()
        self.pipe.step(tokens, labels)


def timed(contender, batch):
    dist.barrier()
    start = time.perf_counter()
    contender.step(*batch)
    dist.barrier()
    return time.perf_counter() - start


def compare(workload, steps):
    """Return the peer's median step time, ours, and our plan."""
    model, batch = workload.model(), workload.batch()
    peer, ours = Peer(model, workload), Ours(model, workload)
    with ours.pipe:
        rounds = [(timed(peer, batch), timed(ours, batch)) for _ in range(WARM_UP_STEPS + steps)]
        gradients = ours.pipe.gradients()
    for name, expected in peer.gradients().items():
        if (gradients[name] - expected).norm() > 1e-4 * expected.norm():
            raise SystemExit(f"the contenders' gradients of {name} differ")
    theirs, mine = map(statistics.median, zip(*rounds[WARM_UP_STEPS:], strict=True))
    return theirs, mine, ours.pipe.plan


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=9)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if "RANK" not in os.environ:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*launcher, f"--nproc-per-node={RANKS}", *sys.argv]
        raise SystemExit(subprocess.call(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    say = print if dist.get_rank() == 0 else lambda *args, **kwargs: None
    say(f"torch {torch.__version__}, {RANKS} one-thread CPU ranks, median of {args.steps} steps")
    say(f"{'workload':10} {'pipelining 1F1B':>16} {'pipecompile':>12} {'speed-up':>9} {'simulated':>10}  schedule")
    ratios = []
    for name in args.workloads:
        theirs, mine, plan = compare(WORKLOADS[name], args.steps)
        ratios.append(theirs / mine)
        figures = f"{theirs:14.3f} s {mine:10.3f} s {ratios[-1]:8.2f}x {plan.step_time:8.3f} s"
        say(f"{name:10} {figures}  {plan.schedule}", flush=True)
    say(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x (target {TARGET}x)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
