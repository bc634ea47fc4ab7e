"""Where tensors come from when the model does not hold their values: `weights=`, or the model's initializers.

This is deferred initialization: no value is made here. Each tensor gets a `DeferredTensor`, a short list of calls that
its rank runs later.

    deferring.py      the entry: which of the two sources each tensor has
    files.py          finds the safetensors files, and reads their headers
    matching.py       matches the files' keys with the model's tensors
    initializers.py   runs `reset_parameters()` and its like
    recording.py          records, on fake tensors, the calls that those two make
"""
