"""What we rely on to tell the exceptions of tracing from eager's."""

import pytest
import sympy
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from pipecompile.compat import failures, tracing


def test_messages_that_come_from_tracing():
    shapes = tracing.SymbolicShapes()
    fake = tracing.wrap(shapes.empty([shapes.variable(sympy.Symbol("s"), 3)], None, torch.float32, torch.device("cpu")))
    with pytest.raises(RuntimeError) as symbolic, tracing.tracing(shapes):
        bool(fake)
    with pytest.raises(RuntimeError) as real:
        bool(torch.ones(3))
    assert failures.speaks_of_internals(symbolic.value) and failures.is_about_symbols(symbolic.value)
    assert not failures.speaks_of_internals(real.value)


def test_a_checkpoint_ends_its_recomputation_by_an_exception():
    raised = []

    class Listener(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            try:
                return func(*args, **(kwargs or {}))
            except Exception as error:
                raised.append(type(error))
                raise

    loss = checkpoint(lambda x: x.sin(), torch.ones((), requires_grad=True), use_reentrant=False)
    seed = torch.ones(())
    with Listener():
        tracing.backward([loss], [seed])
    assert tuple(raised) == failures.CONTROL_FLOW


def test_the_wrapper_of_func_grad():
    seen = []
    torch.func.grad(lambda x: seen.append(failures.tracks_gradient(x)) or x)(torch.ones(()))
    assert seen == [True] and not failures.tracks_gradient(torch.ones(()))
