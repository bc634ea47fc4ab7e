"""Leave undone a split into one piece for each image, if the pieces are only joined again.

    cat(split(features, sizes.tolist()))   and   cat(list(features))   become   features

Either would tie a trace to the number of images. So the sequences between are stand-ins, each of which serves that one
use. Any other raises `ConventionBroken`, and the model is traced again without them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipecompile.capture.recorder import Recorder
from pipecompile.capture.rereading import ConventionBroken
from pipecompile.compat import tracing, vision
from pipecompile.utils.attributes import patched

PIECES = "pieces"
T = TypeVar("T", bound="_StandIn")


def with_lazy_pieces(encode: Callable[[], Any], recorder: Recorder, kind: type) -> Any:
    """Call a method of this class, whose output has the pieces as its `pooler_output`. Submodules are left alone."""
    splits = _LazySplits(recorder)
    try:
        with patched(vision.source_of(kind), {"list": _LazyList}), splits:
            output = encode()
    except (TypeError, AttributeError, ValueError):  # a stand-in may have been taken for something else
        raise ConventionBroken(PIECES) from None
    if loops := sum(pieces.close() for pieces in splits.made):
        items = getattr(output, "pooler_output", None)
        if loops > 1 or type(items) is not list or list(map(type, items)) != [_EachPiece]:
            raise ConventionBroken(PIECES)
        output.pooler_output = _Pieces(items[0].whole, items[0].lengths, list)
    return output


class _Item:
    """What PyTorch's argument parser finds inside a stand-in. It then asks here what the function does."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_along_images = kwargs.keys() <= {"dim"} and all(dim == 0 for dim in (*args[1:], *kwargs.values()))
        if func in (torch.cat, torch.concat) and args and isinstance(args[0], _Pieces) and is_along_images:
            return args[0].joined()
        raise ConventionBroken(PIECES)


class _StandIn(tuple[_Item]):
    def __new__(cls: type[T], *args: Any) -> T:
        return super().__new__(cls, (_Item(),))

    def _refuse(self, *args: Any) -> NoReturn:
        raise ConventionBroken(PIECES)

    __len__ = __iter__ = __reversed__ = __getitem__ = __contains__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = index = count = _refuse
    __hash__ = object.__hash__

    def __reduce__(self) -> Any:
        self._refuse()


class _Lengths(_StandIn):
    """For `lengths.tolist()`, as the argument of `split`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class _Pieces(_StandIn):
    """For `whole.split(lengths)`, or without lengths for `list(whole)`, as the argument of `cat`."""

    def __init__(self, whole: Tensor, lengths: Tensor | None, container: type) -> None:
        self._whole, self._lengths, self._container = whole, lengths, container
        self._loops: int | None = None
        """How often it has been looped over, while that is allowed."""

    def joined(self) -> Tensor:
        return (self._whole.flatten(0, 1) if self._lengths is None else self._whole).clone()

    def open(self) -> _Pieces:
        self._loops = 0
        return self

    def close(self) -> int:
        loops, self._loops = self._loops, None
        return loops or 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._loops is None or self._lengths is None:
            self._refuse()
        self._loops += 1
        return iter([_EachPiece(self._whole, self._lengths)])

    def __reduce__(self) -> Any:
        """In the model's output, it turns into the real pieces once the micro-batches' have been put together."""
        return _split, (self._whole, self._lengths, self._container)


class _EachPiece(_StandIn):
    """For all the pieces at once, in `[piece.reshape(-1, piece.shape[-1]) for piece in pieces]`."""

    def __init__(self, whole: Tensor, lengths: Tensor) -> None:
        self.whole, self.lengths = whole, lengths
        self.shape = (_StandIn(), *whole.shape[1:])

    def reshape(self, *shape: Any) -> _EachPiece:
        if self.whole.ndim < 2 or shape != (-1, self.shape[-1]):
            self._refuse()
        return _EachPiece(self.whole.flatten(0, -2), self.lengths * math.prod(self.whole.shape[1:-1]))


def _split(whole: Tensor, lengths: Tensor | None, container: type) -> Any:
    return container(whole if lengths is None else whole.split(lengths.tolist()))


class _LazySplits(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._modules = recorder, recorder.modules
        self.made: list[_Pieces] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.tolist and self._recorder.modules == self._modules:
            if tracing.is_wrapped(args[0]) and args[0].ndim == 1 and args[0].dtype in (torch.int64, torch.int32):
                return _Lengths(args[0].clone())
        elif func in (torch.split, Tensor.split) and len(args) > 1 and isinstance(args[1], _Lengths):
            whole, lengths = args[0], args[1].tensor
            if any(args[2:]) or kwargs.get("dim") or not (lengths >= 0).all() & (lengths.sum() == whole.shape[0]):
                raise ConventionBroken(PIECES)
            self.made.append(_Pieces(whole, lengths, tuple).open())
            return self.made[-1]
        return func(*args, **kwargs)


class _ListType(type):
    def __call__(cls, items: Any = (), /) -> Any:
        is_features = tracing.is_traced(items) and items.is_floating_point()
        return _Pieces(items, None, list) if is_features and items.ndim > 1 else list(items)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, list)


class _LazyList(list[Any], metaclass=_ListType):
    """For the name `list`. Python's own would ask a tensor for its length."""
