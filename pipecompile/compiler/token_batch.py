"""Turn a padded batch into the batch that a token graph takes, with its micro-batches one after the other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import sympy
import torch

from pipecompile.capture.batch import Batch
from pipecompile.compiler.liveness import Liveness
from pipecompile.costs.formulas import flops
from pipecompile.ir.graph import Joint, body, info
from pipecompile.ir.plan import Plan
from pipecompile.ir.sizes import BATCH, ROWS, Sizes, concrete, for_whole_batch
from pipecompile.ir.tokens import (
    CACHED,
    COUNTED,
    IS_COUNTED,
    LENGTH,
    LONGEST,
    PADDED_ROWS,
    TOKEN_POSITIONS,
    TOKEN_ROWS,
    ranges_input,
    span_symbol,
    span_symbols,
)
from pipecompile.passes.tokens.extents import on_padded
from pipecompile.planner import balancing
from pipecompile.planner.documents import Documents
from pipecompile.planner.sequencing import best_sequence

ROOM_FOR_UNEVEN_DOCUMENTS = 1.25
"""Whole documents do not fill micro-batches evenly. Memory is planned for this many times a packed row's tokens."""


def token_sizes(batch: Batch, documents: Documents, is_sliced: bool, replicas: int = 1) -> Sizes:
    """The symbols' values for the whole of this batch."""
    tokens, counted = documents.tokens, int(documents.is_counted.sum())
    sizes = {ROWS: tokens, COUNTED: counted, LENGTH: batch.sizes[LENGTH], PADDED_ROWS: batch.rows}
    sizes |= {BATCH: tokens, for_whole_batch(COUNTED): counted}
    sizes |= {span_symbol(mask): max(round(span.mean()), 1) for mask, span in enumerate(documents.spans)}
    if is_sliced:
        return sizes | {CACHED: math.ceil(batch.rows / min(replicas, len(documents))) * batch.sizes[LENGTH]}
    return sizes | {LONGEST: 1}


def largest_sizes(sizes: Sizes, documents: Documents) -> Sizes:
    """Those for which memory is planned: of a batch of this shape in which every position counts."""
    tokens, is_packed = sizes[PADDED_ROWS] * sizes[LENGTH], len(documents) > sizes[PADDED_ROWS]
    largest = dict(sizes)
    if LONGEST in sizes:
        largest[LONGEST] = int(documents.lengths.max()) if is_packed else sizes[LENGTH]
        tokens = math.ceil(tokens * ROOM_FOR_UNEVEN_DOCUMENTS) if is_packed else tokens
    return largest | dict.fromkeys((ROWS, BATCH, COUNTED, for_whole_batch(COUNTED)), tokens)


def largest_microbatch(batch: Batch, is_sliced: bool) -> Sizes:
    """Of a batch of tokens. Slices count as even, since none is longer than the plan has room for."""
    assert batch.parts is not None
    tokens = math.ceil(batch.rows / len(batch.parts)) if is_sliced else max(map(len, batch.parts))
    return {**batch.sizes, ROWS: tokens, COUNTED: tokens}


@dataclass(frozen=True)
class TokenWork:
    """The arithmetic for one token, by the formulas, so that no timing has a say in the micro-batches."""

    live: float
    counted: float
    per_key: Sequence[float]
    """For each mask."""

    @classmethod
    def of(cls, joint: Joint) -> TokenWork:
        total = sympy.Add(*(flops(node) for node in body(joint.graph) if not info(node).phase.sees_whole_batch))
        spans = span_symbols(joint.sizes)

        def with_one(*symbols: sympy.Symbol) -> float:
            return concrete(
                total, {**joint.sizes, **dict.fromkeys((ROWS, COUNTED, *spans), 0), **dict.fromkeys(symbols, 1)}
            )

        none, live = with_one(), with_one(ROWS)
        return cls(max(live - none, 1), with_one(COUNTED) - none, [with_one(ROWS, span) - live for span in spans])

    def by_token(self, documents: Documents) -> np.ndarray:
        return self.live + self.counted * documents.is_counted + np.dot(self.per_key, documents.spans)


