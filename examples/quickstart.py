"""Train a small Transformer on two ranks. It downloads nothing and needs no GPU.

python examples/quickstart.py
torchrun --nproc-per-node 2 examples/quickstart.py
"""

import torch
import torch.nn.functional as F
from torch import nn

import pipecompile

VOCAB, WIDTH, LENGTH = 64, 128, 32


class TinyLM(nn.Module):
    """An ordinary model: nothing in it knows about pipelines."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, tokens, labels):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device=tokens.device)
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def make_batch(rows=16):
    """Each row counts upwards in steps of 1, 2 or 3. The task is to predict the next number."""
    start = torch.randint(VOCAB, (rows, 1))
    stride = torch.randint(1, 4, (rows, 1))
    numbers = (start + stride * torch.arange(LENGTH + 1)) % VOCAB
    return {"tokens": numbers[:, :-1], "labels": numbers[:, 1:]}


torch.manual_seed(0)
model = TinyLM()
# With fewer than two GPUs, the two ranks are CPU processes.
device = "cuda" if torch.cuda.device_count() >= 2 else "cpu"

pipe = pipecompile.compile(model, gpus=2, example_inputs=make_batch(), device=device)
print(pipe.report(), end="\n\n")

opt = pipe.optimizer(torch.optim.AdamW(model.parameters(), lr=1e-3))
for step in range(41):
    loss = pipe.step(**make_batch())  # forward and backward
    pipe.clip_grad_norm_(1.0)
    opt.step()
    opt.zero_grad()
    if step % 5 == 0:
        print(f"step {step:2}  loss {loss:.3f}", flush=True)

model.load_state_dict(pipe.state_dict())  # the trained weights live on the ranks, so copy them back
