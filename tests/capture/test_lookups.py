"""What the model reads from outside itself is followed, or the step warns."""

import contextlib
import cProfile
import functools
import importlib
import multiprocessing
import os
import random
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_full_backward_hook
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import pipecompile
from tests.support.custom_gradients import hooked
from tests.support.eager import assert_step_matches, check, compile_with_reference
from tests.support.models import around, mlp, rows
from tests.support.sweeps import cases

LIBRARY = """
from collections import OrderedDict

from torch import nn

SCALE, OPTIONS, CALLS = 1.0, {}, 0

class Block(nn.Module):
    gain = 1.0

    def forward(self, h):
        return h * SCALE * self.gain * OPTIONS.get("scale", 1.0)

def counted(h):
    global CALLS
    CALLS += 1
    return h * CALLS

def count():
    global CALLS
    CALLS += 1

def warmed_up(h):
    return h * 2 if CALLS > 100 else h

class Registry(OrderedDict):
    def __getitem__(self, name):
        return super().__getitem__(name)()

ACTIVATIONS = Registry(usual=nn.Tanh)

def activated(h):
    return ACTIVATIONS["usual"](h)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """An installed package."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "some_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("some_library")
    del sys.modules["some_library"]


def test_a_registry_that_makes_an_object_for_each_lookup(library):
    activated = library.activated
    pipe, reference = compile_with_reference(around(lambda net, h: activated(h)), 1)
    for activation in (nn.Tanh, nn.Tanh, nn.Sigmoid):
        library.ACTIVATIONS["usual"] = activation
        assert_step_matches(pipe, reference, rows())
    assert pipe._compiler.traces == 2


@pytest.mark.slow
def test_a_librarys_globals_and_classes(library):
    pipe, reference = compile_with_reference(around(lambda net, h: net.block(h), block=library.Block()), 1)
    changes = [(vars(library), "SCALE"), (library.OPTIONS, "scale")]
    assert_step_matches(pipe, reference, rows())
    for scope, name in changes:
        scope[name] = 2.0
        assert_step_matches(pipe, reference, rows())
    library.Block.gain = 2.0
    for _ in range(2):
        assert_step_matches(pipe, reference, rows())
    assert pipe._compiler.traces == 4


@pytest.mark.parametrize(
    "use", [lambda library, h: library.counted(h), lambda library, h: library.count() or library.warmed_up(h)]
)
def test_a_librarys_counter_is_refused_if_it_is_used(library, use):
    with pytest.raises(pipecompile.CaptureError, match=r"changes some_library.CALLS"):
        pipecompile.compile(around(lambda net, h: use(library, h)), 1).step(rows())
    assert library.CALLS == 0


def test_a_library_may_count_its_calls(library):
    pipe, reference = compile_with_reference(around(lambda net, h: library.count() or h), 1)
    for _ in range(2):
        assert_step_matches(pipe, reference, rows())
    assert pipe._compiler.traces == 1


def nested(depth, **last):
    return SimpleNamespace(inner=nested(depth - 1, **last)) if depth else SimpleNamespace(**last)


def in_a_file(patch, folder):
    (file := folder / "scale").write_text("1")
    return lambda: float(file.read_text()), lambda: file.write_text("2.5")


def in_a_files_existence(patch, folder):
    file = folder / "flag"
    return lambda: 1 + os.path.exists(file), file.touch


def in_the_environment(patch, folder):
    return lambda: float(os.getenv("MODELS_SCALE", "1")), lambda: patch.setenv("MODELS_SCALE", "2")


def in_a_deep_object(patch, folder):
    top = nested(5, scale=1)
    return lambda: top.inner.inner.inner.inner.inner.scale, lambda: vars(top.inner.inner.inner.inner.inner).update(
        scale=2
    )


def in_a_long_list(patch, folder):
    scales = [1] * 20_000
    return lambda: scales[7], lambda: scales.__setitem__(7, 2)


def in_a_large_array(patch, folder):
    scales = np.ones(20_000)
    return lambda: float(scales[7]), lambda: scales.put(7, 2)


def in_shared_memory(patch, folder):
    scale = multiprocessing.Value("d", 1)
    return lambda: scale.value, lambda: setattr(scale, "value", 2)


def in_a_tensors_data(patch, folder):
    scale = torch.ones(())
    return lambda: scale, lambda: scale.data.fill_(2)


def in_a_patched_function(patch, folder):
    return lambda: F.softsign(torch.ones(())), lambda: patch.setattr(F, "softsign", torch.exp)


def in_a_patched_class(patch, folder):
    return lambda: 1, lambda: patch.setattr(nn.Linear, "forward", lambda self, x: -F.linear(x, self.weight, self.bias))


def in_a_patched_method(patch, folder):
    return lambda: 1, lambda: patch.setattr(torch.Tensor, "tanh", lambda self: self.sin())


SOURCES = {name: source for name, source in globals().copy().items() if name.startswith("in_")}


