"""What a model in place shows where its forward pass, or a hook, has stored an activation."""

from __future__ import annotations

from typing import Any

import torch

from pipecompile.capture.leftovers import Activation, Formula, Leftover
from pipecompile.compat.subclasses import RemoteTensor
from pipecompile.errors import PipeCompileError
from pipecompile.ir.sizes import Sizes, concrete


class LostActivation(RemoteTensor):
    """It has a shape, and raises when it is read. Without it the script would read an older value."""

    path: str

    @classmethod
    def dispatch(cls, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = (item for each in (*args, *kwargs.values()) for item in (each if isinstance(each, list) else [each]))
        raise next(leaf for leaf in leaves if isinstance(leaf, cls))._error()

    def take_memory(self) -> None:
        raise self._error()

    def _error(self) -> PipeCompileError:
        return PipeCompileError(
            f"{self.path} was computed within a call of the model, and the ranks do not keep such a tensor. Return it "
            "from forward, or call its module alone to compute it here."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LostActivation({self.path}, shape={list(self.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.empty(self.shape, dtype=self.dtype, device="meta").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> LostActivation:
        return self


def with_lost_activations(leftover: Leftover, path: str, sizes: Sizes) -> Any:
    """The value that a call has left. The other tensors that it has computed for it count as lost too."""

    def shown(leaf: Any) -> Any:
        if not isinstance(leaf, (Activation, Formula)):
            return concrete(leaf, sizes)
        shape, dtype = (
            ([concrete(n, sizes) for n in leaf.shape], leaf.dtype) if isinstance(leaf, Activation) else ([], None)
        )
        lost = LostActivation.like(torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu"))
        lost.path = path
        return lost

    assert leftover.structure is not None
    return leftover.structure.fill(list(map(shown, leftover.leaves)))
