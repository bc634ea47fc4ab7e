"""transformers' models with layer drop and SpecAugment on, against eager with the same seeds."""

import pytest
import torch
import transformers as tf

from tests.support.draws import assert_seeded_steps_match
from tests.support.eager import compile_with_reference

pytestmark = [pytest.mark.models, pytest.mark.slow]


def padded(rows, length):
    return (torch.arange(length) < torch.linspace(length, 0.7 * length, rows)[:, None]).long()


def assert_pipelined(model, **batch):
    pipe, reference = compile_with_reference(model.train(), 2, microbatches=2, schedule="zero_bubble")
    assert len(assert_seeded_steps_match(pipe, reference, steps=6, tolerance=2e-3, **batch)) > 2
    joint = pipe._session.latest.staged.trace.joint
    assert (pipe._compiler.traces, joint.eager, joint.coupled) == (1, {}, None)


def test_wav2vec2():
    config = tf.Wav2Vec2Config(
        **{"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2},
        **{"conv_dim": [8], "conv_kernel": [4], "conv_stride": [2]},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        **dict.fromkeys(["hidden_dropout", "attention_dropout", "activation_dropout", "final_dropout"], 0.0),
        **{"layerdrop": 0.5, "mask_time_length": 3, "mask_feature_prob": 0.2, "mask_feature_length": 2},
    )
    model = tf.Wav2Vec2ForCTC(config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    labels = torch.randint(1, 30, (4, 3))
    assert_pipelined(model, input_values=torch.randn(4, 60), attention_mask=padded(4, 60), labels=labels)


def test_m2m_100():
    config = tf.M2M100Config(
        **{"vocab_size": 32, "d_model": 16, "dropout": 0.0, "attention_dropout": 0.0},
        **{f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")},
        **{"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5},
    )
    tokens = torch.randint(3, 32, (4, 6))
    model = tf.M2M100ForConditionalGeneration(config)
    assert_pipelined(model, input_ids=tokens, attention_mask=padded(4, 6), labels=tokens.flip(1))
