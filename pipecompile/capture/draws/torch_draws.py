"""Follow the random tensors that Python reads, as in `if torch.rand([]) < p`, so that the driver draws them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from pipecompile.capture import conditions
from pipecompile.capture.draws.writer import PrologueWriter
from pipecompile.capture.origins import model_site
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.retry_state import RetryState, Site
from pipecompile.compat import tracing
from pipecompile.ir.graph import (
    ancestors,
    body,
    info,
    result_types,
)
from pipecompile.ir.operators import has_effect, is_random, op_name
from pipecompile.ir.sizes import has_rows

READS = (Tensor.__bool__, Tensor.item, Tensor.is_nonzero, torch.is_nonzero, Tensor.equal, torch.equal)


class TorchDraws:
    def __init__(self, recorder: Recorder, retry: RetryState, writer: PrologueWriter) -> None:
        self._recorder, self._retry, self._writer = recorder, retry, writer
        self._moved: dict[Node, Site] = {}
        """The joint graph's random operators that the prologue runs instead, each with the code that reads it."""

    def read(self, func: Callable[..., Any], tensors: tuple[Any, ...]) -> Any:
        """Answer one of READS, if the value needs random numbers for the whole batch and no parameter."""
        site = model_site()
        if site is None or site in self._retry.unfollowed_draws or not all(map(tracing.is_wrapped, tensors)):
            return NotImplemented
        nodes = [self._recorder.node_of(tensor) for tensor in tensors]
        unknown = [node for node in ancestors(nodes) if conditions.unknown_source(node)]
        if not unknown or not all(map(_is_drawn_once, unknown)):
            return NotImplemented
        copies = tuple(map(self._writer.copy, nodes))
        if conditions.foregone(nodes[0]) is not None:  # the prologue still draws it, so later draws are eager's
            return NotImplemented
        self._moved |= dict.fromkeys(unknown, site)
        if func is Tensor.item:
            example = tracing.for_real(lambda: torch.zeros((), dtype=tensors[0].dtype, device="cpu").item())
            node = self._writer.graph.call_function(Tensor.item, copies)
            return self._writer.stand_in(node, None, example, op_name(nodes[0]) == "rand", site, None)
        return self._writer.decide(
            site, copies[0] if len(copies) == 1 else self._writer.graph.call_function(func, copies)
        )

    def check_moved(self) -> None:
        """The ranks would draw another number than the driver, so the graph must not need it."""
        if not self._moved:
            return
        nodes = body(self._recorder.graph)
        live = set(ancestors(filter(has_effect, nodes)))
        draws = Counter(info(node).draw for node in nodes if is_random(node))
        for node, site in self._moved.items():
            if node in live or draws[info(node).draw] > 1:  # the model may rewind the generator to draw it again
                self._writer.draw_another_way(site, None)


def _is_drawn_once(node: Node) -> bool:
    """Whether it is a random operator that draws the same for any number of rows."""
    return is_random(node) and not any(has_rows(size) for result in result_types(node) for size in result.shape)
