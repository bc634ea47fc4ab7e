"""Data parallelism: several copies of one pipeline, each of which runs some of a step's micro-batches.

Copy r has the ranks from r * depth on. Launchers number a node's ranks in a row, so neighbours share a node.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from pipecompile.ir.graph import Joint
from pipecompile.ir.sizes import BATCH, Sizes, for_whole_batch, has_rows


@dataclass(frozen=True)
class Replicas:
    depth: int
    count: int = 1
    working: int = 1
    """The first ones. Others rest if the batch cannot be split so far."""

    def ranks(self, positions: Iterable[int], working: bool = False) -> list[int]:
        """The ranks that are at these places in any pipeline, or in any that works."""
        firsts = range(0, (self.working if working else self.count) * self.depth, self.depth)
        return [first + position for position in positions for first in firsts]

    def group(self, position: int) -> range:
        """The counterparts: the ranks that are at this place in their pipelines, and meet in collectives."""
        return range(position, self.count * self.depth, self.depth)

    def replica_of(self, rank: int) -> int:
        return rank // self.depth

    def beside(self, rank: int, position: int) -> int:
        """The rank that is at this place in the same pipeline."""
        return rank - rank % self.depth + position

    def rows(self, rank: int, rows: int, microbatches: int, parts: Sequence[range] | None = None) -> Sequence[range]:
        """The rows of each micro-batch that a rank runs, out of all `parts`. By default those are even."""
        replica = rank // self.depth
        parts = parts or split_rows(rows, self.working * microbatches)
        return parts[replica * microbatches : (replica + 1) * microbatches]


def ring_neighbours(replicas: int) -> int:
    """To how many of its counterparts a rank is connected. Their collectives go round a ring."""
    return min(replicas - 1, 2)


def split_rows(rows: int, parts: int) -> list[range]:
    """As `torch.tensor_split` does: the first parts take what is left over."""
    sizes = [rows // parts + (index < rows % parts) for index in range(parts)]
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def entries_of(rows: range, by_row: Sequence[int], first_row: int = 0) -> tuple[int, int]:
    """The start and the length of some rows' entries, in a ragged tensor that begins with those of `first_row`."""
    return sum(by_row[first_row : rows.start]), sum(by_row[rows.start : rows.stop])


def for_replica(joint: Joint, working: int) -> Joint:
    """The graph with the sizes of one replica's share."""
    tokens = joint.tokens and joint.tokens._replace(
        sizes=sizes_for_replica(joint.tokens.sizes, working),
        most_microbatches=max(joint.most_microbatches // working, 1),
    )
    return replace(joint, sizes=sizes_for_replica(joint.sizes, working), tokens=tokens)


def sizes_for_replica(sizes: Sizes, working: int) -> Sizes:
    """The largest share of a batch, as if it were a batch of its own."""
    rows = math.ceil(sizes[BATCH] / working)
    parts = {each: sizes[each] * rows // sizes[BATCH] for each in sizes if has_rows(each)}
    totals = {for_whole_batch(each): min(size, sizes[for_whole_batch(each)]) for each, size in parts.items()}
    return {**sizes, **parts, **totals}
