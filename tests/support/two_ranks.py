"""Run a script on two ranks, which share the GPU if there is only one."""

import tempfile
from contextlib import contextmanager

import torch

from tests.support.jobs import Job, commands
from tests.support.launching import ROOT

LAUNCHES = ("python", "torchrun")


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
