"""What we rely on in the private parts of modules, optimizers and logs."""

import io
import logging
import pickle

import pytest
import torch
from torch import nn

from pipecompile.compat import modules
from pipecompile.compat.logs import quiet_logs
from pipecompile.compat.step_hooks import unhooked_step
from pipecompile.compat.tracing import FakeTensorMode


def test_the_tables_hold_what_a_module_registers():
    model = nn.BatchNorm1d(2)
    model.child = nn.Tanh()
    held = {name for table in modules.TABLES for name in vars(model)[table]}
    assert held == {"child", *model.state_dict()}
    assert list(vars(model)[modules.SUBMODULES]) == ["child"]


def test_a_recurrent_layer_replaces_only_its_derived_attributes():
    layer = nn.GRU(2, 2)
    layer._parameters["weight_ih_l0"] = torch.ones(6, 2)
    before = dict(vars(layer))
    layer(torch.ones(1, 2))
    assert {name for name, value in vars(layer).items() if value is not before[name]} == {*modules.DERIVED_ATTRIBUTES}


@pytest.mark.parametrize("build", [lambda: nn.Linear(4, 4), lambda: nn.MultiheadAttention(4, 1)])
def test_pytorchs_layers_have_an_initializer_by_a_name_that_we_know(build):
    assert any(hasattr(build(), name) for name in modules.OWN_INITIALIZERS)


def test_a_parametrized_module_can_be_copied():
    class Copier(pickle.Pickler):
        def reducer_override(self, item):
            return modules.reduce_parametrized(item, dict(vars(item))) if item is layer else NotImplemented

    layer, stream, x = nn.utils.parametrizations.orthogonal(nn.Linear(2, 2)), io.BytesIO(), torch.randn(3, 2)
    Copier(stream).dump(layer)
    copy = pickle.loads(stream.getvalue())
    assert type(copy) is not type(layer) and copy(x).equal(layer(x))


def test_an_optimizer_wraps_its_classes_step():
    class Idle(torch.optim.Optimizer):
        def step(self):
            pass

    own = Idle.step
    Idle([torch.ones(1)], {})
    assert Idle.step is not own and unhooked_step(Idle.step) is own
    assert unhooked_step(own) is None


def test_an_operator_that_fails_on_fake_tensors_can_be_kept_out_of_the_log():
    def fail():
        with FakeTensorMode(), pytest.raises(RuntimeError):
            torch.ones(2, 3) @ torch.ones(2, 3)

    records, handler, logger = [], logging.Handler(), logging.getLogger(FakeTensorMode.__module__)
    handler.emit = records.append
    logger.addHandler(handler)
    try:
        with quiet_logs():
            fail()
        assert not records
        fail()
        assert records
    finally:
        logger.removeHandler(handler)


def test_registered_tensors_are_the_named_ones():
    shared = torch.nn.BatchNorm1d(2)
    model = torch.nn.Sequential(
        torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), shared), shared, torch.nn.Linear(2, 2)
    )
    model[2].weight = model[0][0].weight
    parameters, buffers = modules.registered_tensors(model)
    assert list(parameters.items()) == list(model.named_parameters())
    assert list(buffers.items()) == list(model.named_buffers())
