"""Name each block for what it computes."""

from __future__ import annotations

import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from torch.fx import Node

from pipecompile.codegen.layers import Run
from pipecompile.codegen.variables import path_tail, unused
from pipecompile.ir.graph import Origin, Phase, info
from pipecompile.ir.operators import is_view
from pipecompile.passes.analysis.value_names import identifier

_CLASS = re.compile(r"class (\w+)")
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def block_names(blocks: Sequence[tuple[Phase, Sequence[Run]]], forward: Iterable[Node]) -> list[str]:
    """A distinct name for each block, which is given as its phase and the run of each call.

    llama_decoder_layer_forward     a layer that repeats, by its class
    layers_3_forward                a layer that is like no other
    norm_to_mlp_forward             a part of a layer, which a cut or a random operator divides
    norm_to_lm_head_forward         what lies between layers
    """
    origins: dict[str, dict[Origin, None]] = defaultdict(dict)
    for node in forward:
        origins[info(node).origin.module][info(node).origin] = None
    blocks_per_layer = Counter((phase, layer) for phase, runs in blocks for layer in {run.module for run in runs})

    names: list[str] = []
    for phase, runs in blocks:
        layer = runs[0].module
        is_whole = any(blocks_per_layer[phase, run.module] == 1 for run in runs)
        if not layer:
            stem = _span(runs[0]) or "model"
        elif len(runs) == 1:
            stem = path_tail(layer, 1) if is_whole else f"{path_tail(layer, 1)}_{_span(runs[0])}"
        else:
            stem = ("" if is_whole else _span(runs[0])) or _layer_class(layer, origins[layer])
        names.append(unused(f"{identifier(stem)}_{phase.value}", names))
    return names


def _layer_class(layer: str, origins: Iterable[Origin]) -> str:
    """The class whose lines a layer's own operators come from. Without such lines, the list that holds the layer."""
    for origin in origins:
        above = reversed(linecache.getlines(origin.file)[: origin.line])
        header = next((line for line in above if line[0].isalpha()), "")
        if match := _CLASS.match(header):
            return _WORD_START.sub("_", match[1]).lower()
    return path_tail(layer, 1).rstrip("0123456789._") or "layer"


def _span(run: Run) -> str:
    """Its first module and its last. Within a layer, those are the layer's children."""
    modules: list[str] = []
    for node in run.nodes:
        stack = info(node).origin.modules
        if is_view(node):
            continue
        if not run.module:
            modules += stack[-1:]
        elif run.module in stack:
            modules += stack[stack.index(run.module) + 1 :][:1]
    if not modules:
        return ""
    first, last = path_tail(modules[0], 1), path_tail(modules[-1], 1)
    return first if first == last else f"{first}_to_{last}"
