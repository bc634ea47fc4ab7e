"""ONNX stages: their files, their names, and their chain in ONNX Runtime. benchmarks/onnx_zoo.py covers every model."""

import collections

import onnx
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import pipecompile
from pipecompile.export import progress
from pipecompile.export.onnx import export, translation
from tests.support.models import WIDTH, Net, TiedLM, rows, text
from tests.support.onnx_chain import check_files, dynamic_axes, largest_error, read_manifest, run_chain
from tests.support.zoo import ZOO

FAST = {"hardware": "h100", "schedule": "1f1b"}
Pair = collections.namedtuple("Pair", ["first", "second"])


@torch.library.custom_op("tests::wobble", mutates_args=())
def wobble(x: torch.Tensor, amount: float) -> torch.Tensor:
    return x + amount * x.sin()


wobble.register_fake(lambda x, amount: torch.empty_like(x))


def exported(model, inputs, folder, gpus=1, **options):
    pipe = pipecompile.compile(model, gpus, example_inputs=inputs, **FAST, **options)
    pipe.export_onnx(folder)
    check_files(folder)
    return pipe


def names(values):
    return [value["name"] if isinstance(value, dict) else value.name for value in values]


@pytest.mark.slow
def test_a_mixture_of_experts_with_fully_masked_queries(tmp_path):
    settings = {"num_hidden_layers": 1, "sliding_window": 4}
    model, inputs = ZOO["mixtral"](**settings)
    exported(model, inputs, tmp_path, gpus=2, microbatches=1, split_at=["model.layers.0.mlp"])
    assert not any(stage["own_nodes"] for stage in read_manifest(tmp_path)["stages"])
    for batch in (
        inputs,
        ZOO["mixtral"](batch=3, seq=11, **settings)[1],
        ZOO["mixtral"](batch=1, seq=5, **settings)[1],
    ):
        assert largest_error(tmp_path, model, batch) < 1e-4


def test_names_weights_modes_and_manifest_after_training(tmp_path):
    model = TiedLM(dropout=0.5)
    model.blocks[0].eval()
    modes = [module.training for module in model.modules()]
    pipe = pipecompile.compile(model, 2, split_at=["blocks.2"], microbatches=2, recompute=True, offload=True, **FAST)
    optimizer = pipe.optimizer(torch.optim.SGD(model.parameters(), lr=1.0))
    pipe.step(**text())
    optimizer.step()
    pipe.export_onnx(tmp_path)
    check_files(tmp_path)
    assert [module.training for module in model.modules()] == modes
    (trained := TiedLM(dropout=0.5)).load_state_dict(pipe.state_dict())
    assert largest_error(tmp_path, trained, text(3, 9)) < 1e-5

    first, last = read_manifest(tmp_path)["stages"]
    crossing = {"name": "blocks_1_out", "dtype": "float", "shape": ["batch", "length", WIDTH]}
    assert first["outputs"] == [crossing | {"to_stages": [1]}] and last["inputs"][0] == crossing | {"from_stage": 0}
    assert names(first["inputs"]) == ["tokens"] and set(names(last["outputs"])) == {"loss", "logits"}
    assert (last["rank"], last["modules"]) == (1, ["blocks.2", "blocks.3", "head"]) and last["costs"]["recompute"] > 0
    assert [(each["name"], each["to_stage"], each["bytes"]) for each in first["sent"]] == [("blocks_1_out", 1, 480)]
    assert [each["bytes"] for each in last["checkpoints"]] == [480] and "log_softmax" in names(last["recomputed"])
    assert all(
        bool(stage["offloaded"]) == ("ctx.offload" in pipe.stages[at].code) for at, stage in enumerate((first, last))
    )
    for stage in pipe.stages:
        graph = onnx.load(tmp_path / f"stage_{stage.index}.onnx").graph
        assert set(stage.parameter_names) <= set(names(graph.initializer)) - set(names(graph.input))
    assert any(node.name.startswith("blocks.3.0/") and "models.py:" in node.doc_string for node in graph.node)

    pipe.close()
    with pytest.raises(pipecompile.PipeCompileError, match="weights=False"):
        pipe.export_onnx(tmp_path)
    assert largest_error(tmp_path, trained, text()) < 1e-5


@pytest.mark.slow
def test_a_meta_model_exports_its_structure_or_the_weights_of_its_files(tmp_path, monkeypatch):
    real, x = nn.Sequential(nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)), rows(5)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH))
    save_model(real, tmp_path / "model.safetensors")
    monkeypatch.setattr(export, "MAX_EMBEDDED_BYTES", 1000)
    exported(model, None, tmp_path, gpus=2, weights=tmp_path / "model.safetensors")
    assert (tmp_path / "stage_0.onnx.data").stat().st_size > 2000 > (tmp_path / "stage_0.onnx").stat().st_size
    torch.testing.assert_close(run_chain(tmp_path, {"input": x})["output"], real(x))

    exported(model, None, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"model.safetensors", "manifest.json", "stage_0.onnx"}
    assert not read_manifest(tmp_path)["stages"][0]["has_weights"]
    torch.testing.assert_close(run_chain(tmp_path, {"input": x, **real.state_dict()})["output"], real(x))


