"""`flex_attention` gives eager's results on several micro-batches, with the fused kernel wherever that can serve."""

import copy
import math
from functools import lru_cache, partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
    or_masks,
)
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import pipecompile
from pipecompile.capture.masks import MaskCondition
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import body, ctx_op, operands, result_types
from pipecompile.ir.operators import arguments, op_name
from tests.support.eager import assert_same_tensors, eager_step, gradients_of
from tests.support.flex import HEADS, WIDTH, FlexNet, causal, documents, unfused_flex, within
from tests.support.onnx_chain import check_files, run_chain
from tests.support.sweeps import cases, sweep
from tests.support.zoo import causal_inputs

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore:_compile flag:DeprecationWarning")]

compiled_flex = torch.compile(flex_attention)


def blocks_for(mask_mod, q, heads=None, **options):
    return create_block_mask(mask_mod, q.shape[0], heads, q.shape[2], q.shape[2], device=q.device, **options)


def batch(rows=6, length=12):
    return {"x": torch.randn(rows, length, WIDTH), "document": documents(rows, length)}


def check(model, *batches, reference=None, tolerance=1e-4, **options):
    reference = copy.deepcopy(model) if reference is None else reference
    reference.load_state_dict(model.state_dict())
    pipe = pipecompile.compile(model, 2, microbatches=3, hardware="a100", **options)
    for inputs in batches:
        loss = pipe.step(**inputs)
        with unfused_flex():
            expected = eager_step(reference, **inputs)
        torch.testing.assert_close(loss, expected, rtol=tolerance, atol=0)
        assert_same_tensors(pipe.gradients(), gradients_of(reference), tolerance)
    assert pipe.plan.microbatches == 3 and joint_of(pipe).coupled is None
    return pipe


def joint_of(pipe):
    return pipe._inspected().staged.trace.joint


def kernels(pipe):
    """How the layers compute attention."""
    found = set()
    for node in body(joint_of(pipe).graph):
        if op_name(node).startswith("_scaled_dot_product") and not op_name(node).endswith("backward"):
            given = arguments(node)
            has_mask = given.get("attn_mask", given.get("attn_bias")) is not None
            found.add("causal" if given["is_causal"] else "masked" if has_mask else "full")
        elif op_name(node) == "_safe_softmax":
            found.add("scores")
    return found


def masked(make_mod, heads=None, **options):
    def attend(net, q, k, v, document):
        return flex_attention(q, k, v, block_mask=blocks_for(make_mod(document), q, heads), **options)

    return attend


def window(b, h, q, k):
    return q - k < 4


def prefix(document):
    lengths = (document == 0).sum(1)
    return or_masks(causal, lambda b, h, q, k: k < lengths[b])


MASKS = {
    "documents": (masked(within, scale=0.5), "masked"),
    "causal": (masked(lambda document: causal), "causal"),
    "none": (lambda net, q, k, v, document: flex_attention(q, k, v), "full"),
    "a prefix": (masked(prefix), "masked"),
    "blind queries": (masked(lambda document: lambda b, h, q, k: (document[b][q] > 0) & (k <= q)), "masked"),
    "by head": (masked(lambda document: lambda b, h, q, k: (q - k).abs() <= h, heads=HEADS), "masked"),
    "flat": (masked(lambda d: lambda b, h, q, k: d.flatten()[b * d.shape[1] + k] % 2 == 0), "masked"),
    "a negative scale": (masked(lambda document: causal, scale=-0.5), "scores"),
}


@pytest.mark.parametrize("name", cases(MASKS, ["documents", "blind queries"]))
def test_a_mask_made_in_forward_takes_the_fused_kernel_and_one_trace(name):
    attend, kernel = MASKS[name]
    pipe = check(FlexNet(attend), batch(), batch(9, 15), schedule_tokens=False)
    check(FlexNet(attend), batch())
    assert kernels(pipe) == {kernel} and pipe._compiler.traces == 1


def test_a_mask_is_shared_by_the_heads_and_rows_that_it_does_not_read():
    pipe = check(FlexNet(masked(lambda document: and_masks(causal, window))), batch())
    given = [arguments(node) for node in body(joint_of(pipe).graph) if op_name(node).startswith("_scaled_dot")]
    for mask in (call.get("attn_mask", call.get("attn_bias")) for call in given):
        (kind,) = result_types(mask)
        assert all(size == 1 or stride == 0 for size, stride in zip(kind.shape[:2], kind.strides, strict=False))


