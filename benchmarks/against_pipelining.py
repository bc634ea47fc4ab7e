"""Time a training step against torch.distributed.pipelining, and against no pipeline at all.

    python -m benchmarks.against_pipelining
    python -m benchmarks.against_pipelining --inductor --workloads front_heavy wide_middle
    python -m benchmarks.against_pipelining --device cuda --ranks 4 --width 2048 --length 2048 --autocast bfloat16

It starts one-thread ranks under torchrun. The contenders take turns, step by step, in the same processes, and each
figure is a median. All get the same model, batch and micro-batches, and must give the eager model's gradients.

    ideal     Each rank runs the whole eager model on its share of the micro-batches, so the model must fit on one.
    equal     The peer's 1F1B with equal layer counts.
    tuned     The fastest of the peer's best setups. Where none is known for the settings, a sweep finds them.
    fsdp2     Each rank runs its share of the rows, with the weights sharded. It runs if --contenders names it.
    ours      pipecompile with default options.
    inductor  pipecompile with backend="inductor".
"""

import argparse
import os
import statistics
import sys
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.contenders import (
    Ideal,
    Ours,
    Peer,
    Setup,
    Sharded,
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
from benchmarks.peer_sweep import STAGES_PER_RANK, sweep
from benchmarks.workloads import MORE_WORKLOADS, WORKLOADS
from tests.support.jobs import note

ALL_WORKLOADS = WORKLOADS | MORE_WORKLOADS
BASELINES, BACKENDS = ["ideal", "equal", "tuned", "fsdp2"], {"ours": {}, "inductor": {"backend": "inductor"}}
TARGETS = {"ideal": 0.95, "equal": 1.35, "tuned": 1.08}
STEP_TIME_TARGET = 0.05
KNOWN_SETUPS = {
    "uniform": ["InterleavedZeroBubble:3,5,7"],
    "big_vocab": ["1F1B:8", "InterleavedZeroBubble:4,7,9"],
    "hybrid": ["1F1B:8", "Interleaved1F1B:6,8,9"],
}
"""The best of a sweep on two CPU ranks, at the workloads' own sizes."""


def setup(text):
    schedule, _, cuts = text.partition(":")
    if schedule not in STAGES_PER_RANK:
        raise argparse.ArgumentTypeError(f"{schedule!r} is not one of {', '.join(STAGES_PER_RANK)}")
    return Setup(schedule, tuple(int(cut) for cut in cuts.split(",") if cut))


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_machine_options(parser)
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=[*BASELINES, *BACKENDS], default=[*TARGETS, "ours"])
    parser.add_argument("--inductor", action="store_true", help="add that contender")
    parser.add_argument("--steps", type=positive, default=9)
    parser.add_argument("--sweep", action="store_true", help="search the peer's setups even where good ones are known")
    parser.add_argument("--setups", nargs="+", type=setup, help="the peer's, in place of a sweep, as in 1F1B:8")
    parser.add_argument("--notes", metavar="FOLDER", help="gets a JSON file for each workload, as soon as it has run")
    scale = parser.add_argument_group("sizes, in place of each workload's own")
    for name in ("--width", "--length", "--vocab", "--microbatches"):
        scale.add_argument(name, type=positive)
    scale.add_argument(
        "--rows", type=positive, dest="batch_size", metavar="ROWS", help="by default one per micro-batch"
    )
    scale.add_argument("--depth", type=positive, default=1, help="repeat the blocks this many times")
    scale.add_argument("--autocast", choices=["bfloat16"])
    args = parser.parse_args()
    check_machine(parser, args)
    args.contenders = [
        name for name in (*BASELINES, *BACKENDS) if name in args.contenders + ["inductor"] * args.inductor
    ]
    for name in args.workloads:
        workload = scaled(ALL_WORKLOADS[name], args)
        if workload.batch_size % workload.microbatches or workload.microbatches % args.ranks:
            parser.error("--rows must be a multiple of --microbatches (8 by default), and that of --ranks")
        if workload.width % 64:
            parser.error("--width must be a multiple of 64, the width of an attention head")
        with torch.device("meta"):
            layers = len(workload.model().layers)
        if layers < args.ranks:
            parser.error(f"the peer cannot cut the {layers} layers of {name} for {args.ranks} ranks; raise --depth")
    return args


