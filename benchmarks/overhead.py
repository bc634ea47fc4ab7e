"""Time what a step costs beyond its operators.

    python -m benchmarks.overhead launch [--workload uniform]
    python -m benchmarks.overhead microbatch

launch      The same plan from plain python and under torchrun. Both sets of ranks stay up and take turns.
microbatch  A tiny model with ever more one-row micro-batches, against torch.distributed.pipelining's 1F1B. A line
            through the median steps gives the cost of a micro-batch and the fixed cost of a step.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from subprocess import PIPE

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.contenders import (
    Ours,
    Peer,
    Setup,
    Task,
    add_machine_options,
    check_gradients,
    check_machine,
    equal_cuts,
    join_ranks,
    positive,
    say,
    take_turns,
    timed,
    torchrun,
)
from benchmarks.workloads import MORE_WORKLOADS, WORKLOADS, Workload

LAUNCH_TARGET = 0.03
MICROBATCHES_PER_RANK = (2, 4, 8, 16)
REPLY = "step took "


def tiny(ranks, microbatches=8):
    def blocks(width):
        return [nn.Linear(width, width) for _ in range(ranks)]

    return Workload(16, blocks, width=16, batch_size=microbatches, length=4, microbatches=microbatches)


def launch(args):
    workload = (WORKLOADS | MORE_WORKLOADS | {"tiny": tiny(args.ranks)})[args.workload]
    if "RANK" in os.environ:
        return step_when_asked(workload, args)
    torch.set_num_threads(args.ranks)  # the workers share them
    plain = Ours(Task(workload, workload.model(), torch.device(args.device)), args.ranks)
    with plain.pipe, tempfile.TemporaryDirectory() as folder:
        plain.step()
        plain.pipe.plan.save(plan := Path(folder, "plan.json"))
        with torchrun(args.ranks, [*sys.argv, f"--plan={plan}"], stdin=PIPE, stdout=PIPE, text=True) as ranks:
            seconds = take_turns(
                {"python": partial(duration, plain), "torchrun": partial(ask, ranks)}, args.steps or 15
            )
    extra = seconds["python"] / seconds["torchrun"] - 1
    say(f"{args.workload}: plain python {1e3 * seconds['python']:.2f} ms, torchrun {1e3 * seconds['torchrun']:.2f} ms")
    say(f"plain python costs {extra:+.1%} (target at most {LAUNCH_TARGET:+.0%})")


def duration(contender):
    start = time.perf_counter()
    contender.step()
    return time.perf_counter() - start


def ask(ranks):
    print(file=ranks.stdin, flush=True)
    for line in ranks.stdout:
        if line.startswith(REPLY):
            return float(line.removeprefix(REPLY))
    raise SystemExit("the ranks under torchrun have ended")


def step_when_asked(workload, args):
    """For each line of the input. Between steps the ranks sleep, so the other launch has the machine."""
    device = join_ranks(args.device)
    ours, sleepers = (
        Ours(Task(workload, workload.model(), device), args.ranks, plan=args.plan),
        dist.new_group(backend="gloo"),
    )
    with ours.pipe:
        while True:
            is_asked = torch.tensor(dist.get_rank() == 0 and bool(sys.stdin.readline()))
            dist.broadcast(is_asked, 0, sleepers)
            if not is_asked:
                break
            say(f"{REPLY}{timed(ours, device)}")
    dist.destroy_process_group()


def microbatch(args):
    if "RANK" not in os.environ:
        raise SystemExit(torchrun(args.ranks, sys.argv).wait())
    device = join_ranks(args.device)
    counts, timers, pairs = [each * args.ranks for each in MICROBATCHES_PER_RANK], {}, []
    for count in counts:
        workload = tiny(args.ranks, count)
        task = Task(workload, workload.model(), device)
        peer = Peer(task, Setup("1F1B", equal_cuts(len(task.model.layers), args.ranks)))
        pairs.append(({"peer": peer, "ours": Ours(task, args.ranks)}, task))
        timers |= {(who, count): partial(timed, each, device) for who, each in pairs[-1][0].items()}
    seconds = take_turns(timers, args.steps or 101)
    for pair, task in pairs:
        check_gradients(pair, task)
        pair["ours"].pipe.close()

    say(f"{'ms':6}" + "".join(f"{count:8}" for count in counts) + f"{'per micro-batch':>18}{'per step':>10}")
    for who in ("peer", "ours"):
        times = [1e3 * seconds[who, count] for count in counts]
        slope, intercept = statistics.linear_regression(counts, times)
        say(f"{who:6}" + "".join(f"{each:8.2f}" for each in times) + f"{slope:18.3f}{intercept:10.3f}")
    dist.destroy_process_group()


def main():
    parts = {"launch": launch, "microbatch": microbatch}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    add_machine_options(parser)
    parser.add_argument("--workload", choices=[*WORKLOADS, *MORE_WORKLOADS, "tiny"], default="uniform")
    parser.add_argument("--steps", type=positive, help="by default 15 for launch and 101 for microbatch")
    parser.add_argument("--plan", help=argparse.SUPPRESS)
    args = parser.parse_args()
    check_machine(parser, args)
    parts[args.part](args)


if __name__ == "__main__":
    main()
