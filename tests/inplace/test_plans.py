"""A model in place is compiled inside `backward()`, and gets the stages that `step` would."""

import gc
import weakref

import pytest

import pipecompile
from pipecompile.ir.sizes import ROWS
from tests.support.in_place import OPTIONS, Classifier, batch, in_place, loss_of
from tests.support.models import TiedLM, text


def test_the_backward_pass_is_cut_like_a_steps():
    plain = pipecompile.compile(Classifier(), example_inputs=batch(), **OPTIONS)
    with in_place(model := Classifier()) as pipe:
        loss_of(model).backward()
    assert [stage.parameter_names for stage in pipe.stages] == [stage.parameter_names for stage in plain.stages]
    assert [stage.flops.coeff(ROWS) for stage in pipe.stages] == [stage.flops.coeff(ROWS) for stage in plain.stages]


@pytest.mark.parametrize("inplace", [False, True])
def test_a_pipeline_that_is_dropped_with_its_model_is_freed(inplace):
    pipe = pipecompile.compile(TiedLM(), inplace=inplace, **OPTIONS)
    pipe.step(**text())
    session = weakref.ref(pipe._session)
    del pipe
    gc.collect()
    assert session() is None
