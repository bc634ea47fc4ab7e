"""Trace again where the model may loop over chunks of its rows, so that `roll_loops` can make one pass of that."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

from pipecompile.capture.conditions import Condition
from pipecompile.capture.loops.interception import has_loop
from pipecompile.capture.trace import Trace
from pipecompile.errors import CaptureError
from pipecompile.ir.chunks import Line, LoopError, LoopMode
from pipecompile.ir.graph import Joint, body, tensor_type
from pipecompile.ir.operators import arguments, op_name
from pipecompile.ir.sizes import has_rows

MOST_TRACES = 4


def may_loop_over_rows(trace: Trace) -> bool:
    """A function with a loop has read a size with rows; or the batch has given Python a count, and rows are mixed."""
    joint = trace.joint
    reads_count = any(isinstance(each, Condition) and type(each.value) is int for each in trace.conditions)
    mixes_rows = bool(joint.unsplittable or joint.cross_sample or joint.has_coupled_loss)
    return any(map(has_loop, trace.row_readers)) or (reads_count and mixes_rows)


def cuts_rows(joint: Joint) -> bool:
    """Whether an operator takes pieces of an axis with rows. `tensor_split` does so without reading a size."""
    nodes = [*body(joint.graph), *(body(joint.coupled.graph) if joint.coupled else ())]
    cuts = (arguments(node) for node in nodes if op_name(node) in ("slice", "split", "split_with_sizes"))
    return any(has_rows(tensor_type(cut["self"]).shape[cut["dim"]]) for cut in cuts)


def with_loops_rolled(
    capture: Callable[[Mapping[Line, LoopMode]], Trace], rewritten: Callable[[Trace], Trace]
) -> Trace | None:
    """Each loop is traced in the most general way that can be proved right. None if that rolls no loop."""
    modes: dict[Line, LoopMode] = {}
    for _ in range(MOST_TRACES):
        try:
            trace = capture(modes)
            is_whole = all(size.free_symbols <= trace.joint.sizes.keys() for size in trace.output_sizes.values())
            return rewritten(trace) if trace.joint.chunkings and is_whole else None
        except LoopError as error:
            logging.getLogger("pipecompile").debug("the loop at %s is not rolled: %s", sorted(error.lines), error)
            for line in error.lines:
                modes[line] = LoopMode.PLAIN if line in modes else error.mode
        except CaptureError:
            return None
    return None
