"""Which positions can reach the loss: the proof from a trace's graph, and what it gives for each batch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.fx import Node

from pipecompile.capture.answers import Reader
from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import signature
from pipecompile.capture.key_ranges import key_ranges
from pipecompile.capture.masks import standalone
from pipecompile.capture.trace import Trace
from pipecompile.compiler.gates import GateValues
from pipecompile.ir.graph import Joint, body, info
from pipecompile.ir.sizes import Sizes, lengths
from pipecompile.ir.tokens import LENGTH, MaskRanges
from pipecompile.passes import Observer, token_graph
from pipecompile.passes.canonicalize.count_labels import count_labels
from pipecompile.passes.tokens.attention import attention_of
from pipecompile.passes.tokens.extents import extent_of, has_size
from pipecompile.passes.tokens.support import needs_of
from pipecompile.passes.tokens.token_axis import NotTokenwiseError, TokenAxis, described, missing_at
from pipecompile.planner.documents import Documents, documents_of, live_positions


class _AttentionMask(NamedTuple):
    """What one or several attentions see."""

    added: Node | None
    """In a graph of its own."""
    is_causal: bool
    missing: int
    place: str


class Liveness:
    """Raises NotTokenwiseError if the trace has to run on the padded batch, whatever that holds."""

    def __init__(self, trace: Trace) -> None:
        _check_is_plain(trace)
        assert trace.joint.canonical is not None
        self._trace = trace
        self._joint = count_labels(trace.joint.canonical, along=LENGTH)
        self._axis = TokenAxis(self._joint)
        if not self._axis.offsets:
            raise NotTokenwiseError("no layer treats each position by itself")
        self._needs = needs_of(self._axis, body(self._joint.graph))
        self.total_need = next(
            (f"{described(need.reader)} needs every position" for need in self._needs if need.is_total), None
        )
        self._masks: list[_AttentionMask] = []
        known: dict[Hashable, int] = {}
        self._mask_numbers = {node: self._number_of_mask(node, known) for node in self._axis.attentions}
        self._body_window, self._head_window = (self._window(in_body) for in_body in (True, False))
        self.unused_positions = 1 + max(map(missing_at, self._axis.offsets))
        """So many of each row are dead in any batch, since nothing follows the last token."""

    @property
    def has_masks(self) -> bool:
        return any(mask.added is not None for mask in self._masks)

    def counted(self, batch: Batch, read: Reader) -> np.ndarray:
        """[rows, length]: the positions that the loss, an output or a gradient reads."""
        return batch.remembered(self._needs, lambda: self._find_counted(batch, self._trace.reader(batch, read)))

    def documents(self, batch: Batch, read: Reader) -> Documents:
        """Raises NotTokenwiseError if this batch has to run as it is."""
        return batch.remembered(self, lambda: self._find_documents(batch, read))

    def _find_counted(self, batch: Batch, read: Reader) -> np.ndarray:
        gates = GateValues(batch, None if any(tensor.is_meta for tensor in batch.tensors.values()) else read)
        counted = np.zeros(gates.shape, bool)
        for clause in {clause for need in self._needs for clause in need.support}:
            counted |= np.logical_and.reduce([gates.open_at(gate) for gate in clause])
        return counted

    def _find_documents(self, batch: Batch, read: Reader) -> Documents:
        if not (counted := self.counted(batch, read)).any():
            raise NotTokenwiseError("no position counts")
        if not all(_is_finite(tensor, batch.shapes[name]) for name, tensor in batch.tensors.items()):
            raise NotTokenwiseError("an input is not finite, which may show in the gradients even from padding")
        masks = [_ranges(mask, batch, self._trace.reader(batch, read)) for mask in self._masks]
        live = live_positions(counted, masks)
        for tokens, window in ((live, self._body_window), (counted, self._head_window)):
            if not _is_within(np.flatnonzero(tokens.any(0)), window, batch.sizes[LENGTH]).all():
                raise NotTokenwiseError(self.total_need or "a position counts that a shift of the sequence leaves out")
        if (documents := documents_of(live, counted, masks)) is None:
            raise NotTokenwiseError("a position counts that the attention mask hides")
        return documents

    def token_graph(self, sizes: Sizes, is_sliced: bool, observe: Observer | None = None) -> Joint:
        return token_graph(self._joint, self._axis, self._mask_numbers, sizes, is_sliced, observe)

    def may_count(self, positions: np.ndarray, length: int) -> np.ndarray:
        """Whether the head can run at these positions."""
        return _is_within(positions, self._head_window, length)

    def _window(self, in_body: bool) -> tuple[int, int]:
        """How many positions some value lacks at the start of a row, and how many at its end."""
        nodes = [node for node in self._axis.offsets if (node in self._axis.body) == in_body]
        ends = [(self._axis.offsets[node], missing_at(node) - self._axis.offsets[node]) for node in nodes]
        return max((start for start, _ in ends), default=0), max((end for _, end in ends), default=0)

    def _number_of_mask(self, node: Node, known: dict[Hashable, int]) -> int:
        call, missing = attention_of(node), missing_at(node)
        if (call.mask, call.is_causal, missing) not in known:
            added = call.mask and standalone(call.mask)
            if call.mask is not None and added is None:
                raise NotTokenwiseError(f"{described(node)} has a random mask")
            kind = added and signature(added.graph), call.is_causal, missing
            if kind not in known:
                known[kind] = len(self._masks)
                self._masks.append(_AttentionMask(added, call.is_causal, missing, str(info(node).origin)))
            known[call.mask, call.is_causal, missing] = known[kind]
        return known[call.mask, call.is_causal, missing]


def has_length(joint: Joint) -> bool:
    """Whether the length is still a symbol in the graph."""
    return joint.canonical is not None and any(map(extent_of, body(joint.canonical.graph)))


def _check_is_plain(trace: Trace) -> None:
    joint = trace.joint
    other_lengths = lengths(joint.sizes).keys() - {LENGTH}
    reasons = [
        joint.unsplittable or (joint.cross_sample and joint.cross_sample.reason) or joint.local_terms,
        *(f"{call.module} runs eagerly" for call in joint.eager.values()),
        not has_length(joint) and "the model's code needs the length as a number",
        any(has_size(node, *other_lengths) for node in body(joint.graph)) and "the inputs have several lengths",
        (trace.masks or trace.host_calls) and "the model selects elements by a mask, as for images",
        trace.prologue and "the model's Python code draws random numbers",
        joint.input_gradients and "an input needs a gradient",
    ]
    if reason := next(filter(None, reasons), None):
        raise NotTokenwiseError(reason)


def _is_finite(tensor: Tensor, shape: Sequence[object]) -> bool:
    """A mask over pairs of positions may hold -inf."""
    if tensor.is_meta or not tensor.is_floating_point():
        return True
    is_mask = len(shape) == 4 and tuple(shape[2:]) == (LENGTH, LENGTH)
    return bool((tensor < math.inf if is_mask else tensor.isfinite()).all())


def _is_within(positions: np.ndarray, window: tuple[int, int], length: int) -> np.ndarray:
    return (positions >= window[0]) & (positions < length - window[1])


def _ranges(mask: _AttentionMask, batch: Batch, read: Reader) -> MaskRanges:
    rows, length = batch.rows, batch.sizes[LENGTH] - mask.missing
    if mask.added is None:
        stops = np.arange(1, length + 1) if mask.is_causal else np.full(length, length)
        everywhere = np.ones((rows, length), bool)
        found: MaskRanges | None = MaskRanges(0 * everywhere, stops * everywhere, everywhere, ~everywhere)
    else:
        found = key_ranges(mask.added, rows, length, read, batch.sizes)
    if found is None:
        raise NotTokenwiseError(f"the attention at {mask.place} has a mask that is more than a range of keys")
    return MaskRanges(*(np.pad(field, ((0, 0), (0, mask.missing))) for field in found)) if mask.missing else found
