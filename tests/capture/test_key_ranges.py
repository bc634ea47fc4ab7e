"""The ranges of a mask give the keys that the dense mask shows, and are found without building it."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from pipecompile.capture.answers import REVISION
from pipecompile.capture.batch import read_batch
from pipecompile.capture.conditions import evaluate
from pipecompile.capture.key_ranges import CUDNN_FALSE, key_ranges
from pipecompile.capture.masks import standalone
from pipecompile.capture.retry import capture
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.ir.graph import body
from pipecompile.ir.operators import arguments, op_name
from pipecompile.ir.sizes import BATCH, ROWS, length_symbol
from pipecompile.passes import GRAPH_PASSES, run_passes
from pipecompile.passes.microbatch.split_batch import split_batch
from tests.support.passes import Function
from tests.support.sweeps import cases
from tests.support.zoo import VOCAB, ZOO

pytestmark = pytest.mark.models

INF, LEAST, LONGEST = math.inf, torch.finfo(torch.float32).min, 24


def traced_masks(model, inputs, device, autocast=None):
    """The masks of the fused kernels, each in a graph of its own."""
    batch = read_batch(model, (), inputs)
    with torch.autocast(device, autocast, enabled=autocast is not None):
        joint = capture(ModelAndLoss(model, None, torch.device(device)), batch, True, reader(model, inputs)).joint
    graph = run_passes(GRAPH_PASSES[: GRAPH_PASSES.index(split_batch)], joint).graph
    kernels = [node for node in body(graph) if op_name(node).startswith("_scaled") and "backward" not in op_name(node)]
    masks = [arguments(node).get("attn_mask") or arguments(node).get("attn_bias") for node in kernels]
    assert masks and all(masks)
    return [standalone(mask) for mask in dict.fromkeys(masks)]


def reader(model, inputs):
    tensors = inputs | dict(model.named_buffers())
    return lambda op, name: torch.tensor(0) if op == REVISION else tensors[name]


def sizes_of(inputs):
    rows, length = next(iter(inputs.values())).shape
    return {ROWS: rows, BATCH: rows, length_symbol(0): length}


def ranges_of(mask, model, inputs):
    return key_ranges(mask, *next(iter(inputs.values())).shape, reader(model, inputs), sizes_of(inputs))


def assert_describes(ranges, mask, model, inputs):
    rows, length = ranges.start.shape
    dense = evaluate(mask.graph, reader(model, inputs), sizes_of(inputs)).expand(rows, -1, length, length)
    keys, is_shown = np.arange(length), (dense == 0).numpy()
    sees = (ranges.start[..., None] <= keys) & (keys < ranges.stop[..., None]) & ranges.visible[:, None]
    assert (sees[:, None] == is_shown).all()
    assert ((dense == 0) | (dense <= CUDNN_FALSE)).all()
    assert np.array_equal(ranges.visible, sees.any(1))
    assert np.array_equal(ranges.start < ranges.stop, sees.any(2))
    assert (ranges.undefined[:, None] == ~is_shown.any(3) & dense.isfinite().any(3).numpy()).all()


def padding(rows, length):
    """On the right, on the left, or on both sides with holes. The first row is at most half full."""
    counts = torch.randint(1, length + 1, (rows, 1))
    counts[0] = counts[0].clamp(max=length // 2)
    right = torch.arange(length) < counts
    choices = torch.stack([right, right.flip(1), right.roll(1, 1) & (torch.rand(rows, length) < 0.8)])
    return choices[torch.arange(rows) % 3, torch.arange(rows)].long()


def right_padding(rows, length):
    return (torch.arange(length) < torch.randint(1, length, (rows, 1))).long()


def documents(rows, length):
    """Each token's document, of which a row has at least two."""
    is_first = torch.rand(rows, length) < 3 / length
    is_first[:, length // 2] = True
    return is_first.cumsum(1)


def padded(rows, length):
    return {"input_ids": torch.randint(4, VOCAB, (rows, length)), "attention_mask": padding(rows, length)}


def packed(rows, length):
    ids = documents(rows, length)
    positions = torch.arange(length) - torch.searchsorted(ids, ids)
    return {"input_ids": torch.randint(4, VOCAB, (rows, length)), "position_ids": positions}


def forbid_squares(monkeypatch, inputs):
    rows, length = next(iter(inputs.values())).shape
    monkeypatch.setattr("pipecompile.capture.mask_regions.MOST_ELEMENTS", rows * (length + 8))  # with the alignment


MODELS = {
    "padded": ("llama", {}, padded),
    "packed": ("llama", {}, packed),
    "padded window": ("mistral", {"sliding_window": 4}, padded),
    "packed window": ("mistral", {"sliding_window": 4}, packed),
    "encoder": ("bert", {"attention_probs_dropout_prob": 0.0}, padded),
}


@pytest.mark.parametrize("name", cases(MODELS, ["packed window"]))
def test_the_masks_of_stock_models(name, device, monkeypatch):
    architecture, options, make = MODELS[name]
    model, _ = ZOO[architecture](num_hidden_layers=1, **options)
    model.config.use_cache = False
    first = make(3, 11)
    (mask,) = traced_masks(model.to(device), first | {"labels": first["input_ids"]}, device)
    for rows, length in [(3, 11), (1, 16), (4, 2), (7, 37)] * 3:
        inputs = make(rows, length)
        forbid_squares(monkeypatch, inputs)
        assert_describes(ranges_of(mask, model, inputs), mask, model, inputs)
    assert ranges_of(mask, model, {name: tensor.to("meta") for name, tensor in inputs.items()}) is None


def at(x):
    return torch.arange(x.shape[1], device=x.device)


def tril(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()


def keys(x):
    return x[:, None, None, :]


def queries(x):
    return x[:, None, :, None]


def added(shown, hidden=LEAST):
    return torch.zeros(shown.shape, device=shown.device).masked_fill(~shown, hidden)


def chunks(x):
    return (at(x) - (x.cumsum(1) == 0).sum(1, keepdim=True)) // 3


def positions(rows, length):
    return packed(rows, length)["position_ids"]


def packed_chunks(m, x):
    ids = (x == 0).cumsum(1)
    return (keys(x // 2) == queries(x // 2)) & (keys(x) <= queries(x)) & (keys(ids) == queries(ids))


def images(rows, length):
    """-1 for text."""
    ids = documents(rows, length)
    return torch.where(ids % 2 == 1, ids, -1)


WITHOUT_A_SQUARE = {
    "padding": (lambda m, x: tril(x) & keys(x).bool(), padding),
    "finite": (lambda m, x: added(tril(x) & keys(x).bool()), padding),
    "two that are added": (lambda m, x: added(tril(x), -INF) + (1.0 - keys(x)) * LEAST, padding),
    "keys alone": (lambda m, x: keys(x) == 1, padding),
    "padded queries": (lambda m, x: keys(x) * queries(x) > 0, padding),
    "each sees itself": (
        lambda m, x: tril(x) & (keys(x) & queries(x)).bool() | tril(x) & tril(x).T,
        right_padding,
    ),
    "buffer": (lambda m, x: m.lower[: x.shape[1], : x.shape[1]] & keys(x).bool(), padding),
    "two-sided window": (lambda m, x: ((at(x)[:, None] - at(x)).abs() <= 2) & keys(x).bool(), padding),
    "float positions": (lambda m, x: (at(x)[:, None].float() - at(x) >= 0.0) & keys(x).bool(), padding),
    "chunks": (lambda m, x: (keys(chunks(x)) == queries(chunks(x))) & tril(x) & keys(x).bool(), padding),
    "packed chunks": (packed_chunks, positions),
    "documents": (lambda m, x: (x[:, :, None] == x[:, None, :]).tril().unsqueeze(1), documents),
    "documents in any order": (lambda m, x: (keys(x) == queries(x)) & tril(x), lambda *shape: documents(*shape) ^ 1),
    "prefix": (lambda m, x: tril(x) | (keys(x) == 0), lambda *shape: documents(*shape).clamp(min=1) - 1),
    "images": (lambda m, x: tril(x) | (keys(x) == queries(x)) & (queries(x) >= 0), images),
}
WITH_A_SQUARE = {
    "a product": (lambda m, x: (tril(x).float() @ tril(x).float() > 0) & keys(x).bool(), padding),
    "blind queries see all": (lambda m, x: (shown := tril(x) & (keys(x) > 0)) | ~shown.any(-1, True), documents),
}
WITHOUT_RANGES = {
    "slopes": (lambda m, x: added(tril(x)) + at(x) * torch.arange(2, device=x.device).view(1, 2, 1, 1)),
    "one slope": (lambda m, x: added(tril(x)) + at(x) * 0.5),
    "mild": (lambda m, x: added(tril(x), -20)),
    "heads differ": (lambda m, x: torch.stack([tril(x), tril(x).T])[None]),
    "sinks": (lambda m, x: tril(x) & (~tril(x).tril(-2) | (at(x) == 0))),
    "positions alone": (lambda m, x: keys(x) <= queries(x)),
}


def attention_with(make, device):
    def attend(model, x):
        heads = (x[:, None, :, None] * model.weight).contiguous()
        return F.scaled_dot_product_attention(heads, heads, heads, make(model, x)).sum()

    model = Function(attend, weight=(2, 1, 8))
    model.register_buffer("lower", torch.ones(LONGEST, LONGEST, dtype=torch.bool).tril())
    return model.to(device)


@pytest.mark.parametrize(
    "name", cases(WITHOUT_A_SQUARE | WITH_A_SQUARE, ["finite", "buffer", "packed chunks", "images", "a product"])
)
def test_hand_written_masks(name, device, monkeypatch):
    make, make_input = (WITHOUT_A_SQUARE | WITH_A_SQUARE)[name]
    model = attention_with(make, device)
    (mask,) = traced_masks(model, {"x": make_input(5, 11)}, device)
    for rows, length in [(3, 11), (1, 16), (4, 3), (7, LONGEST)] * 3:
        inputs = {"x": make_input(rows, length)}
        if name in WITHOUT_A_SQUARE:
            forbid_squares(monkeypatch, inputs)
        assert_describes(ranges_of(mask, model, inputs), mask, model, inputs)


@pytest.mark.parametrize("name", cases(WITHOUT_RANGES, ["one slope", "heads differ", "sinks"]))
def test_masks_that_ranges_do_not_describe(name, device):
    model, inputs = attention_with(WITHOUT_RANGES[name], device), {"x": positions(3, 11)}
    (mask,) = traced_masks(model, inputs, device)
    assert ranges_of(mask, model, inputs) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["padding", "finite"])
def test_masks_under_autocast(name, device, monkeypatch):
    model, inputs = attention_with(WITHOUT_A_SQUARE[name][0], device), {"x": padding(5, 11)}
    (mask,) = traced_masks(model, inputs, device, torch.bfloat16)
    forbid_squares(monkeypatch, inputs)
    assert_describes(ranges_of(mask, model, inputs), mask, model, inputs)
