"""Stand-ins for the sequences that have an item for each image, and so would tie a trace to the number of images.

Each serves one use. Any other raises `ConventionBroken`, and the model is traced again without it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from pipecompile.capture.rereading import ConventionBroken
from pipecompile.compat import tracing

PIECES, SEGMENTS = "pieces", "segments"
T = TypeVar("T", bound="StandIn")


class _Item:
    """What PyTorch's argument parser finds inside a stand-in. It then asks here what the function does."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dim = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
        is_plain = (kwargs or {}).keys() <= {"dim"} and dim == 0
        if func in (torch.cat, torch.concat) and is_plain and isinstance(args[0], Pieces):
            return args[0].joined()
        is_segments = any(isinstance(value, Segments) for value in (*args, *(kwargs or {}).values()))
        raise ConventionBroken(SEGMENTS if is_segments else PIECES)


class StandIn(tuple[_Item]):
    convention = PIECES

    def __new__(cls: type[T], *args: Any) -> T:
        return super().__new__(cls, (_Item(),))

    def _refuse(self, *args: Any) -> NoReturn:
        raise ConventionBroken(self.convention)

    __len__ = __iter__ = __reversed__ = __getitem__ = __contains__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = index = count = _refuse
    __hash__ = object.__hash__

    def __reduce__(self) -> Any:
        self._refuse()


class Segments(StandIn):
    """For `cu_seqlens`, the bounds of the segments within which patches attend to each other."""

    convention = SEGMENTS

    def __init__(self, starts: Tensor, usual_length: int) -> None:
        self.starts, self.usual_length = starts, usual_length


class Lengths(StandIn):
    """For `lengths.tolist()`, as the argument of `split`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Pieces(StandIn):
    """For `whole.split(lengths)`, or without lengths for `list(whole)`, as the argument of `cat`."""

    def __init__(self, whole: Tensor, lengths: Tensor | None = None) -> None:
        self._whole, self._lengths = whole, lengths

    def joined(self) -> Tensor:
        return (self._whole.flatten(0, 1) if self._lengths is None else self._whole).clone()

    def __reduce__(self) -> Any:
        """In the model's output, it turns into the real pieces once the micro-batches' have been put together."""
        return (list, (self._whole,)) if self._lengths is None else (_split, (self._whole, self._lengths))


def _split(whole: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
    return tuple(whole.split(lengths.tolist()))


class _ListType(type):
    def __call__(cls, items: Any = (), /) -> Any:
        is_features = isinstance(items, Tensor) and tracing.is_wrapped(items) and items.is_floating_point()
        return Pieces(items) if is_features and items.ndim > 1 else list(items)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, list)


class LazyList(list[Any], metaclass=_ListType):
    """For the name `list`. Python's own would ask a tensor for its length."""
