"""Stock image-text models of transformers, with images of varying number and size."""

import pytest

from tests.support.eager import assert_step_matches, compile_with_reference
from tests.support.image_text import gemma3, gemma3_batch, grid_batch, llava, qwen, square_batch

pytestmark = pytest.mark.models

IMAGES = [[1, 1, 1, 1], [0, 0, 1, 1], [2, 0, 0, 2], [0, 2, 1, 2]]
GRIDS = [
    [[(2, 2)], [(4, 2)], [(4, 4)], [(2, 4)]],
    [[], [(6, 6), (2, 4)], [], [(4, 2)]],
    [[(2, 2), (2, 2), (2, 6)], [], [(6, 4)], [(4, 4), (2, 2)]],
]


def pipelined(model, **options):
    return compile_with_reference(model, 2, **{"microbatches": 4, "schedule": "1f1b", "hardware": "a100", **options})


def assert_all_match(pipe, reference, batches):
    for batch in batches:
        assert_step_matches(pipe, reference, **batch)
        assert pipe.plan.microbatches > 1


@pytest.mark.parametrize(
    ("model", "batch"), [(llava, square_batch), pytest.param(gemma3, gemma3_batch, marks=pytest.mark.slow)]
)
def test_one_trace_serves_any_number_of_images(model, batch):
    pipe, reference = pipelined(model())
    assert_all_match(pipe, reference, map(batch, IMAGES))
    assert pipe._compiler.traces == 1


@pytest.mark.parametrize(
    "family",
    [pytest.param("Qwen2VL", marks=pytest.mark.slow), pytest.param("Qwen2_5_VL", marks=pytest.mark.slow), "Qwen3VL"],
)
def test_one_trace_serves_any_sizes_of_images(family):
    pipe, reference = pipelined(qwen(family))
    assert_all_match(pipe, reference, map(grid_batch, GRIDS))
    assert pipe._compiler.traces == 1
