"""From a table of layer costs to a Plan. Numbers only: nothing here knows of graphs or tensors.

problem     the performance model: what a partition costs on the hardware
simulator   runs the tasks; `evaluation` steers it and judges the result
schedules   the named schedules; `cuts` balances their stages
search      improves the `starts` by `moves`
planning    the entry points; `storage` saves and loads
"""
