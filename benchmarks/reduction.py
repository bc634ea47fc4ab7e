"""How much of the replicas' reduction a step hides, over a slow link between two network namespaces.

    sudo python -m benchmarks.reduction [--mbit 250] [--depth 1]

Each namespace has one replica. A round times a step under `no_sync`, the reduction that is then due, and a step that
overlaps the two. What that takes longer is `exposed`; `waited` is how long its slower replica stood idle at the end,
which a busy machine disturbs less. It needs Linux, root and iproute2, and a core for each rank. It fails if less than
half is hidden.
"""

import argparse
import copy
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from benchmarks.nodes import START_SECONDS, static, two_hosts
from tests.support.jobs import Job, clean_up_at_sigterm, note
from tests.support.launching import TORCHRUN

TARGET = 0.5


def measure(args):
    """What each process under torchrun runs."""
    import torch
    from torch import nn

    import pipecompile
    from pipecompile.ir.iteration import collective_time
    from pipecompile.runtime.reduction import Reduction
    from tests.support.eager import assert_step_matches

    note(args.folder, f"started_{os.getpid()}")
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(args.width, args.width), nn.Tanh()) for _ in range(args.layers)))
    for layer, _ in model:
        nn.init.orthogonal_(layer.weight)  # so that no gradient vanishes
    reference = copy.deepcopy(model)
    x, y = torch.randn(2, 2 * args.microbatches * args.rows, args.width)
    options = {"microbatches": args.microbatches, "schedule": args.schedule, "device": "cpu"}
    pipe = pipecompile.compile(model, 2 * args.depth, replicas=2, loss_fn=nn.functional.mse_loss, **options)
    assert_step_matches(pipe, reference, x, target=y, loss_fn=nn.functional.mse_loss)
    session = pipe._session

    def timed(action):
        pipe.gather(None)
        start = time.perf_counter()
        action()
        session.commands.flush()
        return time.perf_counter() - start

    def timed_finish(reduction):
        start = time.perf_counter()
        finish(reduction)
        waits.append(time.perf_counter() - start)

    rounds, waits, finish, Reduction.finish = [], [], Reduction.finish, timed_finish
    for _ in range(args.rounds):
        pipe.zero_grad()
        with pipe.no_sync():
            alone = timed(lambda: pipe.step(x, target=y))
        reduction = timed(session.gradients.reduce)
        pipe.zero_grad()
        overlapped = timed(lambda: pipe.step(x, target=y))
        everyone = pipe.gather(waits[-1])
        waited = max(min(everyone[position :: args.depth]) for position in range(args.depth))
        rounds.append((alone, reduction, overlapped - alone, waited))

    bandwidth = args.mbit * 1e6 / 8 / args.depth  # a replica's ranks share the link
    link = replace(pipe.plan.hardware[0], ranks_per_node=args.depth, network_bandwidth=bandwidth)
    plan, by_rank = replace(pipe.plan, hardware=(link,) * args.depth), [0.0] * args.depth
    for layers, rank in zip(plan.stages, plan.placement, strict=True):
        by_rank[rank] += sum(plan.layers[layer].gradient_bytes for layer in layers)
    reduction = collective_time(max(by_rank), link, args.depth, 2)
    simulated = plan.step_time, reduction, plan.after_step.reduction, plan.after_step.reduction
    if os.environ["RANK"] == "0":
        note(args.folder, "times", rounds=rounds, simulated=simulated)
    pipe.close()


def run(args):
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        launchers = []
        for node, host in enumerate(hosts):
            shaping = ["root", "tbf", "rate", f"{args.mbit}mbit", "burst", "256kb", "latency", "50ms"]
            subprocess.run(["tc", "-n", host, "qdisc", "add", "dev", "eth0", *shaping], check=True)
            flags = ["--nnodes=2", f"--nproc-per-node={args.depth}", *static(node)]
            launchers.append(["ip", "netns", "exec", host, *TORCHRUN, *flags])
        with Job(launchers, ["-m", "benchmarks.reduction", *sys.argv[1:], f"--folder={folder}"], folder) as job:
            if (times := job.read("times", START_SECONDS + 60 * args.rounds)) is None:
                raise SystemExit(f"{job.log()[-6000:]}\nFAILED: {job.last_error()}")

    medians = [statistics.median(column) for column in zip(*times["rounds"], strict=True)]
    titles = ("step alone", "reduction", "exposed", "waited", "hidden", "not waited")
    print(" " * 10 + "".join(f"{title:>12}" for title in titles))
    rows = {f"round {index}": row for index, row in enumerate(times["rounds"])}
    for name, row in (rows | {"median": medians, "simulated": times["simulated"]}).items():
        shares = "".join(f"{1 - left / row[1]:12.0%}" for left in row[2:])
        print(f"{name:10}" + "".join(f"{seconds:10.3f} s" for seconds in row) + shares)
    if medians[2] > (1 - TARGET) * medians[1]:
        raise SystemExit(f"FAILED: the step hides less than {TARGET:.0%} of the reduction")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mbit", type=int, default=250, help="the link's rate, each way")
    parser.add_argument("--depth", type=int, default=1, help="ranks in a replica")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rows", type=int, default=3072, help="of a micro-batch")
    parser.add_argument("--microbatches", type=int, default=1)
    parser.add_argument("--schedule", default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.folder is not None:
        measure(args)
    elif os.geteuid() != 0 or not all(map(shutil.which, ("ip", "tc"))):
        parser.error("network namespaces need root, and the ip and tc commands of iproute2")
    else:
        clean_up_at_sigterm()
        run(args)


if __name__ == "__main__":
    main()
