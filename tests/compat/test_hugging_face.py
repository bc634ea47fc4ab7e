"""What we rely on in transformers and PEFT beyond their documented interfaces."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from pipecompile.compat import hugging_face
from pipecompile.compat.modules import WEIGHT_INITIALIZER

SMALL = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


@pytest.fixture
def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, tie_word_embeddings=True))


def test_conversions_and_their_reverse_agree_with_save_pretrained(tmp_path):
    """Mixtral's files have a tensor for each expert, and the model has one for all."""
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL, num_local_experts=2))
    model.save_pretrained(tmp_path)
    files, state = load_file(tmp_path / "model.safetensors"), model.state_dict()
    assert files.keys() != state.keys()
    converted = {}
    for _, conversion in hugging_face.conversions(model, files, state):
        converted |= conversion(files.__getitem__)
    torch.testing.assert_close(converted, dict(state), rtol=0, atol=0)
    torch.testing.assert_close(hugging_face.as_published(model, dict(state)), files, rtol=0, atol=0)


def test_the_saved_keys_are_those_of_save_pretrained(llama, tmp_path):
    llama._keys_to_ignore_on_save = {"model.norm.weight"}
    llama.save_pretrained(tmp_path)
    names = {key: str(id(tensor)) for key, tensor in llama.state_dict(keep_vars=True).items()}
    saved = hugging_face.saved_keys(llama, names)
    assert set(saved) == set(load_file(tmp_path / "model.safetensors")) and len(saved) == len(names) - 2
    assert hugging_face.is_never_saved(llama, "model.norm.weight")
    assert hugging_face.should_be_tied(llama, "lm_head.weight")


def test_the_keys_that_from_pretrained_ignores(llama, tmp_path):
    class Lenient(transformers.LlamaForCausalLM):
        _keys_to_ignore_on_load_missing = ("norm",)
        _keys_to_ignore_on_load_unexpected = ("legacy",)

    state = llama.state_dict()
    state["legacy"] = state.pop("model.norm.weight")
    llama.save_pretrained(tmp_path, state_dict=state)
    model, report = Lenient.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert hugging_face.is_never_saved(model, "model.norm.weight") and hugging_face.is_obsolete(model, "legacy")
    assert not hugging_face.is_never_saved(llama, "model.norm.weight") and not hugging_face.is_obsolete(llama, "legacy")


def test_the_configurations_are_saved_with_the_code_of_a_registered_class(llama, tmp_path, monkeypatch):
    copied = []
    monkeypatch.setattr("transformers.dynamic_module_utils.custom_object_save", lambda *a, config: copied.append(a))
    hugging_face.save_configs(llama, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"config.json", "generation_config.json"} and not copied

    class Custom(transformers.LlamaForCausalLM):
        pass

    Custom.register_for_auto_class("AutoModelForCausalLM")
    hugging_face.save_configs(Custom(llama.config), tmp_path)
    assert copied


def test_a_model_initializes_any_of_its_modules(llama):
    layer = llama.model.layers[0].mlp.up_proj
    nn.init.zeros_(layer.weight)
    vars(layer.weight).clear()  # the mark that it has been initialized
    getattr(llama, WEIGHT_INITIALIZER)(layer)
    assert layer.weight.any()


def test_keys_under_torch_compile():
    (key,) = torch.compile(nn.PReLU(), backend="eager").state_dict()
    assert key != "weight" and hugging_face.unwrapped(key) == "weight"


def test_keys_and_adapters_under_peft(llama):
    keys = set(llama.state_dict())
    model = peft.get_peft_model(llama, peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"]))
    prefix, core = hugging_face.core_of(model)
    plain = {hugging_face.unwrapped(key.removeprefix(prefix)) for key in model.state_dict() if "lora_" not in key}
    assert core is llama and plain == keys

    adapters = [parameter for name, parameter in model.named_parameters() if "lora_" in name]
    assert hugging_face.adapter_tensors(model) == dict.fromkeys(map(id, adapters), True)
    assert hugging_face.adapter_owner(model) is model
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    assert hugging_face.saved_with_adapters(model) == trained

    for parameter in adapters:
        nn.init.ones_(parameter)
    for _, initialize in hugging_face.adapter_initializers(model):
        initialize()
    assert not any((parameter == 1).any() for parameter in adapters)
