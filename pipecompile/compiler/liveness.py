"""Which of a batch's positions can reach the loss: the proof from a trace's graph, and its evaluation for each batch."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from pipecompile.capture.answers import Reader
from pipecompile.capture.batch import Batch
from pipecompile.capture.conditions import signature
from pipecompile.capture.key_ranges import key_ranges
from pipecompile.capture.masks import standalone
from pipecompile.capture.trace import Trace
from pipecompile.errors import PipeCompileError, RankError
from pipecompile.ir.graph import Joint, ancestors, body, info, operands, tensor_type
from pipecompile.ir.interpreter import interpret
from pipecompile.ir.sizes import ROWS, Sizes, concrete, lengths
from pipecompile.ir.tokens import LENGTH, MaskRanges
from pipecompile.passes import Observer, token_graph
from pipecompile.passes.canonicalize.count_labels import count_labels
from pipecompile.passes.tokens.attention import attention_of
from pipecompile.passes.tokens.extents import extent_of
from pipecompile.passes.tokens.support import Gate, needs_of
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

    def documents(self, batch: Batch, read: Reader) -> Documents:
        """Raises NotTokenwiseError if this batch has to run as it is."""
        has_values = not any(tensor.is_meta for tensor in batch.tensors.values())
        if has_values and not all(map(_is_finite, batch.tensors.values())):
            raise NotTokenwiseError("an input is not finite, which may show in the gradients even from padding")
        gates = _Gates(batch, read if has_values else None)
        counted = np.zeros(gates.shape, bool)
        for clause in {clause for need in self._needs for clause in need.support}:
            counted |= np.logical_and.reduce([gates.open_at(gate) for gate in clause])
        masks = [_ranges(mask, batch, read) for mask in self._masks]
        live = live_positions(counted, masks)
        if not counted.any():
            raise NotTokenwiseError("no position counts")
        for tokens, window in ((live, self._body_window), (counted, self._head_window)):
            if not _is_within(np.flatnonzero(tokens.any(0)), window, gates.shape[1]).all():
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


def _check_is_plain(trace: Trace) -> None:
    joint = trace.joint
    has_length = joint.canonical is not None and any(map(extent_of, body(joint.canonical.graph)))
    reasons = [
        joint.unsplittable or (joint.cross_sample and joint.cross_sample.reason) or joint.local_terms,
        *(f"{call.module} runs eagerly" for call in joint.eager.values()),
        not has_length and "the model's code needs the length as a number",
        len(lengths(joint.sizes)) > 1 and "the inputs have several lengths",
        (trace.masks or trace.host_calls) and "the model selects elements by a mask, as for images",
        trace.prologue and "the model's Python code draws random numbers",
        joint.input_gradients and "an input needs a gradient",
    ]
    if reason := next(filter(None, reasons), None):
        raise NotTokenwiseError(reason)


def _is_finite(tensor: Tensor) -> bool:
    """A mask of four axes may hold -inf."""
    return not tensor.is_floating_point() or tensor.ndim == 4 or bool(tensor.isfinite().all())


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


class _Gates:
    """Evaluates gates for one batch. Without a reader, as for meta tensors, all that depend on values are open."""

    def __init__(self, batch: Batch, read: Reader | None) -> None:
        self._sizes, self._read = batch.sizes, read
        self.shape = batch.rows, batch.sizes[LENGTH]
        self._known: dict[Gate, np.ndarray] = {}

    def open_at(self, gate: Gate) -> np.ndarray:
        """[rows, length]"""
        unshifted = gate._replace(shift=0)
        if unshifted not in self._known:
            self._known[unshifted] = self._entries(unshifted)
        entries, found = self._known[unshifted], np.zeros(self.shape, bool)
        start, stop = max(-gate.shift, 0), min(entries.shape[1] - gate.shift, self.shape[1])
        found[:, start : max(stop, 0)] = entries[:, start + gate.shift : max(stop, start) + gate.shift]
        return found

    def _entries(self, gate: Gate) -> np.ndarray:
        if gate.node is None or self._read is None:
            return np.ones((1, self.shape[1] - (gate.value if gate.node is None else 0)), bool)
        try:
            if gate.test == "is_read":
                return self._read_by(gate.node)
            (value,) = interpret(ancestors([gate.node]), self._read, self._sizes, [gate.node])
        except RankError:
            raise
        except (RuntimeError, IndexError, PipeCompileError) as error:  # the ranks report it, with its place
            raise NotTokenwiseError(f"{described(gate.node)} fails on this batch") from error
        return _by_token(value != gate.value if gate.test == "differs" else value == gate.value, gate.node, self._sizes)

    def _read_by(self, reader: Node) -> np.ndarray:
        """Run the reader on each token's number, in place of its values."""
        assert self._read is not None
        value, *indices = operands(reader)
        extent, shape = extent_of(value), [concrete(size, self._sizes) for size in tensor_type(value).shape]
        assert extent is not None
        rows, length = self.shape[0], concrete(extent.length, self._sizes)

        def along(dim: int | None) -> Tensor:
            return torch.arange(1 if dim is None else shape[dim]).view(-1, *[1] * (len(shape) - 1 - (dim or 0)))

        numbers = along(extent.dim) + (0 if extent.row_dim == extent.dim else length * along(extent.row_dim))
        nodes = [*ancestors(indices), reader]
        (picked,) = interpret(nodes, self._read, self._sizes, [reader], given={value: numbers.expand(shape)})
        return (picked.flatten().bincount(minlength=rows * length) > 0).view(rows, length).numpy()


def _by_token(holds: Tensor, node: Node, sizes: Sizes) -> np.ndarray:
    """Whether it holds for any of each token's elements, as [rows or 1, its length]."""
    extent = extent_of(node)
    assert extent is not None
    leading = list(dict.fromkeys(dim for dim in (extent.row_dim, extent.dim) if dim is not None))
    rows = 1 if extent.row_dim is None else sizes[ROWS]
    holds = holds.movedim(leading, list(range(len(leading))))
    return holds.reshape(rows, concrete(extent.length, sizes), -1).any(2).numpy()
