"""`pipecompile plan`."""

import json
import re
import sys

import pytest
import torch

import pipecompile
from pipecompile.cli import main
from pipecompile.cli.messages import in_flags, warnings_at_end
from pipecompile.errors import warn
from tests.support.launching import PYTHON, run
from tests.support.onnx_chain import check_files, read_manifest
from tests.support.zoo import ZOO

MODELS = """
import torch
from torch import nn

print("a line of the file's own")

def plain():
    return nn.Sequential(nn.Linear(4096, 2**20), nn.Linear(2**20, 4096))

def with_inputs():
    return plain(), torch.randn(2, 3, 4096)

def with_loss():
    x = torch.randn(2, 1, 1, 4096)
    return {"model": plain(), "example_inputs": x, "loss_fn": nn.MSELoss(), "example_target": x}

def broken():
    return 1 / 0

def no_model():
    return 3

def unguessable():
    return nn.PReLU()

if __name__ == "__main__":
    raise SystemExit("not imported")
"""


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds nets.py. Returns the exit status, stdout and stderr."""
    (tmp_path / "nets.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(words):
        try:
            status = main(["plan", "--hardware", "h100", *words.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    yield command
    sys.modules.pop("nets", None)


def test_a_config_gives_json_and_a_plan_that_compile_takes(plan, tmp_path):
    model, _ = ZOO["llama"](num_hidden_layers=1)
    model.config.save_pretrained(tmp_path / "tiny")
    flags = "--batch 6 --length 9 --microbatches 3 --memory 40GiB --dtype bfloat16 --schedule 1f1b --out o --no-onnx"
    status, out, _ = plan(f"tiny/config.json --gpus 2 --json {flags}")
    data = json.loads(out)
    assert (status, data["model"], data["rows"], data["lengths"]) == (0, "LlamaForCausalLM", 2, [9])
    assert (data["dtypes"], data["training"], data["ranks"][1]["memory_limit"]) == (["bf16"], True, 40 * 2**30)
    assert pipecompile.Plan.load("o/plan.json").step_time == data["step_time"]
    assert repr(pipecompile.compile(model, 2, plan="o/plan.json")) == "Pipeline(LlamaForCausalLM, gpus=2)"


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The arguments that `compile` gets. It then refuses, so nothing is traced. tiny/ holds a bfloat16 Llama."""
    ZOO["llama"](num_hidden_layers=1, dtype="bfloat16")[0].config.save_pretrained(tmp_path / "tiny")
    arguments = {}

    def compile(**given):
        arguments.update(given)
        raise ValueError("far enough")

    monkeypatch.setattr("pipecompile.cli.compile", compile)
    return arguments


def test_the_flags_of_training_reach_compile(plan, compiled):
    flags = "--master-weights --grad-dtype bfloat16 --backend inductor --replicas auto --autocast"
    _, _, errors = plan(f"tiny --gpus 2 {flags}")
    assert {parameter.dtype for parameter in compiled["model"].parameters()} == {torch.bfloat16}
    assert (compiled["master_weights"], compiled["backend"], compiled["replicas"]) == (True, "inductor", "auto")
    assert compiled["autocast"] == compiled["grad_dtype"] == torch.bfloat16
    assert "warning" not in errors


@pytest.mark.parametrize(("flags", "hint"), [("--dtype float32", "add --dtype bfloat16"), ("--lora 2", "PEFT keeps")])
def test_master_weights_of_float32_weights_are_said_to_do_nothing(plan, compiled, flags, hint):
    assert re.search(
        f"warning: --master-weights does nothing.*{hint}", plan(f"tiny --gpus 2 --master-weights {flags}")[2]
    )


def test_lora_gives_a_plan_that_fits_the_model_from_peft(plan, tmp_path):
    peft = pytest.importorskip("peft")
    model, _ = ZOO["llama"](num_hidden_layers=1)
    model.config.save_pretrained(tmp_path / "tiny")
    status, out, _ = plan("tiny --gpus 2 --lora 3 --length 4 --microbatches 2 --schedule 1f1b --json --out o --no-onnx")
    assert status == 0 and json.loads(out)["training"]
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM"))
    saved = pipecompile.Plan.load("o/plan.json")
    pipecompile.compile(adapted, 2, plan=saved)
    assert len([name for name, _ in saved.binding.parameters if "lora" in name]) == 14
    assert saved.layers[0].backward_weight == 0  # the embedding is frozen


