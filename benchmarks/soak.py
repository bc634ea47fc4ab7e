"""Train for 2,000 steps of varying rows and length, and check that memory, threads and open files stay level.

    python -m benchmarks.soak [--launches python torchrun] [--steps 2000] [--ranks 2] [--device cuda]

The loop has AdamW, a scheduler, clipping, dropout, a tied weight, evaluations, and a step in 25 that fails. Each
process is measured after the first quarter of the steps, and at the end. Linux only.
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import LAUNCHES, Job, clean_up_at_sigterm, commands, note, until

VOCABULARY, WIDTH = 101, 32
MAX_GROWTH_MIB = 4


def usage(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return [int(status["VmRSS"].split()[0]) / 1024, int(status["Threads"]), len(os.listdir(f"/proc/{pid}/fd"))]


def train(args):
    import torch
    from torch import nn

    import pipecompile

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
            self.head.weight = self.embed.weight
            layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1)) for _ in range(2 * args.ranks))
            self.layers = nn.Sequential(*layers)

        def forward(self, tokens, labels, poison):
            hidden = self.layers(self.embed(tokens))
            if (hidden * poison).isnan().any():
                raise ValueError("the activations are not numbers")
            return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())

    torch.manual_seed(0)
    sizes, model, rank = random.Random(0), Model(), os.environ.get("RANK")
    note(args.folder, f"started_{os.getpid()}")
    pipe = pipecompile.compile(model, args.ranks, microbatches=4, device=args.device)
    optimizer = pipe.optimizer(torch.optim.AdamW(model.parameters()))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    samples, failed = [], 0
    for step in range(1, args.steps + 1):
        tokens, labels = torch.randint(VOCABULARY, (2, sizes.randint(2, 12), sizes.randint(2, 128)))
        poison = torch.full((*tokens.shape, 1), torch.nan if step % 25 == 7 else 1.0)
        try:
            pipe.step(tokens, labels, poison)
        except pipecompile.RankError:
            failed += 1
            continue
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 10 == 0:
            pipe.eval()(tokens, labels, poison)
            pipe.train()
        if step % (args.steps // 4) == 0:
            workers = enumerate(getattr(pipe._session.cluster, "_processes", ()))
            pids = {f"rank {rank}" if rank else "parent": os.getpid()} | {f"rank {i}": each.pid for i, each in workers}
            samples.append({name: usage(pid) for name, pid in pids.items()})
    assert failed == len(range(7, args.steps + 1, 25))
    note(args.folder, f"samples_{rank or 0}", samples=samples)


def soak(launch, args):
    with tempfile.TemporaryDirectory() as folder:
        script = [__file__, *sys.argv[1:], "--folder", folder]
        with Job(commands(launch, args.ranks), script, folder) as job:
            until(job.has_ended, float("inf"))
            reports = [job.read(f"samples_{rank}") for rank in range(1 if launch == "python" else args.ranks)]
            if None in reports:
                raise SystemExit(job.log())
    is_level = True
    for samples in (report["samples"] for report in reports):
        for name in samples[0]:
            memory, threads, files = zip(*(sample[name] for sample in samples), strict=True)
            grows = memory[-1] - memory[0] > MAX_GROWTH_MIB or threads[-1] > threads[0] or files[-1] > files[0]
            is_level &= not grows
            figures = f"{' '.join(f'{each:7.1f}' for each in memory)}  {threads[0]:3} {threads[-1]:3}"
            print(f"{launch:10}{name:8}{figures}  {files[0]:3} {files[-1]:3}" + "  GROWS" * grows, flush=True)
    return is_level


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--launches", nargs="+", choices=LAUNCHES, default=["python", "torchrun"])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.steps < 100 or args.steps % 100 or args.ranks < 2:
        parser.error("--steps must be a multiple of 100, and --ranks at least 2")
    if args.folder is not None:
        return train(args)
    clean_up_at_sigterm()
    print(f"{'':18}{'resident MiB after each quarter':>31}  threads    files")
    raise SystemExit(not all([soak(launch, args) for launch in args.launches]))


if __name__ == "__main__":
    main()
