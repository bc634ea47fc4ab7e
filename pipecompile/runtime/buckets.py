"""A bucket is the tensors that one collective moves among a rank and its counterparts in the other replicas.

Each tensor has one root, which gets the sum or has the value. So a bucket's reduction is a reduce-scatter with parts of
unequal size, and its broadcast an all-gather. Large tensors go from their own memory, and small ones are packed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

BUCKET_BYTES = 2**25
"""The most that a bucket copies, unless one tensor that is not contiguous is larger. The CPU's ring also receives
this much at a time. Only one bucket is at work, so that is all the memory that collectives add."""
SMALL_BYTES = 2**18
"""A tensor below this size is packed with others, and no bucket is cut smaller."""
OVERLAPPING_BUCKETS = 16
"""Into about how many a rank's gradients are cut, if that makes them smaller than BUCKET_BYTES."""
_IMBALANCE = 1.25
"""By what factor a bucket's busiest link may exceed the average, before the bucket waits for other roots' tensors."""


class Part(NamedTuple):
    """One tensor of a collective."""

    tensor: Tensor
    root: int
    """The number of a replica."""


class Entry(NamedTuple):
    """One tensor of a bucket, as the driver names it."""

    key: str
    root: int
    dtype: torch.dtype
    nbytes: int
    is_contiguous: bool = True


Bucket = Sequence[Entry]


def in_buckets(entries: Sequence[Entry], replicas: int, overlaps: bool = False) -> list[Bucket]:
    """Cut them into runs. Those that do not overlap with a step are as long as memory allows."""
    share = sum(entry.nbytes for entry in entries) // OVERLAPPING_BUCKETS
    size = min(max(share, SMALL_BYTES), BUCKET_BYTES)
    longest = 2 * max(share, size)  # for which it waits to be balanced
    buckets: list[list[Entry]] = []
    by_root: Counter[int] = Counter()
    copied = 0.0
    for entry in entries:
        total, adds = by_root.total(), _copied_bytes(entry.nbytes, entry.is_contiguous)
        is_due = overlaps and total >= size and (total >= longest or _is_balanced(by_root, replicas))
        if not buckets or is_due or (adds and copied + adds > BUCKET_BYTES):
            buckets.append([])
            by_root, copied = Counter(), 0.0
        buckets[-1].append(entry)
        by_root[entry.root] += entry.nbytes
        copied += adds
    return list(buckets)


def _is_balanced(by_root: Counter[int], replicas: int) -> bool:
    """A tensor crosses all links of the ring but one. Of two replicas, each one's tensors use one direction."""
    busiest = by_root.total() - min(by_root[root] for root in range(replicas))
    return busiest <= _IMBALANCE * by_root.total() * (replicas - 1) / replicas


def _copied_bytes(nbytes: float, is_contiguous: bool) -> float:
    return nbytes if nbytes < SMALL_BYTES or not is_contiguous else 0


def staging_bytes(tensors: Iterable[tuple[float, bool]], device: torch.device) -> float:
    """The memory that collectives add, for tensors given by their bytes and whether they are contiguous."""
    total = copied = largest_copy = 0.0
    for nbytes, is_contiguous in tensors:
        total += nbytes
        copied += _copied_bytes(nbytes, is_contiguous)
        largest_copy = max(largest_copy, _copied_bytes(nbytes, is_contiguous))
    received = min(total, BUCKET_BYTES) if device.type == "cpu" else 0
    return max(min(copied, BUCKET_BYTES), largest_copy) + received


@contextmanager
def packed(parts: Sequence[Part], replica: int, is_reduction: bool) -> Iterator[list[Part]]:
    """The parts as contiguous vectors. Afterwards the results that this replica gets are copied out of those.

    Only the sizes decide what is packed together, since the replicas' tensors may differ in their strides.
    """
    groups: dict[object, list[Part]] = defaultdict(list)
    for index, part in enumerate(parts):
        if part.tensor.numel():
            is_small = part.tensor.nbytes < SMALL_BYTES
            groups[(part.root, part.tensor.dtype) if is_small else index].append(part)

    vectors, results = [], []
    for group in groups.values():
        first, root = group[0]
        if len(group) == 1 and first.is_contiguous():
            vectors.append(Part(first.detach().view(-1), root))
            continue
        sizes = [tensor.numel() for tensor, _ in group]
        vectors.append(Part(first.new_empty(sum(sizes)), root))
        for (tensor, _), piece in zip(group, vectors[-1].tensor.split(sizes), strict=True):
            if is_reduction or root == replica:
                piece.view(tensor.shape).copy_(tensor.detach())
            if is_reduction == (root == replica):
                results.append((tensor.detach(), piece.view(tensor.shape)))
    yield vectors
    for tensor, result in results:
        tensor.copy_(result)
