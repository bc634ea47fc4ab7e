"""The comparison with torch.distributed.pipelining, on as many ranks as its eight micro-batches suit."""

import tempfile

import torch

from tests.support.jobs import Job, commands
from tests.support.launching import ROOT

WORKLOADS = ["uniform", "big_vocab", "hybrid"]
SIZES = ["--width=2048", "--length=2048", "--autocast=bfloat16", "--steps=5"]
MINIATURE = ["--width=64", "--length=16", "--vocab=64", "--steps=1", "--setups=1F1B:4"]


def run(args, results):
    if args.device == "cpu":
        ranks, workloads, sizes = 2, WORKLOADS[:1], MINIATURE
    elif torch.cuda.device_count() > 1:
        ranks, workloads, sizes = 4 if torch.cuda.device_count() >= 4 else 2, WORKLOADS, SIZES
    else:
        results.skipped("the comparison", "it needs two GPUs")
        return
    script = [ROOT / "benchmarks" / "against_pipelining.py", f"--device={args.device}", *sizes]
    with (
        tempfile.TemporaryDirectory() as folder,
        Job(commands("torchrun", ranks), [*script, f"--notes={folder}", "--workloads", *workloads], folder) as job,
    ):
        for name in workloads:
            found = job.read(name, args.limit)
            if found is None:
                results.failed(name, job.last_error(), job.log())
                return
            results.passed(name, ranks=ranks, **{f"{who}_seconds": each for who, each in found["seconds"].items()})
