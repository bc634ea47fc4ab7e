"""How the tensors of a model's output are related: one may be another, or may have been computed from it."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor


def lineage(leaves: Mapping[int, Tensor], index: int) -> tuple[int | None, tuple[int, ...]]:
    """`OutputType.same_as` and `OutputType.made_from` of one leaf."""
    leaf = leaves[index]
    first = min(other for other in leaves if leaves[other] is leaf)
    if first != index:
        return first, ()
    edges = {(leaves[other].grad_fn, leaves[other].output_nr): other for other in sorted(leaves, reverse=True)}
    found, seen, pending = set(), set(), [leaf.grad_fn] if leaf.grad_fn else []
    while pending:
        for function, position in pending.pop().next_functions:
            if function is not None and (function, position) in edges:
                found.add(edges[function, position])
            elif function is not None and function not in seen:
                seen.add(function)
                pending.append(function)
    return None, tuple(sorted(found))
