"""Mixed precision: the dtype in which each parameter's gradient adds up, and which parameters have a master weight."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipecompile.compat import tracing
from pipecompile.ir.dtypes import MASTER_DTYPE, is_half

_GRAD_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class TrainingBytes(NamedTuple):
    """What training takes for each element of a parameter, beside the parameter itself."""

    gradient: int
    state: float
    """The optimizer's, and the master weight."""
    scratch: int
    """One temporary of the optimizer's step, such as Adam's denominator."""
    widened_gradient: int
    """The copy that the optimizer is given of a gradient that is narrower than what it steps."""


@dataclass(frozen=True)
class Precision:
    master_weights: bool = False
    grad_dtype: torch.dtype | None = torch.float32
    """Of 16-bit weights. None is each weight's own dtype."""
    is_auto: bool = True
    """Whether the user has left `grad_dtype` to us."""

    @classmethod
    def of(cls, master_weights: Any, grad_dtype: Any) -> Precision:
        """From the arguments of `compile`."""
        if not isinstance(master_weights, bool):
            raise TypeError(f"master_weights must be True or False, not {master_weights!r}")
        if isinstance(grad_dtype, str) and grad_dtype == "auto":
            return cls(master_weights)
        if not isinstance(grad_dtype, torch.dtype) or grad_dtype not in _GRAD_DTYPES:
            choices = ", ".join(map(str, _GRAD_DTYPES))
            raise ValueError(f'grad_dtype must be "auto" or one of {choices}, not {grad_dtype!r}')
        return cls(master_weights, grad_dtype, is_auto=False)

    def has_master(self, tensor: Tensor) -> bool:
        """Whether an optimizer would step a float32 copy of this tensor of the model."""
        return self.master_weights and isinstance(tensor, nn.Parameter) and is_half(tensor.dtype)

    def optimizer_dtype(self, parameter: Tensor) -> torch.dtype:
        return MASTER_DTYPE if self.has_master(parameter) else parameter.dtype

    def accumulation_dtype(self, parameter: Tensor) -> torch.dtype:
        if (own := tracing.own_grad_dtype(parameter)) is not None:
            return own
        return self.grad_dtype if self.grad_dtype is not None and is_half(parameter.dtype) else parameter.dtype

    def visible_dtype(self, parameter: Tensor) -> torch.dtype:
        """Of the gradient that the user reads. Unless another was asked for, it can be assigned to `.grad`."""
        if self.is_auto:
            return tracing.own_grad_dtype(parameter) or parameter.dtype
        return self.accumulation_dtype(parameter)

    def gradient_dtypes(self, model: nn.Module) -> dict[str, torch.dtype]:
        """For the trainable parameters whose gradients add up in another dtype than their own."""
        return {
            name: self.accumulation_dtype(parameter)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and self.accumulation_dtype(parameter) != parameter.dtype
        }

    def training_bytes(self, parameter: Tensor, optimizer_bytes: float) -> TrainingBytes:
        gradient, stepped = self.accumulation_dtype(parameter).itemsize, self.optimizer_dtype(parameter).itemsize
        return TrainingBytes(
            gradient=gradient,
            state=optimizer_bytes + (stepped if self.has_master(parameter) else 0),
            scratch=stepped if optimizer_bytes else 0,
            widened_gradient=stepped if gradient < stepped else 0,
        )

    def narrower(self, model: nn.Module) -> Precision | None:
        """What to fall back on if float32 gradients do not fit. None if that is not allowed, or would save nothing."""
        narrow = Precision(self.master_weights, None)
        return narrow if self.is_auto and narrow.gradient_dtypes(model) != self.gradient_dtypes(model) else None
