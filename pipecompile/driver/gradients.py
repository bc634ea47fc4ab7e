"""The gradients on the ranks. Those of a weight's copies accumulate apart, and go to its owner when first read."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Literal

import torch
from torch import Tensor

from pipecompile.compiler.executable import Executable
from pipecompile.compiler.precision import Precision
from pipecompile.driver.loss_scale import LossScale
from pipecompile.driver.weights import Weights
from pipecompile.ir.ctx import Op
from pipecompile.launch.cluster import Cluster
from pipecompile.runtime.moves import Mover, in_rounds
from pipecompile.runtime.rank import Rank
from pipecompile.runtime.state import renamed


class Gradients:
    def __init__(self, weights: Weights, cluster: Cluster, precision: Precision) -> None:
        self._weights, self._cluster, self._precision = weights, cluster, precision
        self.holders: dict[str, set[int]] = {}
        """By the label of each parameter or piece that has a gradient, the ranks that have a part of it."""
        self.applied: set[str] = set()
        """The parameters whose gradient an optimizer has used and nothing has cleared since."""
        self.loss_scale = LossScale()
        self._factor = 1.0
        """By how much the gradients on the ranks are scaled. That is undone when they are first read."""
        self._is_finite: bool | Literal["unchecked"] = True
        """Whether none of them has overflowed under loss scaling."""
        weights.on_restructure = self._follow_structure

    def before_step(self, is_scaled: bool) -> float:
        """Returns what the step must multiply its loss by."""
        self._rescale(self.loss_scale.value if is_scaled else 1.0)
        self._is_finite = "unchecked" if is_scaled or (self.holders and self._is_finite is not True) else True
        return self._factor

    def may_apply(self, optimized: Collection[str]) -> bool:
        """After an overflow on any rank no optimizer steps, and the scale falls.

        A gradient that no optimizer holds is never cleared, so only the `optimized` ones count.
        """
        self.collect()
        if self._is_finite == "unchecked":
            self._is_finite = self._are_within(optimized, math.inf) and self._survive_rounding(optimized)
            self.loss_scale.update(self._is_finite)
        return self._is_finite

    def _are_within(self, labels: Collection[str], limit: float) -> bool:
        norms = torch.cat(self._cluster.call(Rank.gradient_norms, lambda rank: (math.inf, labels)))
        return bool((norms < limit).all())

    def _survive_rounding(self, optimized: Collection[str]) -> bool:
        """A sum that float32 holds may overflow when an optimizer gets it in float16."""
        tensors, dtype_of = self._weights.in_model, self._precision.optimizer_dtype
        narrow = self._weights.labels(name for name in tensors if dtype_of(tensors[name]) is torch.float16)
        labels = set(narrow).intersection(optimized)
        return not labels or self._are_within(labels, torch.finfo(torch.float16).max)

    def _rescale(self, factor: float) -> None:
        if self.holders and factor != self._factor:
            self._cluster.call(Rank.scale_gradients, lambda rank: (factor / self._factor,))
        self._factor = factor

    def added_by(self, executable: Executable) -> None:
        for name, ranks in executable.ranks_using(Op.GRAD, Op.ACCUMULATE).items():
            self.holders.setdefault(name, set()).update(executable.replicas.ranks(ranks, working=True))

    def collect(self) -> None:
        self._rescale(1.0)
        owner = self._weights.owner
        if moves := in_rounds((name, at, owner(name)) for name, ranks in self.holders.items() for at in ranks):
            self._cluster.call(Rank.move, lambda rank: (Mover.collect_gradients, moves))
            self.holders = {name: {owner(name)} for name in self.holders}

    def read(self) -> dict[str, Tensor]:
        self.collect()
        weights = self._weights
        names = [name for name in weights.in_model if any(label in self.holders for label in weights.labels([name]))]
        gradients = weights.fetch(names, "gradients")
        for name, gradient in gradients.items():
            gradients[name] = gradient.to(self._precision.visible_dtype(weights.in_model[name]))
        return gradients

    def clip(self, max_norm: float, norm_type: float) -> Tensor:
        """By the formula of `torch.nn.utils.clip_grad_norm_`."""
        if not self.holders:
            return torch.tensor(0.0)
        self.collect()
        facts = {"max_norm": max_norm, "norm_type": norm_type}
        norms = torch.cat(self._cluster.call(Rank.gradient_norms, lambda rank: (norm_type,), lambda: facts))
        total = torch.linalg.vector_norm(norms, norm_type)
        factor = float(torch.clamp(max_norm / (total + 1e-6), max=1.0))
        if factor != 1.0:
            self._cluster.call(Rank.scale_gradients, lambda rank: (factor,))
        return total

    def zero(self, names: Iterable[str], set_to_none: bool) -> None:
        if names := [name for name in names if name in self.holders]:
            self._cluster.call(Rank.zero_grad, lambda rank: (names, set_to_none))
            self.applied.difference_update(names)
            if set_to_none:
                for name in names:
                    del self.holders[name]

    def _follow_structure(self, gone: list[str], moved: dict[str, str]) -> None:
        self.zero(gone, set_to_none=True)
        self.holders = renamed(self.holders, moved)
        self.applied = set(renamed(dict.fromkeys(self.applied), moved))

    def forget(self) -> None:
        self.holders.clear()
        self.applied.clear()
