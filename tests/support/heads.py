"""Let a tiny head count as large."""

import sys

import pytest

from pipecompile.ops import head
from pipecompile.passes import chunk_heads


@pytest.fixture
def small_chunks(monkeypatch):
    """Every head runs in chunks of 7 tokens. With up to 50 classes, a block has at least 2."""
    for name in ("LEAST_LOGITS", "LEAST_LOGITS_MADE_TWICE"):
        monkeypatch.setattr(sys.modules[chunk_heads.__module__], name, 0)
    for device in ("CPU", "GPU"):
        monkeypatch.setattr(head, f"{device}_CHUNK_TOKENS", 7)
        monkeypatch.setattr(head, f"{device}_BLOCK_ELEMENTS", 120)