@pytest.mark.slow
def test_an_operator_that_onnx_lacks_becomes_our_own_node(tmp_path):
    model = Net(lambda net, x: wobble(net.a(x), 0.25))
    with torch.no_grad(), pytest.warns(pipecompile.PipeCompileWarning, match="cannot express tests::wobble, so"):
        exported(model.requires_grad_(False), rows(), tmp_path)
    (node,) = (each for each in onnx.load(tmp_path / "stage_0.onnx").graph.node if each.domain == "pipecompile")
    assert node.op_type == "tests_wobble" and read_manifest(tmp_path)["stages"][0]["own_nodes"] == [node.name]
    assert {each.name: each.s for each in node.attribute}["arguments"] == b"input 0, 0.25"


class Branching(nn.Linear):
    def forward(self, x):
        return torch.stack([row if row.sum() > 0 else super(Branching, self).forward(row) for row in x])


@pytest.mark.slow
def test_a_module_that_runs_eagerly_is_one_node_and_is_reported(tmp_path):
    model = Net(lambda net, x: net.b(net.gate(net.a(x))), gate=Branching(WIDTH, WIDTH))
    with pytest.warns(pipecompile.PipeCompileWarning, match="cannot express the module gate, so"):
        pipe = exported(model, rows(), tmp_path, microbatches=1)
    (stage,) = read_manifest(tmp_path)["stages"]
    assert stage["own_nodes"] == ["gate/eager"] and "gate.weight" in names(stage["weights"])
    assert "runs eagerly: gate." in pipe.report() and 'ctx.eager("gate", [' in pipe.stages[0].code


def test_a_mask_may_select_another_number_of_elements(tmp_path):
    def body(net, x, keep):
        n = net.a(x[keep])  # generated code has a size of this name
        return {"y": net.b(n).view(n.shape[0], 2, -1) / n.shape[0]}

    model, batches = Net(body), [{"x": rows(count), "keep": torch.arange(count) % 3 > 0} for count in (6, 11)]
    pipe = exported(model, batches[0], tmp_path, gpus=2, split_at=["b"], microbatches=1)
    assert largest_error(tmp_path, model, batches[1]) < 1e-6
    torch.testing.assert_close(pipe(**batches[1]), model(**batches[1]))


@pytest.mark.slow
def test_outputs_that_repeat_or_clash_and_a_length_that_no_received_value_shows(tmp_path):
    def body(net, x):
        flat = net.b(net.a(x.flatten(0, 1))).view(x.shape) / x.shape[1]
        return {"x": x, "pairs": [Pair(flat, flat)]}

    model, x = Net(body), rows(4, 7)
    exported(model, {"x": rows(1, 3)}, tmp_path, gpus=2, split_at=["b"])
    found, expected = run_chain(tmp_path, {"x": x}), model(x=x)["pairs"][0].first
    torch.testing.assert_close([found["x_2"], found["pairs.0.first"], found["pairs.0.second"]], [x, expected, expected])


@pytest.mark.slow
def test_a_stage_that_serves_training_alone_still_chains(tmp_path):
    model = Net(lambda net, x: {"loss": net.b(net.a(x) if net.training else x).mean()})
    exported(model, batch := {"x": rows()}, tmp_path, gpus=2, split_at=["b"])
    assert largest_error(tmp_path, model, batch) < 1e-6


@pytest.mark.slow
def test_an_axis_with_a_limit_stays_dynamic(tmp_path):
    positions = nn.Parameter(torch.randn(20, WIDTH))
    limited = Net(lambda net, x: net.a(x + net.positions[: x.shape[1]]), positions=positions)
    exported(limited, rows(4, 6), tmp_path)
    assert dynamic_axes(tmp_path) == {"batch", "length"}


def test_a_branch_on_a_size_fixes_its_axis_and_one_on_values_warns(tmp_path):
    model = Net(lambda net, x: net.a(x) if x.shape[1] < 100 and x.isfinite().all() else net.b(x))
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"reads a tensor's value in Python, at .*test_onnx\.py"):
        exported(model, rows(4, 6), tmp_path)
    assert dynamic_axes(tmp_path) == {"batch"}
    assert len(read_manifest(tmp_path)["conditions"]) == 1


class Layer(nn.Module):
    def __init__(self, scale=1.0, width=WIDTH, activation=torch.tanh, is_swapped=False):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, width), nn.Linear(width, WIDTH)
        self.scale, self.activation, self.is_swapped = scale, activation, is_swapped

    def forward(self, x):
        y = self.down(self.activation(self.up(x))) * self.scale
        first, second = (y, x) if self.is_swapped else (x, y)
        return first - second


def count_translations(monkeypatch):
    """Returns a list that gets the steps of each call of the exporter."""
    calls, init = [], translation.SideBySide.__init__

    def counting(self, segments, *others):
        calls.append([step for segment in segments for step in segment.run.nodes])
        init(self, segments, *others)

    monkeypatch.setattr(translation.SideBySide, "__init__", counting)
    return calls


