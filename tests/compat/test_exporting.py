"""The private names of torch and transformers that the exports and the command line rely on."""

import torch
from transformers import GPT2Config, GPT2Model

from pipecompile.compat.model_config import model_from_config
from pipecompile.compat.onnx import exporting


def test_libraries_can_see_that_we_export():
    with exporting():
        assert torch.compiler.is_exporting()
    assert not torch.compiler.is_exporting()


def test_a_model_built_from_its_config_has_the_configs_dtype():
    config = GPT2Config(n_layer=1, n_embd=8, n_head=1, dtype="bfloat16")
    with torch.device("meta"):
        assert model_from_config(GPT2Model, config).dtype == torch.bfloat16
