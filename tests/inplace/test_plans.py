"""A model in place is compiled inside `backward()`, and gets the stages that `step` would."""

import gc
import weakref
from functools import partial

import peft
import pytest
import torch

import pipecompile
from pipecompile.inplace import calls
from pipecompile.ir.sizes import ROWS
from tests.support.in_place import OPTIONS, Classifier, batch, in_place, loss_of
from tests.support.models import TiedLM, text
from tests.support.trainers import llama


def test_the_backward_pass_is_cut_like_a_steps():
    plain = pipecompile.compile(Classifier(), example_inputs=batch(), **OPTIONS)
    with in_place(model := Classifier()) as pipe:
        loss_of(model).backward()
    assert [stage.parameter_names for stage in pipe.stages] == [stage.parameter_names for stage in plain.stages]
    assert [stage.flops.coeff(ROWS) for stage in pipe.stages] == [stage.flops.coeff(ROWS) for stage in plain.stages]


@pytest.mark.parametrize("inplace", [False, True])
def test_a_pipeline_that_is_dropped_with_its_model_is_freed(inplace):
    pipe = pipecompile.compile(TiedLM(), inplace=inplace, **OPTIONS)
    pipe.step(**text())
    session = weakref.ref(pipe._session)
    del pipe
    gc.collect()
    assert session() is None


def test_saving_costs_no_trace_and_a_change_of_the_config_does(tmp_path):
    model = llama(dtype=torch.float32)
    tokens = torch.arange(12).view(4, 3)

    def traces_after_a_step():
        model(tokens, labels=tokens).loss.backward()
        return pipe._compiler.traces

    with in_place(model) as pipe:
        traces = traces_after_a_step()
        model.save_pretrained(tmp_path)
        assert traces_after_a_step() == traces
        model.register_forward_hook(lambda module, args, output: module.config.architectures and None)
        assert traces_after_a_step() == 2 * traces
        model.config.architectures.append("Another")
        assert traces_after_a_step() == 3 * traces
        model.config.use_cache = not model.config.use_cache
        assert traces_after_a_step() == 4 * traces


def test_many_small_outputs_stay_on_the_ranks_too(monkeypatch):
    monkeypatch.setattr(calls, "LARGE_OUTPUT", 2000)
    model, tokens = llama(num_hidden_layers=4), torch.arange(12).view(4, 3)
    expected = model(tokens, output_hidden_states=True).hidden_states
    assert expected[0].nbytes < 2000 < sum(each.nbytes for each in expected)
    with in_place(model), torch.no_grad():
        states = model(tokens, output_hidden_states=True, use_cache=False).hidden_states
        assert sum(each.nbytes for each in states if type(each) is torch.Tensor) <= 2000
        torch.testing.assert_close(torch.stack(states), torch.stack(expected))


def test_going_back_to_an_adapter_costs_no_trace():
    """PEFT assigns new lists of names, and DPO switches to its reference adapter at every step."""
    config = partial(peft.LoraConfig, r=2, init_lora_weights=False)
    model, tokens = peft.get_peft_model(llama(), config()), torch.arange(12).view(4, 3)
    model.add_adapter("other", config())

    @torch.no_grad()
    def logits(adapter):
        model.set_adapter(adapter)
        return model(tokens).logits

    expected = logits("default"), logits("other")
    with in_place(model) as pipe:
        torch.testing.assert_close((logits("default"), logits("other")), expected)
        traces = pipe._compiler.traces
        torch.testing.assert_close((logits("default"), logits("other"), logits("default")), (*expected, expected[0]))
        assert pipe._compiler.traces == traces
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.active_adapter[0] = "other"
        torch.testing.assert_close(model(tokens).logits, expected[1])
