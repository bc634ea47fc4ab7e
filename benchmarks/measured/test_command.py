"""`python -m benchmarks.measured` on runs that are made up, so that it keeps working."""

import json
import sys
from dataclasses import replace

import pytest

from benchmarks.measured.__main__ import main
from benchmarks.measured.fit import RunFit
from benchmarks.measured.planned import plan_run
from pipecompile import Hardware

RUN = {
    **{"id": "made-up", "dataset": "made-up", "group": "one", "notes": None, "outcome": "ok", "gpu": "A100"},
    **{"family": "gpt", "layers": 2, "hidden": 1024, "ffn": 4096, "heads": 8, "vocab": None, "tied_embeddings": None},
    **{"gpus": 4, "pp": 2, "vpp": 1, "dp": 2, "tp": 1, "cp": 1, "ep": 1, "zero_stage": 1, "layer_split": None},
    **{"seq_len": 512, "global_batch": 64, "microbatches": 2, "schedule": "1f1b", "recompute": "full"},
    **{"precision": "bf16", "step_seconds": 100.0},
}


def test_it_says_what_it_leaves_out_and_fails_on_a_large_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "runs.json").write_text(json.dumps([RUN, RUN | {"tp": 2}]))
    monkeypatch.setattr(sys, "argv", ["measured", str(tmp_path / "runs.json")])
    with pytest.raises(SystemExit, match=r"Missed: the mean error$"):
        main()
    printed = capsys.readouterr().out
    assert "1 of 2 runs" in printed and "tensor, context or expert parallelism: 1 of made-up" in printed


def test_the_fit_simulates_as_compile_does_and_moves_towards_the_run():
    planned, a100 = plan_run(RUN), Hardware.preset("a100")
    seconds = planned.plan.iteration_time
    assert planned.iteration_time(a100) == pytest.approx(seconds)
    fit = RunFit([replace(planned, run=RUN | {"step_seconds": 1.2 * seconds})], a100)
    assert 1.1 < planned.iteration_time(fit.hardware()) / seconds < 1.2
    assert fit.hardware(without="made-up").flops == pytest.approx(a100.flops)
