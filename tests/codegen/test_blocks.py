"""Equal layers are written once, unequal ones are not merged, and the code does what the flat graphs do."""

import ast
import copy
from collections import Counter, OrderedDict

import pytest
import torch
from torch import nn

import pipecompile
from pipecompile.runtime.context import Context
from tests.support.eager import assert_step_matches
from tests.support.models import WIDTH, Net, rows
from tests.support.stage_functions import PHASES, block_calls, functions, taped_step
from tests.support.sweeps import sweep
from tests.support.zoo import ZOO

OPTIONS = {"hardware": "h100", "schedule": "gpipe", "microbatches": 2}
REDONE = {"recompute": True, "autocast": torch.bfloat16, "hardware": pipecompile.Hardware()}
"""With a GPU's preset, the example's graphs would have CUDA's autocast, and the step's the CPU's."""


class GatedLayer(nn.Module):
    def __init__(self, scale=1.0, dropout=0.0, width=WIDTH, dtype=torch.float32):
        super().__init__()
        self.norm, self.drop, self.scale = nn.LayerNorm(WIDTH), nn.Dropout(dropout), scale
        self.gate, self.up = nn.Linear(WIDTH, width, dtype=dtype), nn.Linear(WIDTH, width, dtype=dtype)
        self.down = nn.Linear(width, WIDTH, dtype=dtype)

    def forward(self, x):
        normed = self.norm(x).to(self.gate.weight.dtype)
        hidden = self.drop(self.gate(normed).sigmoid() * self.up(normed))
        return x + self.down(hidden).float() * self.scale


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first, self.layers = nn.Linear(WIDTH, WIDTH), nn.ModuleList(layers)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return x.square().mean()


def stack(count=3, **options):
    return Stack([GatedLayer(**options) for _ in range(count)])


def checked(model, gpus=1, **options):
    pipe = pipecompile.compile(model, gpus, **OPTIONS | options)
    assert_step_matches(pipe, copy.deepcopy(model), rows(6))
    return pipe


def most_calls(code, phase):
    return max(block_calls(code, phase).values())


def test_equal_layers_call_one_pure_function_in_each_phase():
    code = checked(stack(4)).stages[0].code
    for phase in ("forward", "backward_input", "backward_weight"):
        assert block_calls(code, phase)[f"gated_layer_{phase}"] == 4
    assert code.count("aten.sigmoid(") == 1
    assert 'ctx.weights("layers.2.", GATED_LAYER_WEIGHTS)' in code and 'ctx.save("layers.2 F>B", for_B)' in code
    for name, function in functions(code).items():
        assert ("ctx" in {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}) == (name in PHASES)


def test_stages_share_their_blocks_and_an_error_there_names_the_layer(tmp_path):
    layers = [Lookup(0), Lookup(0), Lookup(9), Lookup(0)]
    options = OPTIONS | {"split_at": ["layers.1", "layers.2", "layers.3"]}
    pipe = pipecompile.compile(Stack(layers), 4, example_inputs=rows(6), **options)
    assert all(block_calls(stage.code, "forward")["lookup_forward"] == 1 for stage in pipe.stages)
    pipe.export_code(tmp_path)
    assert "".join(file.read_text() for file in tmp_path.glob("*.py")).count("aten.embedding(") == 1
    with pytest.raises(pipecompile.RankError, match=r"stage 2, .* at layers\.2\.table \(test_blocks"):
        pipe.step(rows(6))


def transposed_weight():
    layer = GatedLayer()
    layer.up.weight = nn.Parameter(layer.up.weight.detach().t().contiguous().t())
    return layer


def frozen_weight():
    layer = GatedLayer()
    layer.up.weight.requires_grad_(False)
    return layer


@pytest.mark.parametrize(
    ("odd_one", "phase"),
    [
        (lambda: GatedLayer(scale=2.0), "forward"),
        (lambda: GatedLayer(scale=1), "forward"),
        (lambda: GatedLayer(width=2 * WIDTH), "forward"),
        (lambda: GatedLayer(dtype=torch.float64), "forward"),
        (transposed_weight, "forward"),
        (frozen_weight, "backward_weight"),
    ],
    ids=["constant", "type of a constant", "shape", "dtype", "strides", "frozen"],
)
def test_a_layer_that_differs_gets_a_function_of_its_own(odd_one, phase):
    code = checked(Stack([GatedLayer(), odd_one(), GatedLayer()])).stages[0].code
    calls = block_calls(code, phase)
    assert (calls[f"gated_layer_{phase}"], calls[f"layers_1_{phase}"]) == (2, 1)


def test_layers_need_no_numbers_and_one_layer_may_be_called_again():
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.left, self.right = nn.Linear(WIDTH, WIDTH), GatedLayer(), GatedLayer()

        def forward(self, x):
            return self.right(self.left(self.first(x))).square().mean()

    assert most_calls(checked(Named()).stages[0].code, "forward") == 2
    assert most_calls(checked(Stack([GatedLayer()] * 4)).stages[0].code, "forward") >= 3


@pytest.mark.parametrize("count", [1, 2])
def test_long_names_do_not_turn_one_result_or_none_into_a_tuple(count):
    layers = OrderedDict((f"{'layer' * 24}{at}", GatedLayer()) for at in range(count))
    model = Net(lambda net, x: net.layers(net.a(x)).square().mean(), layers=nn.Sequential(layers))
    torch.testing.assert_close(checked(model)(x := rows(2)), model(x))


