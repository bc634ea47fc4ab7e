"""Tiny random-initialised transformers models that return a loss. No downloads.

``model, inputs = ZOO[name]()``; ``model(**inputs).loss`` is a scalar.
Every builder takes ``batch`` and ``seq`` (image models ignore ``seq``), is
deterministic, and accepts config overrides as keyword arguments. Rows are padded
unevenly, so a mean of per-microbatch means differs from the full-batch loss.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as tf

Inputs = dict[str, Any]
Case = tuple[torch.nn.Module, Inputs]

VOCAB, HIDDEN, FFN, LAYERS, HEADS = 128, 32, 64, 4, 4
PAD, BOS, EOS, IMAGE_TOKEN = 0, 1, 2, 3
IMAGE, PATCH, CLASSES = 32, 8, 10


# ---------------------------------------------------------------- inputs


def _padded_tokens(batch: int, seq: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Right-padded ids and mask. Row 0 is full, later rows are ever shorter."""
    lengths = torch.linspace(seq, seq // 2, batch).long()
    mask = (torch.arange(seq) < lengths[:, None]).long()
    ids = torch.randint(IMAGE_TOKEN + 1, VOCAB, (batch, seq))
    return ids.masked_fill(mask == 0, PAD), mask


def causal_inputs(batch: int, seq: int) -> Inputs:
    ids, mask = _padded_tokens(batch, seq)
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, :2] = -100  # a prompt that is not trained on
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def masked_inputs(batch: int, seq: int) -> Inputs:
    ids, mask = _padded_tokens(batch, seq)
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, ::2] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def _target(batch: int, seq: int) -> torch.Tensor:
    ids, mask = _padded_tokens(batch, seq - 4)
    return ids.masked_fill(mask == 0, -100)


def seq2seq_inputs(batch: int, seq: int) -> Inputs:
    ids, mask = _padded_tokens(batch, seq)
    return {"input_ids": ids, "attention_mask": mask, "labels": _target(batch, seq)}


def whisper_inputs(batch: int, seq: int) -> Inputs:
    return {"input_features": torch.randn(batch, 16, 32), "labels": _target(batch, seq)}


def _pixels(batch: int) -> torch.Tensor:
    return torch.randn(batch, 3, IMAGE, IMAGE)


def image_inputs(batch: int, seq: int) -> Inputs:
    return {"pixel_values": _pixels(batch), "labels": torch.randint(CLASSES, (batch,))}


def clip_inputs(batch: int, seq: int) -> Inputs:
    ids, mask = _padded_tokens(batch, seq)
    ids[torch.arange(batch), mask.sum(1) - 1] = VOCAB - 1  # end of text
    return {"input_ids": ids, "attention_mask": mask, "pixel_values": _pixels(batch), "return_loss": True}


def ctc_inputs(batch: int, seq: int) -> Inputs:
    _, mask = _padded_tokens(batch, seq * 40)
    audio = torch.randn(batch, seq * 40) * mask
    return {"input_values": audio, "attention_mask": mask, "labels": _target(batch, seq)}


# ---------------------------------------------------------------- configs


def _make_deterministic(config: tf.PreTrainedConfig) -> None:
    """Zero every dropout-like rate and turn the cache off, in sub-configs too."""
    for key, value in list(vars(config).items()):
        if isinstance(value, tf.PreTrainedConfig):
            _make_deterministic(value)
        elif key == "use_cache":
            config.use_cache = False
        elif isinstance(value, float) and ("drop" in key or "jitter" in key):
            setattr(config, key, 0.0)