def test_lora_without_linear_layers_or_without_peft(plan, monkeypatch):
    assert "PEFT cannot give adapters to PReLU" in plan("nets.py:unguessable --gpus 2 --lora 4")[2]
    monkeypatch.setitem(sys.modules, "peft", None)
    status, _, errors = plan("nets.py:plain --gpus 2 --lora 8")
    assert status == 2 and "pip install peft" in errors


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('Use replicas=2, replicas="auto" or gpus=16.', "Use --replicas 2, --replicas auto or --gpus 16."),
        ("Leave master_weights= out, or raise memory_limit.", "Leave --master-weights out, or raise --memory."),
        ("with master_weights=True or master_weights=False", "with --master-weights or no --master-weights"),
        ("grad_dtype=torch.bfloat16, optimizer_bytes=2.5", "--grad-dtype bfloat16, --optimizer-bytes 2.5"),
        ("recompute='auto' and offload=True", "--recompute auto and --offload on"),
        ("two replicas offload net.split_at", "two replicas offload net.split_at"),
        ("Raise Hardware.host_memory.", "Raise the hardware's host_memory."),
        ("Give costs=.", "Give costs=. For costs, name a file.py:function that returns compile's arguments."),
        ("The plan costs more on this device.", "The plan costs more on this device."),
    ],
)
def test_options_read_as_flags(message, expected):
    assert in_flags(message) == expected


def test_the_report_is_reworded_before_it_is_wrapped(plan):
    _, out, _ = plan("nets.py:plain --gpus 1 --memory 1TiB")
    assert "--batch and --length set their size." in " ".join(out.split()) and "example_inputs" not in out
    assert max(map(len, out.splitlines())) <= 100


def test_a_warning_that_the_report_has_is_not_repeated(capsys):
    with warnings_at_end() as printed:
        for message in ("the plan is slow. Use replicas=2.", "use gpus=4", "use gpus=4"):
            warn(message)
        printed.append(in_flags("The plan is\n  slow. Use replicas=2.\n\nStages"))
    assert capsys.readouterr().err == "pipecompile: warning: use --gpus 4\n"


