"""Check that an eager module gave a step's micro-batches what it would have given the whole batch.

No trial on an earlier batch can show that, and neither can the module's operators: a loop that skips an expert without
tokens and a loop that drops the tokens above a capacity both decide, in Python, on all the rows. So the micro-batches'
operands are joined, the module runs once more, and its results and gradients are compared with theirs.

Rounding alone can make them differ, as when it sends a token to another expert. A difference therefore counts only if
it remains in every wider dtype in which the module can run.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipecompile.ir.dtypes import is_half
from pipecompile.ir.eager import EagerCall, Seeds
from pipecompile.ops import eager
from pipecompile.ops.constant_draws import ConstantDraws
from pipecompile.ops.digests import gradients_agree, results_agree
from pipecompile.runtime.eager_log import (
    HostCopy,
    LoggedCall,
    compared_results,
    described,
    gradient_digests,
    result_digests,
)

TOLERANCE, TF32_TOLERANCE = 2e-5, 2e-3
"""As shares of a tensor's norm. In 16 bits the tolerance is twice the dtype's epsilon."""


class Finding(NamedTuple):
    """Why a call did not pass the check."""

    text: str
    """A clause about the module, such as "it fails on ..."."""
    mixes_rows: bool
    """If not, it could not be checked."""


class _Digests(NamedTuple):
    results: list[Tensor]
    gradients: list[Tensor]


class _Draws(NamedTuple):
    """Which random numbers a run draws: those that `ConstantDraws` holds constant, and any others."""

    has_tensors: bool
    has_others: bool


@dataclass(frozen=True)
class JoinedCall:
    call: EagerCall
    parts: Sequence[LoggedCall]
    """In the order of their rows."""
    common: Mapping[int, Tensor]
    """The operands that are tensors without rows."""
    sizes: Mapping[int, Any]
    """The whole batch's values of those that are numbers."""
    seeds: Seeds
    device: torch.device

    def check(self) -> Finding | None:
        try:
            if failure := next((part.failure for part in self.parts if part.failure), None):
                with self._seeded():
                    eager.run_module(self.call, self._operands(self.parts, None))
                return Finding(f"it runs on the whole batch, but on a micro-batch it raises {failure}", True)
            return self._compare()
        except Exception as error:
            return Finding(f"on the whole batch it raises {described(error)}", False)

    def _compare(self) -> Finding | None:
        if self.call.draws_for_batch:
            logged = [_Digests(part.results, part.gradients) for part in self.parts]
            difference = self._difference(logged, self._run([self.parts], None)[0], None)
            if difference and self._draws().has_tensors:  # in a branch that the probe did not take
                return replace(self, call=replace(self.call, draws_for_batch=False))._compare()
        else:  # the step's own random numbers cannot be drawn again in another order
            difference = self._rerun(None)
        for dtype in self._wider_dtypes():
            if difference is None:
                break
            try:
                difference = self._rerun(dtype)
            except Exception:  # its kernels or its own casts may not allow that dtype
                break
        if difference is None:
            return None
        if not self.call.draws_for_batch and self._draws().has_others:
            return Finding("it draws random numbers for each row that cannot be repeated on the whole batch", False)
        return Finding(f"on this batch its {difference} for the micro-batches differ from the whole batch's", True)

    def _rerun(self, dtype: torch.dtype | None) -> str | None:
        """Run the micro-batches again, as well as the whole batch."""
        if self.call.draws_for_batch:
            parts = [self._run([[part]], dtype)[0] for part in self.parts]
        else:  # each goes on drawing where the last one stopped, as the rows of the whole batch do
            parts = self._run([[part] for part in self.parts], dtype)
        return self._difference(parts, self._run([self.parts], dtype)[0], dtype)

    def _run(self, batches: Sequence[Sequence[LoggedCall]], dtype: torch.dtype | None) -> list[_Digests]:
        """Run the module on one group of micro-batches after the other, with all floats in `dtype` if it is given."""
        call = self.call if dtype is None else replace(self.call, autocast=None)
        found = []
        with self._seeded():
            for parts in batches:
                operands, arriving = self._operands(parts, dtype), self._arriving(parts, dtype)
                with nullcontext() if call.draws_for_batch else ConstantDraws():
                    run = eager.run_module(call, operands)
                    results = eager.results_of(run, call.written)
                    gradients = eager.differentiate(call, run, arriving) if arriving else None
                digests = [] if gradients is None else gradient_digests(call, operands, gradients)
                found.append(_Digests(result_digests(call, results), digests))
        return found

    def _difference(self, parts: Sequence[_Digests], whole: _Digests, dtype: torch.dtype | None) -> str | None:
        """What differs, in a word."""
        assert self.call.row_axes is not None
        tolerance = self._tolerance(dtype)
        axes = compared_results(self.call).values()
        by_result = zip(axes, zip(*(part.results for part in parts), strict=True), strict=True)
        results = [digests[0] if axis is None else torch.cat(digests) for axis, digests in by_result]
        if not results_agree(results, whole.results, tolerance):
            return "results"

        gradients, expected = [], []
        by_operand = zip(*(part.gradients for part in parts), strict=True)
        for index, digests, total in zip(self.call.trained, by_operand, whole.gradients, strict=False):
            if self.call.row_axes.operands[index] is None:
                *digests, total = torch.broadcast_tensors(*digests, total)
                gradients.append(torch.stack(digests).sum(0))
            else:
                gradients.append(torch.cat(digests))
            expected.append(total)
        return None if gradients_agree(gradients, expected, tolerance) else "gradients"

    def _operands(self, parts: Sequence[LoggedCall], dtype: torch.dtype | None) -> list[Any]:
        assert self.call.row_axes is not None
        operands: list[Any] = []
        for index, axis in enumerate(self.call.row_axes.operands):
            if index in self.common:
                operands.append(_widened(self.common[index], dtype))
            elif axis is not None:
                operands.append(_widened(self._joined([part.operands[index] for part in parts], axis), dtype))
            else:
                operands.append(parts[0].operands[index] if len(parts) == 1 else self.sizes[index])
        return operands

    def _arriving(self, parts: Sequence[LoggedCall], dtype: torch.dtype | None) -> list[Tensor | None]:
        """The results' gradients. Empty if the step had no backward pass through the module."""
        assert self.call.row_axes is not None
        arriving: list[Tensor | None] = []
        by_result = zip(*(part.arriving for part in parts), strict=True)
        for axis, copies in zip(self.call.row_axes.results, by_result, strict=False):
            is_missing = axis is None or copies[0] is None
            arriving.append(None if is_missing else _widened(self._joined(copies, axis or 0), dtype))
        return arriving

    def _joined(self, copies: Sequence[Any], axis: int) -> Tensor:
        return torch.cat([copy.restored(self.device) for copy in copies], axis)

    def _draws(self) -> _Draws:
        with self._seeded(), ConstantDraws() as constant:
            before = eager.generator_states(self.device)
            eager.run_module(self.call, self._operands(self.parts, None))
            return _Draws(constant.held > 0, eager.generator_states(self.device) != before)

    def _seeded(self) -> Any:
        return eager.seeded(self.seeds, self.device, self.call.draw, 0)

    def _dtypes(self) -> Iterator[torch.dtype]:
        """The floating-point dtypes in which the step ran the module."""
        copies = [copy.tensor for copy in self.parts[0].operands.values() if isinstance(copy, HostCopy)]
        dtypes = [*(tensor.dtype for tensor in (*copies, *self.common.values())), *self.call.dtypes]
        yield from (dtype for dtype in (*dtypes, self.call.autocast) if dtype is not None and dtype.is_floating_point)

    def _wider_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float64] if any(map(is_half, self._dtypes())) else [torch.float64]

    def _tolerance(self, dtype: torch.dtype | None) -> float:
        dtypes = list(self._dtypes()) if dtype is None else [dtype]
        uses_tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        least = TF32_TOLERANCE if uses_tf32 and torch.float32 in dtypes else TOLERANCE
        return max([least, *(2 * torch.finfo(dtype).eps for dtype in dtypes if is_half(dtype))])


def _widened(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or not tensor.is_floating_point() or tensor.itemsize == 1:
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, dtype))
