"""A loss over chunks of the tokens is pipelined like any other, and one that only looks like it stays eager's."""

import functools
import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pipecompile.capture.batch import read_batch
from pipecompile.capture.retry import capture
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.compiler.loops import with_loops_rolled
from pipecompile.ir.graph import LOSS_GRADIENT, body, info, operands, tensor_type
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.sizes import has_rows
from pipecompile.passes import GRAPH_PASSES, run_passes
from pipecompile.passes.microbatch.split_batch import split_batch
from tests.support.eager import (
    assert_same_tensors,
    assert_step_matches,
    compile_with_reference,
    eager_step,
    gradients_of,
)
from tests.support.sweeps import sweep

CLASSES, SIZE = 10, 16


class Tokens(nn.Module):
    """`loss(head, hidden, labels)` gets the tokens flattened, unless it `keeps_rows`."""

    def __init__(self, loss, keeps_rows=False):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(CLASSES, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.head, self.loss, self.keeps_rows = nn.Linear(8, CLASSES), loss, keeps_rows

    def forward(self, ids, labels):
        hidden, labels = self.body(ids)[:, :-1], labels[:, 1:]
        if not self.keeps_rows:
            hidden, labels = hidden.flatten(0, 1), labels.flatten()
        return self.loss(self.head, hidden, labels)


def batch(rows, length, ignored=0.3):
    labels = torch.randint(CLASSES, (rows, length))
    labels[torch.rand(rows, length) < ignored] = -100
    labels[1] = -100
    labels[:, 1] = torch.where(torch.arange(rows) == 1, -100, 0)
    return torch.randint(CLASSES, (rows, length)), labels


def summed(head, h, y):
    return F.cross_entropy(head(h), y, reduction="sum")


def split(head, h, y):
    parts = [summed(head, a, b) for a, b in zip(h.split(SIZE), y.split(SIZE), strict=True)]
    return sum(parts) / (y != -100).sum()


def chunk_and_stack(head, h, y):
    hidden, labels, parts = torch.chunk(h, 4, dim=0), y.chunk(4), []
    for a, b in zip(hidden, labels, strict=True):
        parts.append(summed(head, a, b))
    return torch.stack(parts).sum() / len(h)


def renamed_list(head, h, y):
    parts = []
    for a in h.split(SIZE):
        parts.append(head(a).logsumexp(-1))
    parts = torch.cat(parts)
    return parts.square().sum() / parts.shape[0]


def running_sum(head, h, y):
    loss, count = h.new_zeros(()), 0
    for start in range(0, len(h), SIZE):
        end = min(start + SIZE, len(h))
        logits = head(h[start:end]).float()
        loss += F.cross_entropy(logits, y[start:end], reduction="sum", label_smoothing=0.1)
        loss += 0.01 * logits.logsumexp(-1).square().sum()
        count += (y[start:end] != -100).sum()
    return loss / count


def numbered(head, h, y):
    loss, y = 0, y.clamp(min=0)
    for i in range(math.ceil(h.size(0) / SIZE)):
        scores = head(h[i * SIZE : (i + 1) * SIZE]).log_softmax(-1)
        loss -= scores[torch.arange(len(scores), device=h.device), y[i * SIZE : (i + 1) * SIZE]].sum() / h.size(0)
    return loss


def joined(head, h, y):
    pairs = zip(h.tensor_split(3), y.tensor_split(3), strict=True)
    return torch.cat([F.cross_entropy(head(a), b, reduction="none") for a, b in pairs]).square().mean()


def written(head, h, y):
    losses = torch.empty(h.shape[0], device=h.device)
    for start in range(0, h.shape[0], SIZE):
        length = min(SIZE, h.shape[0] - start)
        logits = head(h.narrow(0, start, length))
        losses[start : start + SIZE] = F.cross_entropy(logits, y.narrow(0, start, length), reduction="none")
    return losses.mean()


def with_metrics(weight, h, y):
    scores = (h.float() @ weight.float().t()).log_softmax(-1)
    counted = y != -100
    entropy = -((scores.exp() * scores).sum(-1) * counted).sum()
    return F.nll_loss(scores, y, reduction="sum"), ((scores.argmax(-1) == y) & counted).sum().float(), entropy


def checkpointed(head, h, y, end, use_reentrant=False):
    loss = correct = entropy = h.new_zeros(())
    for start in range(0, end, SIZE):
        chunk = h[start : start + SIZE], y[start : start + SIZE]
        parts = checkpoint(with_metrics, head.weight, *chunk, use_reentrant=use_reentrant)
        loss, correct, entropy = loss + parts[0], correct + parts[1], entropy + parts[2]
    return loss + 0.1 * entropy + 0.01 * correct


def selected(head, h, y):
    counted = y != -100
    h, y = h[counted], y[counted]
    return checkpointed(head, h, y, h.size(0)) / torch.tensor(h.size(0), device=h.device)


def counted_by_item(head, h, y):
    count = (y != -100).sum().item()
    return checkpointed(head, h[y != -100], y[y != -100], count) / count


def counted_by_int(head, h, y):
    count, h, y = int((y != -100).sum()), h[y != -100], y[y != -100]
    return sum(summed(head, h[i : min(i + 4, count)], y[i : i + 4]) for i in range(0, count, 4)) / count


def sorted_to_the_front(head, h, y):
    counted = y != -100
    order = counted.to(torch.int8).argsort(descending=True, stable=True)
    return checkpointed(head, h[order], y[order], (counted.sum() / SIZE).ceil().long() * SIZE) / counted.sum()


def tail_that_counts(head, h, y):
    """The entries after the last counted one add to the loss too, as far as the last chunk reaches."""
    order = (y != -100).to(torch.int8).argsort(descending=True, stable=True)
    h, loss = h[order], 0
    for start in range(0, (y != -100).sum(), SIZE):
        loss = loss + head(h[start : start + SIZE]).square().sum()
    return loss


def reentrant(head, h, y):
    pairs = zip(h.split(SIZE), y.split(SIZE), strict=True)
    return sum([checkpoint(summed, head, a, b, use_reentrant=True) for a, b in pairs])


class Tiled(torch.autograd.Function):
    """Squares the logits tile by tile in one buffer, with a backward pass written by hand."""

    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        result, buffer = h.new_zeros(len(h)), torch.empty(min(len(h), SIZE), 6, device=h.device)
        for start in range(0, len(h), SIZE):
            end = min(start + SIZE, len(h))
            for first in range(0, CLASSES, 6):
                tile = buffer[: end - start, : min(6, CLASSES - first)]
                torch.mm(h[start:end], weight[first : first + 6].t(), out=tile)
                result[start:end].add_(tile.square().sum(-1))
        return result

    @staticmethod
    def backward(ctx, gradient):
        h, weight = ctx.saved_tensors
        for_h, for_weight = torch.zeros_like(h), torch.zeros_like(weight)
        for start in range(0, len(h), SIZE):
            for first in range(0, CLASSES, 6):
                tile = (
                    2 * h[start : start + SIZE] @ weight[first : first + 6].t() * gradient[start : start + SIZE, None]
                )
                for_h[start : start + SIZE].addmm_(tile, weight[first : first + 6])
                for_weight[first : first + 6].addmm_(tile.t(), h[start : start + SIZE])
        return for_h, for_weight


def by_row(head, h, y):
    logits = head(h)
    totals = torch.stack([torch.logsumexp(row, dim=-1) for row in logits])
    return (totals - logits.gather(-1, y.clamp(min=0)[..., None]).squeeze(-1)).sum(1).square().mean()


def by_row_number(head, h, y):
    return sum(summed(head, h[i], y[i]) for i in range(len(h)))


def enumerated(head, h, y):
    loss, labels = 0, y.split(SIZE)
    for i, a in enumerate(h.split(SIZE)):
        loss = loss + summed(head, a, labels[i])
    return loss


def divided_by_count(head, h, y):
    parts = [summed(head, a, b) for a, b in zip(h.split(SIZE), y.split(SIZE), strict=True)]
    return sum(parts) / len(parts)


def counter(head, h, y):
    loss = count = 0
    for a in h.split(SIZE):
        loss, count = loss + head(a).square().sum(), count + 1
    return loss / count


def tensor_counter(head, h, y):
    loss, count = 0, h.new_zeros(())
    for a in h.split(SIZE):
        loss, count = loss + head(a).square().sum(), count + 1
    return loss / count


def counted_apart(head, h, y):
    loss = sum(head(a).square().sum() for a in h.split(SIZE))
    return loss / sum(a.ndim for a in h.split(SIZE))


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1


def metered(head, h, y):
    meter = Meter()
    for a in h.split(SIZE):
        meter.add(head(a).square().sum())
    return meter.total / meter.count


def decaying(head, h, y):
    loss = 0
    for a in h.split(SIZE):
        loss = 0.5 * loss + head(a).square().sum()
    return loss


def by_position(head, h, y):
    return sum(head(h[start : start + SIZE]).square().sum() * (2 if start else 1) for start in range(0, len(h), SIZE))


def clipped_gradient(head, h, y):
    loss = 0
    for a in h.split(SIZE):
        logits = head(a)
        logits.register_hook(lambda gradient: gradient / gradient.norm())
        loss = loss + logits.square().sum()
    return loss


def over_chunks(part):
    def loss(head, h, y):
        return sum([part(head(a)) for a in h.split(SIZE)])

    return loss


ANY_BATCH = [split, chunk_and_stack, running_sum, numbered, written, selected, sorted_to_the_front, tail_that_counts]
ANY_BATCH = {loss.__name__: loss for loss in (*ANY_BATCH, by_row, by_row_number, counted_by_item, renamed_list)}
ANY_BATCH |= {"joined": joined, "reentrant": reentrant, "tiled": lambda head, h, y: Tiled.apply(h, head.weight).mean()}
AS_MANY_CHUNKS = {loss.__name__: loss for loss in (enumerated, divided_by_count, counter, tensor_counter, metered)}
AS_MANY_CHUNKS["counted_apart"] = counted_apart
NOT_ONE_PASS = {
    "a mean of means": over_chunks(lambda logits: logits.square().mean()),
    "a root of each sum": over_chunks(lambda logits: logits.square().sum().sqrt()),
    "a softmax along the chunk": over_chunks(lambda logits: logits.softmax(0).square().sum()),
    "the start of each chunk": over_chunks(lambda logits: logits[:14].square().sum()),
    "short chunks count less": over_chunks(lambda logits: logits.square().sum() * (1 if len(logits) > 5 else 0.5)),
    "a constant in each round": over_chunks(lambda logits: logits.square().sum() + 5),
    "the first two": lambda head, h, y: sum(head(a).square().sum() for a in itertools.islice(h.split(SIZE), 2)),
    "weighted": lambda head, h, y: sum(head(a).sum() * w for a, w in zip(h.split(SIZE), [1, 1, 1, 2], strict=False)),
    "overlapping": lambda head, h, y: sum(head(h[i : i + 20]).square().sum() for i in range(0, len(h), SIZE)),
    **{loss.__name__: loss for loss in (decaying, by_position, clipped_gradient)},
}


def model_with(loss):
    return Tokens(loss, keeps_rows=loss in (by_row, by_row_number))


def rolled(model, arguments):
    """The trace with the loops rolled, and the passes run as far as `split_batch`. None if no loop is rolled."""
    example, passes = read_batch(model, arguments, {}), GRAPH_PASSES[: GRAPH_PASSES.index(split_batch) + 1]
    model_and_loss = ModelAndLoss(model, None, torch.device("cpu"))
    traced = functools.partial(capture, model_and_loss, example, True, lambda kind, name: example.tensors[name], ())
    return with_loops_rolled(traced, lambda trace: replace(trace, joint=run_passes(passes, trace.joint)))


def serves(trace, model, arguments):
    """Whether the trace accepts this batch. If it does, its graph must give eager's loss and gradients."""
    given = read_batch(model, arguments, {})
    if trace.mismatch(given, lambda kind, name: given.tensors[name]):
        return False
    values, results = {**given.tensors, **dict(model.named_parameters()), LOSS_GRADIENT: torch.ones(())}, {}

    def call(op, key, value=None):
        if value is None:
            return values[key]
        results[key] = results.get(key, 0) + value

    interpret(body(trace.joint.graph), call, trace.bind(given).sizes)
    model.zero_grad()
    expected = {0: eager_step(model, *arguments), **gradients_of(model)}
    assert_same_tensors({key: results[key] for key in expected}, expected)
    return True


@pytest.mark.parametrize("name", sweep(ANY_BATCH, lambda name: name in ("running_sum", "by_row", "tiled")))
def test_one_graph_without_coupling_serves_any_number_of_chunks(name):
    model = model_with(ANY_BATCH[name])
    trace = rolled(model, batch(6, 8))
    assert trace.joint.cross_sample is None and trace.joint.unsplittable is None
    assert serves(trace, model, batch(4, 27, ignored=0.1)) and serves(trace, model, batch(5, 6, ignored=0.6))


@pytest.mark.parametrize("name", sweep(AS_MANY_CHUNKS, lambda name: name == "counter"))
def test_a_loop_that_shows_its_count_is_rolled_for_that_count(name):
    model = model_with(AS_MANY_CHUNKS[name])
    trace = rolled(model, batch(4, 8))
    assert trace.joint.cross_sample is None
    assert serves(trace, model, batch(3, 7)) and not serves(trace, model, batch(6, 8))


@pytest.mark.slow
def test_a_count_that_python_holds_as_a_number_is_assumed():
    model, arguments = model_with(counted_by_int), batch(6, 8)
    trace = rolled(model, arguments)
    assert trace.joint.cross_sample is None
    assert serves(trace, model, arguments) and not serves(trace, model, batch(6, 8, ignored=0.7))


@pytest.mark.parametrize("name", sweep(NOT_ONE_PASS, lambda name: name in ("a mean of means", "decaying")))
def test_a_loop_that_is_not_one_pass_is_not_rolled(name):
    assert rolled(model_with(NOT_ONE_PASS[name]), batch(4, 14)) is None


@pytest.mark.models
@pytest.mark.parametrize("loss", [split, pytest.param(sorted_to_the_front, marks=pytest.mark.slow)])
def test_the_head_runs_in_the_stages_from_one_trace(loss):
    pipe, reference = compile_with_reference(model_with(loss), 2, microbatches=4, hardware="a100")
    for arguments in (batch(6, 8), batch(4, 27, ignored=0.1), batch(5, 6, ignored=0.6)):
        assert_step_matches(pipe, reference, *arguments)
    assert pipe._inspected().staged.trace.joint.coupled is None
    assert pipe._compiler.traces == 1


@pytest.mark.slow
@pytest.mark.models
def test_a_loop_that_reads_no_size_is_rolled():
    def loss(head, h, y):
        h, y = h[y != -100], y[y != -100]
        return sum(summed(head, a, b) for a, b in zip(h.tensor_split(3), y.tensor_split(3), strict=True))

    pipe, reference = compile_with_reference(Tokens(loss), 2, microbatches=3, hardware="a100")
    assert_step_matches(pipe, reference, *batch(6, 9))
    assert not pipe.report_data()["coupled"]


@pytest.mark.slow
@pytest.mark.models
def test_a_mean_of_the_chunks_means_is_eagers():
    pipe, reference = compile_with_reference(model_with(NOT_ONE_PASS["a mean of means"]), 2, hardware="a100")
    assert_step_matches(pipe, reference, *batch(4, 8))
    assert pipe._inspected().staged.trace.joint.coupled is not None


def test_a_checkpointed_chunk_still_saves_no_logits():
    joint = rolled(model_with(selected), batch(6, 8)).joint
    backward = [node for node in body(joint.graph) if info(node).phase.is_backward]
    saved = {operand for node in backward for operand in operands(node) if not info(operand).phase.is_backward}
    assert not [
        node for node in saved if tensor_type(node).shape[-1:] == (CLASSES,) and has_rows(tensor_type(node).numel)
    ]
