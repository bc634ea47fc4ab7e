"""Attention gets the best kernel that the batch allows, and gives eager's results with any mask."""

import copy
import math
import re
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import pipecompile
from pipecompile.capture.answers import REVISION
from pipecompile.capture.batch import read_batch
from pipecompile.capture.masks import MaskCheck, Pattern
from pipecompile.capture.retry import capture
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.driver.weights import Weights
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Phase, body, ctx_op, info, operands, tensor_type
from pipecompile.ir.operators import arguments, op_name
from pipecompile.ir.plan import KEEP, RECOMPUTE_ALL
from pipecompile.ir.sizes import length_symbol
from pipecompile.ir.stage import StagePlan
from pipecompile.passes import stage_graphs
from pipecompile.passes.stages.recompute import recompute
from tests.support.eager import (
    assert_same_tensors,
    assert_step_matches,
    compile_with_reference,
    eager_step,
    gradients_of,
)
from tests.support.sweeps import cases
from tests.support.zoo import GQA, VOCAB, ZOO, causal_inputs

WIDTH, HEADS, LONGEST = 32, 4, 24
LENGTH = length_symbol(0)
INF, LEAST = math.inf, torch.finfo(torch.float32).min


class Decoder(nn.Module):
    """`attend(model, q, k, v, *extras)` gets [rows, heads, tokens, features]."""

    def __init__(self, attend, layers=1, key_heads=HEADS, longest=LONGEST):
        super().__init__()
        self.attend, self.key_heads = attend, key_heads
        self.embed, self.head = nn.Linear(3, WIDTH), nn.Linear(WIDTH, 3)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, (HEADS + 2 * key_heads) * 8) for _ in range(layers))
        self.register_buffer("lower", torch.ones(1, 1, longest, longest).tril())
        self.upper = torch.ones(longest, longest, dtype=torch.bool, device="cpu").triu(1)

    def forward(self, x, *extras):
        h = self.embed(x)
        rows, length, _ = h.shape
        for layer in self.layers:
            heads = layer(h).view(rows, length, -1, 8).transpose(1, 2)
            q, k, v = heads.split([HEADS, self.key_heads, self.key_heads], 1)
            h = h + self.attend(self, q, k, v, *extras).transpose(1, 2).reshape(rows, length, WIDTH)
        return self.head(h).square().mean()


def tokens(rows=3, length=7):
    return torch.randn(rows, length, 3)


def tril(q, diagonal=0):
    return torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril(diagonal)


def positions(q):
    return torch.arange(q.shape[2], device=q.device)


def with_mask(make):
    return lambda model, q, k, v, *extras: F.scaled_dot_product_attention(q, k, v, make(model, q, *extras))


def scores(q, k):
    return q @ k.mT / math.sqrt(8)


def causal_probabilities(q, k):
    return scores(q, k).masked_fill(~tril(q), -INF).softmax(-1)


def spelled_out(model, q, k, v):
    length = q.shape[2]
    return F.softmax(scores(q, k).masked_fill(model.lower[:, :, :length, :length] == 0, -INF), dim=-1) @ v