@pytest.mark.slow
def test_a_function_with_32_gib_of_weights_gives_all_files(plan, tmp_path):
    flags = "--gpus 2 --batch 4 --length 5 --optimizer-bytes 0 --split-layers off --out o --ir"
    status, out, _ = plan(f"nets.py:with_inputs {flags}")
    assert status == 0 and out.startswith("Sequential on 2 h100 ranks") and "length 5" in out
    files = {file.name for file in (tmp_path / "o").iterdir()}
    assert {"plan.json", "stage_1.py", "rank_1.py", "stage_1.onnx", "manifest.json", "report.html", "ir"} <= files
    check_files(tmp_path / "o")
    assert [2**20, 4096] in [each["shape"] for each in read_manifest(tmp_path / "o")["stages"][0]["weights"]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nets.py:plain", "required: --gpus"),
        ("nets.py:plain --gpus 0", "'0' is not a whole number from 1"),
        ("nets.py:plain --gpus 1000000000", "--gpus: '1000000000' is not a whole number from 1 to "),
        (
            "nets.py:plain --gpus 2 --batch 1000000000",
            "--batch: '1000000000' is not a whole number from 1 to 262,144",
        ),
        ("nets.py:plain --gpus 2 --length 1000000000", "from 1 to 2,097,152"),
        ("nets.py:plain --gpus 2 --batch 100000 --length 100000", "over the limit of 134,217,728 tokens"),
        ("nets.py:plain --gpus 2 --batch 100000 --length 100", "the limit for a made-up one is 4.00 GiB"),
        ("nets.py:with_inputs --gpus 2 --batch 100000", "shape [100000, 3, 4096] would take"),
        ("nets.py:plain --gpus 2 --hardware rig.toml", "cannot read the hardware file rig.toml: No such file"),
        ("nets.py:plain --gpus 2 --lora 1000000", "from 1 to 16,384"),
        ("nets.py:plain --gpus 2 --microbatches 1000000", "from 1 to 4,096"),
        ("nets.py:plain --gpus 2 --replicas many", "or auto"),
        ("nets.py:plain --gpus 2 --replicas 3", "--gpus 2 cannot be divided among --replicas 3"),
        ("nets.py:plain --gpus 2 --autocast float32", "not one of bfloat16, float16"),
        ("nets.py:plain --gpus 2 --memory lots", "'lots' is not a size"),
        ("nets.py:plain --gpus 2 --hardware h1000", "--hardware: 'h1000' is not a preset; did you mean 'h100'? See"),
        ("nets.py:plain --gpus 2 --out nets.py", "nets.py is a file, not a folder"),
        ("nets.py:plain --gpus 2 --memory 1GiB", "Raise --gpus or --memory"),
        ("nets.py:plain --gpus 2 --split-at 7", "--split-at names '7', which is not a submodule"),
        ("nets.py:with_loss --gpus 2 --length 5", "no length to set"),
        ("nets.py --gpus 2", "as in nets.py:make_model"),
        ("nets.py:plane --gpus 2", "no function 'plane'; it has plain, with_inputs"),
        ("nets.py:broken --gpus 2", "raised ZeroDivisionError at nets.py:18"),
        ("nets.py:no_model --gpus 2", "must return a torch.nn.Module"),
        ("nets.py:unguessable --gpus 2", "returns (model, inputs)"),
        ("other.py:plain --gpus 2", "there is no file other.py"),
        ("./absent --gpus 2", "there is no file or folder ./absent"),
        (". --gpus 2", "has no config.json"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(plan, words, message, monkeypatch):
    monkeypatch.setattr("pipecompile.planner.planning.PROGRESS_DELAY_SECONDS", 600)  # a busy machine would show it
    monkeypatch.setattr("pipecompile.export.progress.QUIET_SECONDS", 600)
    status, out, errors = plan(words)
    (line,) = errors.replace("a line of the file's own\n", "").splitlines()
    assert (status, out) == (2, "") and line.startswith("pipecompile: error: ") and message in line


def test_a_length_beyond_a_table_of_positions_gets_a_warning(plan, compiled, tmp_path):
    (tmp_path / "gpt2.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    assert "more than the config's 1024 positions" in plan("gpt2.json --gpus 2 --length 2048")[2]
    assert "warning" not in plan("tiny --gpus 2 --length 100000")[2]


def test_hardware_from_a_file(plan, compiled, tmp_path):
    (tmp_path / "Rig.toml").write_text('memory = "48GiB"')
    _, _, errors = plan("tiny --gpus 2 --hardware Rig.toml")
    assert compiled["hardware"] == pipecompile.Hardware(memory=48 * 2**30)
    assert "has no preset and no flops" in errors


def test_the_steps_are_named_on_stderr(plan, monkeypatch):
    monkeypatch.setattr("pipecompile.export.progress.QUIET_SECONDS", 0)
    status, out, errors = plan(
        "nets.py:with_loss --gpus 1 --microbatches 1 --optimizer-bytes 0 --json --out o --no-onnx"
    )
    assert status == 0 and json.loads(out)["training"]
    assert re.search(r"\[ *\d+ s\] building nets.py:with_loss\n.*\] writing the plan", errors, re.DOTALL)


@pytest.mark.slow
def test_the_module_runs_as_a_program(tmp_path):
    (tmp_path / "nets.py").write_text(MODELS)
    flags = ["--gpus=2", "--hardware=h200", "--batch=8", "--schedule=1f1b", "--json"]
    data = json.loads(run(*PYTHON, "-m", "pipecompile", "plan", f"{tmp_path / 'nets.py'}:with_loss", *flags))
    assert data["training"] and data["rows"] * data["microbatches"] == 8
