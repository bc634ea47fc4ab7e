"""Trace the vision towers of transformers once for all numbers and sizes of images.

They share a few conventions, each of which reads the images' sizes in Python. While the model is traced:

    get_rope_index, get_vision_position_ids, ...     run on the host, and their results are inputs    host_inputs.py
    a loop of attention over `cu_seqlens`            is one operator                                  segments.py
    cat(split(features, sizes.tolist()))             is `features`                                    pieces.py

Nothing here knows a model by name. One that departs from a convention is traced again without it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipecompile.capture.host import RowCheck, segments_stay_in_rows, shifts_stay_in_rows
from pipecompile.capture.host_inputs import HostInputs, Layout
from pipecompile.capture.pieces import PIECES, with_lazy_pieces
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.segments import SEGMENTS, SegmentAttention, starts_of
from pipecompile.capture.values import Values
from pipecompile.compat import tracing, vision
from pipecompile.ir.sizes import concrete
from pipecompile.ops.ragged import local_order
from pipecompile.utils.attributes import patched

Function = Callable[..., Any]
_GRID_FUNCTIONS = {
    "get_vision_position_ids": ("patches",),
    "get_vision_nearest_position_ids": ("patches",),
    "get_vision_interpolation_indices_and_weights": ("patches", "patches"),
    "get_vision_bilinear_indices_and_weights": ("transposed", "transposed"),
    "get_vision_cu_seqlens": ("bounds",),
    "get_vision_attention_seqlens": ("bounds", "longest"),
    "get_vision_window_index": ("order", "bounds"),
}
"""Functions of the images' sizes, with what each result holds. "patches" has an entry for each, on its first axis."""
_CHECKS: Mapping[str, RowCheck] = {"starts": segments_stay_in_rows, "order": shifts_stay_in_rows}


