"""What each pass of optimize/ does to a small graph."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from pipecompile.ir.graph import TensorType, amend, body, info
from pipecompile.passes import fuse_accumulation, fuse_rms_norm, hoist_casts, keep_alignment, share_masks, trim_backward
from tests.support.passes import Function, assert_rewrites, graph_before


def normalized(model, x):
    h = x * model.w
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 0.5)).sum()


def test_fuse_rms_norm_uses_one_kernel_each_way():
    joint = graph_before(fuse_rms_norm, Function(normalized, w=[4]), torch.randn(3, 4))
    for node in body(joint.graph):  # only CUDA has the kernel
        if isinstance(info(node).type, TensorType):
            amend(node, type=replace(info(node).type, device=torch.device("cuda")))
    assert_rewrites(
        fuse_rms_norm,
        joint,
        before="""
            F: v0 = mul(input(x), weight(w))
            F: v1 = rsqrt(add(mean(pow(v0, 2), [-1], True), 0.5))
            F: output(0, sum(mul(v0, v1)))
            B: v2 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: v3 = mul(mul(sum(mul(v2, v0), [1], True), -0.5), pow(v1, 3))
            B: v4 = mul(div(expand(v3, [b, 4]), 4), mul(pow(v0, 1.0), 2.0))
            B: v5 = sum(mul(add(mul(v2, v1), v4), input(x)), [0], True)
            B: accumulate(w, reshape(v5, [4]))
        """,
        after="""
            F: v0 = mul(input(x), weight(w))
            F: v1 = _fused_rms_norm(v0, [4], None, 0.5)
            F: v2 = v1[1]
            F: output(0, sum(v1[0]))
            B: v3 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: v4 = _fused_rms_norm_backward(v3, v0, [4], v2, None, [True, False])
            B: v5 = reshape(sum(mul(v4[0], input(x)), [0], True), [4])
            B: accumulate(w, v5)
        """,
    )


def test_share_masks_makes_a_mask_once_for_each_phase():
    def twice(model, x):
        h = (x * model.w).masked_fill(x < 0, 0)
        return h.masked_fill(x < 0, 1).exp().sum()

    joint = graph_before(share_masks, Function(twice, w=[]), torch.randn(3, 2, 4, 4))
    assert_rewrites(
        share_masks,
        joint,
        before="""
            F: v0 = lt(input(x), 0)
            F: v1 = lt(input(x), 0)
            F: v2 = masked_fill(masked_fill(mul(input(x), weight(w)), v0, 0), v1, 1)
            F: v3 = exp(v2)
            F: output(0, sum(v3))
            B: v4 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 2, 4, 4])
            B: v5 = masked_fill(masked_fill(mul(v4, v3), v1, 0), v0, 0)
            B: accumulate(w, sum(mul(v5, input(x))))
        """,
        after="""
            F: v0 = lt(input(x), 0)
            F: v1 = masked_fill(masked_fill(mul(input(x), weight(w)), v0, 0), v0, 1)
            F: v2 = exp(v1)
            F: output(0, sum(v2))
            B: v3 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 2, 4, 4])
            B: v4 = lt(input(x), 0)
            B: v5 = masked_fill(masked_fill(mul(v3, v2), v4, 0), v4, 0)
            B: accumulate(w, sum(mul(v5, input(x))))
        """,
    )


def test_trim_backward_does_not_expand_the_derivative_of_a_mean():
    joint = graph_before(trim_backward, Function(normalized, w=[4]), torch.randn(3, 4))
    assert_rewrites(
        trim_backward,
        joint,
        phases="B W",
        before="""
            B: v2 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: v3 = mul(mul(sum(mul(v2, v0), [1], True), -0.5), pow(v1, 3))
            B: v4 = mul(div(expand(v3, [b, 4]), 4), mul(pow(v0, 1.0), 2.0))
            B: v5 = sum(mul(add(mul(v2, v1), v4), input(x)), [0], True)
            B: accumulate(w, reshape(v5, [4]))
        """,
        after="""
            B: v2 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: v3 = mul(mul(sum(mul(v2, v0), [1], True), -0.5), pow(v1, 3))
            B: v4 = addcmul(mul(v2, v1), v0, mul(div(v3, 4), 2.0))
            B: v5 = reshape(sum(mul(v4, input(x)), [0], True), [4])
            B: accumulate(w, v5)
        """,
    )


def test_keep_alignment_takes_a_narrow_view_at_the_kernel():
    def attend(model, x):
        narrow = (x * model.w)[..., :3]
        value = narrow.sin()
        return F.scaled_dot_product_attention(narrow, value, value).sum()

    joint = graph_before(keep_alignment, Function(attend, w=[]), torch.randn(5, 1, 2, 4), training=False)
    assert_rewrites(
        keep_alignment,
        joint,
        before="""
            F: v0 = slice(mul(input(x), weight(w)), 3, 0, 3)
            F: v1 = sin(v0)
            F: v2 = _scaled_dot_product_flash_attention_for_cpu(v0, v1, v1)
            F: output(0, sum(v2[0]))
        """,
        after="""
            F: v0 = mul(input(x), weight(w))
            F: v1 = sin(slice(v0, 3, 0, 3))
            F: v2 = _scaled_dot_product_flash_attention_for_cpu(slice(v0, 3, 0, 3), v1, v1)
            F: output(0, sum(v2[0]))
        """,
    )


def test_fuse_accumulation_adds_into_the_gradient_in_place():
    joint = graph_before(fuse_accumulation, Function(lambda m, x: (x @ m.w).sum(), w=[4, 4]), torch.randn(3, 4))
    assert_rewrites(
        fuse_accumulation,
        joint,
        phases="B W",
        before="""
            B: v0 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: accumulate(w, mm(t(input(x)), v0))
        """,
        after="""
            B: v0 = expand(_to_copy(input(loss.grad), dtype=float32), [b, 4])
            B: addmm_(grad(w), t(input(x)), v0)
        """,
    )


def test_hoist_casts_reads_a_weight_in_the_dtype_of_its_use():
    model = Function(lambda m, x: (x @ m.w).sum(), w=[4, 4])
    joint = graph_before(hoist_casts, model, torch.randn(3, 4).bfloat16(), autocast=torch.bfloat16)
    assert_rewrites(
        hoist_casts,
        joint,
        phases="F",
        before="""
            F: v0 = mm(input(x), _to_copy(weight(w), dtype=bfloat16))
            F: output(0, sum(v0))
        """,
        after="""
            F: output(0, sum(mm(input(x), weight(w, dtype=bfloat16))))
        """,
    )
