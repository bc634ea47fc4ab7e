"""Bad input gets an error that names the cause, before any work."""

import threading
import tomllib

import pytest
import torch
from torch import nn

import pipecompile
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.launching import ROOT
from tests.support.models import TiedLM, mlp, rows, text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": lambda x: x}, TypeError, "torch.nn.Module"),
        ({"gpus": 0}, ValueError, "gpus must be from 1 to 1024"),
        ({"gpus": "2"}, TypeError, "gpus must be a whole number"),
        ({"gpus": True}, TypeError, "gpus must be a whole number"),
        ({"microbatches": 0}, ValueError, "microbatches must be from 1"),
        ({"microbatches": 2.0}, TypeError, "microbatches must be a whole number"),
        ({"schedule": "1F1B"}, ValueError, "'1f1b'"),
        ({"split_at": ["block.1"]}, ValueError, "did you mean 'blocks.1'"),
        ({"split_at": ["head", "head"]}, ValueError, "twice"),
        ({"split_at": [1]}, TypeError, "named_modules"),
        ({"device": "cuda:1"}, ValueError, "CUDA_VISIBLE_DEVICES"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": None}, TypeError, "timeout"),
        ({"loss_fn": nn.MSELoss}, TypeError, r"nn\.MSELoss\(\)"),
        ({"example_target": 1}, ValueError, "needs both"),
        ({"example_inputs": {"token": torch.ones(2)}}, TypeError, r"TiedLM\.forward\(tokens, labels\)"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        pipecompile.compile(**{"model": TiedLM(), "gpus": 2} | options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": torch.ones(6)}, TypeError, "unexpected keyword argument 'mask'"),
        (text(0), ValueError, "empty"),
        ({"tokens": [1, 2], "labels": None}, ValueError, "no tensor"),
        ({"labels": threading.Lock()}, TypeError, "cannot be copied"),
        ({"labels": text(5)["labels"]}, ValueError, r"models\.py:\d+.*disagree in their rows"),
        ({"tokens": text()["tokens"].to("meta")}, ValueError, "meta"),
        ({"tokens": text()["tokens"].to_sparse()}, pipecompile.CaptureError, "sparse"),
    ],
)
def test_a_bad_batch_loses_nothing(change, error, message):
    pipe, reference = compile_with_reference(TiedLM(), 2)
    assert_step_matches(pipe, reference, **text())
    with pytest.raises(error, match=message):
        pipe.step(**text() | change)
    assert_step_matches(pipe, reference, **text())


def test_a_loss_fn_needs_a_target_and_must_give_a_scalar():
    pipe = pipecompile.compile(TiedLM(), 2, loss_fn=lambda output, target: output["logits"])
    with pytest.raises(TypeError, match="target=y"):
        pipe.step(**text())
    with pytest.raises(pipecompile.CaptureError, match="one element"):
        pipe.step(**text(), target=None)


def test_inspection_before_any_batch_shows_the_line_to_add():
    with pytest.raises(pipecompile.PipeCompileError, match="example_inputs=batch"):
        pipecompile.compile(torch.nn.Tanh(), 1).report()


def test_clipping_takes_no_parameters():
    pipe = pipecompile.compile(model := mlp(), 2)
    with pytest.raises(TypeError, match=r"clip_grad_norm_\(1\.0\)"):
        pipe.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(ValueError, match="at least 0"):
        pipe.clip_grad_norm_(-1)


def test_a_closed_pipeline_says_so():
    with pipecompile.compile(model := mlp(), 2) as pipe:
        optimizer = pipe.optimizer(torch.optim.SGD(model.parameters()))
        pipe.step(rows())
    pipe.close()
    for call in (lambda: pipe.step(rows()), pipe.state_dict, pipe.gradients, optimizer.step):
        with pytest.raises(pipecompile.PipeCompileError, match="closed"):
            call()


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = (file.parent.relative_to(ROOT) for file in (ROOT / "pipecompile").rglob("__init__.py"))
    passes = {"pipecompile" / path.parent.relative_to(ROOT) for path in ROOT.glob("passes/**/__init__.py")}
    assert set(listed) == {".".join(folder.parts) for folder in (*folders, *passes)}