class VisionTowers:
    def __init__(self, recorder: Recorder, values: Values, declined: Collection[str]) -> None:
        self._recorder, self._values, self._declined = recorder, values, declined
        self._host, self._attention = HostInputs(recorder, values), SegmentAttention(recorder)
        self._pixels: Tensor | None = None
        """Those that are being encoded."""

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        classes = vision.library_classes(model)
        methods: dict[str, Function] = {
            "get_image_features": self._encode,
            "get_video_features": self._encode,
            "get_placeholder_mask": _without_numbers_in_messages,
            "get_rope_index": self._rope_index,
        }
        functions: dict[str, Function] = {"get_max_seqlen": self._attention.longest}
        functions |= {name: partial(self._from_grid, kinds) for name, kinds in _GRID_FUNCTIONS.items()}
        with ExitStack() as stack:
            for kind in classes:
                forward = {"forward": self._attention.forward} if vision.takes_segments(kind) else {}
                _wrap(stack, kind, methods | forward)
            for source in dict.fromkeys(map(vision.source_of, classes)):
                _wrap(stack, source, functions)
            yield

    def _encode(self, method: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = [*args[:1], *(value for name, value in kwargs.items() if name.startswith("pixel_values"))]
        if not given or not tracing.is_traced(given[0]) or not given[0].ndim:
            return method(module, *args, **kwargs)
        outer, self._pixels = self._pixels, given[0]
        try:
            encode = partial(method, module, *args, **kwargs)
            return encode() if PIECES in self._declined else with_lazy_pieces(encode, self._recorder, type(module))
        finally:
            self._pixels = outer

    def _rope_index(self, method: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """It gives each token its positions, [..., rows, tokens], and each row an offset, [rows, 1]."""
        tokens: Any = args[0] if args else kwargs.get("input_ids")
        if not tracing.is_traced(tokens) or tokens.ndim != 2:
            return method(module, *args, **kwargs)
        rows, length = map(self._recorder.shapes.expression, tokens.shape)
        real_rows, real_length = (concrete(size, self._values.batch.sizes) for size in (rows, length))

        def describe(results: Sequence[Tensor]) -> list[Layout] | None:
            if [getattr(result, "shape", ())[-2:] for result in results] != [(real_rows, real_length), (real_rows, 1)]:
                return None
            return [Layout((*results[0].shape[:-2], rows, length)), Layout((*results[1].shape[:-2], rows, 1))]

        inputs = self._host.call("rope_index", MethodType(method, module), args, kwargs, describe, tokens.device)
        return method(module, *args, **kwargs) if inputs is None else tuple(inputs.values())

    def _from_grid(self, kinds: tuple[str, ...], function: Function, *args: Any, **kwargs: Any) -> Any:
        precomputed = kwargs.get("kwargs") or {}
        if self._pixels is None or any(tracing.is_traced(item) and item.ndim for item in precomputed.values()):
            return function(*args, **kwargs)
        on_host, name = _GridFunction(function, kinds), function.__name__.removeprefix("get_")
        plain = {key: value for key, value in kwargs.items() if key != "kwargs"}
        describe = partial(self._layouts, self._pixels, on_host.forms)
        if (inputs := self._host.call(name, on_host, args, plain, describe, self._pixels.device)) is None:
            return function(*args, **kwargs)

        traced, returned = iter(inputs.items()), list[Any]()
        for kind in kinds:
            if kind == "longest":
                returned.append(None)
                continue
            name, tensor = next(traced)
            if kind == "bounds":
                _, starts = next(traced)
                if SEGMENTS not in self._declined:
                    self._attention.add(tensor, starts, self._host.real(name))
            returned.append(local_order(tensor) if kind == "order" else tensor.T if kind == "transposed" else tensor)
        return tuple(returned) if len(kinds) > 1 else returned[0]

    def _layouts(self, pixels: Tensor, forms: Sequence[str], results: Sequence[Tensor]) -> list[Layout]:
        """A length is a multiple of the pixels' own, if it can be one. Each batch is checked against it."""
        patches = self._recorder.shapes.expression(pixels.shape[0])
        layouts = []
        for form, result in zip(forms, results, strict=True):
            multiple = patches * result.shape[0] / max(concrete(patches, self._values.batch.sizes), 1)
            length = None if form == "bounds" else multiple if multiple.is_integer else result.shape[0]
            layouts.append(Layout((length, *result.shape[1:]), _CHECKS.get(form)))
        return layouts


@dataclass(frozen=True)
class _GridFunction:
    """One of _GRID_FUNCTIONS, with its results in forms of which each micro-batch can take its own entries."""

    function: Function
    kinds: tuple[str, ...]

    @property
    def forms(self) -> list[str]:
        special = {"bounds": ["bounds", "starts"], "longest": []}
        return [form for kind in self.kinds for form in special.get(kind, [kind])]

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        results, tensors = self.function(*args, **kwargs), []
        for kind, result in zip(self.kinds, results if len(self.kinds) > 1 else [results], strict=True):
            if kind == "bounds":
                tensors += [result, starts_of(result)]
            elif kind == "order":
                tensors.append(result - torch.arange(len(result)))
            elif kind != "longest":
                tensors.append((result.T if kind == "transposed" else result).contiguous())
        return tensors


def _wrap(stack: ExitStack, owner: Any, wrappers: Mapping[str, Function]) -> None:
    """Until the stack closes, each of these functions of the owner's is called through its wrapper."""

    def through(wrapper: Function, original: Function) -> Function:
        return wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    for name, wrapper in wrappers.items():
        if isinstance(original := vars(owner).get(name), FunctionType):
            stack.enter_context(patched(owner, {name: through(wrapper, original)}))


def _without_numbers_in_messages(method: Function, *args: Any, **kwargs: Any) -> Any:
    """It formats the number of placeholders for an error that it seldom raises, which would read that number."""
    with _Unformatted():
        return method(*args, **kwargs)


class _Unformatted(TorchFunctionMode):
    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return "?" if func is Tensor.__format__ and tracing.is_traced(args[0]) else func(*args, **(kwargs or {}))
