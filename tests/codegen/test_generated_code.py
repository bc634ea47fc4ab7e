"""The generated code: how it reads, and that its exported files are what runs."""

import bdb
import re
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile.codegen.rank_code import rank_source
from pipecompile.ir.graph import Phase
from pipecompile.ir.program import Compute, Transfer
from pipecompile.passes.tasks.lower import lower
from pipecompile.planner.schedules import SCHEDULES
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import WIDTH, TiedLM, around, rows, text
from tests.support.pinned_model import Pinned
from tests.support.sweeps import sweep

PINNED = Path(__file__).parents[1] / "fixtures" / "generated_code"


@pytest.fixture
def pipe():
    """The order of the transfers follows the simulated times, so it must not depend on a preset's figures."""
    hardware = pipecompile.Hardware(link_latency=1e-5, task_overhead=5e-5, message_overhead=3e-5)
    options = {"microbatches": 8, "schedule": "1f1b", "hardware": hardware, "split_at": ["layers.1"]}
    return pipecompile.compile(Pinned(), 2, example_inputs=torch.randn(16, 5, 4), **options)


def test_the_code_of_a_small_model_is_pinned(pipe, tmp_path):
    """After a deliberate change, copy the exported files over the fixtures, as *.txt."""
    pipe.export_code(tmp_path)
    sources = {file.stem: file.read_text() for file in tmp_path.glob("*.py")}
    for stage in pipe.stages:
        files = sources[f"stage_{stage.index}"] + sources["blocks"]
        assert all(part in files for part in stage.code.split("\n\n\n")[1:])
        exec(stage.code, namespace := {})  # it needs no other file
        assert f"layers_{stage.index}_forward" in namespace
    assert [program.code for program in pipe.ranks] == [sources["rank_0"], sources["rank_1"]]
    assert {file.stem: file.read_text() for file in PINNED.iterdir()} == sources
    assert pipecompile.Plan.load(tmp_path / "plan.json") == pipe.plan


def test_recompute_and_offload_are_in_plain_sight():
    options = {"recompute": True, "offload": True, "schedule": "gpipe", "microbatches": 8, "hardware": "h100"}
    pipe = pipecompile.compile(Pinned(), 2, example_inputs=torch.randn(8, 5, 4), **options)
    code = "".join(each.code for each in (*pipe.stages, *pipe.ranks))
    for call in ("ctx.recv", "ctx.send", "ctx.checkpoint", "ctx.offload", "ctx.reload", "rank.post_offload"):
        assert f"{call}(" in code


def test_a_breakpoint_in_an_exported_file_is_hit(pipe, tmp_path):
    batch, seen = torch.randn(16, 5, 4), []
    pipe.step(batch)  # the ranks have loaded the code before it is exported
    pipe.export_code(tmp_path)
    file = tmp_path / "blocks.py"
    line = max(at for at, text in enumerate(file.read_text().splitlines(), 1) if "aten.relu(" in text)

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            if self.break_here(frame):
                seen.append((frame.f_code.co_name, frame.f_locals["up_view"].shape))
            self.set_continue()

    def attach(frame, event, argument):
        (debugger := Debugger()).reset()
        return debugger.trace_dispatch(frame, event, argument) if frame.f_code.co_filename == str(file) else None

    assert Debugger().set_break(str(file), line) is None
    threading.settrace(attach)
    try:
        pipe.step(batch)
    finally:
        threading.settrace(None)
        Debugger().clear_all_breaks()
    assert seen == [("layers_1_forward", (2, 5, 16))] * 8


def test_a_traceback_lands_on_the_exported_line_unless_the_file_was_edited(tmp_path):
    pipe, reference = compile_with_reference(TiedLM(), 2, schedule_tokens=False)
    wrong = text() | {"labels": torch.full((6, 5), 99)}
    assert_step_matches(pipe, reference, **text())
    pipe.zero_grad()  # or the indices would be checked before the step
    last = "blocks.py"
    for folder, is_edited in ((tmp_path / "a", False), (tmp_path / "b", True)):
        pipe.export_code(folder)
        lines = (folder / last).read_text().splitlines()
        line = next(at for at, code in enumerate(lines, 1) if "aten.nll_loss_forward" in code)
        if is_edited:
            (folder / last).write_text("raise SystemExit")
        with pytest.raises(
            pipecompile.RankError, match=rf'{last}", line {line}, in \w*forward\n.*nll_loss_forward'
        ) as caught:
            pipe.step(**wrong)
        assert (str(folder / last) in str(caught.value)) != is_edited


