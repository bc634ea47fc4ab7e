"""The weights that a graph reads, as a user counts them: a quantized one by what it unpacks to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch.fx import Node

from pipecompile.codegen.text import dtype_name
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ctx_key, ctx_op, tensor_type
from pipecompile.ir.operators import arguments, op_name


class WeightRead(NamedTuple):
    key: str
    elements: int
    dtype: str
    """Or the kind of quantization, such as "nf4"."""


def weights_read(nodes: Iterable[Node]) -> list[WeightRead]:
    return [_described(node) for node in nodes if ctx_op(node) is Op.WEIGHT]


def _described(weight: Node) -> WeightRead:
    for reader in weight.users:
        if op_name(reader) == "pipecompile::dequantize_4bit":
            return WeightRead(ctx_key(weight), int(tensor_type(reader).numel), arguments(reader)["kind"])
    return WeightRead(ctx_key(weight), int(tensor_type(weight).numel), dtype_name(tensor_type(weight).dtype))
