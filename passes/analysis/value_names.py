"""Name the joint graph's values after the model's modules."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

from torch.fx import Node

from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import ctx_key, ctx_op, info, operands
from pipecompile.ir.operators import is_getitem, op_name

_RESERVED = re.compile(
    r"ctx|aten|torch|math|max|min|abs|round|float|int|complex|self"
    r"|b|s\d*|batch|(all_)?n\d*|entries\d*|rows|span\d*|cached|longest"  # the size symbols
)


def value_names(nodes: Sequence[Node]) -> dict[Node, str]:
    """A distinct identifier for each node. A value has it in every graph, and is sent and saved under it.

    layers_3_out            leaves the module model.layers.3
    layers_3_mlp_mul        is made by `mul` in model.layers.3.mlp, and stays there
    d_layers_3_in           leaves the backward pass of model.layers.3, as a gradient of its input
    d_layers_3_mlp_mul      is made by `mul` in the backward pass of model.layers.3.mlp
    """
    wrapper = _wrapper({info(node).origin.module for node in nodes})
    names: dict[Node, str] = {}
    counts: Counter[str] = Counter()
    taken: set[str] = set()
    for node in nodes:
        base = name = identifier(_description(node, wrapper))
        while name in taken or is_reserved(name):
            counts[base] += 1
            name = f"{base}_{counts[base] + 1}"
        names[node] = name
        taken.add(name)
    return names


@lru_cache(maxsize=4096)
def identifier(text: str) -> str:
    name = re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"v_{name}"


def is_reserved(name: str) -> bool:
    """Whether generated code needs the name for something else."""
    return keyword.iskeyword(name) or _RESERVED.fullmatch(name) is not None


def operator_word(node: Node) -> str:
    """ "layer_norm" for aten.native_layer_norm_backward, and for a node that takes its result apart."""
    name = op_name(operands(node)[0] if is_getitem(node) else node).rpartition(":")[2]
    if "scaled_dot_product" in name:
        return "attention"
    return name.removeprefix("ctx.").strip("_").removeprefix("native_").partition("_backward")[0]


def _description(node: Node, wrapper: str) -> str:
    if ctx_op(node) in SOURCES:
        return ctx_key(node).removeprefix(wrapper) + "_grad" * (ctx_op(node) is Op.GRAD)
    is_backward, left = info(node).phase.is_backward, _module_left(node)
    module = (left or info(node).origin.module).removeprefix(wrapper)
    word = operator_word(node) if left is None else "in" if is_backward else "out"
    return f"{'d_' * is_backward}{'layer_' * module[:1].isdigit()}{module}_{word}"


def _module_left(node: Node) -> str | None:
    """The outermost module in which a value is made, and outside which the same pass reads it."""
    is_backward = info(node).phase.is_backward
    readers = [info(user).origin.modules for user in node.users if info(user).phase.is_backward == is_backward]
    return next((name for name in info(node).origin.modules if any(name not in each for each in readers)), None)


def _wrapper(modules: Iterable[str]) -> str:
    """The prefix, such as "model.", that all nested modules have. A list's name stays with its indices."""
    nested = (name.split(".") for name in modules if "." in name)
    parents = [list(takewhile(lambda part: not part.isdigit(), parts))[:-1] for parts in nested]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*parents, strict=False))
    return "".join(f"{parts[0]}." for parts in shared)