def with_sinks(net, q, k, v, document):
    y, aux = flex_attention(q, k, v, block_mask=blocks_for(within(document), q), return_aux=AuxRequest(lse=True))
    return y * (aux.lse - net.bias[:, :1]).sigmoid().unsqueeze(-1)


def with_gates(net, q, k, v, document):
    decay = q[..., 0].sigmoid().log().cumsum(-1)
    return flex_attention(q, k, v, lambda s, b, h, i, j: s + decay[b, h, i] - decay[b, h, j], blocks_for(causal, q))


def modified(score_mod):
    def attend(net, q, k, v, document):
        return flex_attention(q, k, v, partial(score_mod, net, document), blocks_for(causal, q))

    return attend


SCORES = {
    "a learned bias": modified(lambda net, document, s, b, h, q, k: s + net.bias[h, q - k]),
    "a bias by row": modified(lambda net, document, s, b, h, q, k: s * net.bias[0][document[b, k]]),
    "hidden keys": modified(lambda net, document, s, b, h, q, k: torch.where(document[b, k] > 0, s, -math.inf)),
    "a product of vectors": modified(
        lambda net, document, s, b, h, q, k: s + (net.bias.detach().T[q] * net.bias.detach().T[k]).sum()
    ),
    "gates": with_gates,
    "sinks": with_sinks,
}


@pytest.mark.parametrize("name", cases(SCORES, ["a learned bias", "sinks"]))
def test_scores_are_exact_and_not_held_for_the_backward_pass(name):
    pipe = check(FlexNet(SCORES[name]), batch(), batch(9, 15), split_at=["projections.1"])
    assert pipe._compiler.traces == 1
    for stage in pipe._inspected().staged.stages:
        forward = next(iter(stage.graphs.values()))
        saved = [kind for node in body(forward) if ctx_op(node) is Op.SAVE for kind in result_types(operands(node)[0])]
        assert not any(
            kind.dtype.is_floating_point and kind.shape[-1:] == kind.shape[-2:-1]
            for kind in saved
            if len(kind.shape) > 2
        )


def test_a_hidden_keys_derivative_may_be_no_number():
    def attend(score_mod):
        return lambda net, q, k, v, document: flex_attention(q, k, v, score_mod, blocks_for(causal, q))

    model = FlexNet(attend(lambda s, b, h, q, k: s * (q - k).sqrt()))
    check(model, batch(), reference=FlexNet(attend(lambda s, b, h, q, k: s * (q - k).abs().sqrt())))


@pytest.mark.parametrize("score_mod", sweep([None, lambda s, b, h, q, k: s.tanh() * (h + 1)], quick=1))
def test_grouped_heads(score_mod):
    check(FlexNet(masked(within, score_mod=score_mod, enable_gqa=True), key_heads=2), batch())


@pytest.mark.slow
def test_keys_that_all_rows_share_and_a_mask_for_other_attention():
    def attend(net, q, k, v, document):
        memory = net.bias.view(1, HEADS, 8, 8)
        blocks = create_block_mask(causal, q.shape[0], None, q.shape[2], 8, device=q.device)
        mask = create_mask(within(document), q.shape[0], 1, q.shape[2], q.shape[2], device=q.device)
        return flex_attention(q, memory, memory, block_mask=blocks) + scaled_dot_product_attention(q, k, v, mask)

    check(FlexNet(attend), batch())


@pytest.mark.slow
@pytest.mark.parametrize(("attend", "reentrant"), [(MASKS["documents"][0], True), (with_gates, False)])
def test_under_a_checkpoint(attend, reentrant):
    def region(net, q, k, v, document):
        return checkpoint(attend, net, q, k, v, document, use_reentrant=reentrant)

    check(FlexNet(region), batch(), reference=FlexNet(attend))


# ---------------------------------------------------------------- masks in the batch


def given(net, q, k, v, mask, score_mod=None):
    return flex_attention(q, k, v, score_mod, mask)


def by_global(document):
    global DOCUMENT
    DOCUMENT = document
    return lambda b, h, q, k: DOCUMENT[b, q] == DOCUMENT[b, k]


def with_mask(make_mod, rows=6, **options):
    x, document = batch(rows).values()
    return {"mask": create_block_mask(make_mod(document), rows, None, 12, 12, device="cpu", **options), "x": x}


