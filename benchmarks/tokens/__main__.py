"""Time training on real batches, which are padded, packed or one long row, with a new batch at each step.

    python -m benchmarks.tokens
    python -m benchmarks.tokens padded packed long --config qwen2 --side left --stretch 2 --longest 768

The first three parts start one-thread ranks under torchrun. The contenders take turns in the same processes, with the
same kernels, and must give eager's losses. A speed is the ideal's total time divided by the contender's.

    padded     The ideal has each rank run its share of the padded rows eagerly.
    packed     The ideal is eager's time for the documents one by one, divided by the ranks. FSDP2 cannot share one
               row, so each of its ranks gets a packed row of its share of the documents.
    long       The ideal is eager's time for the row, divided by the ranks. All ranks run it at once.
    trainers   A model in place, Trainer and SFTTrainer (padded and packing), against `pipe.step` on their batches.
    simulated  Llama-3-8B on one row of 65,536 tokens on 8 H100s. It needs no GPU.

It exits with 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.contenders import add_machine_options, check_machine, join_ranks, positive, say, torchrun
from benchmarks.parts import parser_for
from benchmarks.tokens import steps
from benchmarks.tokens.batches import DATA_SETS
from benchmarks.tokens.simulated import simulated

TRAINERS = ["loop", "trainer", "sft", "sft_packing"]


def read_arguments():
    parser = parser_for(__doc__, [*steps.PARTS, "trainers", "simulated"])
    add_machine_options(parser)
    parser.add_argument("--steps", type=positive, default=6, help="after two that warm up")
    parser.add_argument("--peers", nargs="*", choices=["fsdp2", "pipelining"], default=["fsdp2", "pipelining"])
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    model = parser.add_argument_group("the model")
    model.add_argument("--config", default="llama", help="a model type of transformers that has Llama's layout")
    model.add_argument("--width", type=positive, default=256)
    model.add_argument("--layers", type=positive, default=6)
    batch = parser.add_argument_group("the batches")
    batch.add_argument("--data", nargs="+", choices=DATA_SETS, default=DATA_SETS, help="trainers use the first")
    batch.add_argument("--rows", type=positive, default=16, help="documents in a step")
    batch.add_argument("--side", choices=["right", "left"], default="right", help="of the padding")
    batch.add_argument("--stretch", type=float, default=1.0, help="multiplies the documents' lengths")
    batch.add_argument("--longest", type=positive, default=384, help="documents are cut to this length")
    batch.add_argument("--length", type=positive, default=2048, help="of the long row, and of SFTTrainer's packed one")
    batch.add_argument("--simulated-length", type=positive, default=65536)
    parser.add_argument("--missed", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    check_machine(parser, args)
    if args.rows < args.ranks:
        parser.error("--rows must be at least --ranks")
    return args


def on_ranks(parts, args):
    device = join_ranks(args.device)
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else "one CPU thread"
    say(f"torch {torch.__version__}, {args.ranks} ranks with {machine} each, {args.config}, {args.steps} steps")
    missed = [part for part in parts if not steps.PARTS[part](device, args)]
    if args.missed and dist.get_rank() == 0:
        args.missed.write_text(" ".join(missed))
    dist.destroy_process_group()


def under_torchrun(ranks):
    """Returns the parts that miss their targets. An exit status would have torchrun report a failure."""
    with tempfile.TemporaryDirectory() as folder:
        missed = Path(folder) / "missed"
        if status := torchrun(ranks, [*sys.argv, f"--missed={missed}"]).wait():
            raise SystemExit(status)
        return missed.read_text().split()


def main():
    args = read_arguments()
    timed_parts, missed = [part for part in args.parts if part in steps.PARTS], []
    if "RANK" in os.environ:
        return on_ranks(timed_parts, args)
    if timed_parts:
        missed += under_torchrun(args.ranks)
    if "trainers" in args.parts:
        from benchmarks.tokens.trainers import trainers  # which imports TRL

        print(flush=True)
        missed += [] if trainers(args) else ["trainers"]
    if "simulated" in args.parts:
        print(flush=True)
        missed += [] if simulated(args) else ["simulated"]
    raise SystemExit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
