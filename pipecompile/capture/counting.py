"""Trace `bincount` of a router's choices, whose result has a known size though that of other values does not."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pipecompile.capture.recorder import Recorder
from pipecompile.ir.graph import operands, tensor_type
from pipecompile.ir.operators import arguments, is_getitem, is_view, op_name

aten = torch.ops.aten
_GIVE_VALUES_AND_INDICES = ("topk", "sort", "max", "min")


def bincount(recorder: Recorder, values: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor | None:
    """As a sum into `minlength` bins. None unless the values are indices that cannot need more."""
    choices = _number_of_choices(recorder.node_of(values))
    if weights is not None or values.ndim != 1 or not isinstance(minlength, int) or not 0 < choices <= minlength:
        return None
    bins = recorder.run(aten.zeros.default, [minlength], dtype=torch.long, device=values.device)
    return recorder.run(aten.scatter_add.default, bins, 0, values, recorder.run(aten.ones_like.default, values))


def _number_of_choices(node: Node) -> int:
    """The size of the axis that a node's values are indices into, or 0 if that is not known."""
    while (is_view(node) or op_name(node) in ("_unsafe_view", "clone")) and tensor_type(node).dtype == torch.long:
        node = operands(operands(node)[0] if is_getitem(node) else node)[0]
    if is_getitem(node) and node.args[1] == 1 and op_name(operands(node)[0]) in _GIVE_VALUES_AND_INDICES:
        node = operands(node)[0]
    elif op_name(node) not in ("argmax", "argmin"):
        return 0
    shape, dim = tensor_type(operands(node)[0]).shape, arguments(node)["dim"]
    return int(shape[dim]) if shape and dim is not None and shape[dim].is_number else 0
