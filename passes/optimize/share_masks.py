"""Make an attention mask once for all of a stage's layers, and hold it for no micro-batch."""

from __future__ import annotations

from collections.abc import Container, Hashable

from torch.fx import Node
from torch.fx.node import map_arg

from pipecompile.ir.graph import Joint, Phase, amend, ancestors, body, ctx_op, info, tensor_type
from pipecompile.ir.operators import arguments, remove_dead_nodes
from pipecompile.passes.analysis.units import floating_nodes


def share_masks(joint: Joint) -> Joint:
    """Let the layers read one copy of a mask in the forward pass, and another in the backward pass.

    F: a = attention(x, where(mask, 0, -inf)); y = attention(a, where(mask, 0, -inf))    B: reads both masks
    becomes   F: m = where(mask, 0, -inf); a = attention(x, m); y = attention(a, m)      B: m2 = where(mask, 0, -inf)

    A mask grows with the square of the length, and is cheap to make from the inputs, which a rank holds anyway.
    """
    floating = floating_nodes(joint)
    copies = _Copies()
    for reader in body(joint.graph):
        if reader not in floating:
            for mask in masks_of(reader, floating):
                reader.replace_input_with(mask, copies.for_reader(mask, reader))
    remove_dead_nodes(joint.graph)
    return joint


def masks_of(node: Node, among: Container[Node]) -> list[Node]:
    """Those of fused kernels, and the square ones of attention that is spelled out."""
    masks = []
    for name, value in arguments(node).items():
        if isinstance(value, Node) and value in among:
            shape = tensor_type(value).shape
            is_square = len(shape) >= 2 and shape[-1] == shape[-2] != 1
            if name in ("attn_mask", "attn_bias") or (name in ("mask", "condition") and is_square):
                masks.append(value)
    return masks


class _Copies:
    """For each phase, one node for each distinct call."""

    def __init__(self) -> None:
        self._by_call: dict[Hashable, Node] = {}
        self._by_node: dict[tuple[Node, Phase], Node] = {}

    def for_reader(self, mask: Node, reader: Node) -> Node:
        phase = info(reader).phase

        def is_settled(node: Node) -> bool:
            return (node, phase) in self._by_node or bool(ctx_op(node)) or info(node).phase is Phase.PREPARE

        def copy_of(node: Node) -> Node:
            return self._by_node.get((node, phase), node)

        if is_settled(mask):
            return copy_of(mask)
        for node in ancestors([mask], skip=is_settled):
            call = phase, node.target, repr(map_arg((node.args, node.kwargs), lambda each: [copy_of(each).name]))
            if call not in self._by_call:
                with node.graph.inserting_before(reader):
                    self._by_call[call] = node.graph.node_copy(node, copy_of)
                amend(self._by_call[call], phase=phase)
            self._by_node[node, phase] = self._by_call[call]
        return copy_of(mask)
