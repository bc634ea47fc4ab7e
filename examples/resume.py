"""Train with checkpoints, and after a crash carry on from the latest one. It downloads nothing and needs no GPU.

    torchrun --nproc-per-node 2 --max-restarts 3 examples/resume.py run/
    python examples/resume.py run/        # after a crash, start it again

Kill a process at any moment, or let --crash-at do so. The run ends with the loss of one that was never interrupted.
On several nodes, run/ must be on a file system that they share.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import pipecompile

VOCAB, WIDTH, LENGTH = 64, 64, 16


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.1, batch_first=True) for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens, labels):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device=tokens.device)
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def make_batch(rows=16):
    """Rows that count upwards. A checkpoint restores torch's generator; a loader's position would go in `extra`."""
    start = torch.randint(VOCAB, (rows, 1))
    stride = torch.randint(1, 4, (rows, 1))
    numbers = (start + stride * torch.arange(LENGTH + 1)) % VOCAB
    return {"tokens": numbers[:, :-1], "labels": numbers[:, 1:]}


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path, help="where the checkpoint is kept")
parser.add_argument("--gpus", type=int, default=int(os.environ.get("WORLD_SIZE", 2)))
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--crash-at", type=int, help="kill the first process at this step, unless the run has resumed")
args = parser.parse_args()
is_first = os.environ.get("RANK", "0") == "0"


def log(message):
    if is_first:
        print(message, flush=True)


torch.manual_seed(0)
model = TinyLM()
local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", args.gpus))
device = "cuda" if torch.cuda.device_count() >= local_ranks else "cpu"
# Dropout's masks depend on the number of micro-batches, so it is given and not left to the planner.
pipe = pipecompile.compile(model, args.gpus, microbatches=4, device=device)
opt = pipe.optimizer(torch.optim.AdamW(model.parameters(), lr=3e-3))
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, args.steps)

done = 0
checkpoint = args.folder / "checkpoint"
if checkpoint.exists():  # the folder appears only when the first save is complete
    extra = pipe.load(checkpoint, opt)
    scheduler.load_state_dict(extra["scheduler"])
    done = extra["done"]
    log(f"resumed after step {done}")

for step in range(done + 1, args.steps + 1):
    loss = pipe.step(**make_batch())
    pipe.clip_grad_norm_(1.0)
    opt.step()
    opt.zero_grad()
    scheduler.step()
    if step == args.crash_at and not done and is_first:
        os.kill(os.getpid(), signal.SIGKILL)
    if step % args.save_every == 0 or step == args.steps:
        pipe.save(checkpoint, opt, extra={"done": step, "scheduler": scheduler.state_dict()})
        log(f"step {step:3}  loss {loss:.7f}  saved")

pipe.export_safetensors(args.folder / "model")