def unpadded(rows=4, length=8):
    ids = torch.randint(4, VOCAB, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def nodes_of(pipe, phase=Phase.F):
    return [node for stage in pipe._inspected().staged.stages for node in body(stage.graphs[phase])]


def kernels(pipe):
    """What each fused kernel of the forward pass is given: "causal", "full" or "mask", and the keys' heads."""
    found = []
    for node in nodes_of(pipe):
        if op_name(node).startswith("_scaled_dot_product"):
            given = arguments(node)
            has_mask = given.get("attn_mask") is not None or given.get("attn_bias") is not None
            kind = "mask" if has_mask else "causal" if given["is_causal"] else "full"
            found.append((kind, tensor_type(given["key"]).shape[1]))
    return found


def kinds(pipe):
    return [kind for kind, _ in kernels(pipe)]


def squares(nodes):
    types = (info(node).type for node in nodes)
    return [each for each in types if getattr(each, "shape", ())[-2:] == (LENGTH, LENGTH)]


def stepped(model, *batch, **keywords):
    pipe, reference = compile_with_reference(model, 2, microbatches=2, hardware="h100", schedule_tokens=False)
    assert_step_matches(pipe, reference, *batch, **keywords)
    return pipe, reference


# Masks


def forward_trace(model, *args, **kwargs):
    batch, buffers = read_batch(model, args, kwargs), dict(model.named_buffers())

    def read(kind, name):
        return torch.tensor(0) if kind == REVISION else (batch.tensors | buffers)[name]

    return capture(ModelAndLoss(model, None, torch.device("cpu")), batch, False, read)


def trace_of(make, *extras, length=7):
    """Of attention alone, which is quicker to trace than a decoder."""
    model = Decoder(with_mask(make))
    model.forward = lambda q, *rest: model.attend(model, *[q[:, None].expand(-1, HEADS, -1, -1)] * 3, *rest)
    return forward_trace(model, tokens(length=length), *extras)


def scattered(model, q):
    mask = q.new_zeros(q.shape[2], q.shape[2])
    mask[:, 1:] = q.new_full(mask.shape, -INF).triu(1)[:, 1:]
    return mask


MASKS = {
    "tril": (lambda m, q: tril(q), Pattern.CAUSAL),
    "from the queries": (lambda m, q: torch.ones_like(q[0, 0, :, :1] @ q[0, 0, :, :1].T).tril().bool(), Pattern.CAUSAL),
    "positions": (lambda m, q: positions(q)[:, None] - positions(q) >= 0, Pattern.CAUSAL),
    "transposed": (lambda m, q: (q.new_ones(q.shape[2], q.shape[2]).triu() == 1).transpose(0, 1), Pattern.CAUSAL),
    "infinite": (lambda m, q: q.new_full(tril(q).shape, -INF).triu(1), Pattern.CAUSAL),
    "least": (lambda m, q: (1 - tril(q).float()) * LEAST, Pattern.CAUSAL),
    "buffer": (lambda m, q: m.lower[:, :, : q.shape[2], : q.shape[2]].log(), Pattern.CAUSAL),
    "attribute": (lambda m, q: ~m.upper[: q.shape[2], : q.shape[2]], Pattern.CAUSAL),
    "written in parts": (scattered, Pattern.CAUSAL),
    "long window": (lambda m, q: tril(q) & ~tril(q, -7), Pattern.CAUSAL),
    "zeros": (lambda m, q: q.new_zeros(1, q.shape[2]), Pattern.FULL),
    "short window": (lambda m, q: tril(q) & ~tril(q, -6), Pattern.OTHER),
    "one ahead": (lambda m, q: tril(q, 1), Pattern.OTHER),
    "prefix": (lambda m, q: tril(q) | (positions(q) < 2), Pattern.OTHER),
    "backwards": (lambda m, q: tril(q).T, Pattern.OTHER),
    "shifted buffer": (lambda m, q: m.lower[0, 0, 1 : q.shape[2] + 1, : q.shape[2]] > 0, Pattern.OTHER),
    "mild": (lambda m, q: (1 - tril(q).float()) * -20, Pattern.OTHER),
    "ones that are added": (lambda m, q: tril(q).float(), Pattern.OTHER),
    "slopes": (lambda m, q: (positions(q) * 0.1).masked_fill(~tril(q), -INF), Pattern.OTHER),
    "one head": (lambda m, q: tril(q) | (torch.arange(HEADS) == 2).view(1, -1, 1, 1), Pattern.OTHER),
    "random": (lambda m, q: tril(q) & (torch.rand(q.shape[2]) < 2), None),
    "learned": (lambda m, q: tril(q) & (m.head.bias[0] < 9), None),
}


@pytest.mark.parametrize(
    "name", cases(MASKS, ["tril", "buffer", "least", "zeros", "short window", "slopes", "learned"])
)
def test_the_pattern_of_a_mask(name):
    make, pattern = MASKS[name]
    assert [condition.pattern for condition in trace_of(make).conditions] == [pattern] * (pattern is not None)


def test_any_one_changed_element_of_a_given_mask_is_noticed():
    lower = torch.ones(3, 1, 4, 4, dtype=torch.bool).tril()
    trace = trace_of(lambda model, q, mask: mask, lower, length=4)
    (condition,) = trace.conditions
    assert condition.pattern is Pattern.CAUSAL
    for index in range(lower.numel()):
        changed = lower.clone()
        changed.view(-1)[index] ^= True
        assert not condition.holds(lambda kind, name, changed=changed: changed, trace.joint.sizes)


@pytest.mark.slow
def test_a_mask_that_the_plan_lacks_is_the_only_warning(monkeypatch):
    monkeypatch.setattr("pipecompile.compiler.trace_cache.TRACES_BEFORE_WARNING", 2)
    model = Decoder(with_mask(lambda m, q: tril(q) & ~tril(q, -9)))
    pipe = pipecompile.compile(model, 1, microbatches=1, hardware="h100", memory_limit="8GiB")
    pipe.step(tokens(6, 9))
    with pytest.warns(pipecompile.PipeCompileWarning, match="needs an attention mask") as caught:
        pipe.step(tokens(2, 10))
    assert len(caught) == 1


def test_a_batch_whose_rows_are_sometimes_padded():
    def make(model, q, keep):
        return tril(q) & keep[:, None, None]

    keep = torch.ones(3, 7, dtype=torch.bool)
    pipe, reference = stepped(Decoder(with_mask(make)), tokens(), keep)
    for column in (6, 3, 0):
        padded = keep.clone()
        padded[1, column] = False
        assert_step_matches(pipe, reference, tokens(), padded)
        assert kinds(pipe) == ["mask"]
    assert_step_matches(pipe, reference, tokens(5, 9), torch.ones(5, 9, dtype=torch.bool))
    assert kinds(pipe) == ["causal"] and pipe._compiler.traces == 2


@pytest.mark.slow
def test_a_window_that_only_long_rows_outgrow():
    pipe, reference = stepped(Decoder(with_mask(lambda m, q: tril(q) & ~tril(q, -9))), tokens(length=5))
    for length, kind in ((9, "causal"), (10, "mask"), (3, "causal")):
        assert_step_matches(pipe, reference, tokens(length=length))
        assert kinds(pipe) == [kind]
    assert pipe._compiler.traces == 2


@pytest.mark.slow
def test_cross_attention_keeps_its_triangle():
    def attend(model, q, k, v):
        mask = torch.ones(q.shape[2], 4, dtype=torch.bool, device=q.device).tril(1)
        return F.scaled_dot_product_attention(q, k[:, :, :4], v[:, :, :4], mask)

    assert kinds(stepped(Decoder(attend), tokens())[0]) == ["mask"]


@pytest.mark.slow
def test_a_mask_of_the_wrong_shape_is_still_refused():
    model = Decoder(with_mask(lambda m, q: torch.ones(5, 5, dtype=torch.bool, device=q.device)))
    with pytest.raises((pipecompile.CaptureError, pipecompile.RankError)):
        pipecompile.compile(model, 2, hardware="h100").step(tokens())


def test_a_view_that_needs_the_layout_of_the_models_own_kernel():
    """On the CPU a mask of three axes gets no fused kernel, and so a contiguous result."""
    model = Decoder(lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v, tril(q)[None]).view(-1).view(q.shape))
    assert_step_matches(*compile_with_reference(model, 1, hardware="h100", device="cpu"), tokens())


