"""Kill training runs at random moments during saves, and check that each leaves a whole checkpoint.

    python -m benchmarks.killed_saves [--kills 30] [--launch python torchrun]

A run resumes, trains a step, saves over the same folder and so on, until it is sent SIGKILL. Before each save it notes
a digest of its weights, its optimizer's state and its generator. The next run must load, and have the digest of the
save that was under way or of the one before. The victim is the first process, another one, or all of them.

Runs are forked from a process that has imported torch. For "torchrun" they get the environment that it would set.
"""

import argparse
import hashlib
import multiprocessing
import os
import random
import select
import signal
import socket
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import pipecompile

RANKS, WIDTH = 2, 512
FORKS = multiprocessing.get_context("forkserver")


def digest(pipe, opt):
    moments = [value for state in opt.state_dict()["state"].values() for value in state.values()]
    tensors = [*pipe.state_dict().values(), *moments, torch.get_rng_state()]
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def train(path, environment, reports):
    os.environ.update(environment)
    report = reports.send if environment.get("RANK", "0") == "0" else lambda message: None
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
    options = {"schedule": "1f1b", "microbatches": 2, "hardware": pipecompile.Hardware(), "device": "cpu"}
    pipe = pipecompile.compile(model, RANKS, loss_fn=nn.MSELoss(), **options)
    opt = pipe.optimizer(torch.optim.AdamW(model.parameters()))
    step = pipe.load(path, opt) if path.exists() else 0
    report((step, digest(pipe, opt)))
    with suppress(pipecompile.RankError):  # another process was the victim
        while True:
            pipe.step(torch.randn(4, WIDTH), target=torch.randn(4, WIDTH))
            opt.step()
            opt.zero_grad()
            step += 1
            report((step, digest(pipe, opt)))
            start = time.perf_counter()
            pipe.save(path, opt, extra=step)
            report(time.perf_counter() - start)


def environments(launch):
    if launch == "python":
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(RANKS)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(RANKS)]


class Run:
    def __init__(self, launch, path):
        self.reports, theirs = FORKS.Pipe(duplex=False)
        self.scripts = [FORKS.Process(target=train, args=(path, each, theirs)) for each in environments(launch)]
        for script in self.scripts:
            script.start()
        theirs.close()
        self.loaded = self.reports.recv()
        # Workers are children of the script. The process that commits a save comes first.
        tasks = Path(f"/proc/{self.scripts[0].pid}/task").iterdir()
        workers = [int(pid) for task in tasks for pid in (task / "children").read_text().split()]
        self.handles = [os.pidfd_open(pid) for pid in (*(script.pid for script in self.scripts), *workers)]

    def kill_during_a_save(self, digests, rng):
        """Returns the step that was being saved. The first save shows how long one takes."""
        seconds = None
        while True:
            step, state = self.reports.recv()
            digests[step] = state
            time.sleep(rng.uniform(0, seconds or 0))
            if seconds and not self.reports.poll():
                break
            seconds = self.reports.recv()
        for handle in rng.choice([self.handles[:1], self.handles[-1:], self.handles]):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        for script in self.scripts:
            script.join(120)
            assert script.exitcode is not None, "a process hangs after another was killed"
        return step

    def end(self):
        for handle in self.handles:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
            select.select([handle], [], [])
            os.close(handle)


def main(kills, launches, seed):
    FORKS.set_forkserver_preload(["pipecompile", "torch._dynamo", "torch.distributed.checkpoint"])
    rng, digests, outcomes = random.Random(seed), {}, Counter()
    with tempfile.TemporaryDirectory() as folder:
        path, interrupted = Path(folder, "checkpoint"), None
        for number in range(kills + 1):
            run = Run(launches[number % len(launches)], path)
            try:
                step, found = run.loaded
                if interrupted is not None:
                    assert step in (interrupted - 1, interrupted) and found == digests[step], f"{step} is not whole"
                    outcomes["new" if step == interrupted else "old"] += 1
                    print(f"kill {number:2}: during save {interrupted}, loaded {step}", flush=True)
                if number < kills:
                    interrupted = run.kill_during_a_save(digests, rng)
                    assert len(list(path.iterdir())) <= 3, "the leftovers of killed saves pile up"
            finally:
                run.end()
    print(f"{kills} kills left {outcomes['old']} wholly old checkpoints and {outcomes['new']} wholly new ones")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--launch", nargs="+", choices=["python", "torchrun"], default=["python", "torchrun"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    main(args.kills, args.launch, args.seed)
