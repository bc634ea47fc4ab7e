"""Functions that later versions of PyTorch can trace, written out for the earlier ones. They are substitutes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Any:
    """PyTorch 2.11 reads the indices in order to check their range."""
    if tensor.dtype != torch.long or num_classes < 1:
        return NotImplemented
    is_in_range = ((tensor >= 0) & (tensor < num_classes)).all()
    torch.ops.aten._assert_async.msg(is_in_range, "one_hot: Class values must lie between 0 and num_classes - 1.")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


OLDER_SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = (
    {F.one_hot: _one_hot} if torch.__version__ < "2.13" else {}
)
