"""Capture: from the unmodified model and one batch to a joint graph, with the conditions under which it stays true.

`capture()` in `retry.py` is the entry. It takes a `Batch` (`batch.py`) and returns a `Trace` (`trace.py`).

    retry.py        trace; after a failure, note a way around it in `retry_state.py` and trace again
      tracer.py        one trace: run the model's forward and backward on `fake_tensors.py`
        dispatch.py    sees each operator, and hands it to one of these two:
          recorder.py  adds its node, with shapes from `shape_cache.py` and the model's line from `origins.py`
          values.py    answers `.item()` and `x[mask]` from the real batch, and keeps `conditions.py` on the answer
        boundary.py    keeps the model's handlers from catching what only tracing raises
        observer.py    sees which Python runs, and what it reads from outside
      checks.py        what is refused, before and after

These step in while the model runs:

    attention.py       calls attention anew with a better kernel (`attention_patterns.py`, `masks.py`)
    mask_regions.py    describes a mask without building it (`mask_tables.py`), for `masks.py` and `key_ranges.py`
    eager.py           records a module that cannot be traced as one node; `probing/` runs it to learn its shapes
    draws/             leaves Python's random numbers to the driver, and gates the layers that they drop
    substitutes.py     replaces the few PyTorch functions whose own kernels cannot be traced
    gpu_kernels.py     calls CUDA's fused kernels in a trace on the CPU that is planned for a GPU
    placeholders.py    finds which rows own which images (`masked_writes.py`; `vision_towers.py` for transformers)

Before each step, `Trace.mismatch` checks that the graph still holds: its guards on sizes, its conditions (cached by
`answers.py`), and the Python state that the model can reach (`python_state.py` for the user's code, and `lookups.py`
for all else). What a call does beside its results is in `side_effects.py`, and what it leaves in
Python's state in `leftovers.py`.
"""