def test_a_random_operator_stays_with_its_seed_and_the_rest_of_the_layer_is_shared():
    code = pipecompile.compile(stack(dropout=0.5), 1, example_inputs=rows(6), **OPTIONS).stages[0].code
    assert ast.unparse(functions(code)["forward"]).count("ctx.seed(") == 3
    assert code.count("aten.sigmoid(") == 1


class Wide(nn.Module):
    """Its last layer reads more tensors than CPython passes without a tuple, and each dies there."""

    class Join(nn.Module):
        def __init__(self):
            super().__init__()
            self.out = nn.Linear(WIDTH, WIDTH)

        def forward(self, parts):
            return self.out(sum(parts))

    def __init__(self):
        super().__init__()
        self.first, self.joins = nn.Linear(WIDTH, WIDTH), nn.ModuleList([self.Join()])

    def forward(self, x):
        x = self.first(x)
        return self.joins[0]([x + shift for shift in range(1, 35)]).square().mean()


def assert_runs_as_its_graphs(model, inputs, monkeypatch, gpus=1, **options):
    pipe = pipecompile.compile(model, gpus, example_inputs=inputs, **OPTIONS | options)
    expected, flat = taped_step(pipe, monkeypatch, inputs, is_flat=True)
    results, outlined = taped_step(pipe, monkeypatch, inputs, is_flat=False)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert outlined.keys() == flat.keys()
    for task in flat:
        (operators, held), (flat_operators, flat_held) = (zip(*tape[task], strict=True) for tape in (outlined, flat))
        assert Counter(operators) == Counter(flat_operators), task
        assert max(held) <= max(flat_held), task
        moved = [at for at, pair in enumerate(zip(operators, flat_operators, strict=True)) if pair[0] != pair[1]]
        assert not moved or task.function in ("forward", "recompute"), task  # a table, to before the first layer
        for at in range(max(moved, default=-1) + 1, len(held)):
            assert held[at] <= flat_held[at], (task, at, operators[at])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (stack, {}),
        (lambda: stack(dropout=0.3), {"recompute": True}),
        (lambda: Stack([GatedLayer().requires_grad_(False) for _ in range(3)]), {}),
        (Wide, {}),
    ],
    ids=["plain", "recomputed dropout", "frozen", "wide"],
)
def test_the_code_gives_the_graphs_bits_and_holds_no_more_memory_at_any_operator(make, options, monkeypatch):
    assert_runs_as_its_graphs(make(), {"x": rows(6)}, monkeypatch, **options)


@pytest.mark.parametrize(
    "options", [{}, pytest.param(REDONE, marks=pytest.mark.slow)], ids=["plain", "recomputed under autocast"]
)
@pytest.mark.parametrize("name", sweep(["llama", "gpt2", "bert", "t5", "resnet", "mixtral", "nemotron_h"], quick=1))
def test_so_does_that_of_a_real_model(name, options, monkeypatch):
    assert_runs_as_its_graphs(*ZOO[name](), monkeypatch, **options | {"microbatches": 1})


def test_an_offloaded_bundle_leaves_the_device_and_comes_back(monkeypatch):
    moved, take = [], Context.take_movable
    monkeypatch.setattr(Context, "take_movable", lambda ctx: moved.append(take(ctx)) or moved[-1])
    pipe = checked(stack(4), gpus=2, offload=True, microbatches=6)
    assert any('"layers.0 F>B"' in line for line in pipe.stages[0].code.splitlines() if "ctx.offload(" in line)
    assert any("layers.0 F>B[0]" in tensors for tensors in moved)


@pytest.mark.parametrize(
    ("layers", "ranks", "tokens", "limit"),
    [(6, 1, False, 1000), *(pytest.param(32, 4, tokens, 3500, marks=pytest.mark.slow) for tokens in (False, True))],
)
def test_a_deep_llama_is_short(layers, ranks, tokens, limit, tmp_path):
    model, inputs = ZOO["llama"](num_hidden_layers=layers)
    options = OPTIONS | {"schedule": "1f1b", "schedule_tokens": tokens}
    pipe = pipecompile.compile(model, ranks, example_inputs=inputs, **options)
    pipe.export_code(tmp_path)
    assert (
        sum(len(file.read_text().splitlines()) for file in [tmp_path / "blocks.py", *tmp_path.glob("stage_*.py")])
        < limit
    )
    for stage in pipe.stages:
        assert most_calls(stage.code, "forward") >= layers // ranks - 3


class Lookup(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.mix, self.table = nn.Linear(WIDTH, WIDTH), nn.Embedding(4, WIDTH)
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, x):
        return self.mix(x).tanh() + self.table((x[:, 0] > 0) + self.shift)


def test_an_error_in_a_shared_block_names_the_layer_that_failed():
    pipe = pipecompile.compile(Stack([Lookup(0), Lookup(9), Lookup(0)]), 1, example_inputs=rows(6), **OPTIONS)
    assert block_calls(pipe.stages[0].code, "forward")["lookup_forward"] == 3
    place = r"at layers\.1\.table \(test_blocks\.py:\d+\)\n +return self\.mix\(x\)"
    with pytest.raises(pipecompile.RankError, match=place):
        pipe.step(rows(6))