@pytest.mark.slow
def test_a_row_as_long_as_the_buffer():
    assert kinds(stepped(Decoder(spelled_out, layers=2), tokens(length=LONGEST))[0]) == ["causal"] * 2


def test_a_buffer_is_followed_and_read_only_when_it_changes(monkeypatch):
    pipe, reference = stepped(Decoder(spelled_out), tokens())
    assert kinds(pipe) == ["causal"]
    for model in (pipe._model_and_loss.model, reference):
        model.lower[0, 0, 0, 2] = 1
    assert_step_matches(pipe, reference, tokens())
    assert kinds(pipe) == []

    reference.lower.tril_()
    pipe.load_state_dict(reference.state_dict())
    assert_step_matches(pipe, reference, tokens())
    assert kinds(pipe) == ["causal"]

    monkeypatch.setattr(Weights, "read", None)
    for length in (7, 11):
        assert_step_matches(pipe, reference, tokens(length=length))


@pytest.mark.slow
def test_a_buffer_that_is_loaded_through_data_before_the_first_step():
    pipe, reference = compile_with_reference(Decoder(spelled_out), 1, hardware="h100", example_inputs=(tokens(),))
    assert kinds(pipe) == ["causal"]
    for model in (pipe._model_and_loss.model, reference):
        model.lower.data.fill_(1)
    assert_step_matches(pipe, reference, tokens())


