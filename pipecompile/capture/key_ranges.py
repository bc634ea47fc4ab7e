"""Find the range of keys that each query of an attention mask sees, for the batch at hand."""

from __future__ import annotations

import numpy as np
from torch.fx import Node

from pipecompile.capture.answers import Reader
from pipecompile.capture.mask_regions import mask_regions
from pipecompile.capture.mask_tables import MaskShape, Region, flags_before, gather
from pipecompile.capture.masks import Effect, Mask, hiding_limit
from pipecompile.ir.graph import body, tensor_type
from pipecompile.ir.operators import op_name
from pipecompile.ir.sizes import Sizes
from pipecompile.ir.tokens import MaskRanges

CUDNN_FALSE = -65504.0
"""What PyTorch may add for False, in place of -inf, when it gives a boolean mask to cuDNN's kernel."""


def key_ranges(mask: Node, rows: int, length: int, read: Reader, sizes: Sizes) -> MaskRanges | None:
    """The ranges of a mask that is added to the scores of self-attention, or None if ranges do not describe it.

    The mask is in a graph of its own, and `sizes` are the whole batch's.
    """
    effects = Mask(mask, "adds", _hiding_limit(mask)).effects
    regions = mask_regions(mask, MaskShape(rows, length, length), effects, read, sizes, {})
    if regions is None or regions.has(Effect.OTHER):
        return None
    shape = (rows, length)
    start, stop = np.full(shape, length), np.zeros(shape, np.int64)
    counts, visible = np.zeros(shape, np.int64), np.zeros(shape, bool)
    for region in regions.of(Effect.SHOWS):
        first, after, count = _ends(region)
        start = np.minimum(start, np.where(count > 0, first, length))
        stop = np.maximum(stop, np.where(count > 0, after, 0))
        counts += count
        visible |= region.flags & _covered(region.start, region.stop, length)
    start = np.minimum(start, stop)
    if not np.array_equal(Region(start, stop, visible).counts(), counts):
        return None
    undefined, is_blind = np.zeros(shape, bool), counts == 0
    if is_blind.any():
        for region in regions.of(Effect.HIDES):
            undefined |= is_blind & (region.counts() > 0)
    return MaskRanges(start, stop, visible, undefined)


def _hiding_limit(mask: Node) -> float:
    if any(op_name(node) == "scalar_tensor" and node.args[0] == CUDNN_FALSE for node in body(mask.graph)):
        return CUDNN_FALSE
    return hiding_limit(tensor_type(mask).dtype)


def _ends(region: Region) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each query's first key, the one after its last, and its number of keys. The ends mean nothing if that is 0."""
    start, stop, flags = region
    if flags.all():
        return start, stop, stop - start
    before, length = flags_before(flags), flags.shape[1]
    lower, upper = gather(before, start), gather(before, stop)
    flagged = np.argsort(~flags, 1, kind="stable")
    first, last = gather(flagged, np.minimum(lower, length - 1)), gather(flagged, np.maximum(upper - 1, 0))
    return first, last + 1, upper - lower


def _covered(start: np.ndarray, stop: np.ndarray, length: int) -> np.ndarray:
    """[rows, length]: whether any of a row's ranges holds the key."""
    start, stop = np.broadcast_arrays(start, stop)
    offsets, size = np.arange(len(start))[:, None] * (length + 1), len(start) * (length + 1)
    opened, closed = (np.bincount((ends + offsets).ravel(), minlength=size) for ends in (start, stop))
    return np.cumsum(opened - closed).reshape(-1, length + 1)[:, :length] > 0
