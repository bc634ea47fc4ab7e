"""What test_torchrun_exports.py runs on every rank. Each names a folder of its own, to show who writes."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import pipecompile

root = Path(sys.argv[1])
folder, x = root / f"rank {os.environ['RANK']}", torch.ones(4, 3)
model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
with pipecompile.compile(model, 2, loss_fn=nn.MSELoss(), hardware="h100", device="cpu") as pipe:
    pipe.export_code(folder)
    written = (root / "rank 0" / "stage_1.py").read_text()  # the others have waited
    assert written.split("\n\n\n", 1)[1] in pipe.stages[1].code
    optimizer = pipe.optimizer(torch.optim.SGD(model.parameters(), lr=0.5))
    pipe.step(x, target=x)
    optimizer.step()
    pipe.profile(x, target=x).export_trace(folder / "trace.json")
    pipe.export_onnx(folder)
    with pytest.raises(ValueError, match="not written by pipecompile"):
        pipe.export_code(root)
    torch.save(pipe(x), root / f"output {os.environ['RANK']}")
pipe.export_report(folder / "report.html")
