"""What the compiled kernel makes of a `BlockMask`: it skips the blocks that are not listed, and masks no full one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipecompile.compat.flex import BlockLists


def as_table(counts: Tensor, indices: Tensor, columns: Any = None) -> Tensor:
    """A 1 for each block that is among the first `counts` of its row of `indices`."""
    columns = indices.shape[-1] if columns is None else columns
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
    places = torch.where(is_listed, indices, columns).long()
    table = torch.zeros((*places.shape[:-1], columns + 1), dtype=torch.int32, device=indices.device)
    return table.scatter(-1, places, 1)[..., :columns].contiguous()


class BlockTables(NamedTuple):
    """Each table is [rows or 1, heads or 1, blocks of queries, blocks of keys]."""

    partial: Tensor
    full: Tensor
    size: tuple[int, int]

    @classmethod
    def of(cls, lists: BlockLists, indices: Sequence[Tensor], is_same: Callable[[Any, Any], bool]) -> BlockTables:
        """`indices` count the rows, heads, queries and keys. `is_same` compares two sizes without fixing them."""
        columns = (indices[-1].shape[0] + lists.size[1] - 1) // lists.size[1]

        def table(counts: Tensor, listed: Tensor) -> Tensor:
            found = as_table(counts, listed, columns + listed.shape[-1])[..., :columns].bool()
            found = found[(None,) * (4 - found.ndim)]
            for axis in (0, 1):  # the kernel goes round a table that has another number of rows or heads
                size = found.shape[axis]
                if not is_same(size, 1) and not is_same(size, indices[axis].shape[0]):
                    found = found.index_select(axis, indices[axis] % size)
            return found

        partial = table(lists.counts, lists.indices)
        if lists.full_counts is None or lists.full_indices is None:
            return cls(partial, torch.zeros_like(partial), lists.size)
        return cls(partial, table(lists.full_counts, lists.full_indices), lists.size)

    def applied_to(self, mask: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """The keys that each query sees, where `mask` is that of the `mask_mod`."""

        def by_element(table: Tensor) -> Tensor:
            return table.index_select(3, keys // self.size[1]).index_select(2, queries // self.size[0])

        return by_element(self.full) | (by_element(self.partial) & mask)

    def allow_all(self) -> Tensor:
        """Whether they leave a mask that hides nothing as it is."""
        return (self.partial | self.full).all()

    def allow_causal(self) -> Tensor:
        """Whether they leave a causal mask as it is: they skip no key of the past, and show none of the future."""
        *_, rows, columns = self.partial.shape
        first_query = torch.arange(rows, device=self.partial.device)[:, None] * self.size[0]
        first_key = torch.arange(columns, device=self.partial.device) * self.size[1]
        has_past, has_future = first_key < first_query + self.size[0], first_key + self.size[1] - 1 > first_query
        is_wrong = (has_past & ~self.partial & ~self.full) | (has_future & self.full)
        return ~is_wrong.any()
