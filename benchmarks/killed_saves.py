"""Kill training runs at random moments during saves, and check that each leaves a whole checkpoint.

    python -m benchmarks.killed_saves [--kills 30] [--launch python torchrun]

A run resumes, trains a step, saves over the same folder and so on, until it is sent SIGKILL. Before each save it notes
a digest of its weights, its optimizer's state and its generator. The next run must load, and have the digest of the
save that was under way or of the one before. The victim is the first process, another one, or all of them.
"""

import argparse
import hashlib
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import pipecompile

RANKS, WIDTH = 2, 512


def digest(pipe, opt):
    moments = [value for state in opt.state_dict()["state"].values() for value in state.values()]
    tensors = [*pipe.state_dict().values(), *moments, torch.get_rng_state()]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def train(path):
    """Says what it does in lines that `watch` reads."""

    def say(*words):
        if os.environ.get("RANK", "0") == "0":
            print(*words, flush=True)

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
    options = {"schedule": "1f1b", "microbatches": 2, "hardware": pipecompile.Hardware(), "device": "cpu"}
    pipe = pipecompile.compile(model, RANKS, loss_fn=nn.MSELoss(), **options)
    opt = pipe.optimizer(torch.optim.AdamW(model.parameters()))
    step = pipe.load(path, opt) if path.exists() else 0
    say("loaded", step, digest(pipe, opt))
    while True:
        pipe.step(torch.randn(4, WIDTH), target=torch.randn(4, WIDTH))
        opt.step()
        opt.zero_grad()
        step += 1
        say("saving", step, digest(pipe, opt))
        start = time.perf_counter()
        pipe.save(path, opt, extra=step)
        say("saved", step, time.perf_counter() - start)


class Run:
    def __init__(self, launch, path):
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={RANKS}",
        ]
        command = [sys.executable, *(torchrun if launch == "torchrun" else []), "-m", __spec__.name, "--train", path]
        self.errors = path.with_name("errors")
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, bufsize=0)
        self.launch = launch

    def expect(self, word):
        words = self.process.stdout.readline().decode().split()
        assert words[:1] == [word], f"expected {word}, got {words}:\n{self.errors.read_text()}"
        return int(words[1]), words[2]

    def processes(self):
        """Those that it has started, and under plain python itself. The one that commits a save comes first."""
        tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
        children = sorted(int(pid) for task in tasks for pid in (task / "children").read_text().split())
        return children if self.launch == "torchrun" else [self.process.pid, *children]

    def is_saving(self):
        return not select.select([self.process.stdout], [], [], 0)[0]


def kill_during_a_save(run, digests, rng):
    """Returns the step that was being saved."""
    pids = run.processes()
    handles = [os.pidfd_open(pid) for pid in pids]
    victims = rng.choice([handles[:1], handles[-1:], handles])
    seconds = None
    for turn in range(1000):
        step, digests[step] = run.expect("saving")
        if turn >= 2:  # the first save also imports modules, so the second is the one to go by
            time.sleep(rng.uniform(0, seconds))
            if run.is_saving():
                break
        seconds = float(run.expect("saved")[1])
    for handle in victims:
        signal.pidfd_send_signal(handle, signal.SIGKILL)
    run.process.wait(120)
    end(handles)
    return step


def end(handles):
    for handle in handles:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        select.select([handle], [], [])
        os.close(handle)


def main(kills, launches, seed):
    rng, digests, outcomes = random.Random(seed), {}, Counter()
    with tempfile.TemporaryDirectory() as folder:
        path, interrupted = Path(folder, "checkpoint"), None
        for number in range(kills + 1):
            run = Run(launches[number % len(launches)], path)
            step, found = run.expect("loaded")
            if interrupted is not None:
                assert step in (interrupted - 1, interrupted) and found == digests[step], f"step {step} is not whole"
                outcomes["new" if step == interrupted else "old"] += 1
                print(f"kill {number:2}: during save {interrupted}, loaded {step}", flush=True)
            if number < kills:
                interrupted = kill_during_a_save(run, digests, rng)
                assert len(list(path.iterdir())) <= 3, "the leftovers of killed saves pile up"
        end([os.pidfd_open(pid) for pid in run.processes()])
        run.process.wait(120)
    print(f"{kills} kills left {outcomes['old']} wholly old checkpoints and {outcomes['new']} wholly new ones")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--launch", nargs="+", choices=["python", "torchrun"], default=["python", "torchrun"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    train(args.train) if args.train else main(args.kills, args.launch, args.seed)
