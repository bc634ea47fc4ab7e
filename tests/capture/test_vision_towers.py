"""Stock image-text models of transformers, with images of varying number and size."""

import sys

import pytest
import torch

import pipecompile
from tests.support import image_text
from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.image_text import grid_batch, qwen, square_batch, with_videos
from tests.support.versions import HAS_IMAGE_OUTPUTS

pytestmark = pytest.mark.models
needs_image_outputs = pytest.mark.skipif(not HAS_IMAGE_OUTPUTS, reason="needs a newer transformers")

IMAGES = [[1, 1, 1, 1], [0, 0, 1, 1], [0, 2, 1, 2]]
GRIDS = [
    [[(2, 2)], [(4, 2)], [(4, 4)], [(2, 4)]],
    [[], [(6, 6), (2, 4)], [], [(4, 2)]],
    [[(2, 2), (2, 2), (2, 6)], [], [(6, 4)], [(4, 4), (2, 2)]],
]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def pipelined(model, **options):
    return compile_with_reference(model, 2, microbatches=4, schedule="1f1b", hardware="a100", **options)


def assert_one_trace_serves(pipe, reference, batches):
    for batch in batches:
        assert_step_matches(pipe, reference, **batch)
        assert pipe.plan.microbatches == 4
    assert pipe._session.latest.staged.trace.joint.coupled is None
    assert pipe._compiler.traces == 1


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (image_text.llava, square_batch),
        slow(image_text.gemma3, image_text.gemma3_batch),
        slow(image_text.idefics3, image_text.padded_batch),
    ],
)
def test_any_number_of_images(model, batch):
    assert_one_trace_serves(*pipelined(model()), map(batch, IMAGES))


@pytest.mark.parametrize("family", ["Qwen2VL", slow("Qwen2_5_VL")])
def test_any_sizes_of_images(family):
    model = qwen(family)
    source, tower = sys.modules[type(model).__module__], type(model.model.visual.blocks[0].attn)
    before = source.get_vision_position_ids, tower.forward, "list" in vars(source)
    assert_one_trace_serves(*pipelined(model, split_at=["model.visual.merger"]), map(grid_batch, GRIDS))
    assert (source.get_vision_position_ids, tower.forward, "list" in vars(source)) == before


@pytest.mark.slow
def test_images_and_videos_meet_in_deep_layers():
    batches = [with_videos(grid_batch(GRIDS[0], 30), [0, 2]), with_videos(grid_batch(GRIDS[1], 30), [0, 1, 2])]
    assert_one_trace_serves(*pipelined(qwen("Qwen3VL")), batches)


@pytest.mark.slow
@needs_image_outputs
def test_a_forward_call_returns_each_images_features():
    pipe, reference = pipelined(qwen("Qwen3VL").eval())
    for grids in GRIDS[:2]:
        batch = grid_batch(grids)
        del batch["labels"]
        actual, expected = pipe(**batch), reference(**batch)
        torch.testing.assert_close(actual.logits, expected.logits)
        torch.testing.assert_close(dict(actual.image_outputs), dict(expected.image_outputs))
    assert pipe._compiler.traces == 1


@pytest.mark.slow
@needs_image_outputs
def test_a_loss_that_reads_each_images_features_gets_the_real_pieces():
    def loss_fn(output, target):
        return output.loss + output.image_outputs.pooler_output[1].square().mean()

    pipe, reference = pipelined(image_text.llava(), loss_fn=loss_fn)
    with pytest.warns(pipecompile.PipeCompileWarning, match="'pixel_values' cannot be shared out"):
        assert_step_matches(pipe, reference, loss_fn=loss_fn, target=None, **square_batch([0, 2, 1, 0]))
