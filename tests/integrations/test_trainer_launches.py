"""Pipelined trainers on real processes."""

import json
import runpy
import sys

import pytest
from transformers import Trainer

from tests.support.launching import ROOT, run, torchrun
from tests.support.trainers import (
    arguments,
    assert_as_plain,
    assert_same_files,
    assert_same_logs,
    collator,
    llama,
    tokens,
)

SCRIPT = str(ROOT / "tests" / "scripts" / "trainers.py")


@pytest.mark.slow
@pytest.mark.processes
def test_on_workers(tmp_path):
    def build(trainer_class, folder):
        return trainer_class(llama(), arguments(folder, max_steps=2), collator(), tokens())

    assert_as_plain(Trainer, build, tmp_path, device="cpu").pipeline.close()


@pytest.mark.slow
def test_under_torchrun_every_process_has_the_plain_runs_logs_and_one_writes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, str(tmp_path / "plain")])
    runpy.run_path(SCRIPT)
    printed = run(*torchrun(2), SCRIPT, tmp_path / "pipelined")
    assert printed.count("'grad_norm'") == capsys.readouterr().out.count("'grad_norm'") > 0
    for rank in range(2):
        found = json.loads((tmp_path / f"pipelined.{rank}.json").read_text())
        for name, logs in json.loads((tmp_path / "plain.0.json").read_text()).items():
            assert_same_logs(found[name], logs)
    assert_same_files(tmp_path / "pipelined", tmp_path / "plain")