def scaled(workload, args):
    sizes = {name: getattr(args, name) for name in ("width", "length", "vocab", "microbatches")}
    sizes["batch_size"] = args.batch_size or args.microbatches
    if args.depth > 1:
        sizes["blocks"] = lambda width: [block for _ in range(args.depth) for block in workload.blocks(width)]
    return replace(workload, **{name: size for name, size in sizes.items() if size is not None})


def tuned_setups(name, task, args):
    is_known = task.workload == WORKLOADS.get(name) and (args.device, args.ranks, args.autocast) == ("cpu", 2, None)
    known = args.setups or [setup(text) for text in KNOWN_SETUPS.get(name, []) if is_known]
    return list(dict.fromkeys(known + sweep(task))) if args.sweep or not known else known


def measure(name, device, args):
    """The median step of each contender, and the plans of ours."""
    workload = scaled(ALL_WORKLOADS[name], args)
    task = Task(workload, workload.model(), device, args.autocast and getattr(torch, args.autocast))
    setups = tuned_setups(name, task, args) if "tuned" in args.contenders else []
    ours = {who: Ours(task, args.ranks, **options) for who, options in BACKENDS.items() if who in args.contenders}
    contenders = ours | {each: Peer(task, each) for each in setups}
    if "ideal" in args.contenders:
        contenders["ideal"] = Ideal(task)
    if "fsdp2" in args.contenders:
        contenders["fsdp2"] = Sharded(task)
    if "equal" in args.contenders:
        contenders["equal"] = Peer(task, Setup("1F1B", equal_cuts(len(task.model.layers), args.ranks)))

    seconds = take_turns({who: partial(timed, each, device) for who, each in contenders.items()}, args.steps)
    check_gradients(contenders, task)
    for each in ours.values():
        each.pipe.close()
    say(f"{name}: " + ", ".join(f"{who} {each:.3f} s" for who, each in seconds.items()))
    if setups:
        seconds["tuned"] = min(seconds[each] for each in setups)
    return seconds, {who: each.pipe.plan for who, each in ours.items()}


def table(title, header, rows):
    say(f"\n{title:30}" + "".join(f"{each:>11}" for each in header))
    for name, cells in rows.items():
        say(f"  {name:28}" + "".join(f"{each:>11}" for each in cells))


def report(seconds, plans, contenders):
    table(
        "Seconds per step",
        contenders,
        {name: [f"{row[who]:.3f}" for who in contenders] for name, row in seconds.items()},
    )
    baselines = [who for who in BASELINES if who in contenders]
    for who in (who for who in BACKENDS if who in contenders and baselines):
        ratios = {name: [row[other] / row[who] for other in baselines] for name, row in seconds.items()}
        ratios["geometric mean"] = list(map(statistics.geometric_mean, zip(*ratios.values(), strict=True)))
        if who == "ours":
            ratios["target"] = [TARGETS[other] for other in baselines if other in TARGETS]
        table(f"Speed of {who}, against", baselines, {name: [f"{x:.3f}x" for x in row] for name, row in ratios.items()})
    if "ours" in contenders:
        rows, errors = {}, []
        for name, row in seconds.items():
            plan = plans[name]["ours"]
            errors.append(plan.step_time / row["ours"] - 1)
            rows[name] = [f"{plan.step_time:.3f}", f"{row['ours']:.3f}", f"{errors[-1]:+.1%}", len(plan.stages)]
        rows["mean absolute error"] = ["", "", f"{statistics.mean(map(abs, errors)):.1%}"]
        rows["target"] = ["", "", f"{STEP_TIME_TARGET:.1%}"]
        table("plan.step_time", ["simulated", "measured", "error", "stages"], rows)


def main():
    args = read_arguments()
    if "RANK" not in os.environ:
        raise SystemExit(torchrun(args.ranks, sys.argv).wait())
    device = join_ranks(args.device)
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else "one CPU thread"
    say(f"torch {torch.__version__}, {args.ranks} ranks with {machine} each, medians of {args.steps} steps")
    seconds, plans = {}, {}
    for name in args.workloads:
        seconds[name], plans[name] = measure(name, device, args)
        if args.notes and dist.get_rank() == 0:
            note(args.notes, name, seconds={who: seconds[name][who] for who in args.contenders})
    report(seconds, plans, args.contenders)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
