"""What handles and lazy outputs have in common: each stands in for a plain tensor that can be had on demand."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from pipecompile.compat.subclasses import RemoteTensor, as_at_top_level

aten = torch.ops.aten
_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like, aten.randint_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


class StandIn(RemoteTensor):
    """It has the methods that read memory without calling an operator."""

    def plain(self) -> Tensor:
        """A plain tensor without history, which shares the elements."""
        raise NotImplementedError

    def pinned(self) -> Tensor:
        """Likewise, for a caller that keeps only its address."""
        return self.plain()

    def local_view(self) -> Tensor:
        return self.plain().requires_grad_(self.requires_grad)

    def numpy(self, *, force: bool = False) -> Any:
        return self.local_view().numpy(force=force)

    def tolist(self) -> Any:
        return self.plain().tolist()

    def _number(self) -> Any:
        """`torch.tensor(losses)` asks for it while subclasses are switched off."""
        with as_at_top_level():
            return self.plain()

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __bool__(self) -> bool:
        return bool(self._number())

    def __index__(self) -> int:
        return self._number().__index__()

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """As parametrizations call it."""
        is_whole = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        self.data = args[0] if is_whole else self.new_empty(0).set_(*args, **kwargs)
        return self

    def data_ptr(self) -> int:
        return self.pinned().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.pinned().untyped_storage()

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.local_view().__dlpack__(**keywords)

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec) if spec or not self.ndim else repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._as_users(self.plain()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._as_users(self.plain().clone()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_users(self.plain()).__reduce_ex__(protocol)

    def _as_users(self, value: Tensor) -> Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(value, self.requires_grad)
        return value.requires_grad_(self.requires_grad)


def plain(tensor: Tensor) -> Tensor:
    return tensor.plain() if isinstance(tensor, StandIn) else tensor.detach()


def needs_only_shape(operator: Any) -> bool:
    return operator.overloadpacket in _SHAPE_ONLY


def from_shape(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Run such an operator without the elements of its first argument."""
    first = args[0]
    shape = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
    return operator(shape, *args[1:], **kwargs | {"device": kwargs.get("device") or first.device})