@pytest.mark.slow
def test_a_buffer_that_the_forward_pass_changes():
    def attend(model, q, k, v):
        result = spelled_out(model, q, k, v)
        model.lower = torch.ones_like(model.lower)
        return result

    pipe, reference = stepped(Decoder(attend), tokens())
    assert kinds(pipe) == ["causal"]
    assert_step_matches(pipe, reference, tokens())
    assert kinds(pipe) == ["full"]


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_the_check_of_long_rows_builds_no_mask(monkeypatch):
    model, _ = ZOO["mistral"](num_hidden_layers=2, sliding_window=2**15)
    trace = forward_trace(model, **unpadded())
    assert len(trace.conditions) == 1
    inputs = unpadded(2, 2**15)
    monkeypatch.setattr("pipecompile.compat.surroundings.dispatch_modes", list)  # but for the one that measures
    with LargestTensor() as largest:
        assert trace.mismatch(read_batch(model, (), inputs), None) is None
        inputs["attention_mask"][1, -1] = 0
        assert "attention mask" in trace.mismatch(read_batch(model, (), inputs), None)
    assert largest.elements <= 16 * 2**15
    monkeypatch.setattr(MaskCheck, "_find", None)
    assert trace.mismatch(read_batch(model, (), unpadded(2, 2**15)), None) is None


@pytest.mark.parametrize(
    "attend",
    [
        with_mask(lambda m, q: tril(q, 1)),
        pytest.param(
            lambda m, q, k, v: scores(q, k).masked_fill(~tril(q, 1), -INF).softmax(-1) @ v, marks=pytest.mark.slow
        ),
    ],
)
def test_a_mask_that_remains_is_made_once_and_never_saved(attend):
    model = Decoder(attend, layers=3)
    pipe, reference = compile_with_reference(model, 1, microbatches=2, hardware="h100")
    assert_step_matches(pipe, reference, tokens())
    for phase in (Phase.F, Phase.B):
        assert [op_name(node) for node in nodes_of(pipe, phase)].count("tril") == 1
    saved = [operands(node)[0] for node in nodes_of(pipe) if ctx_op(node) is Op.SAVE]
    assert all(square.dtype != torch.bool and not kernels(pipe) for square in squares(saved))  # only probabilities


@pytest.mark.slow
def test_recomputation_makes_a_mask_again():
    """The first layers keep their activations and the last one does not."""
    model = Decoder(with_mask(lambda m, q: tril(q, 1)), layers=3)
    pipe = pipecompile.compile(model, 1, microbatches=2, hardware="h100", example_inputs=(tokens(),))
    staged = pipe._inspected().staged
    stage = stage_graphs(staged.trace.joint, pipe.plan, staged.trace.joint.sizes)[0][0]
    *_, last = (node for node in body(stage.graphs[Phase.F]) if op_name(node).startswith("_scaled_dot_product"))
    start = info(last).position
    stage = recompute(replace(stage, plan=StagePlan(staged.trace.joint.sizes, ((0, KEEP), (start, RECOMPUTE_ALL)))))
    assert "tril" in map(op_name, body(stage.graphs[Phase.R]))
    assert not squares(operands(node)[0] for node in body(stage.graphs[Phase.F]) if ctx_op(node) is Op.CHECKPOINT)


