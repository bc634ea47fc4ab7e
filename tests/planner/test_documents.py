"""Live tokens, documents and their division into micro-batches, against the dense mask."""

import numpy as np
import pytest

from pipecompile.ir.tokens import MaskRanges
from pipecompile.planner.balancing import slices, whole_documents
from pipecompile.planner.documents import documents_of, live_positions


def random_mask(generator, rows, length):
    own, visible = np.arange(length), generator.random((rows, length)) < 0.9
    before, after = generator.choice([1, 3, length]), generator.choice([0, 0, 2])
    document = np.cumsum(generator.random((rows, length)) < 0.2, 1)
    dense = (own > own[:, None] - before) & (own <= own[:, None] + after) & visible[:, None]
    dense &= document[:, None] == document[..., None]
    start = dense.argmax(2)
    stop = np.where(dense.any(2), length - dense[..., ::-1].argmax(2), 0)
    return dense, MaskRanges(start, stop, dense.any(1), np.zeros_like(visible))


@pytest.mark.parametrize("seed", range(40))
def test_each_live_token_sees_what_it_saw_within_its_document(seed):
    generator = np.random.default_rng(seed)
    dense, mask = random_mask(generator, 3, 30)
    counted = (generator.random((3, 30)) < 0.15) & mask.visible
    live = live_positions(counted, [mask])
    assert (live >= counted).all() and (live >= (dense & live[..., None]).any(1)).all()

    documents = documents_of(live, counted, [mask])
    owners = np.repeat(np.arange(len(documents)), documents.lengths)
    for token, (start, stop) in enumerate(documents.keys[0]):
        seen = np.flatnonzero(dense[documents.rows[token], documents.positions[token]])
        assert documents.positions[start:stop].tolist() == seen.tolist()
        assert (owners[start:stop] == owners[token]).all()


def test_whole_documents_are_balanced_by_work():
    lengths = np.array([8, 7, 6, 5, 4])
    parts = whole_documents(np.append(0, lengths.cumsum()), np.ones(30), 2)
    assert sorted(np.concatenate(parts)) == list(range(30)) and list(map(len, parts)) == [15, 15]


def test_memory_comes_before_balance():
    work = np.repeat([9.0, 1, 1, 1], 4)
    assert sorted(map(len, whole_documents(np.arange(0, 17, 4), work, 2))) == [4, 12]
    assert sorted(map(len, whole_documents(np.arange(0, 17, 4), work, 2, most_tokens=8))) == [8, 8]


def test_later_slices_are_shorter_as_far_as_memory_allows():
    tokens = np.arange(1000)
    parts = slices(tokens, tokens + 100.0, np.full(4, np.inf))
    assert np.concatenate(parts).tolist() == tokens.tolist()
    assert [(part + 100.0).sum() for part in parts] == pytest.approx([149_875] * 4, rel=0.01)
    assert [len(part) for part in slices(tokens, tokens + 100.0, np.full(4, 300))][:2] == [300, 300]
    assert [len(part) for part in slices(tokens[:4], np.array([99.0, 1, 1, 1]), np.full(4, 9))] == [1] * 4
