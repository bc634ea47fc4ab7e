"""Train each model of tests/support/zoo.py on four worker processes, and compare it with eager over two batches.

    python -m benchmarks.zoo [NAME ...]

The batches differ in size and length, and are unevenly padded. For batch norm, eager loops over the same
micro-batches. The exit status is 1 if a loss or a gradient is off by more than 1e-4.
"""

import sys
import warnings

import pipecompile
from tests.support.eager import assert_loop_matches, assert_step_matches, compile_with_reference
from tests.support.zoo import ZOO

for name in sys.argv[1:] or ZOO:
    model, inputs = ZOO[name](batch=8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pipecompile.PipeCompileWarning)
        pipe, reference = compile_with_reference(model, 4, microbatches=4, example_inputs=inputs, device="cpu")
        has_batch_norm = any("its own statistics" in str(each.message) for each in caught)
        with pipe:
            for batch in (inputs, ZOO[name](batch=13, seq=12)[1]):
                (assert_loop_matches if has_batch_norm else assert_step_matches)(pipe, reference, **batch)
    eager = len(pipe.report_data()["eager_modules"])
    print(f"{name:12} {'an eager loop' if has_batch_norm else 'exact'}{f', {eager} modules run eagerly' * bool(eager)}")
