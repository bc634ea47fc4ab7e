"""What we rely on in transformers' vision towers."""

import torch

from pipecompile.compat import vision
from tests.support.image_text import qwen


def test_an_attention_module_hands_all_segments_to_our_function():
    model = qwen("Qwen2VL")
    attention = model.model.visual.blocks[0].attn
    assert [kind for kind in vision.library_classes(model) if vision.takes_segments(kind)] == [type(attention)]
    assert vision.has_plain_attention(attention)
    config, bounds, calls = attention.config, torch.tensor([0, 2, 5], dtype=torch.int32), []

    def attend(module, query, key, value, **options):
        calls.append(options["cu_seq_lens_q"])
        return value.transpose(1, 2), None

    with vision.attending_with(attention, attend):
        attention(torch.randn(5, 16), bounds, position_embeddings=(torch.ones(5, 8), torch.zeros(5, 8)))
    assert len(calls) == 1 and calls[0] is bounds
    assert attention.config is config and vision.has_plain_attention(attention)
