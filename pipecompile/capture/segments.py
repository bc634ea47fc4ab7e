"""Trace a vision tower's loop of attention, over the segments that `cu_seqlens` bounds, as one operator.

In transformers such a module has a second path, for flash attention, which hands all segments to one function. The
module is sent down that path, to a function of ours.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from pipecompile.capture.recorder import Recorder
from pipecompile.capture.rereading import ConventionBroken
from pipecompile.compat import tracing, vision
from pipecompile.ir.graph import operands
from pipecompile.ir.operators import op_name
from pipecompile.ops.ragged import segment_attention

SEGMENTS = "segments"
_CHANGE_ATTENTION = ("attention_mask", "sliding_window", "softcap", "s_aux", "position_bias")


class _Segments(NamedTuple):
    """As the arguments of `segment_attention`."""

    starts: Tensor
    usual_length: int


def starts_of(bounds: Tensor) -> Tensor:
    """For each token, whether a segment begins there. Unlike the bounds, that means the same in any micro-batch."""
    starts = torch.zeros(int(bounds[-1]) + 1, dtype=torch.bool)
    starts[bounds.long()] = True
    return starts[:-1]


class SegmentAttention:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._by_bounds: dict[Node, _Segments] = {}

    def add(self, bounds: Tensor, starts: Tensor, real_bounds: Tensor) -> None:
        """Note two traced tensors that describe the same segments."""
        lengths = tracing.for_real(lambda: real_bounds.diff().tolist())
        usual_length = sum(length**2 for length in lengths) // max(sum(lengths), 1)
        self._by_bounds[self._recorder.node_of(bounds)] = _Segments(starts, usual_length)

    def forward(self, forward: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """In place of an attention module's."""
        has_segments = any(self._segments(value) for value in (*args, *kwargs.values()))
        if not has_segments or not vision.has_plain_attention(module):
            return forward(module, *args, **kwargs)
        with vision.attending_with(module, self._attend):
            return forward(module, *args, **kwargs)

    def longest(self, function: Callable[..., Any], bounds: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of `get_max_seqlen`, which would read a number that only flash attention needs."""
        return None if self._segments(bounds) else function(bounds, *args, **kwargs)

    def _segments(self, bounds: Any) -> _Segments | None:
        if not tracing.is_traced(bounds):
            return None
        node = self._recorder.node_of(bounds)
        while op_name(node) in ("detach", "alias"):  # as a checkpoint makes
            node = operands(node)[0]
        return self._by_bounds.get(node)

    def _attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
        """From [1, heads, tokens, features] to [1, tokens, heads, features], like transformers' own functions."""
        segments = self._segments(options.get("cu_seq_lens_q"))
        if segments is None or self._segments(options.get("cu_seq_lens_k")) is not segments:
            raise ConventionBroken(SEGMENTS)
        extras = (*args, *map(options.get, _CHANGE_ATTENTION))
        if options.get("is_causal") is not False or options.get("dropout") or any(one is not None for one in extras):
            raise ConventionBroken(SEGMENTS)
        has_layout = query.ndim == 4 and query.shape[0] == 1 and query.shape[2] == segments.starts.shape[0]
        if not has_layout or not query.shape == key.shape == value.shape:
            raise ConventionBroken(SEGMENTS)
        device = query.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
        q, k, v = (operand[0].transpose(0, 1).to(dtype) for operand in (query, key, value))
        return segment_attention(q, k, v, segments.starts, options.get("scaling"), segments.usual_length)[None], None
