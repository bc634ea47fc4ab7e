"""The operators of ragged inputs, against what they stand for."""

import pytest
import torch
from torch.nn import functional as F

from pipecompile.capture.host import segments_stay_in_rows, shifts_stay_in_rows
from pipecompile.capture.segments import starts_of
from pipecompile.compat.execution import without_autograd
from pipecompile.ops.ragged import fill_placeholders, segment_attention, segment_attention_backward
from pipecompile.ops.unless_empty import UNLESS_EMPTY

aten = torch.ops.aten


@pytest.mark.parametrize("lengths", [[2, 2, 3, 1, 1], [4], []])
def test_segment_attention_is_attention_under_a_mask_of_blocks(lengths):
    lengths = torch.tensor(lengths, dtype=torch.long)
    starts, segments = starts_of(F.pad(lengths.cumsum(0), (1, 0))), torch.repeat_interleave(lengths)
    operands = [torch.randn(len(segments), 2, 4, requires_grad=True) for _ in range(3)]
    q, k, v = (operand.transpose(0, 1) for operand in operands)
    scores = (0.3 * q @ k.mT).masked_fill(segments[:, None] != segments, -torch.inf)
    expected = (scores.softmax(-1) @ v).transpose(0, 1)
    gradient = torch.randn_like(expected)

    torch.testing.assert_close(segment_attention(*operands, starts, 0.3, 1), expected)
    with torch.no_grad(), without_autograd():  # as on a rank
        gradients = segment_attention_backward(gradient, *operands, starts, 0.3, 1)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, operands, gradient))


def test_fill_placeholders_is_an_assignment_by_mask():
    mask = torch.tensor([[True, False, True], [False, False, True]])
    target, features = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 4), (3, 4)))
    torch.testing.assert_close(fill_placeholders(target, mask, features), target.index_put((mask,), features))
    assert torch.autograd.gradcheck(lambda *floats: fill_placeholders(floats[0], mask, floats[1]), (target, features))


def test_what_reaches_into_another_row_is_noticed():
    starts = starts_of(torch.tensor([0, 2, 5]))
    assert segments_stay_in_rows(starts, [2, 0, 3, 0])
    assert not segments_stay_in_rows(starts, [3, 2])
    shifts = torch.tensor([1, 0, 4, 2, 3]) - torch.arange(5)
    assert shifts_stay_in_rows(shifts, [2, 0, 3])
    assert not shifts_stay_in_rows(shifts, [3, 2])


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_cudas_attention_is_skipped_without_samples(kernel):
    """These kernels do not exist on the CPU, so a call that reached one would raise."""
    q = torch.empty(0, 2, 5, 8, dtype=torch.bfloat16)
    options = () if kernel == "flash" else (None, True)
    twin = UNLESS_EMPTY[getattr(aten, f"_scaled_dot_product_{kernel}_attention").default]
    assert twin(q, q, q, *options)[0].shape == q.shape
