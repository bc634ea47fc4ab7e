"""The regions of random masks hold the values that the masks really have."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pipecompile.capture.batch import read_batch
from pipecompile.capture.mask_regions import mask_regions
from pipecompile.capture.mask_tables import MaskShape
from pipecompile.capture.masks import standalone
from pipecompile.capture.retry import capture
from pipecompile.capture.tracer import ModelAndLoss
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import body, ctx_op, operands
from pipecompile.ir.sizes import ROWS, length_symbol


class RandomMasks(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count
        self.register_buffer("table", torch.randint(1, 3, (9, 9)).tril())

    def forward(self, tokens):
        makers = (Maker(seed, tokens, self.table) for seed in range(self.count))
        masks = [maker.truths(3) if index % 2 else maker.numbers(3) for index, maker in enumerate(makers)]
        return [mask.unsqueeze(-3) for mask in masks]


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
            lambda x: x.abs(),
            lambda x: x.float() + shift / 2,
            lambda x: x[None].mT[0],
            lambda x: x[..., None].movedim(-2, -1).squeeze(-2),
            lambda x: F.pad(x.expand(*x.shape[:-2], length, length), (0, 3), value=1)[..., :length],
        ]
        if depth <= 0 or self.choose([False, False, True]):
            return self.choose(sources)()
        return self.choose(operators)(self.numbers(depth - 1))

    def truths(self, depth):
        if depth <= 0 or self.choose([False, True]):
            compare = self.choose([torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne, torch.logical_or])
            return compare(self.numbers(depth), self.numbers(depth - 1))
        combine = self.choose([torch.logical_and, torch.bitwise_or, torch.bitwise_xor, torch.mul])
        return combine(~self.truths(depth - 1), self.truths(depth - 1))


@pytest.mark.parametrize(
    "count", [8, pytest.param(20, marks=pytest.mark.slow), pytest.param(300, marks=pytest.mark.slow)]
)
def test_each_value_is_that_of_its_region(count):
    model = RandomMasks(count)
    first = read_batch(model, (torch.randint(2, (3, 5)),), {})
    graph = capture(ModelAndLoss(model, None, torch.device("cpu")), first, False, None).joint.graph
    masks = [standalone(operands(node)[0]) for node in body(graph) if ctx_op(node) is Op.OUTPUT]
    ascending = torch.randint(4, (2, 7)).sort().values
    packed = torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2], [0, 1, 0, 1, 2, 3, 4, 0]])
    batches = [first.tensors["tokens"], ascending, ascending.flip(1), packed, torch.randint(3, (1, 2)), packed[:, :1]]
    described, stored = 0, {}
    for tokens in batches:
        sources, (rows, length) = {"tokens": tokens, "table": model.table}, tokens.shape
        sizes, keys = dict(zip((ROWS, length_symbol(0)), tokens.shape, strict=True)), np.arange(length)
        for mask, values in zip(masks, model(tokens), strict=True):
            extent = MaskShape(rows, length, length)
            regions = mask_regions(mask, extent, kind_of, lambda op, name, held=sources: held[name], sizes, stored)
            if regions is None:
                continue
            described += 1
            expected = kind_of(values).expand(rows, 1, length, length)[:, 0].numpy()
            for kind in range(3):
                covered = np.zeros(extent, int)
                for start, stop, flags in regions.of(kind):
                    covered += (start[..., None] <= keys) & (keys < stop[..., None]) & flags[:, None]
                assert np.array_equal(covered, expected == kind), mask.graph
    assert described > count * len(batches) / 2  # some of them have no such structure


def kind_of(values):
    return (values > 0).to(torch.int8) + (values > 1)
