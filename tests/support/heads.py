"""A language model whose head is to be sharded or chunked, although it is tiny."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pipecompile
from pipecompile.ops import head
from pipecompile.passes import chunk_heads
from tests.support.eager import compile_with_reference

VOCAB = 50
QUICK = {"hardware": "h100", "microbatches": 3, "schedule": "zero_bubble"}


class LM(nn.Module):
    def __init__(self, vocab=VOCAB, width=8, depth=2, tied=True, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(vocab, width, padding_idx=0)
        self.blocks = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)), nn.Dropout(dropout))
        self.head = nn.Linear(width, vocab)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels=None):
        logits = self.head(self.blocks(self.embed(ids)).tanh())
        if labels is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def text(rows=6, length=7):
    ids, labels = torch.randint(VOCAB, (2, rows, length))
    labels[0, 2:] = -100
    return {"ids": ids, "labels": labels}


def one_stage_per_unit(model, ranks, batch, **options):
    """A pipeline that is cut wherever it can be."""
    units = len(pipecompile.compile(model, ranks, example_inputs=batch, **QUICK | options).plan.layers)
    options |= {"schedule": "interleaved", "stages_per_gpu": units // ranks}
    return compile_with_reference(model, ranks, example_inputs=batch, **QUICK | options)


@pytest.fixture
def small_chunks(monkeypatch):
    """Every head runs in chunks of 7 tokens. With up to 50 classes, a block has at least 2."""
    for name in ("LEAST_LOGITS", "LEAST_LOGITS_MADE_TWICE"):
        monkeypatch.setattr(sys.modules[chunk_heads.__module__], name, 0)
    for device in ("CPU", "GPU"):
        monkeypatch.setattr(head, f"{device}_CHUNK_TOKENS", 7)
        monkeypatch.setattr(head, f"{device}_BLOCK_ELEMENTS", 120)
