"""Libraries in unusual places, and in versions that are too old."""

import importlib
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import pipecompile
from pipecompile.compat.hugging_face import OLDEST_TRANSFORMERS
from tests.support.eager import check
from tests.support.models import around, rows
from tests.support.zoo import ZOO

COUNTING = """
calls = 0

def activation(h):
    global calls
    calls += 1
    return h.tanh()
"""


def imported(name, folder, monkeypatch):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(COUNTING)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
    return sys.modules[name]


def record(name, folder):
    """As an installer does."""
    (folder / f"{name}-1.0.dist-info").mkdir()
    (folder / f"{name}-1.0.dist-info/RECORD").write_text(f"{name}.py,,\n")


def test_the_state_of_a_library_on_any_path_is_its_own_affair(tmp_path, monkeypatch):
    record("targeted_library", tmp_path)
    for name, folder in (("targeted_library", tmp_path), ("system_library", tmp_path / "dist-packages")):
        activation = imported(name, folder, monkeypatch).activation
        check(around(lambda net, h: net.activation(h), activation=activation), rows())


def test_the_users_code_beside_a_library_is_still_watched(tmp_path, monkeypatch):
    record("some_library", tmp_path)
    activation = imported("users_code", tmp_path, monkeypatch).activation
    with pytest.raises(pipecompile.CaptureError, match="changes calls"):
        check(around(lambda net, h: net.activation(h), activation=activation), rows())


def test_an_old_transformers_is_refused_by_name(tmp_path, monkeypatch):
    model, inputs = ZOO["llama"](num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = type(model)(model.config)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.9.0")
    with pytest.raises(pipecompile.PipeCompileError, match=r"needs transformers 5\.10 or newer, and this is 5\.9\.0"):
        pipecompile.compile(model, 2, weights=tmp_path, example_inputs=inputs)


def test_the_package_asks_for_the_transformers_that_it_needs():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["transformers"] == ["transformers>={}.{}".format(*OLDEST_TRANSFORMERS)]
