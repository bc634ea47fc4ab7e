"""The bounds of random masks hold the values that the masks really have."""

import random

import pytest
import torch
from torch import nn

from pipecompile.capture.batch import read_batch
from pipecompile.capture.mask_bounds import mask_bounds
from pipecompile.capture.masks import standalone
from pipecompile.capture.retry import capture
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import body, ctx_op, operands


class RandomMasks(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count
        self.register_buffer("table", torch.randint(1, 3, (9, 9)).tril())

    def forward(self, tokens):
        makers = (Maker(seed, tokens, self.table) for seed in range(self.count))
        return [maker.truths(3) if index % 2 else maker.numbers(3) for index, maker in enumerate(makers)]


class Maker:
    def __init__(self, seed, tokens, table):
        self.choose, self.tokens, self.table = random.Random(seed).choice, tokens, table

    def numbers(self, depth):
        length, shift = self.tokens.shape[1], self.choose(range(-2, 3))
        sources = [
            lambda: torch.arange(length)[None, :],
            lambda: torch.arange(length)[:, None] + shift,
            lambda: self.tokens[:, None, :],
            lambda: self.tokens[:, :, None],
            lambda: self.table[:length, :length],
            lambda: self.table[1 : length + 1, :length],
            lambda: torch.full((length, length), shift),
        ]
        operators = [
            lambda x: x - self.numbers(depth - 1),
            lambda x: x.transpose(-1, -2),
            lambda x: x.expand(*x.shape[:-2], length, length).tril(shift),
            lambda x: x.expand(*x.shape[:-2], length, length).triu(shift),
            lambda x: torch.where(self.truths(depth - 1), x, shift),
            lambda x: x.clamp(min=0),
        ]
        if depth <= 0 or self.choose([False, False, True]):
            return self.choose(sources)()
        return self.choose(operators)(self.numbers(depth - 1))

    def truths(self, depth):
        if depth <= 0 or self.choose([False, True]):
            compare = self.choose([torch.lt, torch.ge, torch.eq, torch.ne, torch.logical_or])
            return compare(self.numbers(depth), self.numbers(depth - 1))
        combine = self.choose([torch.logical_and, torch.bitwise_or, torch.bitwise_xor, torch.mul])
        return combine(~self.truths(depth - 1), self.truths(depth - 1))


@pytest.mark.parametrize(
    "count", [8, pytest.param(20, marks=pytest.mark.slow), pytest.param(300, marks=pytest.mark.slow)]
)
def test_each_value_lies_within_its_bounds(count):
    model = RandomMasks(count)
    first = read_batch(model, (torch.randint(2, (3, 5)),), {})
    graph = capture(ModelAndLoss(model, None, torch.device("cpu")), first, False, None).joint.graph
    masks = [standalone(operands(node)[0]) for node in body(graph) if ctx_op(node) is Op.OUTPUT]
    for tokens in (first.tensors["tokens"], torch.ones(2, 7, dtype=torch.long), torch.randint(3, (2, 2))):
        sources, length = {"tokens": tokens, "table": model.table}, tokens.shape[1]
        sizes, is_past = read_batch(model, (tokens,), {}).sizes, torch.ones(length, length).tril().bool()
        for mask, values in zip(masks, model(tokens), strict=True):
            bounds = mask_bounds(mask, length, length, lambda kind, name, held=sources: held[name], sizes, {})
            low, high = (torch.where(is_past, side[:, :1], side[:, 1:]) for side in bounds)
            assert ((low <= values) & (values <= high)).all(), mask.graph
