"""Two ranks train under both launches, and then two bare transports measure what a connection costs.

With one GPU the ranks share it. NCCL allows that if it takes them for two machines, and then uses sockets.
"""

import tempfile
from contextlib import ExitStack, contextmanager

import torch

from benchmarks.jobs import ROOT, Job, commands
from tests.scripts.nccl_script import CASES

LAUNCHES = ("python", "torchrun")


def run(args, results):
    with ExitStack() as stack:
        jobs = {launch: stack.enter_context(training(launch, args.device)) for launch in LAUNCHES}
        for case in CASES:
            for launch, job in jobs.items():
                if (error := error_of(job, case, args.limit)) is None:
                    results.passed(f"{launch}, {case}")
                else:
                    results.failed(f"{launch}, {case}", error, job.log())

    with two_ranks("torchrun", "benchmarks/gpu/connection_script.py", args.device) as job:
        if (found := job.read("connection", args.limit)) is None:
            results.failed("a connection", job.last_error(), job.log())
        else:
            results.figures("a connection", **found["figures"])


def training(launch, device):
    return two_ranks(launch, "tests/scripts/nccl_script.py", device)


def error_of(job, case, seconds):
    """Wait for one of the training job's cases. None if it has passed."""
    found = job.read(case, seconds)
    return f"the job did not get this far: {job.last_error()}" if found is None else found["error"]


@contextmanager
def two_ranks(launch, script, device):
    if launch == "torchrun" and (device == "cpu" or torch.cuda.device_count() == 1):
        launch = "nodes"
    with (
        tempfile.TemporaryDirectory() as folder,
        Job(commands(launch, 2), [ROOT / script, folder, device], folder) as job,
    ):
        yield job
