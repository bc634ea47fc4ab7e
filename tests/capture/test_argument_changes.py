"""A forward pass that changes a container that it is given."""

import pytest
import torch
from torch import nn

import pipecompile
from tests.support.eager import compile_with_reference, eager_step
from tests.support.models import WIDTH, rows


class Editing(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.a, self.b, self.edit = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), edit

    def forward(self, inputs, **options):
        h = self.a(inputs["x"])
        self.edit(inputs, options, h)
        return self.b(h).square().mean()


def pop(inputs, options, h):
    h += inputs.pop("shift", 0)


def test_a_removed_entry_warns_only_if_the_same_dictionary_comes_again():
    pipe, reference = compile_with_reference(Editing(pop), 2)
    first = {"x": rows(), "shift": rows()}
    for batch in (first, dict(first), dict(first)):
        torch.testing.assert_close(pipe.step(batch), eager_step(reference, dict(batch)))
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"removed inputs.shift at .*test_argument_changes.py:24"):
        pipe.step(first)


WRITES = {
    "inputs.hidden": lambda inputs, options, h: inputs.update({"hidden": h}),
    "inputs.x": lambda inputs, options, h: inputs.update({"x": h}),
    "seen.0": lambda inputs, options, h: options["seen"].append(h),
}


@pytest.mark.parametrize("path", WRITES)
def test_a_new_value_warns(path):
    with pytest.warns(pipecompile.PipeCompileWarning, match=f"the model sets {path}"):
        pipecompile.compile(Editing(WRITES[path]), 1).step({"x": rows()}, seen=[])


def test_keywords_are_the_calls_own():
    pipe = pipecompile.compile(Editing(lambda inputs, options, h: options.update(flag=options.pop("other"))), 1)
    for _ in range(2):
        pipe.step({"x": rows()}, other=1)
