"""The private names of torch that a rank uses to run fast."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor


def without_autograd() -> AbstractContextManager[object]:
    """Skip autograd's bookkeeping, which even with grad mode off is a good part of a small operator's time.

    Unlike under `inference_mode`, the tensors that are made can be used like any others afterwards.
    """
    return torch._C._AutoDispatchBelowADInplaceOrView()


@contextmanager
def with_autograd() -> Iterator[None]:
    """Let autograd record again: under `without_autograd`, or inside an operator's kernel."""
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    keys = torch._C.DispatchKey
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def foreach_norm(tensors: Sequence[Tensor], norm_type: float, dtype: torch.dtype) -> list[Tensor]:
    """The norm of each tensor, computed in `dtype`. On CUDA one kernel serves them all."""
    return list(torch._foreach_norm(list(tensors), norm_type, dtype=dtype))
