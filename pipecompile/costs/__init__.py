"""What a traced model costs in time and memory.

`formulas` gives each operator's FLOPs and memory traffic, from the tables in `arithmetic` and `memory_bound`. `work`
has them as numbers, `fused` takes away what Inductor saves, and `estimates` turns the rest into seconds on some
hardware. `equal_calls` finds the nodes that need only one estimate.

Without given hardware, `timing` measures the operators on this machine, which `devices` describes. It runs a
`benchmark` of each distinct call under a rank's `conditions`, on synthetic `operands` that `operand_rules` knows to be
valid, and keeps the times in a `cache`. A call that is too large is timed after `shrinking`, and one that cannot be
timed gets its formula with `corrections`. `links` holds what the ranks have measured of theirs, and `host` finds the
room that the machine has.

`layer_costs` sums all that, and the user's `overrides`, into the planner's table. Once there is a plan, `footprint`
counts the memory of its programs tensor by tensor.
"""
