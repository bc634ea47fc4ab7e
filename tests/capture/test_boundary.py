"""Exceptions between the model and PyTorch: which the model may handle, and what a refusal says."""

import collections
import contextlib
import copy
import logging
import pickle
import re
import sys

import numpy as np
import pytest
import torch
from torch import nn

import pipecompile
from tests.support.custom_gradients import hooked
from tests.support.eager import assert_step_matches, check, compile_with_reference
from tests.support.models import WIDTH, around, rows
from tests.support.sweeps import cases


def in_except(attempt):
    def middle(net, h):
        try:
            return attempt(h)
        except BaseException:
            return -h

    return middle


def suppressed(net, h):
    with contextlib.suppress(Exception):
        h = h / h.max().item()
    return h


def returned_from_finally(net, h):
    try:
        h = h / h.max().item()
    finally:
        return h  # noqa: B012


def replaced(net, h):
    try:
        return h / h.max().item()
    except Exception:
        raise KeyError("something else") from None


def in_a_hook(net, h):
    return hooked(h, lambda gradient: in_except(lambda g: g / g.max().item())(net, gradient))


class Tracker:
    def log(self, values):
        pass


def logs_and_scales(net, h):
    scale = 1
    try:
        scale = h.max().item()
        Tracker().log(scale)
    except Exception:
        pass
    return h / scale


SWALLOWED = {
    "a selection": (in_except(lambda h: h * h[h > 0].mean()), "depends on the parameter"),
    "numpy": (in_except(lambda h: h * h.detach().numpy().max()), "Python code reads a value"),
    "unique": (in_except(lambda h: h * h.detach().unique().mean()), r"the shape that unique\(\) gives"),
    "an address": (in_except(lambda h: h * (h.data_ptr() > 0)), "data_ptr.. needs a tensor's memory"),
    "a storage": (in_except(lambda h: h * (h.untyped_storage().data_ptr() > 0)), "storage"),
    "no rule for shapes": (in_except(lambda h: h + torch.histogram(h.detach(), WIDTH)[0]), r"histogram\(\) at"),
    "a function in Python": (in_except(lambda h: h + h.detach().clone().apply_(abs)), "memory"),
    "pickle in an except": (in_except(lambda h: pickle.dumps(h.detach()) and h), "cannot be traced"),
    "more than a log": (logs_and_scales, "Python code reads a value"),
    "suppress": (suppressed, "Python code reads a value"),
    "finally": (returned_from_finally, "Python code reads a value"),
    "another exception": (replaced, "Python code reads a value"),
    "in a hook": (in_a_hook, "Python code reads a value"),
}
UNTRACEABLE = {
    "pickle": (lambda net, h: pickle.dumps(h.detach()) and h, "cannot be traced"),
    "dlpack": (lambda net, h: h + torch.from_dlpack(h.detach()), "memory"),
    "cond": (lambda net, h: torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,)), "cannot be traced"),
    "a wrong shape": (lambda net, h: h @ h, r"cannot be multiplied \(7x8 and 7x8\)"),
    "a wrong view": (lambda net, h: h.t().view(-1), "RuntimeError .* Use .reshape"),
    "a written parameter": (lambda net, h: h + net.c.bias.detach()[:1].mul_(2), "changes the parameter c.bias"),
    "a write through numpy": (lambda net, h: torch.ones(2).numpy().fill(0) or h, "through numpy"),
    "an index out of range": (lambda net, h: h * torch.ones(2)[torch.arange(3)].sum().item(), "out of bounds"),
    "an overwritten result": (lambda net, h: h.sigmoid().mul_(2), "at the gradient of .* inplace operation"),
    "a new layer": (lambda net, h: nn.Linear(WIDTH, WIDTH)(h), "such as a new parameter"),
    "a counter": (lambda net, h: setattr(net, "calls", getattr(net, "calls", 0) + 1) or h, "changes model.calls"),
}
REFUSED = SWALLOWED | UNTRACEABLE


