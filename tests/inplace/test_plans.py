"""A model in place is compiled inside `backward()`, and gets the stages that `step` would."""

import pipecompile
from pipecompile.ir.sizes import ROWS
from tests.support.in_place import OPTIONS, Classifier, batch, in_place, loss_of


def test_the_backward_pass_is_cut_like_a_steps():
    plain = pipecompile.compile(Classifier(), example_inputs=batch(), **OPTIONS)
    with in_place(model := Classifier()) as pipe:
        loss_of(model).backward()
    assert [stage.parameter_names for stage in pipe.stages] == [stage.parameter_names for stage in plain.stages]
    assert [stage.flops.coeff(ROWS) for stage in pipe.stages] == [stage.flops.coeff(ROWS) for stage in plain.stages]