# Grouped heads


REPEATS = {
    "interleaved": (lambda x: x.repeat_interleave(2, 1), 2),
    "expanded": (lambda x: x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2), 2),
    "before a transpose": (lambda x: x.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2), 2),
    "unaligned": (lambda x: F.pad(x, (1, 0))[..., 1:].repeat_interleave(2, 1), 2),
    "tiled": (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), HEADS),
    "then changed": (lambda x: x.repeat_interleave(2, 1).mul_(2), HEADS),
}


@pytest.mark.parametrize("name", cases(REPEATS, ["before a transpose"]))
def test_repeated_keys_are_passed_once(name, device):
    repeat, heads = REPEATS[name]

    def attend(model, q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True)

    pipe, _ = stepped(Decoder(attend, key_heads=2), tokens())
    assert kinds(pipe) == ["causal"]  # CUDA's only fused kernel for float32 may need the repeated keys
    assert device == "cuda" or kernels(pipe) == [("causal", heads)]


# Attention that is spelled out


def in_place(model, q, k, v):
    weights = torch.matmul(q * 0.3, k.transpose(2, 3))
    weights.masked_fill_(model.upper[: q.shape[2], : q.shape[2]].to(q.device), -1e9)
    return torch.matmul(F.dropout(weights.softmax(3), 0.0), v).view(-1, q.shape[2], 8).view(q.shape)


def batched(model, q, k, v):
    mask = q.new_full(tril(q).shape, -INF).triu(1)
    weights = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.4)
    return torch.bmm(weights.softmax(-1), v.flatten(0, 1)).view(q.shape)


def two_masks(model, q, k, v):
    weights = torch.where(tril(q), q @ k.mT / torch.tensor(8.0).sqrt(), LEAST) + q.new_zeros(q.shape[2])
    return weights.softmax(-1) @ v


def by_einsum(model, q, k, v):
    weights = torch.einsum("b h i d, b h j d -> b h i j", q, k) * 0.3
    return torch.einsum("bhij,bhjd->bhid", weights.masked_fill(~tril(q), LEAST).softmax(-1), v)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def hooked(model, q, k, v):
    probabilities = causal_probabilities(q, k)
    result = probabilities @ v
    probabilities.register_hook(lambda gradient: 2 * gradient)
    return result


def also_returned(model, q, k, v):
    probabilities = causal_probabilities(q, k)
    return probabilities @ v + probabilities.square().sum(-1, keepdim=True)


def second_derivative(model, q, k, v):
    result = causal_probabilities(q, k) @ v
    return result + torch.autograd.grad(result.square().sum(), q, create_graph=True)[0]


def without_gradient(model, q, k, v):
    with torch.no_grad():
        weights = scores(q, k)
    return weights.softmax(-1) @ v


def scaled_in_place(model, q, k, v):
    weights = q @ k.mT
    weights /= 3
    return weights.softmax(-1) @ v


def scaled_without_gradient(model, q, k, v):
    weights = q @ k.mT
    with torch.no_grad():
        weights /= 3
    return weights.softmax(-1) @ v


def scaled_through_data(model, q, k, v):
    weights = scores(q, k)
    weights.data.mul_(3)
    return weights.softmax(-1) @ v


def broadcast_by_einsum(model, q, k, v):
    """The result is laid out with the tokens before the heads."""
    result = torch.einsum("bhij,bhjd->bhid", causal_probabilities(q, k)[:, :1], v).transpose(1, 2)
    return result.view(*result.shape[:2], WIDTH).view(result.shape).transpose(1, 2)


def keys_changed_later(model, q, k, v):
    k, v = k[:, ::2] * 1, v[:, ::2] * 1
    result = F.scaled_dot_product_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))
    return result + k.mul_(2)[:, :1]


