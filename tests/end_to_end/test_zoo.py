"""Stock transformers models, unmodified, on unevenly padded batches."""

import random

import peft
import pytest
import torch
import transformers

import pipecompile
from tests.support.architectures import DenseNet, Recurrent, Translator, UNet
from tests.support.eager import (
    assert_loop_matches,
    assert_same_tensors,
    assert_step_matches,
    compile_with_reference,
    gradients_of,
)
from tests.support.zoo import ZOO, causal_inputs

QUICK = ["clip", "llama", "mixtral", "t5", "vit"]
SMALLER = [("gpt2", 1), ("bert", 2)]
SHALLOW = {
    "mamba2": {"num_hidden_layers": 1},
    "nemotron_h": {"layers_block_type": ["moe", "attention", "mamba"]},
    "t5": {"num_layers": 2},
    "whisper": {},
    "convnext": {},
    "clip": {},
}
"""To save time. `python -m benchmarks.zoo` checks all of them at their full depth."""


def on_four_ranks(name):
    return pytest.param(name, 4, marks=[] if name in QUICK else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "gpus"), [*(on_four_ranks(name) for name in ZOO if name != "resnet"), *SMALLER])
def test_loss_and_gradients_are_eagers(name, gpus):
    model, inputs = ZOO[name](**SHALLOW.get(name, {"num_hidden_layers": 2}))
    pipe, reference = compile_with_reference(model, gpus, microbatches=3)
    assert_step_matches(pipe, reference, **inputs)
    assert all(stage.parameter_names for stage in pipe.stages)
    assert_step_matches(pipe, reference, **ZOO[name](batch=5, seq=12)[1])


@pytest.mark.parametrize("is_padded", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("coupled_losses", ["exact", pytest.param("per_microbatch", marks=pytest.mark.slow)])
def test_a_balance_loss(coupled_losses, is_padded):
    options = {"output_router_logits": True, "router_aux_loss_coef": 1.0, "num_hidden_layers": 2}
    model, inputs = ZOO["mixtral"](batch=8, **options)
    inputs = {name: tensor for name, tensor in inputs.items() if is_padded or name != "attention_mask"}
    pipe, reference = compile_with_reference(model, 2, microbatches=4, coupled_losses=coupled_losses, hardware="a100")
    loss, output = pipe.step(**inputs), reference(**inputs)
    expected = output.loss
    if coupled_losses == "per_microbatch":
        parts = [{name: tensor[row : row + 2] for name, tensor in inputs.items()} for row in range(0, 8, 2)]
        expected = expected - output.aux_loss + sum(reference(**part).aux_loss for part in parts) / 4
    expected.backward()
    torch.testing.assert_close(loss, expected.detach().cpu())
    assert_same_tensors(pipe.gradients(), gradients_of(reference))
    assert pipe.plan.microbatches == 4


def test_batch_norm_follows_an_eager_loop():
    model, inputs = ZOO["resnet"](batch=8)
    pipe, reference = compile_with_reference(model, 4, microbatches=2)
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"\.py:\d+\)? mixes the rows") as caught:
        for batch in (inputs, ZOO["resnet"](batch=11, seq=12)[1]):
            assert_loop_matches(pipe, reference, **batch)
    assert len(caught) == 1


def test_experts_in_a_python_loop():
    model, inputs = ZOO["mixtral"](experts_implementation="eager", num_hidden_layers=2)
    pipe, reference = compile_with_reference(model, 4, microbatches=3)
    for batch in (inputs, ZOO["mixtral"](batch=5, seq=12)[1]):
        assert_step_matches(pipe, reference, **batch)
    assert "model.layers.1.mlp.experts" in pipe.report() and pipe._compiler.traces == 1


@pytest.mark.parametrize("kind", [DenseNet, UNet, Translator, Recurrent])
@pytest.mark.filterwarnings("ignore:batch_norm", "ignore:enable_nested_tensor")
@pytest.mark.slow
def test_architectures_in_plain_pytorch(kind):
    pipe, reference = compile_with_reference(kind(), 4, microbatches=3)
    for size in ((7, 8), (6, 4)):
        (assert_loop_matches if kind is DenseNet else assert_step_matches)(pipe, reference, *kind.batch(*size))
    assert pipe.plan.microbatches == 3


def test_fifty_batches_of_random_sizes_share_a_trace():
    pipe, generator = pipecompile.compile(ZOO["llama"](num_hidden_layers=1)[0], 2, microbatches=2), random.Random(0)
    for _ in range(50):
        pipe.step(**causal_inputs(generator.randint(2, 6), generator.randint(2, 64)))
    assert pipe._compiler.traces == 1


def test_lora_with_the_cache_left_on_and_a_count_of_items():
    model, inputs = ZOO["llama"](num_hidden_layers=2)
    model.config.use_cache = True
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))
    pipe, reference = compile_with_reference(model, 3, microbatches=3)
    for count in (50, 70):
        assert_step_matches(pipe, reference, **inputs, num_items_in_batch=torch.tensor(count))
    assert pipe._compiler.traces == 1


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_forward_returns_what_the_model_would(name):
    model, inputs = ZOO[name]()
    pipe, reference = compile_with_reference(model, 3, microbatches=3)
    options = {"output_hidden_states": True, "use_cache": True}
    output, expected = pipe.eval()(**inputs, **options), reference.eval()(**inputs, **options)
    assert (type(output), list(output)) == (type(expected), list(expected))
    for key, value in expected.items():
        if isinstance(value, transformers.Cache):
            torch.testing.assert_close([layer[:2] for layer in output[key]], [layer[:2] for layer in value])
        else:
            torch.testing.assert_close(output[key], value)


def test_the_models_own_checkpointing():
    model, inputs = ZOO["llama"](num_hidden_layers=2)
    model.gradient_checkpointing_enable()
    reference = ZOO["llama"](num_hidden_layers=2)[0]
    assert_step_matches(pipecompile.compile(model, 3, microbatches=2), reference, **inputs)


def test_masks_and_rotary_tables_are_recomputed_and_not_sent():
    model, inputs = ZOO["llama"]()
    pipe = pipecompile.compile(model, 2, example_inputs=inputs, split_at=["model.layers.2"])
    assert [stage.code.count("ctx.send(") for stage in pipe.stages] == [1, 1]
    assert pipe.stages[1].parameter_names[0].startswith("model.layers.2.")