def test_new_documents_in_a_given_mask_need_no_new_trace():
    model = FlexNet(given)
    pipe, reference = pipecompile.compile(model, 2, microbatches=3, hardware="a100"), copy.deepcopy(model)
    for rows in (6, 6, 9):
        inputs = with_mask(lambda document: and_masks(by_global(document), window), rows)
        pipe.step(**inputs)
        with unfused_flex():
            eager_step(reference, **inputs)
    assert_same_tensors(pipe.gradients(), gradients_of(reference))
    assert kernels(pipe) == {"masked"} and pipe._compiler.traces == 1


def test_a_given_score_mod_and_a_mask_for_all_rows():
    def inputs():
        weights = torch.randn(6, 12)
        mask = create_block_mask(causal, None, None, 12, 12, device="cpu")
        return {"mask": mask, "x": batch()["x"], "score_mod": lambda s, b, h, q, k: s * weights[b, k]}

    assert check(FlexNet(given), inputs(), inputs())._compiler.traces == 1


@pytest.mark.slow
def test_a_number_that_a_given_mask_captures_is_followed():
    def of_width(width):
        return with_mask(lambda document: lambda b, h, q, k: (q - k).abs() < width)

    assert check(FlexNet(given), of_width(2), of_width(3), of_width(2))._compiler.traces == 2


@pytest.mark.slow
def test_a_mask_that_the_model_holds():
    model = FlexNet(lambda net, q, k, v, document: flex_attention(q, k, v, block_mask=net.mask))
    model.mask = with_mask(within)["mask"]
    check(model, batch())


def test_a_cache_of_masks_is_left_with_no_fake_tensors():
    @lru_cache
    def causal_blocks(length, device):
        return create_block_mask(causal, None, None, length, length, device=device)

    def attend(net, q, k, v, document):
        return compiled_flex(q, k, v, block_mask=causal_blocks(q.shape[2], q.device))

    pipe = check(FlexNet(attend), batch(), batch())
    assert kernels(pipe) == {"causal"} and pipe._compiler.traces == 1


class Branching(nn.Module):
    def forward(self, q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask) if q.isfinite().all() else v


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore::pipecompile.PipeCompileWarning")
def test_a_module_that_runs_eagerly_gets_the_mask():
    model = FlexNet(lambda net, q, k, v, mask: q + net.inner(q.detach(), k.detach(), v.detach(), mask))
    model.inner = Branching()
    pipe, reference = pipecompile.compile(model, 2, hardware="a100"), copy.deepcopy(model)
    for _ in range(2):
        inputs = with_mask(within)
        with unfused_flex():
            torch.testing.assert_close(pipe.step(**inputs), eager_step(reference, **inputs))


# ---------------------------------------------------------------- compiled calls


def diagonal_blocks(rows=6):
    """Blocks of 4: each is causal on the diagonal, and odd rows also see all of the first."""
    counts = torch.ones(rows, 1, 3, dtype=torch.int32)
    indices = torch.tensor([[0, 1, 2], [1, 0, 2], [2, 0, 1]], dtype=torch.int32).expand(rows, 1, 3, 3).contiguous()
    full_counts = (torch.arange(rows)[:, None, None] % 2 * torch.tensor([0, 1, 1])).int()
    return BlockMask.from_kv_blocks(counts, indices, full_counts, torch.zeros_like(indices), 4, causal)