FORMS = {
    "in place": (in_place, ["causal"]),
    "batched": (batched, ["causal"]),
    "two masks": (two_masks, ["causal"]),
    "einsum": (by_einsum, ["causal"]),
    "reentrant checkpoint": (lambda *given: checkpoint(spelled_out, *given, use_reentrant=True), ["causal"]),
    "unaligned": (lambda m, q, k, v: causal_probabilities(F.pad(q, (1, 0))[..., 1:], k) @ v, ["causal"]),
    "no mask": (lambda m, q, k, v: scores(q, k).softmax(-1) @ v, ["full"]),
    "checkpoint": (lambda *given: checkpoint(spelled_out, *given, use_reentrant=False), ["causal"]),
    "capped": (lambda m, q, k, v: scores(q, k).tanh().softmax(-1) @ v, []),
    "over the queries": (lambda m, q, k, v: scores(q, k).softmax(-2) @ v, []),
    "transposed": (lambda m, q, k, v: causal_probabilities(q, k).mT @ v, []),
    "rounded": (lambda m, q, k, v: (scores(q, k) * 0).half().float().softmax(-1) @ v, []),
    "mildly filled": (lambda m, q, k, v: scores(q, k).masked_fill(~tril(q), -3).softmax(-1) @ v, []),
    "an empty row": (lambda m, q, k, v: scores(q, k).masked_fill(~tril(q, -1), LEAST).softmax(-1) @ v, []),
    "detached": (lambda m, q, k, v: causal_probabilities(q, k).detach() @ v, []),
    "without gradient": (without_gradient, []),
    "custom derivative": (lambda m, q, k, v: Doubled.apply(causal_probabilities(q, k)) @ v, []),
    "scaled in place": (scaled_in_place, ["full"]),
    "scaled without gradient": (scaled_without_gradient, []),
    "scaled through data": (scaled_through_data, []),
    "broadcast by einsum": (broadcast_by_einsum, []),
    "hooked": (hooked, []),
    "also returned": (also_returned, []),
    "second derivative": (second_derivative, []),
    "keys changed later": (keys_changed_later, ["full"]),
}


@pytest.mark.parametrize("name", cases(FORMS, ["custom derivative", "also returned"]))
def test_spelled_out_attention_is_fused_only_where_that_is_the_same(name):
    attend, expected = FORMS[name]
    pipe, reference = compile_with_reference(Decoder(attend), 1, microbatches=1, hardware="h100")
    assert_step_matches(pipe, reference, tokens())
    assert kinds(pipe) == expected


@pytest.mark.slow
def test_dropout_is_fused_where_the_kernel_takes_it(device):
    model = Decoder(lambda m, q, k, v: F.dropout(causal_probabilities(q, k), 0.25) @ v)
    for hardware, is_for_gpu in ((pipecompile.Hardware(), device == "cuda"), ("h100", True)):
        pipe = pipecompile.compile(model, 1, hardware=hardware, example_inputs=(tokens(),))
        rates = [arguments(node)["dropout_p"] for node in nodes_of(pipe) if "scaled_dot_product" in op_name(node)]
        assert rates == ([0.25] if is_for_gpu else [])


@pytest.mark.cuda_trace
def test_two_products_share_the_elements_that_one_dropout_keeps():
    def attend(model, q, k, v):
        probabilities = F.dropout(causal_probabilities(q, k), 0.5)
        return probabilities @ v - probabilities @ v

    model, batch = Decoder(attend), tokens()
    expected = model(batch).detach()
    torch.testing.assert_close(pipecompile.compile(model, 1, hardware="h100").step(batch), expected)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.second = nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, dropout=0.0, batch_first=True)

    def forward(self, x):
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        return self.second(self.first(x, x, x, attn_mask=future)[0], future)[..., 0].square().mean()


@pytest.mark.slow
def test_pytorchs_own_layers():
    pipe, _ = stepped(Stack(), torch.randn(3, 7, WIDTH))
    assert kinds(pipe) == ["causal", "causal"]


# transformers


