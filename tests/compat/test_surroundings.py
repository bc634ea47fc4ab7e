"""What we rely on to see the hooks and modes around a step."""

import torch
from torch.nn.modules import module
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import pipecompile
from pipecompile.compat import surroundings
from tests.support.custom_gradients import Reverse
from tests.support.models import mlp, rows


def test_every_kind_of_global_module_hook_is_seen(monkeypatch):
    monkeypatch.setattr(module, "_global_is_full_backward_hook", None)  # removing a hook leaves it set
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        with getattr(module, f"register_module_{kind}_hook")(print):
            assert surroundings.global_module_hooks() == (print,)
    assert surroundings.global_module_hooks() == ()


def test_tracing_leaves_nothing_that_torch_compile_takes_for_a_global_hook(monkeypatch):
    monkeypatch.setattr(module, "_global_forward_hooks_with_kwargs", {})  # without what other tests have left
    pipecompile.compile(mlp(), 1, example_inputs=rows(), hardware="a100")
    assert not module._has_any_global_hook()


def test_saved_tensors_hooks_are_seen():
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.abs):
        assert surroundings.saved_tensors_hooks() == (torch.neg, torch.abs)
    assert surroundings.saved_tensors_hooks() == ()


def test_modes_are_seen_but_not_the_default_device():
    with torch.device("cpu"), BaseTorchFunctionMode() as mode, FlopCounterMode(display=False):
        assert surroundings.function_modes() == (mode,)
        assert len(surroundings.dispatch_modes()) == 1
    assert surroundings.function_modes() == surroundings.dispatch_modes() == ()


def test_a_node_knows_its_custom_function():
    x = torch.ones((), requires_grad=True)
    assert surroundings.custom_function(Reverse.apply(x).grad_fn) is Reverse
    assert surroundings.custom_function(x.sin().grad_fn) is None
