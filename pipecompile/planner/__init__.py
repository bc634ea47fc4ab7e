"""From a table of layer costs to a Plan. Numbers only: nothing here knows of graphs or tensors.

problem     the performance model: what a partition costs on the hardware
simulator   runs the tasks, and `memory` counts what they hold; `engine` compiles both
evaluation  steers the simulator and judges the result
schedules   the named schedules; `cuts` balances their stages
saving      gets an order within the limit, by `recomputing` and `offloading`
search      improves the `starts` by `moves`
planning    the entry point; `replay` and `storage` make plans from earlier ones
"""
