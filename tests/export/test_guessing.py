"""Inspection before any batch."""

import pytest
import torch
from torch import nn

import pipecompile
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.models import WIDTH, Net, TiedLM, mlp, rows, text
from tests.support.zoo import ZOO

FAST = {"hardware": "h100", "schedule": "1f1b"}
SLOW = pytest.mark.slow


def guessed(model, **options):
    data = pipecompile.compile(model, 2, **FAST, **options).report_data()
    return data["guessed_inputs"], data["training"]


@pytest.mark.parametrize(
    ("name", "layers", "inputs"),
    [
        ("llama", {"num_hidden_layers": 1}, "input_ids i64[8, 64], attention_mask i64[8, 64], labels i64[8, 64]"),
        pytest.param("vit", {"num_hidden_layers": 1}, "pixel_values f32[8, 3, 32, 32], labels i64[8]", marks=SLOW),
        pytest.param(
            "whisper",
            {"encoder_layers": 1, "decoder_layers": 1},
            "input_features f32[8, 16, 32], decoder_input_ids i64[8, 64], labels i64[8, 64]",
            marks=SLOW,
        ),
    ],
)
def test_transformers_models_on_the_meta_device(name, layers, inputs):
    with torch.device("meta"):
        model = ZOO[name](**layers)[0]
    assert guessed(model) == (f"from the model's config: {inputs}", True)


def test_the_first_layer_tells_the_size():
    pipe = pipecompile.compile(nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 2)), gpus=2)
    assert 'ctx.input("input")' in pipe.stages[0].code and "The inputs are guessed" in pipe.report()
    assert guessed(TiedLM()) == ("from the size of embed: tokens i64[8, 128], labels i64[8, 128]", True)
    convolutional = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 26 * 26, 10))
    assert guessed(convolutional) == ("from the size of 0: input f32[8, 1, 28, 28]", False)
    assert guessed(convolutional, loss_fn=nn.NLLLoss())[0].endswith("f32[8, 1, 28, 28], target i64[8]")


def test_what_the_model_declares_comes_first_and_can_be_resized():
    assert guessed(mlp(dummy_inputs=(rows(3, 2),))) == ("from dummy_inputs: inputs.0 f32[3, 2, 8]", True)
    pipe = pipecompile.compile(mlp(example_input_array=(rows(1, 2),), dummy_inputs=(rows(3),)), 2, **FAST)
    assert pipe.report_data()["guessed_inputs"] == "from example_input_array: inputs.0 f32[1, 2, 8]"
    pipe.guess_inputs(rows=12, length=7)
    assert "f32[12, 7, 8]" in pipe.report() and pipe.plan.microbatches > 1
    with pytest.raises(ValueError, match="rows must be a count from 1"):
        pipe.guess_inputs(0)


def test_a_guess_leaves_no_trace_on_training():
    pipe, reference = compile_with_reference(TiedLM(), 2, **FAST)
    state = torch.get_rng_state()
    assert "guessed" in pipe.report() and torch.equal(state, torch.get_rng_state())
    assert_step_matches(pipe, reference, **(batch := text()))
    assert "guessed" not in pipe.report()
    assert pipe.plan == pipecompile.compile(TiedLM(), 2, example_inputs=batch, **FAST).plan
    with pytest.raises(pipecompile.PipeCompileError, match="has seen a batch"):
        pipe.guess_inputs(4)


def test_if_no_guess_runs_the_error_has_the_cause_and_the_line_to_add():
    with pytest.raises(pipecompile.PipeCompileError, match=r"f32\[8, 8\], the model failed.*example_inputs=batch\)$"):
        guessed(Net(lambda net, x: net.a(x.view(3, 7, WIDTH))))
    with pytest.raises(pipecompile.PipeCompileError, match=r"no first layer of a known kind.*gpus=2, example_inputs"):
        guessed(nn.PReLU())
    with pytest.raises(pipecompile.PlanError, match="only 2 layers"):
        pipecompile.compile(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), 3).report()