def as_diagonal_blocks(net, q, k, v, mask):
    def mask_mod(b, h, i, j):
        return ((i // 4 == j // 4) & (i >= j)) | ((b % 2 == 1) & (i >= 4) & (j < 4))

    return flex_attention(q, k, v, block_mask=blocks_for(mask_mod, q))


def compiled(net, q, k, v, mask):
    return compiled_flex(q, k, v, block_mask=mask)


@torch.compile
def compiled_checkpoint(net, q, k, v, mask):
    return checkpoint(given, net, q, k, v, mask, use_reentrant=False)


def compiled_once(net, q, k, v, mask):
    attend = flex_attention if torch.compiler.is_compiling() else compiled_flex
    return attend(q, k, v, block_mask=mask)


CALLS = {
    "compiled unless its caller is": (compiled_once, as_diagonal_blocks),
    "compiled": (compiled, as_diagonal_blocks),
    "a compiled checkpoint": (compiled_checkpoint, as_diagonal_blocks),
    "plain": (given, given),
}


@pytest.mark.parametrize("name", cases(CALLS, ["compiled", "plain"]))
def test_only_the_compiled_kernel_obeys_the_blocks(name):
    attend, expected = CALLS[name]
    check(FlexNet(attend), {"x": batch()["x"], "mask": diagonal_blocks()}, reference=FlexNet(expected))


def test_a_plain_call_that_another_function_may_have_chosen_for_the_trace_is_warned_of():
    def choose():
        return flex_attention if torch.compiler.is_compiling() else compiled_flex

    model = FlexNet(lambda net, q, k, v, mask: choose()(q, k, v, block_mask=mask))
    with pytest.warns(pipecompile.PipeCompileWarning, match=r"ignores the lists of blocks. But choose\(\) asks"):
        check(model, {"x": batch()["x"], "mask": diagonal_blocks()}, reference=FlexNet(given))


def test_blocks_that_fit_a_causal_mask_keep_the_causal_kernel():
    pipe = check(FlexNet(compiled), with_mask(lambda document: causal, BLOCK_SIZE=4), reference=FlexNet(given))
    assert kernels(pipe) == {"causal"}


def test_blocks_that_the_model_makes_from_the_same_mask_are_never_computed():
    def attend(net, q, k, v, document):
        return compiled_flex(q, k, v, block_mask=blocks_for(causal, q))

    pipe = check(FlexNet(attend), batch(), reference=FlexNet(MASKS["causal"][0]))
    (condition,) = pipe._inspected().staged.trace.conditions
    assert kernels(pipe) == {"causal"} and isinstance(condition, MaskCondition)


@pytest.mark.slow
def test_blocks_made_for_one_row_apply_to_all():
    def attend(net, q, k, v, document):
        blocks = create_block_mask(lambda b, h, i, j: i + b >= j, None, None, 12, 12, device=q.device, BLOCK_SIZE=4)
        return compiled_flex(q, k, v, block_mask=blocks)

    expected = masked(lambda document: lambda b, h, i, j: (i + b >= j) & (i // 4 >= j // 4))
    check(FlexNet(attend), batch(), reference=FlexNet(expected))


# ---------------------------------------------------------------- libraries, devices and export

SMALL = {
    **{"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False},
}
TRANSFORMERS = {"llama": ({}, "masked"), "gemma2": ({"sliding_window": 4}, "scores")}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    settings, kernel = TRANSFORMERS[name]
    model, reference = (
        transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(name, **SMALL, **settings), attn_implementation=implementation
        )
        for implementation in ("flex_attention", "eager")
    )
    pipe = check(model, causal_inputs(6, 12), causal_inputs(9, 14), reference=reference, schedule_tokens=False)
    assert kernels(pipe) == {kernel} and pipe._compiler.traces == 1


@pytest.mark.cuda_trace
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("attend", "dtype"),
    [
        (MASKS["causal"][0], torch.bfloat16),
        (MASKS["blind queries"][0], torch.float32),
        (SCORES["a learned bias"], torch.bfloat16),
        (with_sinks, torch.float32),
    ],
)
def test_against_pytorchs_own_backward(attend, dtype):
    model, inputs = FlexNet(attend), batch()
    pipe, reference = pipecompile.compile(model, 2, microbatches=3, hardware="h100"), copy.deepcopy(model).cuda()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        pipe.step(**inputs)
        loss = reference(**{name: tensor.cuda() for name, tensor in inputs.items()})
    loss.backward()
    assert_same_tensors(pipe.gradients(), gradients_of(reference), 1e-4 if dtype == torch.float32 else 3e-2)


@pytest.mark.slow
def test_onnx(tmp_path):
    def attend(net, q, k, v, mask):
        y, aux = flex_attention(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True))
        return y * aux.lse.sigmoid().unsqueeze(-1)

    model, document = FlexNet(attend), documents(4)
    pipecompile.compile(model, 2, example_inputs=with_mask(within), hardware="a100").export_onnx(tmp_path)
    check_files(tmp_path)
    x, mask = batch(4)["x"], create_block_mask(within(document), 4, None, 12, 12, device="cpu")
    with unfused_flex():
        torch.testing.assert_close(
            run_chain(tmp_path, {"x": x, "mask.document": document})["output"], model(x, mask=mask)
        )


def test_an_error_in_a_mod_names_its_line():
    def mask_mod(b, h, q, k):
        return q > k if q > 2 else q == k

    line = mask_mod.__code__.co_firstlineno + 1
    with pytest.raises(pipecompile.CaptureError, match=rf"test_flex_attention.py:{line}\b"):
        pipecompile.compile(FlexNet(masked(lambda document: mask_mod)), 2, example_inputs=batch())