def _build(
    model_class: str,
    make_inputs: Callable[[int, int], Inputs],
    settings: dict[str, Any],
    batch: int = 4,
    seq: int = 16,
    **overrides: Any,
) -> Case:
    cls = getattr(tf, model_class)
    settings = {k: dict(v) if isinstance(v, dict) else v for k, v in settings.items()}
    config = cls.config_class(**{**settings, **overrides})
    _make_deterministic(config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = cls(config).train()
        torch.manual_seed(1)
        with torch.device("cpu"):  # real inputs even for a meta-device model
            return model, make_inputs(batch, seq)


def _case(model_class: str, make_inputs: Callable[[int, int], Inputs], *parts: dict[str, Any], **extra: Any):
    settings = {k: v for part in (*parts, extra) for k, v in part.items()}
    return partial(_build, model_class, make_inputs, settings)


TOKENS = dict(vocab_size=VOCAB, pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS)
STACK = dict(hidden_size=HIDDEN, num_hidden_layers=LAYERS, num_attention_heads=HEADS)
BLOCKS = dict(STACK, intermediate_size=FFN)
TEXT = dict(TOKENS, **BLOCKS, max_position_embeddings=64)
GQA = dict(TEXT, num_key_value_heads=2)
VISION = dict(BLOCKS, image_size=IMAGE, patch_size=PATCH)
SSM = dict(TOKENS, hidden_size=HIDDEN, num_hidden_layers=LAYERS, state_size=8)
ENC_DEC = dict(
    TOKENS, d_model=HIDDEN, decoder_start_token_id=BOS,
    encoder_layers=LAYERS, encoder_attention_heads=HEADS, encoder_ffn_dim=FFN,
    decoder_layers=LAYERS, decoder_attention_heads=HEADS, decoder_ffn_dim=FFN,
)  # fmt: skip
ROUTED = dict(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, n_group=2, topk_group=1)

# fmt: off
ZOO: dict[str, Callable[..., Case]] = {
    # Dense decoders
    "gpt2": _case("GPT2LMHeadModel", causal_inputs, TOKENS, n_embd=HIDDEN, n_layer=LAYERS, n_head=HEADS,
                  n_positions=64),
    "llama": _case("LlamaForCausalLM", causal_inputs, GQA),
    "qwen2": _case("Qwen2ForCausalLM", causal_inputs, GQA),
    "gemma": _case("GemmaForCausalLM", causal_inputs, GQA, head_dim=8),
    "gemma2": _case("Gemma2ForCausalLM", causal_inputs, GQA, head_dim=8, sliding_window=8),
    "mistral": _case("MistralForCausalLM", causal_inputs, GQA, sliding_window=8),
    "opt": _case("OPTForCausalLM", causal_inputs, TOKENS, STACK, ffn_dim=FFN, word_embed_proj_dim=HIDDEN,
                 max_position_embeddings=64),
    "gpt_neox": _case("GPTNeoXForCausalLM", causal_inputs, TEXT),
    # Mixture of experts
    "mixtral": _case("MixtralForCausalLM", causal_inputs, GQA, num_local_experts=4, num_experts_per_tok=2),
    "deepseek_v3": _case("DeepseekV3ForCausalLM", causal_inputs, TEXT, ROUTED, num_key_value_heads=HEADS,
                         first_k_dense_replace=1, q_lora_rank=16, kv_lora_rank=16,
                         qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=8),
    # State space and hybrids
    "nemotron_h": _case("NemotronHForCausalLM", causal_inputs, TOKENS, ROUTED, hidden_size=HIDDEN,
                        intermediate_size=FFN, num_attention_heads=HEADS, num_key_value_heads=2, head_dim=8,
                        layers_block_type=["mamba", "moe", "attention", "mamba"],
                        mamba_num_heads=8, mamba_head_dim=8, ssm_state_size=8, n_groups=2, chunk_size=8,
                        moe_shared_expert_intermediate_size=32, use_mamba_kernels=False),
    "mamba": _case("MambaForCausalLM", causal_inputs, SSM),
    "mamba2": _case("Mamba2ForCausalLM", causal_inputs, SSM, num_heads=8, head_dim=8, n_groups=2, chunk_size=8),
    # Encoders
    "bert": _case("BertForMaskedLM", masked_inputs, TEXT),
    "distilbert": _case("DistilBertForMaskedLM", masked_inputs, TOKENS, dim=HIDDEN, hidden_dim=FFN,
                        n_layers=LAYERS, n_heads=HEADS, max_position_embeddings=64),
    # Encoder-decoders
    "t5": _case("T5ForConditionalGeneration", seq2seq_inputs, TOKENS, d_model=HIDDEN, d_kv=8, d_ff=FFN,
                num_layers=LAYERS, num_heads=HEADS, decoder_start_token_id=PAD),
    "whisper": _case("WhisperForConditionalGeneration", whisper_inputs, ENC_DEC, num_mel_bins=16,
                     max_source_positions=16, max_target_positions=64, begin_suppress_tokens=None),
    # Vision
    "vit": _case("ViTForImageClassification", image_inputs, VISION, num_labels=CLASSES),
    "convnext": _case("ConvNextForImageClassification", image_inputs, hidden_sizes=[16, 16, 32, 32],
                      depths=[1] * 4, layer_scale_init_value=0.5, num_labels=CLASSES),
    "resnet": _case("ResNetForImageClassification", image_inputs, embedding_size=16, hidden_sizes=[16, 16, 32, 32],
                    depths=[1] * 4, layer_type="basic", num_labels=CLASSES),
    # Multimodal and audio
    "clip": _case("CLIPModel", clip_inputs, text_config=TEXT, vision_config=VISION, projection_dim=HIDDEN),
    "wav2vec2": _case("Wav2Vec2ForCTC", ctc_inputs, TOKENS, BLOCKS, conv_dim=[16, 16], conv_stride=[4, 2],
                      conv_kernel=[8, 4], num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2,
                      mask_time_prob=0.0),
}
# fmt: on