@pytest.mark.parametrize("name", cases(REFUSED, REFUSED.keys() - {"cond", "dlpack", "a storage", "finally"}))
def test_a_refusal_names_the_line_and_no_internals(name):
    middle, message = REFUSED[name]
    with pytest.raises(pipecompile.CaptureError, match=message) as caught:
        pipecompile.compile(around(middle), 2, example_inputs=rows())
    assert re.search(r"test_boundary.py:\d+", str(caught.value))
    assert not re.search(r"(?i)fake|functional|internal|dispatch|symbolic|\bs\d+\b", str(caught.value))


class Guarded(nn.Module):
    def forward(self, h):
        try:
            return h * torch.tensor([row.abs().max().item() for row in h])[:, None]
        except Exception:
            return h


def test_a_submodule_that_swallows_the_signal_runs_eagerly():
    check(around(lambda net, h: net.guarded(h), guarded=Guarded()), rows(), gpus=2)


HANDLED = {
    "a wrong shape": lambda h: h @ torch.ones(3, 3),
    "a wrong view": lambda h: h.t().view(-1),
    "numpy with a gradient": lambda h: h.numpy(),
    "item of many": lambda h: h.item(),
    "a wrong axis": lambda h: h.sum(5),
    "a wrong number": lambda h: int(None),
    "a missing attribute": lambda h: h.missing,
    "a missing package": lambda h: __import__("a_package_that_is_not_there"),
}


@pytest.mark.parametrize("name", cases(HANDLED, ["a wrong view", "numpy with a gradient", "a wrong number"]))
def test_what_eager_raises_too_is_the_models_to_handle(name):
    check(around(in_except(HANDLED[name])), rows(), gpus=2)


@pytest.mark.slow
def test_a_log_message_that_reads_a_value_changes_nothing(monkeypatch, tmp_path):
    logger = logging.Logger("model")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "log"))
    monkeypatch.setattr(logging, "raiseExceptions", False)
    check(around(lambda net, h: logger.error("%f", h.detach().mean()) or h), rows(), gpus=2)
    handler.close()


def tries_to_log(net, h):
    try:
        mean = h.mean().item()
        Tracker().log({"mean": mean})
    except Exception as error:
        print("cannot log", type(error))
    return h


def test_a_log_that_may_fail_is_left_out_with_a_warning():
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"nothing is logged at .*test_boundary.py:\d+"):
        check(around(tries_to_log), rows(), gpus=2)


NEEDS_AN_INT = {
    "deque": lambda h: h * collections.deque(maxlen=h.shape[1]).maxlen,
    "a ufunc": lambda h: h * float(np.log(np.array(h.shape[1:])).sum()),
    "pow": lambda h: h * pow(3, h.shape[1], 7),
}


@pytest.mark.parametrize("name", cases(NEEDS_AN_INT, ["deque"]))
def test_a_size_that_c_code_rejects_is_not_the_models_to_handle(name):
    tracing = sys.gettrace()
    check(around(in_except(NEEDS_AN_INT[name])), rows(7, 5), gpus=2)
    assert sys.gettrace() is tracing


TABLE = np.linspace(1, 2, WIDTH, dtype="float32")
TRACEABLE = {
    "from_numpy": lambda net, h: h * torch.from_numpy(TABLE),
    "a typed constructor": lambda net, h: h * torch.FloatTensor([1, 2] * 4).mul_(2) + torch.Tensor(TABLE),
    "a parameter's type": lambda net, h: h * (2 if type(net.c.bias) is nn.Parameter else 3),
    "deepcopy": lambda net, h: h * copy.deepcopy(h.detach()).mul_(2),
    "vmap": lambda net, h: torch.vmap(lambda row: net.c(row) * row.sum() * torch.from_numpy(TABLE))(h),
    "func.grad": lambda net, h: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(h),
}


@pytest.mark.parametrize("name", cases(TRACEABLE, ["from_numpy", "vmap"]))
def test_traceable(name):
    check(around(TRACEABLE[name]), rows(), gpus=2)


@pytest.mark.slow
def test_an_array_behind_from_numpy_is_followed():
    table = TABLE.copy()
    pipe, reference = compile_with_reference(around(lambda net, h: h * torch.from_numpy(table)), 2)
    for _ in range(2):
        assert_step_matches(pipe, reference, rows())
        table += 1
