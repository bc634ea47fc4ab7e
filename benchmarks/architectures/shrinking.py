"""Make the config of any transformers model small, by the names of its fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import transformers

VOCAB = 160
_SMALL = {
    VOCAB: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim lru_width image_size",
    96: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim dff d_inner ffn_hidden_size hidden_dim "
    "intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank",
    16: "head_dim d_kv d_head v_head_dim kv_channels linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size "
    "chunk_size",
    4: "num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_heads attention_heads "
    "encoder_attention_heads decoder_attention_heads num_key_value_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads",
    2: "encoder_layers decoder_layers num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk moe_k "
    "eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_FURTHER = {
    VOCAB: "unpadded_vocab_size",
    128: "num_position_embeddings",
    64: "out_hidden_size output_dim vision_output_dim projector_input_dim projector_output_dim projector_hidden_size "
    "projection_dim projection_size encoder_hidden_size text_hidden_size output_hidden_size image_text_hidden_size "
    "mamba_d_ssm width",
    96: "mlp_dim projection_intermediate_size adapter_intermediate_size speech_encoder_intermediate_size "
    "t2u_encoder_ffn_dim t2u_decoder_ffn_dim expert_ffn_hidden_size prefix_dense_intermediate_size",
    32: "classifier_proj_size moe_shared_expert_intermediate_size subsampling_conv_channels conv_channels "
    "o_lora_rank expert_intermediate_size shared_experts_intermediate_size",
    16: "patch_size index_head_dim global_head_dim linear_head_dim mamba_head_dim mamba_d_head max_source_positions "
    "swa_head_dim num_conv_pos_embeddings mm_tokens_per_image",
    8: "mamba_n_heads mamba_num_heads index_topk",
    4: "depth index_n_heads linear_num_heads num_query_tokens num_conv_pos_embedding_groups zero_expert_num "
    "swa_num_attention_heads swa_num_key_value_heads index_num_heads speech_encoder_attention_heads "
    "encoder_num_attention_heads decoder_num_attention_heads",
    2: "n_groups o_groups top_k_experts moe_top_k speech_encoder_layers encoder_num_hidden_layers "
    "decoder_num_hidden_layers",
}

GENERIC = {name: size for size, names in _SMALL.items() for name in names.split()}
"""It suits most text models."""
FURTHER = GENERIC | {name: size for size, names in _FURTHER.items() for name in names.split()}
"""For the others. With it the lists in a config shrink too."""
SHALLOW = FURTHER | dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"), 2)

IMAGE_TOKEN = 3
_NEEDED = ("vocab_size", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
"""Some configs leave these at None, with which their models fail."""
_WIDTHS = ("conv_dim", "hidden_sizes", "embed_dims", "conv_channels")


def shrunk(config_class: type, sizes: Mapping[str, int], changes: Mapping[str, Any]) -> Any:
    """Sizes are made small, and dropout is off so that results can be compared. Layer drop stays as it is.

    `changes` has the last word, in every nested config that has such a field.
    """
    default, given = config_class(), {}
    for field in dataclasses.fields(config_class):
        name = field.name
        stored = vars(default).get(default.attribute_map.get(name, name))  # getattr raises for one that varies by layer
        value = getattr(default, name, None) if sizes is GENERIC else stored
        if name in changes:
            given[name] = changes[name]
        elif isinstance(value, transformers.PreTrainedConfig):
            given[name] = shrunk(type(value), sizes, changes)
        elif name in sizes and (type(value) is int or name in ("pad_token_id", "decoder_start_token_id")):
            given[name] = sizes[name]
        elif type(value) is float and "layerdrop" not in name and ("drop" in name or "jitter" in name):
            given[name] = 0.0
        elif sizes is not GENERIC and (smaller := _smaller(name, value, sizes)) is not None:
            given[name] = smaller
    config = config_class(**given)
    if sizes is not GENERIC:
        _complete(config)
    return config


def _smaller(name: str, value: Any, sizes: Mapping[str, int]) -> Any:
    """For the fields that are not plain sizes. None leaves one as it is."""
    if name in ("image_token_id", "image_token_index"):
        return IMAGE_TOKEN
    if name.endswith(("_token_id", "_token_index")) and type(value) is int and value >= VOCAB:
        return 4
    if name == "vision_feature_layer":
        return -1 if type(value) is int else [-1]
    if name == "deepstack_visual_indexes":
        return [0]
    if name == "image_grid_pinpoints":
        return [[sizes["image_size"]] * 2]
    if name in ("image_size", "patch_size") and isinstance(value, (list, tuple)):
        return [sizes[name]] * len(value)
    if name in _WIDTHS and isinstance(value, (list, tuple)):
        return [32] * len(value)
    if name == "depths" and isinstance(value, (list, tuple)):
        return [1] * len(value)
    if value is None and name in _NEEDED:
        return sizes[name]
    return None


def _complete(config: Any) -> None:
    """Set what a published config has and the class's defaults lack."""
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 1
    rope = getattr(config, "rope_parameters", None)
    if isinstance(rope, dict) and "rope_theta" in rope and hasattr(config, "vocab_size"):
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        pairs = int(head * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs // 3 + (axis < pairs % 3) for axis in range(3)]