def token_batch(
    batch: Batch, documents: Documents, parts: Sequence[np.ndarray], liveness: Liveness, per_replica: int | None
) -> Batch:
    """`parts` are the micro-batches of all replicas. If they are slices, each replica has `per_replica` of them."""
    order, lengths = np.concatenate(parts), [len(part) for part in parts]
    bounds = list(accumulate(lengths, initial=0))
    own, is_counted = np.arange(len(order)), documents.is_counted[order]
    may_count = liveness.may_count(documents.positions[order], batch.sizes[LENGTH])
    for start, stop in pairwise(bounds):
        if not is_counted[start:stop].any():  # a token too many changes nothing, and spares kernels an empty tensor
            is_counted[start + np.flatnonzero(may_count[start:stop])[:1]] = True

    sizes = dict(token_sizes(batch, documents, per_replica is not None))
    if per_replica is not None:  # each replica's cache begins with its own first token
        firsts = np.array(bounds[::per_replica])
        own -= np.repeat(firsts[:-1], np.diff(firsts))
        sizes[CACHED] = int(np.diff(firsts).max())
    arrays = {TOKEN_ROWS: documents.rows[order], TOKEN_POSITIONS: documents.positions[order], IS_COUNTED: is_counted}
    for mask, keys in enumerate(documents.keys):
        arrays[ranges_input(mask)] = np.column_stack([own, keys[order] + (own - order)[:, None]])
    shapes = {name: tuple(map(on_padded, shape)) for name, shape in batch.shapes.items()}
    return replace(
        batch,
        tensors={**batch.tensors, **{name: torch.from_numpy(array) for name, array in arrays.items()}},
        shapes=shapes | {name: (ROWS, *array.shape[1:]) for name, array in arrays.items()},
        sizes=sizes,
        parts=[range(start, stop) for start, stop in pairwise(bounds)],
    ).with_counts({COUNTED: is_counted.astype(int).tolist()})


def divided(
    documents: Documents, work: np.ndarray, joint: Joint, plan: Plan, replicas: int, planned: int
) -> list[np.ndarray]:
    """The micro-batches of all replicas. The plan's memory is for those of `planned` tokens."""
    if not joint.is_sliced:
        return balancing.whole_documents(documents.bounds, work, replicas * plan.microbatches, planned)
    most = planned * (np.array(slice_scales(joint, plan.microbatches)) + _room_for_longer_slices(plan))
    shares = balancing.whole_documents(documents.bounds, work, replicas)
    return [part for share in shares for part in balancing.slices(share, work, most)]


def slice_scales(joint: Joint, count: int) -> list[float]:
    """The lengths for which slices are planned, as multiples of their mean. Empty for a graph without slices."""
    if joint.tokens is None or not joint.is_sliced:
        return []
    work = joint.tokens.work
    if len(work) < count:
        return [1.0] * count
    return [
        len(part) * count / len(work) for part in balancing.slices(np.arange(len(work)), work, np.full(count, np.inf))
    ]


def in_best_sequence(parts: Sequence[np.ndarray], work: np.ndarray, plan: Plan) -> list[np.ndarray]:
    """Each replica's micro-batches in the order in which the plan's tasks get through them soonest."""
    shares = [parts[first : first + plan.microbatches] for first in range(0, len(parts), plan.microbatches)]
    return [share[index] for share in shares for index in best_sequence(plan, [work[part].sum() for part in share])]


def _room_for_longer_slices(plan: Plan) -> float:
    """By how many mean lengths a slice may outgrow the plan. Their sum stays the same, unless some go to the host."""
    factors = []
    for rank, (device, peak) in enumerate(zip(plan.hardware, plan.peak_memory, strict=True)):
        own = (stage for stage, place in zip(plan.stages, plan.placement, strict=True) if place == rank)
        layers = [plan.layers[layer] for stage in own for layer in stage]
        size = sum(layer.saved_bytes + layer.kept_bytes for layer in layers) + max(
            layer.working_bytes for layer in layers
        )
        factors.append(max(device.memory - peak, 0) / max(size * (plan.microbatches if plan.host_steps else 1), 1))
    return min(factors)
