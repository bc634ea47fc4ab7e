"""Stock transformers models, unmodified, on unevenly padded batches."""

import pytest
import torch
import transformers

import pipecompile
from tests.eager import assert_step_matches, compile_with_reference
from tests.zoo import ZOO

DENSE = ["gpt2", "llama", "qwen2", "gemma", "gemma2", "mistral", "opt", "gpt_neox", "bert", "distilbert", "t5", "vit"]


@pytest.mark.parametrize("gpus", [1, 2, 4])
@pytest.mark.parametrize("name", DENSE)
def test_loss_and_gradients_are_eagers(name, gpus):
    model, inputs = ZOO[name]()
    pipe, reference = compile_with_reference(model, gpus, microbatches=3)
    assert_step_matches(pipe, reference, **inputs)
    assert all(stage.parameter_names for stage in pipe.stages)
    assert_step_matches(pipe, reference, **ZOO[name](batch=5, seq=12)[1])


@pytest.mark.parametrize("name", ["whisper", "convnext"])
def test_other_models_whose_rows_stay_apart(name):
    model, inputs = ZOO[name]()
    assert_step_matches(*compile_with_reference(model, 4, microbatches=4), **inputs)


@pytest.mark.parametrize("name", ["resnet", "clip", "mixtral"])
def test_models_whose_rows_may_interact_run_whole(name):
    model, inputs = ZOO[name]()
    pipe, reference = compile_with_reference(model, 4)
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"\.py:\d+\)? may mix the rows"):
        assert_step_matches(pipe, reference, **inputs)
    torch.testing.assert_close(pipe.state_dict(), reference.state_dict())


def test_shapes_that_depend_on_values_are_refused_with_their_line():
    model, inputs = ZOO["wav2vec2"]()
    with pytest.raises(pipecompile.CaptureError, match=r"depends on a tensor's values, at .*\.py:\d+"):
        pipecompile.compile(model, 2, example_inputs=inputs)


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