@pytest.mark.parametrize("name", cases(SOURCES, ["in_the_environment", "in_a_long_list", "in_a_patched_class"]))
def test_a_change_is_followed(name, monkeypatch, tmp_path):
    scale, change = SOURCES[name](monkeypatch, tmp_path)
    pipe, reference = compile_with_reference(around(lambda net, h: h * scale()), 1)
    for _ in range(2):
        assert_step_matches(pipe, reference, rows())
    change()
    assert_step_matches(pipe, reference, rows())
    assert pipe._compiler.traces == 2


@pytest.mark.slow
@pytest.mark.parametrize("in_function", [False, True])
def test_what_the_backward_pass_reads_is_followed(in_function, monkeypatch):
    def scaled(gradient):
        return gradient * float(os.getenv("MODELS_SCALE", "1"))

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: h.clone())
        backward = staticmethod(lambda ctx, gradient: scaled(gradient))

    model = around(lambda net, h: Scaled.apply(h) if in_function else hooked(h, scaled))
    pipe, reference = compile_with_reference(model, 1)
    assert_step_matches(pipe, reference, rows())
    monkeypatch.setenv("MODELS_SCALE", "2")
    assert_step_matches(pipe, reference, rows())


class SineForTanh(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.sin if func is torch.Tensor.tanh else func)(*args, **(kwargs or {}))


AROUND = {
    "a forward hook": lambda: register_module_forward_hook(lambda module, inputs, output: 2 * output),
    "a backward hook": lambda: register_module_full_backward_hook(
        lambda module, inputs, outputs: tuple(None if given is None else 2 * given for given in inputs)
    ),
    "saved tensors": lambda: torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() * 2, lambda t: t),
    "a function mode": SineForTanh,
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", cases(AROUND, ["a forward hook"]))
def test_what_surrounds_a_step_is_followed(name):
    pipe, reference = compile_with_reference(mlp(), 1)
    for surrounding in (contextlib.nullcontext, AROUND[name]) * 2:
        with surrounding():
            assert_step_matches(pipe, reference, rows())
    assert pipe._compiler.traces <= 3


@pytest.mark.slow
def test_a_post_accumulate_hook_that_comes_later_is_refused():
    pipe = pipecompile.compile(model := mlp(), 1)
    pipe.step(rows())
    model.a.weight.register_post_accumulate_grad_hook(lambda weight: None)
    with pytest.raises(pipecompile.CaptureError, match="post-accumulate-grad"):
        pipe.step(rows())


HUGE = np.zeros(2**25, dtype="int8")
UNFOLLOWED = {
    "the clock": (lambda net, h: h * (time.time() > 0), r"clock at .*test_lookups.py:\d+"),
    "NumPy's generator": (lambda net, h: h * np.random.default_rng().random(), r"without a seed at .*test_lookups.py"),
    "NumPy's old generator": (lambda net, h: h * np.random.RandomState().rand(), "without a seed"),
    "Python's generator": (lambda net, h: h * random.Random().random(), "without a seed"),
    "a gradient": (lambda net, h: h if net.a.weight.grad is None else -h, r"grad at .*test_lookups.py"),
    "zero_grad": (lambda net, h: net.zero_grad() or h, r"grad at .*test_lookups.py"),
    "a huge array": (lambda net, h: h + int(HUGE[0]), "HUGE is too large"),
}


@pytest.mark.parametrize("name", cases(UNFOLLOWED, ["the clock", "NumPy's generator"]))
def test_what_cannot_be_followed_warns(name):
    middle, message = UNFOLLOWED[name]
    with pytest.warns(pipecompile.PipeCompileWarning, match=message):
        pipecompile.compile(around(middle), 1).step(rows())


@pytest.mark.slow
def test_a_dispatch_mode_warns():
    pipe = pipecompile.compile(mlp(), 1, example_inputs=rows())
    with pytest.warns(pipecompile.PipeCompileWarning, match="dispatch mode"), FlopCounterMode(display=False):
        pipe.step(rows())


@pytest.mark.slow
def test_generators_with_a_seed_are_constants():
    def middle(net, h):
        return h * (np.random.RandomState(0).rand() + np.random.default_rng(0).random() + random.Random(0).random())

    check(around(middle), rows(), gpus=1)


@functools.cache
def ramp(width):
    return torch.arange(width)


def test_a_cached_function_keeps_no_fake_tensor():
    model, x = around(lambda net, h: h * ramp(h.shape[1])), rows()
    pipe = pipecompile.compile(model, 1, example_inputs=x)
    torch.testing.assert_close(pipe(x), model(x))


@pytest.mark.slow
def test_a_profiler_survives_a_trace():
    with cProfile.Profile():
        before = sys.getprofile()
        pipecompile.compile(mlp(), 1, example_inputs=rows())
        assert sys.getprofile() is before


def test_a_registry_that_the_users_code_names_is_left_as_it_is(library):
    registry = library.ACTIVATIONS
    pipe = check(around(lambda net, h: registry["usual"](h)), rows())
    assert pipe._compiler.traces == 1 and isinstance(registry["usual"], nn.Tanh)
