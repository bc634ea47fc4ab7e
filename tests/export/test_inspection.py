"""Stages, generated code, costs and the report."""

import ast
import weakref
from itertools import pairwise

import pytest
import sympy
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import pipecompile
from pipecompile.costs import timing
from pipecompile.costs.cache import TimingCache
from pipecompile.ir.eager import Seeds
from pipecompile.runtime.context import BatchRows, Context, StepData
from pipecompile.runtime.host_memory import HostMemory
from pipecompile.runtime.state import State
from tests.support.eager import check, eager_step
from tests.support.models import WIDTH, Net, TiedLM, mlp, rows, text


@pytest.fixture
def pipe():
    return pipecompile.compile(
        TiedLM(), 3, example_inputs=text(), split_at=["blocks.1", "blocks.3"], microbatches=2, schedule="zero_bubble"
    )


def targets(module):
    return [str(node.target) for node in module.graph.nodes]


def test_stages_have_separate_graphs_with_transfers_as_nodes(pipe):
    stage = pipe.stages[1]
    assert (stage.rank, list(stage.graphs)) == (1, ["forward", "backward_input", "backward_weight"])
    assert isinstance(stage.module, torch.fx.GraphModule) and stage.module is stage.graphs["forward"]
    assert stage.parameter_names == tuple(f"blocks.{i}.0.{name}" for i in (1, 2) for name in ("weight", "bias"))
    forward, backward, weight = map(targets, stage.graphs.values())
    assert {"recv", "send"} <= set(forward) & set(backward)
    assert not {"grad", "accumulate"} & set(backward)
    assert weight.count("aten.addmm_.default") == 2 and not {"send", "aten.mm.default"} & set(weight)
    assert "aten.index_add_.default" in targets(pipe.stages[0].graphs["backward_weight"])
    assert "# blocks.1\n" in stage.code and "<layer>.0 (models.py:" in stage.code


def test_a_stages_module_runs():
    model, x = Net(lambda net, x: net.chain(x.flatten(0, 1)).view(x.shape[0], -1) / x.shape[1] ** 0.5), rows(4, 3)
    state = State(torch.device("cpu"))
    for name, parameter in model.named_parameters():
        state.store(name, parameter, is_parameter=True)
    data = StepData(
        state, HostMemory(state.device), {}, {"inputs.0": BatchRows(x, None, range(4))}, rows=4, seeds=Seeds()
    )
    pipecompile.compile(model, 1, example_inputs=x).stages[0].module(Context(data, range(4)), 4, 3, 4)
    torch.testing.assert_close(data.outputs[0][0], model(x))


@pytest.mark.parametrize(
    ("schedule", "growth"), [("1f1b", 1), pytest.param("zero_bubble", 1, marks=pytest.mark.slow), ("gpipe", 8)]
)
def test_saved_values_held_at_once_from_4_to_32_microbatches(schedule, growth, monkeypatch):
    alive, peaks, save = weakref.WeakValueDictionary(), [], Context.save

    def counting_save(self, name, value):
        if name.startswith("tanh") and self._step.state is first_rank.state:
            alive[id(value)] = value
            peaks[-1] = max(peaks[-1], len(alive))
        save(self, name, value)

    monkeypatch.setattr(Context, "save", counting_save)
    for microbatches in (4, 32):
        pipe = pipecompile.compile(mlp(), 2, microbatches=microbatches, schedule=schedule, split_at=["c"])
        first_rank = pipe._session.cluster.ranks[0]
        peaks.append(0)
        pipe.step(rows(microbatches))
        assert not alive
    assert peaks[1] == growth * peaks[0] > 0


def test_names_from_the_model_stay_text():
    model = Net(lambda net, **inputs: net.layers[names[1]](net.layers[names[0]](inputs["ctx"] + inputs["é'\n"])).mean())
    names = ["x\nraise SystemExit #\r\u2028", "'''\"\\"]
    model.layers = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in names})
    pipe = check(model, gpus=2, **{"ctx": rows(), "é'\n": rows()})
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(pipe.stages[0].code)))


