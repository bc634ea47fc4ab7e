"""Fine-tune a pretrained ResNet-50 to tell the direction of noisy stripes. Needs the `transformers` extra.

python examples/images.py

Expect one warning: batch norm is a cross-sample dependency, so each micro-batch is normalized by its own statistics.
The running averages still follow the whole batch, and the evaluation at the end uses them.
"""

import argparse
import math
import os

import torch
from transformers import AutoModelForImageClassification

import pipecompile

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="microsoft/resnet-50", help="a hub name or a folder")
parser.add_argument("--gpus", type=int, default=int(os.environ.get("WORLD_SIZE", 2)))
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()
generator = torch.Generator().manual_seed(0)  # the same batches on every rank


def stripes(count, size=96):
    """A batch of images. The label, from 0 to 3, is the stripes' angle in steps of 45 degrees."""
    labels = torch.randint(4, (count,), generator=generator)
    angles = (labels * math.pi / 4).view(-1, 1, 1, 1)
    x = torch.arange(size) / 2
    y = x[:, None]
    phases = 7 * torch.rand(count, 3, 1, 1, generator=generator)
    waves = torch.sin(angles.cos() * x + angles.sin() * y + phases)
    noise = torch.randn(waves.shape, generator=generator) / 2
    return {"pixel_values": waves + noise, "labels": labels}


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


model = AutoModelForImageClassification.from_pretrained(args.model).train()
torch.manual_seed(0)
model.classifier[-1] = torch.nn.Linear(model.classifier[-1].in_features, 4)  # a new head
model.config.num_labels = 4

with pipecompile.compile(model, gpus=args.gpus) as pipe:
    opt = pipe.optimizer(torch.optim.AdamW(model.parameters(), lr=1e-3))
    for step in range(args.steps):
        batch = stripes(16)
        result = pipe.step_with(kwargs=batch, outputs=["logits"])  # a step that also returns the logits
        opt.step()
        opt.zero_grad()
        correct = accuracy(result.outputs["logits"], batch["labels"])
        print(f"step {step:3}  loss {result.loss:.4f}  accuracy {correct:.0%}")

    batch = stripes(64)
    pipe.eval()
    logits = pipe(pixel_values=batch["pixel_values"]).logits  # forward only
    print(f"accuracy on new images, in eval mode: {accuracy(logits, batch['labels']):.0%}")
