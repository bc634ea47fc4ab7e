"""The gradients on the ranks. Each copy of a weight accumulates its own terms.

Replicas reduce theirs as a step ends. What is left, of tied weights and of steps under `no_sync`, is reduced when the
gradients are first read.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Literal

import torch
from torch import Tensor

from pipecompile.compiler.executable import Executable
from pipecompile.compiler.precision import Precision
from pipecompile.driver import rank_copies, routes
from pipecompile.driver.commands import CommandQueue
from pipecompile.driver.loss_scale import LossScale
from pipecompile.driver.records import ShardRecord, TensorRecord
from pipecompile.driver.weights import Weights
from pipecompile.ir.ctx import Op
from pipecompile.runtime.buckets import in_buckets
from pipecompile.runtime.operations import add_gradients
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.reduction import GroupTransfer


class Gradients:
    def __init__(self, weights: Weights, commands: CommandQueue, precision: Precision) -> None:
        self._weights, self._commands, self._precision = weights, commands, precision
        self.loss_scale = LossScale()
        self.additions = 0
        """How often anything has been added to them."""
        self._factor = 1.0
        """By how much the gradients on the ranks are scaled. That is undone when they are first read."""
        self._is_finite: bool | Literal["unchecked"] = True
        """Whether none of them has overflowed under loss scaling."""
        self._syncs = True
        """Whether steps reduce them among the replicas."""
        self._may_lack_terms = False
        """Whether a module has run eagerly, so that the ranks may have no term of a gradient that is expected."""

    def shards(self) -> list[ShardRecord]:
        """Those that have a gradient."""
        return [shard for shard in self._weights.shards.values() if shard.gradient_ranks]

    @property
    def exist(self) -> bool:
        return any(shard.gradient_ranks for shard in self._weights.shards.values())

    @property
    def any_applied(self) -> bool:
        return any(shard.is_gradient_applied for shard in self._weights.shards.values())

    # Around a step

    def before_step(self, is_scaled: bool) -> float:
        """Returns what the step must multiply its loss by."""
        self._rescale(self.loss_scale.value if is_scaled else 1.0)
        may_have_overflowed = self._is_finite is not True and self.exist
        self._is_finite = "unchecked" if is_scaled or may_have_overflowed else True
        for shard in self._weights.shards.values():
            shard.gradient_peak = None
        return self._factor

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    def reduction_in(self, executable: Executable, skipped: frozenset[str]) -> dict[int, GroupTransfer]:
        """By the ranks' place in a pipeline: the collectives that a step is to overlap with its last tasks."""
        replicas, weights = executable.replicas, self._weights
        self._may_lack_terms |= bool(executable.staged.trace.joint.eager)
        if replicas.count == 1 or not self._syncs:
            return {}
        trained: dict[int, list[str]] = defaultdict(list)
        for key, positions in executable.ranks_using(Op.GRAD, Op.ACCUMULATE).items():
            for position in positions if key not in skipped else ():
                trained[position].append(key)

        transfers = {}
        for position, keys in trained.items():
            program = executable.programs[position]
            turns = {key: turn for turn, key in enumerate(chain(*program.final_gradients.values()))}
            entries = []
            for key in sorted(keys, key=lambda key: turns.get(key, len(turns))):
                shard = weights.shards[key]
                root, dtype = replicas.replica_of(shard.owner), program.gradient_dtypes.get(key)
                entries.append(routes.entry_of(shard, weights.tensor_of(shard), root, dtype))
            buckets = in_buckets(entries, replicas.count, overlaps=True)
            transfers[position] = GroupTransfer(replicas.group(position), buckets, self._may_lack_terms)
        return transfers

    def added_by(self, executable: Executable, skipped: frozenset[str], is_reduced: bool) -> None:
        self.additions += executable.staged.training
        replicas, dtypes = executable.replicas, executable.programs[0].gradient_dtypes
        for key, positions in executable.ranks_using(Op.GRAD, Op.ACCUMULATE).items():
            if key in skipped:
                continue
            shard = self._weights.shards[key]
            shard.gradient_dtype = dtypes.get(key)
            if is_reduced:
                shard.gradient_ranks.difference_update(replicas.ranks(positions))
                shard.gradient_ranks.update(replicas.beside(shard.owner, position) for position in positions)
            else:
                shard.gradient_ranks.update(replicas.ranks(positions, working=True))

    def forget(self) -> None:
        """After a failed step, when the ranks have dropped them all."""
        for shard in self._weights.shards.values():
            shard.mark_zeroed(set_to_none=True)

    # Between steps

    def reduce(self) -> None:
        """Unscale the gradients and reduce each to its owner. The ranks do it before their next command."""
        self._rescale(1.0)
        weights = self._weights
        shards = {shard: weights.tensor_of(shard) for shard in self.shards() if shard.gradient_ranks != {shard.owner}}
        if route := routes.to_owners(shards, weights.replicas, self._may_lack_terms):
            self._commands.defer(Rank.reduce_gradients, route)
            for shard in shards:
                shard.gradient_ranks = {shard.owner}

    def read(self) -> dict[str, Tensor]:
        self.reduce()
        weights = self._weights
        records = [record for record in weights.records() if record.has_gradient]
        gradients = rank_copies.fetch(self._commands, records, "gradients")
        for name, gradient in gradients.items():
            gradients[name] = gradient.to(self._precision.visible_dtype(weights.in_model[name]))
        return gradients

    def peek(self, record: TensorRecord) -> Tensor:
        """One gradient, which must exist. Unless commands are waiting, one process may ask alone under torchrun."""
        self._commands.flush()
        total = rank_copies.peek(self._commands, record, "gradients", lambda shard: shard.gradient_ranks)
        return total if self._factor == 1 else total / self._factor

    def add(self, terms: Mapping[TensorRecord, Tensor]) -> None:
        """Add to the gradients of tensors that are placed."""
        self.additions += 1
        self._rescale(1.0)
        for chunk in rank_copies.chunks(terms):
            agreed: list[Tensor] = self._commands.from_first(partial(list, map(terms.__getitem__, chunk)))
            parts: dict[int, dict[str, Tensor]] = defaultdict(dict)
            dtypes = {}
            for record, term in zip(chunk, agreed, strict=True):
                for shard in record.shards:
                    parts[shard.owner][shard.key] = shard.shard.of(term)
                    dtypes[shard.key] = self._precision.accumulation_dtype(record.tensor)
            self._commands.call(add_gradients, partial(_own_terms, parts, dtypes))
            for shard in (shard for record in chunk for shard in record.shards):
                shard.gradient_ranks.add(shard.owner)
                shard.gradient_peak = None

    def are_reduced(self, records: Iterable[TensorRecord]) -> bool:
        """Whether their owners have them as the user should see them."""
        shards = (shard for record in records for shard in record.shards)
        return self._factor == 1 and all(shard.gradient_ranks == {shard.owner} for shard in shards)

    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        """By the formula of `torch.nn.utils.clip_grad_norm_`.

        On the CPU the scaling waits for the ranks' next command. A GPU does it while the host prepares that command.
        """
        if not self.exist:
            return torch.tensor(0.0)
        norms = self._measure(norm_type, max_norm)
        total = torch.linalg.vector_norm(norms, norm_type)
        factor = float(torch.clamp(max_norm / (total + 1e-6), max=1.0))
        if factor != 1.0:
            self._commands.defer(Rank.scale_gradients, factor)
            for shard in self.shards():
                if shard.gradient_peak is not None:
                    shard.gradient_peak *= factor
            if self._commands.device.type == "cuda":
                self._commands.flush()
        return total

    def zero(self, set_to_none: bool) -> None:
        self._weights.zero_gradients(self.shards(), set_to_none)

    def may_apply(self, optimized: Iterable[TensorRecord]) -> bool:
        """After an overflow on any rank no optimizer steps, and the scale falls.

        A gradient that no optimizer holds is never cleared, so only the `optimized` ones count.
        """
        self.reduce()
        if self._is_finite == "unchecked":
            if any(shard.gradient_peak is None for shard in self.shards()):
                self._measure(None)
            self._is_finite = not any(map(self._has_overflowed, optimized))
            self.loss_scale.update(self._is_finite)
        return self._is_finite

    def _measure(self, norm_type: float | None, max_norm: float | None = None) -> Tensor:
        """Each gradient's norm. If a check for overflow is due, the same round trip brings the peaks for it."""
        self.reduce()
        with_peaks = self._is_finite == "unchecked"
        facts = {"max_norm": max_norm, "norm_type": norm_type}
        replies = self._commands.call(Rank.gradient_norms, lambda rank: (norm_type, with_peaks), lambda: facts)
        if with_peaks:
            for shard in self.shards():
                shard.gradient_peak = replies[shard.owner].peaks.get(shard.key, 0.0)
        return torch.cat([reply.norms for reply in replies])

    def _has_overflowed(self, record: TensorRecord) -> bool:
        """A sum that float32 holds may still overflow when an optimizer gets it in float16."""
        is_narrow = self._precision.optimizer_dtype(record.tensor) is torch.float16
        limit = torch.finfo(torch.float16).max if is_narrow else math.inf
        peaks = [shard.gradient_peak for shard in record.shards if shard.gradient_peak is not None]
        return not all(peak < limit for peak in peaks)  # NaN is not below it

    def _rescale(self, factor: float) -> None:
        if factor != self._factor and self.exist:
            self._commands.defer(Rank.scale_gradients, factor / self._factor)
        self._factor = factor


def _own_terms(
    terms: Mapping[int, Mapping[str, Tensor]], dtypes: Mapping[str, torch.dtype], rank: int
) -> tuple[object, ...]:
    return terms.get(rank, {}), dtypes
