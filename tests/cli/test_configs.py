"""A config.json as people save and edit it."""

import json

import pytest
import torch

from pipecompile import PipeCompileWarning
from pipecompile.cli.configs import model_of_config

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
LLAMA = {"model_type": "llama", **SIZES, "num_attention_heads": 2, "num_key_value_heads": 1}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4}
GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 1}


@pytest.fixture
def built(tmp_path):
    def build(config, encoding="utf-8"):
        text = config if isinstance(config, str) else json.dumps(config, indent=2)
        (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
        with torch.device("meta"):
            return model_of_config(str(tmp_path))

    return build


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_changes_nothing(built, encoding):
    model, plain = built(LLAMA, encoding), built(LLAMA)
    assert repr(model) == repr(plain) and model.config.to_json_string() == plain.config.to_json_string()


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_weights_have_the_configs_dtype(built, key):
    assert {parameter.dtype for parameter in built(LLAMA | {key: "bfloat16"}).parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | {"hidden_size": 16.0}, "hidden_size is 16.0, for which"),
        (LLAMA | {"hidden_act": "SILU"}, 'hidden_act is "SILU", for which'),
        (LLAMA | {"torch_dtype": "bf16"}, 'torch_dtype is "bf16", for which'),
        (LLAMA | {"rope_scaling": {"rope_type": "yarm", "factor": 2.0}}, 'rope_scaling.rope_type is "yarm", for which'),
        (LLAMA | {"num_hidden_layers": 0}, "num_hidden_layers is 0, and must be from 1"),
        (LLAMA | {"intermediate_size": -24}, "intermediate_size is -24, and must be from 1"),
        (LLAMA | {"num_attention_heads": 3}, "hidden_size is 16 and num_attention_heads is 3, for which"),
        (LLAMA | {"num_key_value_heads": 3}, "num_attention_heads (2) is not a multiple of num_key_value_heads (3)"),
        (LLAMA | {"model_type": "qwen2", "num_attention_heads": 3}, "hidden_size (16) is not a multiple"),
        (LLAMA | {"model_type": "lama"}, "did you mean 'llama'?"),
        (LLAMA | {"model_type": "own", "auto_map": {}}, "has code of its own"),
        (SIZES, "needs a model_type"),
        (GPT2 | {"n_layer": 0}, "n_layer is 0"),
        (MIXTRAL | {"num_experts_per_tok": 5}, "num_experts_per_tok (5) must be from 1 to num_local_experts (4)"),
        (MIXTRAL | {"num_local_experts": 0}, "num_local_experts (0)"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, and must be from 1 to 2,048"),
        (LLAMA | {"vocab_size": 10**12}, "vocab_size is 1000000000000"),
        (GPT2 | {"n_embd": 10**7}, "the limit is 2e+13; transformer.h.0.mlp.c_fc.weight has the shape"),
        (GPT2 | {"n_embd": 1e12}, "n_embd is 1000000000000.0"),
        (MIXTRAL | {"num_local_experts": 10**6}, "num_local_experts is 1000000"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 10**9}}, "text_config.num_hidden_layers is"),
        ('{\n"model_type": "llama",\n"vocab_size": 3', "cut short at line 3"),
        ('{"model_type": "llama", "vocab_size": 3, "vocab_size": 4}', "'vocab_size' appears twice"),
        ('{"model_type": "llama", "a": ' + '{"a": ' * 20 + "1" + "}" * 21, "a is nested more than 16 deep"),
    ],
)
def test_a_fault_is_named_with_its_field(built, config, message):
    with pytest.raises(ValueError, match="cannot use the config of") as caught:
        built(config)
    assert message in str(caught.value)


def test_counts_that_multiply_are_stopped(built, monkeypatch):
    monkeypatch.setattr("pipecompile.cli.configs.MAX_MODULES", 100)
    with pytest.raises(ValueError, match="more than 100 modules"):
        built(LLAMA | {"num_hidden_layers": 2000})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hiden_act": "gelu"}, "'hiden_act' and not 'hidden_act'"),
        ({"architectures": ["LlamaForCasualLM"]}, "this is a LlamaForCausalLM"),
        ({"quantization_config": {"quant_method": "fp8"}}, "the weights count in full"),
    ],
)
def test_what_the_model_does_not_follow_gets_a_warning(built, change, message):
    with pytest.warns(PipeCompileWarning, match=message):
        built(LLAMA | change)