def test_equal_layers_are_translated_once_and_unequal_ones_are_not_merged(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    calls = count_translations(monkeypatch)
    unequal = [Layer(scale=0.5), Layer(width=3), Layer(activation=torch.sin), Layer(is_swapped=True)]
    model = nn.Sequential(*(Layer() for _ in range(4)), *unequal)
    exported(model, rows(4, 3), tmp_path, gpus=2, split_at=["2.down"], microbatches=1)

    (steps,) = calls
    assert sum(step.target is torch.ops.aten.addmm.default for step in steps) <= 5  # of 16
    torch.testing.assert_close(run_chain(tmp_path, {"input": (x := rows(3, 5))})["output"], model(x))
    nodes = {node.name: node for node in onnx.load(tmp_path / "stage_1.onnx").graph.node}
    assert nodes["3/Tanh"].doc_string.startswith("3 (test_onnx.py:") and "0/Tanh" not in nodes
    out, errors = capsys.readouterr()
    assert not out and "translating" in errors and "writing stage_1.onnx" in errors


def test_short_work_shows_no_progress_where_stderr_is_no_terminal(capsys):
    with progress.Progress("ONNX", 2) as bar:
        bar.begin("first")
        bar.begin("second")
    assert capsys.readouterr() == ("", "")


def test_batch_norm_needs_no_node_of_our_own(tmp_path):
    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)).eval(), rows(5)
    exported(model, rows(), tmp_path, microbatches=1)
    torch.testing.assert_close(run_chain(tmp_path, {"input": x})["output"], model(x))


class Turn(nn.Module):
    def forward(self, x):
        return x * x if x.is_complex() else torch.rand_like(x)


@pytest.mark.slow
def test_copies_of_a_segment_take_complex_numbers_and_draw_their_own_random_ones(tmp_path):
    def body(net, x):
        z = net.turns[1](net.turns[0](torch.view_as_complex(net.a(x).view(-1, WIDTH // 2, 2))))
        return {"y": torch.view_as_real(z), "noise": net.turns[0](x) - net.turns[1](x)}

    model, x = Net(body, turns=nn.ModuleList([Turn(), Turn()])), rows(5)
    exported(model, {"x": rows()}, tmp_path, microbatches=1)
    found = run_chain(tmp_path, {"x": x})
    torch.testing.assert_close(found["y"], model(x=x)["y"])
    assert found["noise"].abs().max() > 0


@pytest.mark.slow
def test_a_model_that_fixes_all_sizes(tmp_path):
    model = Net(lambda net, x: {"y": torch.stack([net.a(row) for row in x])})
    exported(model, batch := {"x": rows(3)}, tmp_path, microbatches=1)
    assert not dynamic_axes(tmp_path) and largest_error(tmp_path, model, batch) < 1e-6


@pytest.mark.slow
def test_a_segment_that_cannot_be_picked_out_is_translated_alone(tmp_path, monkeypatch):
    calls, pick_out = count_translations(monkeypatch), translation._template
    monkeypatch.setattr(translation, "_template", lambda *args: None if args[2] == 1 else pick_out(*args))
    model, x = nn.Sequential(Layer(), Layer()), rows(3, 5)
    exported(model, rows(4, 3), tmp_path, microbatches=1)
    assert len(calls) == 2
    torch.testing.assert_close(run_chain(tmp_path, {"input": x})["output"], model(x))


def test_numbers_near_zero_and_one_are_kept_and_so_is_the_sign_of_zero(tmp_path):
    def body(net, x):
        h = net.a(x)
        numbers = {"tiny": (h.relu() + 1e-9).log(), "near": (h * (1 + 2**-17) - h) * 2**17}
        return numbers | {"plus": (h / (h * 0.0)).atan(), "minus": (h / (h * -0.0)).atan(), "loss": h.mean()}

    exported(model := Net(body), {"x": rows()}, tmp_path, microbatches=1)
    found = run_chain(tmp_path, {"x": (x := rows())})
    for name, expected in model(x).items():
        torch.testing.assert_close(found[name], expected, rtol=0.05, atol=1e-3, msg=name)


def test_two_draws_with_the_same_probabilities_differ(tmp_path):
    def body(net, x):
        chances = net.a(x).sigmoid()
        return {"first": chances.bernoulli(), "second": chances.bernoulli()}

    exported(model := Net(body), {"x": rows()}, tmp_path, microbatches=1)
    found = run_chain(tmp_path, {"x": (x := rows(1).expand(4000, -1).contiguous())})
    assert not torch.equal(found["first"], found["second"])
    torch.testing.assert_close(found["first"].mean(0), model.a(x[0]).sigmoid(), rtol=0, atol=0.06)


def test_a_manifest_of_the_users_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(ValueError, match=r"manifest\.json exists and was not written by pipecompile"):
        exported(TiedLM(), text(), tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("manifest.json", "{}")]
