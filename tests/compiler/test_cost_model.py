from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pipecompile.compiler import cost_model


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, True),
        ({"index": 0}, True),
        ({"index": 1}, False),
        ({"width": 100}, False),
        ({"schedule": "1f1b"}, False),
        ({"plan": object()}, False),
        ({"ranks": 1}, False),
        ({"cores": 1}, False),
    ],
)
def test_the_planners_loops_are_compiled_ahead_only_for_a_long_search(change, expected, monkeypatch):
    usual = {"plan": None, "schedule": "auto", "ranks": 2, "index": None, "width": 10_000, "cores": 2}
    case = SimpleNamespace(**usual | change)
    monkeypatch.setattr(cost_model, "usable_cores", lambda: case.cores)
    monkeypatch.setattr(cost_model, "precompiling", lambda: "precompiling")
    with torch.device("meta"):
        model = nn.Linear(case.width, case.width)
    assert (cost_model.preparing_planner(model, options=case, cluster=case) == "precompiling") == expected
