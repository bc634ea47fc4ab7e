"""Tiny models that generate, their prompts, and a comparison with eager."""

import copy

import torch
import transformers

import pipecompile

OPTIONS = {"gpus": 2, "schedule": "1f1b", "hardware": "a100"}
VOCABULARY = 64
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "initializer_range": 0.4}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
_BART = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
CONFIGS = {
    "llama": _SIZES | _HEADS,
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64, "initializer_range": 0.4},
    "qwen2": _SIZES
    | _HEADS
    | {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "mamba": _SIZES | {"state_size": 4},
    "lfm2": _SIZES | _HEADS | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
    "bart": _BART
    | {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.4, "forced_eos_token_id": None},
}


def tiny(kind="llama", **changes):
    config = transformers.AutoConfig.for_model(kind, **_COMMON | CONFIGS[kind] | changes)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto.from_config(config).eval()


def prompts(rows=3, length=5, padded=True):
    tokens = torch.randint(3, VOCABULARY - 1, (rows, length), generator=torch.Generator().manual_seed(rows * length))
    if padded:
        tokens[0, :2] = 0
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def compiled(model, **options):
    """A plain copy of the model, and its pipeline."""
    return copy.deepcopy(model), pipecompile.compile(model, **OPTIONS | options)


def assert_generates_as(reference, generator, inputs=None, **settings):
    """The tokens and every step's logits. Returns both results."""
    settings = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True} | settings
    results = []
    for each in (generator, reference):
        torch.manual_seed(5)
        results.append(each.generate(**inputs or prompts(), **settings))
    assert results[0].sequences.tolist() == results[1].sequences.tolist()
    torch.testing.assert_close(results[0].logits, results[1].logits, rtol=1e-3, atol=1e-4)
    return results
