"""The states of a parameter's record."""

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile import PipeCompileError
from pipecompile.driver.commands import CommandQueue
from pipecompile.driver.weights import Weights
from tests.support.models import WIDTH, mlp, rows
from tests.support.resuming import QUICK
from tests.support.strict import StrictCluster


def weights_of(model):
    return Weights(model, CommandQueue(StrictCluster(1)), {})


def test_a_loaded_value_makes_the_model_stale_until_it_is_given_the_same():
    weights = weights_of(model := mlp())
    record = weights["a.bias"]
    weights.load({"a.bias": torch.ones(WIDTH)})
    assert record.is_dirty and not record.is_edited and record.is_stale(model.a.bias)

    nn.init.zeros_(model.a.bias)
    assert record.is_dirty and record.is_edited and not record.is_stale(model.a.bias)
    with pytest.raises(PipeCompileError, match=r"a\.bias was changed in the model"):
        weights.follow_model()

    nn.init.ones_(model.a.bias)
    weights.follow_model()
    assert not record.is_dirty and not record.is_edited and record.pending is None


def test_a_record_follows_its_tensor_out_of_the_model_and_back_under_another_name():
    weights = weights_of(model := mlp())
    record, layer = weights["a.bias"], model.a
    weights.load(model.state_dict() | {"a.bias": torch.ones(WIDTH)})
    del model.a
    weights.follow_model()
    assert record not in weights.records()
    model.e = layer
    weights.follow_model()
    assert weights["e.bias"] is record and record.keys == ["e.bias"]
    assert weights.read(["e.bias"])["e.bias"].equal(torch.ones(WIDTH))


def test_a_sharded_weight_that_is_resized_loses_its_shards_and_a_step_says_so():
    model, loss_fn = nn.Sequential(nn.Linear(WIDTH, 24, bias=False)), nn.MSELoss()
    pipe = pipecompile.compile(model, 2, split_layers={"0": 2}, loss_fn=loss_fn, **QUICK)
    pipe.step(rows(), target=torch.ones(7, 24))
    record = pipe._session.weights["0.weight"]
    assert record.is_sharded and record.has_gradient

    model[0].weight.data = value = torch.randn(26, WIDTH)
    assert pipe.gradients() == {}
    assert not record.is_placed and not record.is_sharded
    with pytest.raises(PipeCompileError, match=r"0\.weight belongs to a layer that is split .* has been resized"):
        pipe.step(rows(), target=torch.ones(7, 26))
    assert pipe.state_dict()["0.weight"].equal(value)
