"""The operations by which a graph touches the outside. Each is a call of a method of `ctx`, the graph's placeholder."""

import enum


class Op(enum.Enum):
    """The values name the methods of `runtime.context.Context`. The first argument is the key: a name or an index."""

    # The joint graph's sources.
    INPUT = "input"
    WEIGHT = "weight"
    """With `dtype=`, a copy in that dtype, which the rank keeps until the weight changes."""
    BUFFER = "buffer"
    CONSTANT = "constant"
    GRAD = "grad"
    """A weight's gradient so far, for an operator that adds into it in place."""
    CACHE = "cache"
    """Zeros of a shape and a dtype that last for the step, where attention keeps what other slices need."""

    # The joint graph's sinks, which take a value after the key.
    OUTPUT = "output"
    UPDATE = "update"
    """A buffer's value after the step."""
    ACCUMULATE = "accumulate"
    """Add to a weight's gradient."""

    # From the micro-batches' forward passes to the coupled graph, and from that to their backward passes.
    GATHER = "gather"
    GATHERED = "gathered"
    SCATTER = "scatter"
    SCATTERED = "scattered"

    # Between stages.
    SEND = "send"
    RECV = "recv"

    # From one phase of a micro-batch to a later one.
    SAVE = "save"
    CHECKPOINT = "checkpoint"
    """A `SAVE` for recomputation to load."""
    LOAD = "load"

    # From `prepare` to every micro-batch.
    PUBLISH = "publish"
    PREPARED = "prepared"

    # Between these two, the saved values that the first one names may wait in host memory.
    OFFLOAD = "offload"
    RELOAD = "reload"

    SEED = "seed"
    """Comes before each random operator of a stage."""

    MARK_READY = "mark_ready"
    """The task adds nothing more to these weights' gradients, which go by a prefix and the rest of their names."""

    # A module that cannot be traced, and its derivative. Passes treat these two as operators.
    EAGER = "eager"
    EAGER_BACKWARD = "eager_backward"


SOURCES = frozenset({Op.INPUT, Op.WEIGHT, Op.BUFFER, Op.CONSTANT, Op.GRAD, Op.CACHE, Op.GATHERED, Op.SCATTERED})
HOLDING = (Op.WEIGHT, Op.GRAD, Op.ACCUMULATE, Op.BUFFER, Op.UPDATE)
"""A stage that calls one of these needs a copy of the tensor on its rank."""
JOINT_OPS = SOURCES | {Op.OUTPUT, Op.UPDATE, Op.ACCUMULATE, Op.GATHER, Op.SCATTER}
"""All that a graph may call before it is cut into stages."""
