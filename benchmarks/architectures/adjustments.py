"""The fields that an architecture's small config needs besides those that shrink by their names."""

from __future__ import annotations

from typing import Any

_MAMBA_AND_ATTENTION = ["linear_attention", "full_attention"] * 2
_BY_NAMES: dict[str, dict[str, Any]] = {
    # Hybrids, which in four layers would otherwise have no attention
    "bailing_hybrid": dict(layer_group_size=2),
    "bamba": dict(attn_layer_indices=[1, 3]),
    "granitemoehybrid": dict(layer_types=_MAMBA_AND_ATTENTION),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "kimi_linear": dict(layer_types=_MAMBA_AND_ATTENTION),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "zamba": dict(layers_block_type=["linear_attention", "hybrid"] * 2),
    "zamba2": dict(layers_block_type=["linear_attention", "hybrid"] * 2),
    # Other text models
    "dory": dict(n_input_layers=1, n_output_layers=1),
    "dots1": dict(n_shared_experts=1),
    "gpt_neo": dict(num_layers=4, attention_types=[[["global", "local"], 2]]),
    "glm5_next": dict(index_kpool=2, qk_rope_head_dim=0, head_dim=0),
    "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl ministral": dict(head_dim=16),
    "longcat_flash": dict(num_layers=2, head_dim=8),
    "luke": dict(entity_vocab_size=10),
    "qwen4_exp qwen4_exp_text": dict(
        ngram_vocab_size_base=200,
        indexer_n_heads=2,
        indexer_kv_heads=1,
        indexer_head_dim=16,
        indexer_budget=8,
        indexer_compress_ratio=2,
    ),
    "roc_bert": dict(shape_vocab_size=10, pronunciation_vocab_size=10, shape_embed_dim=8, pronunciation_embed_dim=8),
    "xmod": dict(default_language="en_XX"),
    # Images and sound
    "audio-spectrogram-transformer": dict(max_length=64, num_mel_bins=32),
    "bit": dict(num_groups=4),
    "convnext convnextv2": dict(patch_size=4),
    "cvt": dict(embed_dim=[16, 24, 48], depth=[1, 1, 1], drop_path_rate=[0.0] * 3, patch_sizes=[7, 3, 3]),
    "donut-swin swin swinv2": dict(embed_dim=12, patch_size=2, window_size=4),
    "efficientnet": dict(width_coefficient=0.25, depth_coefficient=0.25, hidden_dim=320),
    "hiera": dict(image_size=[224, 224], patch_size=[7, 7], embed_dim=8),
    "llama4": dict(intermediate_size=256),
    "pvt": dict(num_attention_heads=[1, 2, 2, 4]),
}
ADJUSTMENTS = {name: changes for names, changes in _BY_NAMES.items() for name in names.split()}
