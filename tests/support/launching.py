"""Run scripts as users do."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTHON = [sys.executable]
TORCHRUN = [*PYTHON, "-m", "torch.distributed.run"]


def torchrun(ranks):
    return [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


def run(*command):
    """Return what the command prints. It must succeed."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