def test_exports_replace_their_own_files_only(pipe, tmp_path):
    pipecompile.compile(Pinned(), 3, example_inputs=torch.randn(4, 5, 4)).export_code(tmp_path)
    (tmp_path / "stage_7.py").write_text("mine")
    pipe.export_code(tmp_path)
    files = {file.name: file.read_text() for file in tmp_path.iterdir()}
    own = {"plan.json", "rank_0.py", "rank_1.py", "stage_0.py", "stage_1.py", "blocks.py"}
    assert set(files) == {*own, "stage_7.py"}
    (tmp_path / "rank_1.py").write_text("mine")
    with pytest.raises(ValueError, match=r"rank_1\.py exists and was not written by pipecompile"):
        pipe.export_code(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files | {"rank_1.py": "mine"}
    with pytest.raises(ValueError, match="is a file, not a folder"):
        pipe.export_code(tmp_path / "plan.json" / "code")
    with pytest.raises(ValueError, match="is a folder"):
        pipe.export_report(tmp_path)
    with pytest.raises(TypeError, match="path of a folder"):
        pipe.export_code(None)


def test_a_view_does_not_carry_a_random_draw_away_from_its_seed():
    model = around(lambda net, h: h + torch.rand(WIDTH).unsqueeze(0) * (noise := torch.randn(WIDTH)) + noise)
    code = pipecompile.compile(model, 1, example_inputs=rows(), hardware="h100").stages[0].code
    assert re.findall(r"ctx\.seed|aten\.randn?", code) == ["ctx.seed", "aten.rand", "ctx.seed", "aten.randn"]


@pytest.mark.parametrize("schedule", sweep(SCHEDULES, quick=3))
def test_loops_unroll_to_the_ranks_instructions(schedule):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
    x, options = torch.randn(48, 4), {"microbatches": 48, "hardware": "h100", "loss_fn": nn.MSELoss()}
    pipe = pipecompile.compile(model, 2, example_inputs=x, example_target=x, schedule=schedule, **options)
    staged = pipe._inspected().staged
    for program, instructions in zip(pipe.ranks, lower(pipe.plan, staged.stages, staged.channels), strict=True):
        assert unrolled(program.code) == list(instructions)
        assert len(program.code.splitlines()) < len(instructions) / 2


def test_loops_nest_and_step_over_microbatches(pipe):
    steps = [Compute(Phase.PREPARE.value, 0, None)]
    for group in range(0, 12, 4):
        steps += [Compute("forward", stage, group + at) for stage in (0, 2) for at in range(4)]
        steps += [Transfer("wait_send", "F0>F1", group + 1)]
    code = rank_source(0, pipe.plan, steps)
    assert unrolled(code) == steps
    assert "    for i in range(0, 12, 4):\n        for j in range(i, i + 4):\n" in code


def unrolled(code):
    calls, namespace = [], {}

    class Recorder:
        def __getattr__(self, action):
            return lambda place=None, stage=None, microbatch=None: calls.append((action, place or stage, microbatch))

    exec(code, namespace)
    namespace["step"](Recorder())
    return calls


def test_the_ir_is_dumped_after_each_pass(pipe, tmp_path):
    pipe.export_ir(tmp_path)
    dumps = {file.stem[3:]: file.read_text() for file in sorted(tmp_path.iterdir())}
    assert list(dumps)[:2] == ["capture", "simplify"]
    assert list(dumps)[-4:] == ["recompute", "offload", "seed_random", "allow_empty"]
    assert "aten.view.default" in dumps["capture"] and "aten.view.default" not in dumps["simplify"]
    assert "\n  W " in dumps["split_backward"] and "\n  W " not in dumps["fuse_accumulation"]
    assert 'ctx.send("layers_0_out", layers_0_out, to_stage=1)' in dumps["partition"]
