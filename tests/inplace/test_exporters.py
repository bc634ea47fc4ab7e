"""PyTorch's own tracers take a model in place, and save its trained weights."""

import copy
import io

import pytest
import torch
from torch import nn

from tests.support.in_place import in_place

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X = torch.linspace(-1, 1, 16).view(4, 4)


def reloaded(module):
    torch.jit.save(module, stream := io.BytesIO())
    return torch.jit.load(io.BytesIO(stream.getvalue()))


def through_onnx(model):
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    torch.onnx.export(model, (X,), stream := io.BytesIO(), input_names=["x"], dynamo=False)
    return lambda x: torch.from_numpy(evaluator(stream.getvalue()).run(None, {"x": x.numpy()})[0])


EXPORTERS = {
    "onnx": through_onnx,
    "script": lambda model: reloaded(torch.jit.script(model)),
    "trace": lambda model: reloaded(torch.jit.trace(model, X[:2])),
    "freeze": lambda model: reloaded(torch.jit.freeze(torch.jit.trace(model, X))),
    "export": lambda model: torch.export.export(model, (X,)).module(),
    "fx": torch.fx.symbolic_trace,
}


@pytest.mark.parametrize("name", EXPORTERS)
def test_an_export_has_the_trained_weights_and_training_goes_on(name):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 3)).eval()
    reference = copy.deepcopy(model)
    in_place(model)
    for _ in range(2):
        for each in (model, reference):
            each(X).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.5).step()
        torch.testing.assert_close(EXPORTERS[name](model)(X), reference(X))
