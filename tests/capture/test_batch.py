"""Taking a call's arguments apart."""

import torch
from torch import nn

from pipecompile.capture.batch import read_batch


def test_a_batch_may_refer_to_itself():
    sample = {"x": torch.zeros(3, 2)}
    sample["meta"] = {"batch": sample, "weights": [torch.ones(3)]}
    batch = read_batch(nn.Identity(), (sample,), {})
    assert batch.axes == {"input.x": 0, "input.meta.weights.0": 0}
    (filled,), _, _ = batch.structure.fill(list(batch.tensors.values()))
    assert filled["meta"]["batch"] is filled
