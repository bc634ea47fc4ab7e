"""Ask a pipeline how it runs the modules that cannot be traced."""

from pipecompile.ir.graph import body, is_eager


def gets_whole_batch(pipe):
    """Whether an eager module runs in the coupled part, or the batch is not split."""
    coupled = pipe._inspected().staged.trace.joint.coupled
    return pipe.plan.microbatches == 1 or (coupled is not None and any(map(is_eager, body(coupled.graph))))
