"""Train a LightningModule on two ranks. It downloads nothing and needs no GPU, only `pip install lightning`.

python examples/lightning_module.py
torchrun --nproc-per-node 2 examples/lightning_module.py
"""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import pipecompile

VOCAB, WIDTH, LENGTH = 64, 128, 32


class Counting(lightning.LightningModule):
    """An ordinary LightningModule: nothing in it knows about pipelines."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, numbers):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=self.device)
        x = self.embed(numbers[:, :-1])
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), numbers[:, 1:].flatten())

    def training_step(self, batch):
        loss = self(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self(batch))

    def on_validation_end(self):
        self.print(f"step {self.global_step:2}  loss {self.trainer.callback_metrics['val_loss']:.3f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def make_loader(rows, shuffle):
    """Each row counts upwards in steps of 1, 2 or 3. The task is to predict the next number."""
    start = torch.randint(VOCAB, (rows, 1))
    stride = torch.randint(1, 4, (rows, 1))
    return DataLoader((start + stride * torch.arange(LENGTH + 1)) % VOCAB, batch_size=16, shuffle=shuffle)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    strategy=pipecompile.LightningStrategy(gpus=2),  # the only new line
    accelerator="cuda" if torch.cuda.device_count() >= 2 else "cpu",
    max_epochs=4,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Counting(), make_loader(160, shuffle=True), make_loader(32, shuffle=False))
if trainer.is_global_zero:
    print(trainer.strategy.pipeline.report())
