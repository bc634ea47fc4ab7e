"""Fine-tune a pretrained ResNet-50 to tell the direction of noisy stripes. Needs the `transformers` extra.

python examples/images.py

Batch norm makes the rows interact, so one warning says that each micro-batch is normalized by its own statistics.
The running averages follow the whole batch, and the last line uses them.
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
    labels = torch.randint(4, (count,), generator=generator)
    angles, places = (labels * math.pi / 4).view(-1, 1, 1, 1), torch.arange(size) / 2
    phases = 7 * torch.rand(count, 3, 1, 1, generator=generator)
    waves = torch.sin(angles.cos() * places + angles.sin() * places[:, None] + phases)
    return {"pixel_values": waves + torch.randn(waves.shape, generator=generator) / 2, "labels": labels}


model = AutoModelForImageClassification.from_pretrained(args.model).train()
torch.manual_seed(0)
model.classifier[-1] = torch.nn.Linear(model.classifier[-1].in_features, 4)
model.config.num_labels = 4
with pipecompile.compile(model, gpus=args.gpus) as pipe:
    opt = pipe.optimizer(torch.optim.AdamW(model.parameters(), lr=1e-3))
    for step in range(args.steps):
        batch = stripes(16)
        result = pipe.step_with(kwargs=batch, outputs=["logits"])
        opt.step()
        opt.zero_grad()
        accuracy = (result.outputs["logits"].argmax(1) == batch["labels"]).float().mean()
        print(f"step {step:3}  loss {result.loss:.4f}  accuracy {accuracy:.0%}")

    batch = stripes(64)
    predicted = pipe.eval()(pixel_values=batch["pixel_values"]).logits.argmax(1)
    print(f"accuracy on new images, in eval mode: {(predicted == batch['labels']).float().mean():.0%}")