def padded_variants():
    for hidden in (slice(5, None), slice(0, 3), slice(3, 5)):
        inputs = unpadded()
        inputs["attention_mask"][1, hidden] = 0  # the labels still count there
        yield inputs


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_padded_and_unpadded_batches_take_turns(implementation):
    model, inputs = ZOO["llama"](num_hidden_layers=1, attn_implementation=implementation)
    pipe, reference = stepped(model, **inputs)
    for padded, length in zip(padded_variants(), (8, 5, 13), strict=True):
        assert_step_matches(pipe, reference, **unpadded(length - 2, length))
        assert kinds(pipe) == ["causal"] and not squares(nodes_of(pipe))
        assert_step_matches(pipe, reference, **padded)
        assert "causal" not in kinds(pipe)
    assert pipe._compiler.traces == 2


@pytest.mark.slow
def test_packed_rows_keep_their_mask():
    model, _ = ZOO["llama"](num_hidden_layers=1)
    ids = unpadded()["input_ids"]
    whole, packed = torch.arange(8).expand(4, 8), (torch.arange(8) % 5).expand(4, 8)
    pipe, reference = stepped(model, input_ids=ids, labels=ids, position_ids=whole)
    assert kinds(pipe) == ["causal"]
    assert_step_matches(pipe, reference, input_ids=ids, labels=ids, position_ids=packed)
    assert kinds(pipe) == ["mask"]


@pytest.mark.slow
def test_onnx_files_serve_padded_batches(tmp_path):
    from tests.support.onnx_chain import run_chain

    model, _ = ZOO["llama"](num_hidden_layers=1)
    inputs, padded = unpadded(), causal_inputs(3, 9)
    del inputs["labels"], padded["labels"]
    pipecompile.compile(copy.deepcopy(model), 2, hardware="h100", example_inputs=inputs).export_onnx(tmp_path)
    torch.testing.assert_close(run_chain(tmp_path, padded)["logits"], model.eval()(**padded).logits)


def qwen3(**settings):
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**GQA | settings, head_dim=8))


GROWING = {
    "llama": lambda: ZOO["llama"](num_hidden_layers=1)[0],
    "qwen3": lambda: qwen3(num_hidden_layers=1, use_cache=True),
    "called": lambda: Decoder(with_mask(lambda m, q: tril(q)), layers=2),
    "spelled out": lambda: Decoder(spelled_out, layers=2, longest=2048),
}


@pytest.mark.parametrize("name", cases(GROWING, ["spelled out"]))
def test_four_times_the_length_stores_four_times_the_bytes(name):
    def stored(length):
        model = GROWING[name]()
        inputs = (tokens(2, length),) if isinstance(model, Decoder) else unpadded(2, length)
        bare = pipecompile.Hardware(flops=1e12, memory_bandwidth=1e12)  # a CUDA context would hide the growth
        plan = pipecompile.compile(model, 1, microbatches=2, hardware=bare, example_inputs=inputs).plan
        return sum(layer.saved_bytes for layer in plan.layers), max(plan.peak_memory)

    for short, long in zip(stored(512), stored(2048), strict=True):
        assert long <= 4.2 * short


@pytest.mark.cuda_trace
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_on_cuda_calls_a_causal_kernel_with_each_key_once(implementation, autocast):
    model = qwen3(num_hidden_layers=2, attn_implementation=implementation)
    options = {"autocast": torch.bfloat16} if autocast else {}
    reference = copy.deepcopy(model)
    pipe = pipecompile.compile(model if autocast else model.bfloat16(), 2, split_at=["model.layers.1"], **options)
    inputs = unpadded(4, 16)
    torch.testing.assert_close(pipe.step(**inputs).float(), eager_step(reference, **inputs), rtol=1e-2, atol=0)
    gradients = {name: gradient.float() for name, gradient in pipe.gradients().items()}
    assert_same_tensors(gradients, gradients_of(reference), tolerance=0.05)
    assert kernels(pipe) == [("causal", 2)] * 2
    assert all(re.search(r"_scaled_dot_product_(flash|cudnn)_attention", stage.code) for stage in pipe.stages)
