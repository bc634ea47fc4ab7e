"""Buckets, and the real transport's collectives, with a thread for each rank."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pipecompile.runtime import buckets, ring, transport
from pipecompile.runtime.buckets import BUCKET_BYTES, SMALL_BYTES, Entry, Part, in_buckets
from pipecompile.runtime.transport import DistributedTransport, TransportError
from tests.support.jobs import until


def entries(*sizes_and_roots):
    return [Entry(str(index), root, torch.float32, size) for index, (size, root) in enumerate(sizes_and_roots)]


def test_a_bucket_of_two_replicas_waits_until_both_directions_have_work():
    matrices = entries(*[(BUCKET_BYTES, index // 2 % 2) for index in range(64)])
    for bucket in in_buckets(matrices, 2, overlaps=True):
        assert sorted(entry.root for entry in bucket) == [0, 0, 1, 1]
    assert len(in_buckets(matrices, 8, overlaps=True)) == len(matrices)
    assert in_buckets(matrices, 2) == [matrices]


def test_a_bucket_copies_no_more_than_its_bound():
    generator = random.Random(0)
    tensors = entries(*[(generator.randrange(2 * SMALL_BYTES), generator.randrange(3)) for _ in range(2000)])
    tensors = [entry._replace(is_contiguous=generator.random() < 0.8) for entry in tensors]
    found = in_buckets(tensors, 3)
    assert len(found) > 1 and [entry for bucket in found for entry in bucket] == tensors
    for bucket in found:
        copied = [entry.nbytes for entry in bucket if entry.nbytes < SMALL_BYTES or not entry.is_contiguous]
        assert sum(copied) <= BUCKET_BYTES


@contextmanager
def gloo_ranks(count):
    """Yields a pool with a thread for each rank, and their transports."""
    store, cpu = dist.HashStore(), torch.device("cpu")
    with ThreadPoolExecutor(count) as pool:
        made = list(pool.map(lambda rank: DistributedTransport(store, rank, count, cpu, 30, "127.0.0.1"), range(count)))
        try:
            yield pool, made
        finally:
            for each in made:
                each.abort()


def tensors_of(replica):
    """Large and small, of several dtypes, empty, and with strides that differ between the replicas."""
    generator = torch.Generator().manual_seed(replica)
    shapes = [(30, 20), (3,), (), (0, 2), (500,), (2, 2), (40, 9)]
    tensors = [torch.randint(9, shape, generator=generator).float() for shape in shapes]
    tensors[1], tensors[4] = tensors[1].bfloat16(), tensors[4].double()
    tensors[0] = tensors[0].t().contiguous().t() if replica == 1 else tensors[0]
    return tensors


@pytest.mark.parametrize("group", [range(2), range(1, 6, 2), range(4)])
def test_the_ring_moves_each_byte_over_all_links_but_one(group, monkeypatch):
    monkeypatch.setattr(buckets, "SMALL_BYTES", 100)
    monkeypatch.setattr(ring, "PIECE_BYTES", 900)
    sent, post, count = [], DistributedTransport._post, len(group)

    def noting(self, tag, operation, tensor, peer):
        if operation == "send":
            assert peer == group[(group.index(self._rank) + 1) % count]
            sent.append(tensor.nbytes)
        return post(self, tag, operation, tensor, peer)

    def all_reduce(replica):
        parts = [Part(tensor, index % count) for index, tensor in enumerate(tensors_of(replica))]
        own = transports[group[replica]]
        for wait in [own.reduce(parts[:3], group), own.reduce(parts[3:], group)]:
            wait()
        own.broadcast(parts, group)()
        return [tensor for tensor, _ in parts]

    monkeypatch.setattr(DistributedTransport, "_post", noting)
    expected = list(map(sum, zip(*map(tensors_of, range(count)), strict=True)))
    with gloo_ranks(group[-1] + 1) as (pool, transports):
        for found in pool.map(all_reduce, range(count)):
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert sum(sent) == 2 * (count - 1) * sum(tensor.nbytes for tensor in expected)


def test_a_rank_in_a_collective_says_whom_it_waits_for_and_can_be_woken():
    with gloo_ranks(3) as (pool, (first, *_)):
        waits = [first.reduce([Part(torch.ones(4), 0)], range(3)) for _ in range(2)]
        assert first.awaited() is None  # it may still compute
        waiting = pool.submit(waits[0])
        assert until(lambda: (awaited := first.awaited()) and list(awaited.peers) == [2], 10)
        first.abort()
        assert isinstance(waiting.exception(10), TransportError)
        with pytest.raises(TransportError):
            waits[1]()


@pytest.mark.cuda_trace
def test_nccl_gets_a_bucket_in_one_launch(monkeypatch):
    """NCCL's group is a mock, in which the other replica has ones."""
    group = mock.create_autospec(dist.ProcessGroupNCCL, instance=True)
    group.reduce.side_effect = lambda tensor, root: tensor.add_(1)
    monkeypatch.setattr(transport, "_nccl_group", lambda *arguments: group)
    own = DistributedTransport(dist.HashStore(), 3, 4, torch.device("cuda", 0), 30)
    large, first, second = (torch.zeros(size, device="cuda") for size in (SMALL_BYTES, 2, 3))
    own.reduce([Part(large, 0), Part(first, 1), Part(second, 1)], range(1, 4, 2))()
    assert [call[0] for call in group.method_calls] == ["_start_coalescing", "reduce", "reduce", "_end_coalescing"]
    (in_place, _), (packed, root) = (call.args for call in group.reduce.call_args_list)
    assert (in_place.data_ptr(), len(packed), root) == (large.data_ptr(), 5, 1)
    assert first.tolist() + second.tolist() == [1] * 5
    both = threading.Barrier(2, timeout=10)
    group.abort.side_effect = both.wait  # either may wait for the other group's kernels
    own.abort()
    assert group.abort.call_count == 2 and not both.broken
