"""Trace the vision towers of transformers once for all numbers and sizes of images.

They share a few conventions, each of which reads the images' sizes in Python. While the model is traced:

    get_rope_index, get_vision_position_ids, ...     run on the host, and their results are inputs (`host.py`)
    a loop of attention over `cu_seqlens`            is one operator, `segment_attention`
    cat(split(features, sizes.tolist()))             is `features`, and so is cat(list(features))

Nothing here knows a model by name. One that departs from a convention is traced again without it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipecompile.capture import conditions
from pipecompile.capture.batch import Axis
from pipecompile.capture.host import HostCall, RowCheck, segments_stay_in_rows, shifts_stay_in_rows
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.rereading import ConventionBroken
from pipecompile.capture.stand_ins import PIECES, SEGMENTS, LazyList, Lengths, Pieces, Segments
from pipecompile.capture.values import Values
from pipecompile.compat import tracing, vision
from pipecompile.ir.ctx import Op
from pipecompile.ir.sizes import concrete
from pipecompile.ops.ragged import local_order, segment_attention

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
_CHECKS: Mapping[str, RowCheck] = {"bounds": segments_stay_in_rows, "order": shifts_stay_in_rows}
_CHANGE_ATTENTION = ("attention_mask", "sliding_window", "softcap", "s_aux", "position_bias")


class VisionTowers:
    def __init__(self, recorder: Recorder, values: Values, declined: Collection[str]) -> None:
        self._recorder, self._values, self._declined = recorder, values, declined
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
        functions: dict[str, Function] = {
            name: partial(self._from_grid, kinds) for name, kinds in _GRID_FUNCTIONS.items()
        }
        functions["get_max_seqlen"] = _longest_segment
        with ExitStack() as stack:
            for kind in classes:
                forward = {"forward": _attention_module} if vision.takes_segments(kind) else {}
                _wrap(stack, kind, methods | forward)
            for source in dict.fromkeys(map(vision.source_of, classes)):
                _wrap(stack, source, functions)
            yield

    def _encode(self, method: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = [*args[:1], *(value for name, value in kwargs.items() if name.startswith("pixel_values"))]
        if not given or not _is_traced(given[0]) or not given[0].ndim:
            return method(module, *args, **kwargs)
        outer, self._pixels = self._pixels, given[0]
        try:
            with nullcontext() if PIECES in self._declined else _lazy_pieces(self._recorder, type(module)):
                return method(module, *args, **kwargs)
        except (TypeError, AttributeError, ValueError):  # a stand-in may have been taken for something else
            for convention in (PIECES, SEGMENTS):
                if convention not in self._declined:
                    raise ConventionBroken(convention) from None
            raise
        finally:
            self._pixels = outer

    def _rope_index(self, method: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """It gives each token its positions, [..., rows, tokens], and each row an offset, [rows, 1]."""
        tokens = args[0] if args else kwargs.get("input_ids")
        call = self._host_call(partial(method, module), args, kwargs)
        if call is None or not _is_traced(tokens) or tokens.ndim != 2:
            return method(module, *args, **kwargs)
        results = self._results(call)
        rows, length = map(self._recorder.shapes.expression, tokens.shape)
        shape = tuple(concrete(size, self._values.batch.sizes) for size in (rows, length))
        if [getattr(result, "shape", ())[-2:] for result in results] != [shape, (shape[0], 1)]:
            return method(module, *args, **kwargs)
        shapes = [(*results[0].shape[:-2], rows, length), (*results[1].shape[:-2], rows, 1)]
        return tuple(self._as_inputs("rope_index", call, results, shapes, [None, None], tokens.device))

    def _from_grid(self, kinds: Sequence[str], function: Function, *args: Any, **kwargs: Any) -> Any:
        precomputed = kwargs.get("kwargs") or {}
        is_declined = "bounds" in kinds and SEGMENTS in self._declined
        if self._pixels is None or is_declined or any(_is_traced(item) and item.ndim for item in precomputed.values()):
            return function(*args, **kwargs)
        plain = {name: value for name, value in kwargs.items() if name != "kwargs"}
        if (call := self._host_call(partial(_per_patch, function, kinds), args, plain)) is None:
            return function(*args, **kwargs)
        results, given = self._results(call), [kind for kind in kinds if kind != "longest"]
        shapes = [(self._length(len(result)), *result.shape[1:]) for result in results]
        name = function.__name__.removeprefix("get_")
        inputs = self._as_inputs(name, call, results, shapes, list(map(_CHECKS.get, given)), self._pixels.device)
        returned: list[Any] = [_as_returned(*parts) for parts in zip(given, inputs, results, strict=True)]
        returned += [None] * (len(kinds) - len(given))
        return returned[0] if len(kinds) == 1 else tuple(returned)

    def _length(self, length: int) -> sympy.Expr:
        """A length as a multiple of the pixels' own, if it can be one. Each batch is checked against it."""
        assert self._pixels is not None
        patches = self._recorder.shapes.expression(self._pixels.shape[0])
        multiple = patches * length / max(concrete(patches, self._values.batch.sizes), 1)
        return multiple if multiple.is_integer else sympy.Integer(length)

    def _host_call(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> HostCall | None:
        """None unless it has tensors for arguments, and the batch alone gives them."""
        given = [*args, *kwargs.values()]
        nodes = {id(value): self._recorder.node_of(value) for value in given if _is_traced(value)}
        if not nodes or not all(map(conditions.follows_from_inputs, nodes.values())):
            return None
        graphs = {key: conditions.extract(node) for key, node in nodes.items()}
        keywords = {name: graphs.get(id(value), value) for name, value in kwargs.items()}
        return HostCall(function, tuple(graphs.get(id(value), value) for value in args), keywords, {}, {})

    def _results(self, call: HostCall) -> Sequence[Tensor]:
        return tracing.for_real(lambda: call.results(self._recorder.read, self._values.batch.sizes))

    def _as_inputs(
        self,
        name: str,
        call: HostCall,
        results: Sequence[Tensor],
        shapes: Sequence[Sequence[Any]],
        checks: Sequence[RowCheck | None],
        device: torch.device,
    ) -> list[Tensor]:
        """Make a call's results inputs of the graph, and return the tensors that stand for them."""
        recorder, values = self._recorder, self._values
        names = [f"{name}_{len(recorder.host_inputs) + index}" for index in range(len(results))]
        symbolic = {name: tuple(map(_as_axis, shape)) for name, shape in zip(names, shapes, strict=True)}
        tensors = dict(zip(names, results, strict=True))
        named_checks = {name: check for name, check in zip(names, checks, strict=True) if check is not None}
        recorder.host_inputs |= tensors
        values.batch = values.batch.with_tensors(tensors, symbolic)
        values.host_calls.append(replace(call, shapes=symbolic, checks=named_checks))
        inputs = []
        for name, tensor in tensors.items():
            shape = [size if isinstance(size, int) else recorder.shapes.size(size) for size in symbolic[name]]
            fake = recorder.shapes.empty(shape, None, tensor.dtype, device)
            recorder.source(Op.INPUT, name, fake)
            inputs.append(tracing.wrap(fake))
        return inputs


def _wrap(stack: ExitStack, owner: Any, wrappers: Mapping[str, Function]) -> None:
    """Until the stack closes, each of these functions of the owner's is called through its wrapper."""

    def through(wrapper: Function, original: Function) -> Function:
        return wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    for name, wrapper in wrappers.items():
        if isinstance(original := vars(owner).get(name), type(through)):
            stack.enter_context(vision.replaced(owner, name, through(wrapper, original)))


def _is_traced(value: Any) -> bool:
    return isinstance(value, Tensor) and tracing.is_wrapped(value)


def _as_axis(size: Any) -> Axis:
    return size if getattr(size, "free_symbols", None) else int(size)


def _per_patch(function: Function, kinds: Sequence[str], *args: Any, **kwargs: Any) -> list[Tensor]:
    """A function's results, in forms of which each micro-batch can take its own entries."""
    results = function(*args, **kwargs)
    forms = []
    for kind, result in zip(kinds, results if len(kinds) > 1 else [results], strict=True):
        if kind == "bounds":
            starts = torch.zeros(int(result[-1]) + 1, dtype=torch.bool)
            starts[result.long()] = True
            forms.append(starts[:-1])
        elif kind == "order":
            forms.append(result - torch.arange(len(result)))
        elif kind != "longest":
            forms.append((result.T if kind == "transposed" else result).contiguous())
    return forms


def _as_returned(kind: str, traced: Tensor, real: Tensor) -> Any:
    """The reverse of `_per_patch`."""
    if kind == "bounds":
        squares = tracing.for_real(lambda: int(real.cumsum(0).bincount().square().sum()))
        return Segments(traced, squares // max(real.shape[0], 1))
    if kind == "order":
        return local_order(traced)
    return traced.T if kind == "transposed" else traced


def _longest_segment(function: Function, bounds: Any, *args: Any, **kwargs: Any) -> Any:
    return None if isinstance(bounds, Segments) else function(bounds, *args, **kwargs)


def _attention_module(forward: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(value, Segments) for value in (*args, *kwargs.values())):
        return forward(module, *args, **kwargs)
    if not vision.has_plain_attention(module):
        raise ConventionBroken(SEGMENTS)
    with vision.attending_with(module, _attend):
        return forward(module, *args, **kwargs)


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    """From [1, heads, tokens, features] to [1, tokens, heads, features], as transformers' attention functions do."""
    segments = options.get("cu_seq_lens_q")
    is_plain = options.get("is_causal") is False and not options.get("dropout")
    is_plain &= all(option is None for option in (*args, *map(options.get, _CHANGE_ATTENTION)))
    if not is_plain or not isinstance(segments, Segments) or options.get("cu_seq_lens_k") is not segments:
        raise ConventionBroken(SEGMENTS)
    if not query.shape == key.shape == value.shape or (query.shape[0], *query.shape[2:-1]) != (
        1,
        *segments.starts.shape,
    ):
        raise ConventionBroken(SEGMENTS)
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (operand[0].transpose(0, 1).to(dtype) for operand in (query, key, value))
    return segment_attention(q, k, v, segments.starts, options.get("scaling"), segments.usual_length)[None], None


@contextmanager
def _lazy_pieces(recorder: Recorder, kind: type) -> Iterator[None]:
    with vision.replaced(vision.source_of(kind), "list", LazyList), _LazySplits(recorder):
        yield


class _LazySplits(TorchFunctionMode):
    """Leaves `split(features, sizes.tolist())` undone, outside the submodules."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self._modules = recorder, recorder.modules

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.tolist and self._recorder.modules == self._modules:
            if _is_traced(args[0]) and args[0].ndim == 1 and args[0].dtype in (torch.int64, torch.int32):
                return Lengths(args[0].clone())
        elif func in (torch.split, Tensor.split) and len(args) > 1 and isinstance(args[1], Lengths):
            whole, lengths = args[0], args[1].tensor
            if any(args[2:]) or kwargs.get("dim") or not (lengths >= 0).all() & (lengths.sum() == whole.shape[0]):
                raise ConventionBroken(PIECES)
            return Pieces(whole, lengths)
        return func(*args, **kwargs)


def _without_numbers_in_messages(method: Function, *args: Any, **kwargs: Any) -> Any:
    """It formats the number of placeholders for an error that it seldom raises, which would read that number."""
    with _Unformatted():
        return method(*args, **kwargs)


class _Unformatted(TorchFunctionMode):
    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return "?" if func is Tensor.__format__ and _is_traced(args[0]) else func(*args, **(kwargs or {}))