def test_flops_agree_with_pytorchs_counter():
    layers = nn.Sequential(nn.Conv1d(WIDTH, 256, 3), nn.Conv1d(256, 256, 3), nn.ConvTranspose1d(256, 512, 2))
    model = Net(lambda net, x: net.out(net.layers(x.mT).mT).mean(), layers=layers, out=nn.Linear(512, 512))
    total = sum(stage.flops for stage in pipecompile.compile(model, 2, example_inputs=rows(4, 9)).stages)
    assert {symbol.name for symbol in total.free_symbols} == {"b", "s"}
    with FlopCounterMode(display=False) as counter:
        eager_step(model, rows(6, 40))
    value = total.subs({symbol: {"b": 6, "s": 40}[symbol.name] for symbol in total.free_symbols})
    assert isinstance(total, sympy.Expr) and 1 <= value / counter.get_total_flops() < 1.02


def test_cuts_balance_time_and_not_parameters():
    """By the formulas alone, so that the machine's load cannot matter: a huge embedding is cheap."""
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10**7, 1024), *(nn.Linear(1024, 1024, bias=False) for _ in range(6)))
    tokens = torch.zeros(8, 4096, dtype=torch.long)
    options = {"loss_fn": lambda y, t: y.mean(), "hardware": pipecompile.Hardware(), "schedule": "1f1b"}
    pipe = pipecompile.compile(model, 2, example_inputs=tokens, example_target=tokens, **options)
    assert pipe.stages[1].parameter_names == ("4.weight", "5.weight", "6.weight")
    assert "100% from formulas" in pipe.report()


def test_timings_are_cached_and_a_damaged_cache_is_ignored(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = pipecompile.compile(mlp(), 2, example_inputs=rows()).plan
    with monkeypatch.context() as patch:
        patch.setattr(timing, "_time_calls", None)
        assert pipecompile.compile(mlp(), 2, example_inputs=rows()).plan == first
    (file,) = tmp_path.glob("pipecompile/*")
    for damage in ('{"a": 1.0', "[]", '{"a": "b"}'):
        file.write_text(damage)
        assert pipecompile.compile(mlp(), 2, example_inputs=rows()).plan.step_time > 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    TimingCache("unwritable").add({"a": 1.0})
    assert TimingCache("unwritable").read() == {}


@pytest.mark.slow
def test_new_timings_are_scaled_to_cached_ones_only_by_calls_that_matter(monkeypatch, tmp_path):
    def step_time(cache, slowdown, *widths):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        monkeypatch.setattr(timing, "_time_calls", lambda calls, *limits: dict.fromkeys(calls, 1e-3 * slowdown))
        model = nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths)))
        inputs = {"example_inputs": torch.ones(512, widths[0]), "example_target": torch.ones(512)}
        return pipecompile.compile(model, 1, loss_fn=lambda y, t: y.mean(), microbatches=1, **inputs).plan.step_time

    step_time("unlike", 1, 2, 2, 2)
    assert step_time("unlike", 4, 500, 500, 500, 2) > 0.75 * step_time("empty", 4, 500, 500, 500, 2)
    step_time("alike", 1, 500, 500, 500)
    assert step_time("alike", 4, 500, 500, 500, 2) == pytest.approx(step_time("other", 1, 500, 500, 500, 2))


def test_plan_ranks_and_report(pipe):
    pipe.close()
    plan, report = pipe.plan, pipe.report()
    assert (plan.placement, plan.microbatches, len(plan.stages)) == ((0, 1, 2), 2, 3)
    assert plan.step_time == max(event.end for event in plan.timeline) > 0
    assert "rank.forward(stage=2, microbatch=1)" in pipe.ranks[2].code
    assert "3 CPU ranks" in report and "blocks.3, head" in report and "embed.weight is shared by ranks 0, 2" in report
    assert max(map(len, report.splitlines())) <= 100
