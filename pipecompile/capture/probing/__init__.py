"""Probing: run a module that cannot be traced on a few real rows, to learn what the graph around it must know.

`prober.py` computes real operands for the call, which make a `Sample` (`sample.py`). `probe.py` then asks three things:

    effects.py    what it returns, writes and draws, and whether it can run eagerly at all
    shapes.py     how its results' shapes follow from its operands'
    rows.py       whether it keeps the rows of the batch apart

`gpu.py` keeps these runs from harming a CUDA context.
"""
