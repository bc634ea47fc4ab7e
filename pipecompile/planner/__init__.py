"""Turn a table of layer costs into a Plan. The planner sees only numbers, never graphs or tensors.

`planning.best_plan` is the entry point. It runs a `search`, which begins from the `starts` (the named `schedules`, on
balanced `cuts`) and improves them by `moves`, within the user's `constraints`. With a barrier, `both_passes` balances
the forward and the backward pass separately. `recipes` are named schedules on cuts that `leveling` has adapted to
each rank's estimated `loads` and memory. `planning.rough_plan` tries little else, and so is quick.

A `candidate` is a partition with an order of tasks. To judge one, `evaluation` has `problem` turn it into arrays, runs
the `simulator` on those, and counts its `memory`. If the order holds too much, `fitting` gets it within the limit by
`selective_checkpointing` and `offloading`. For a long search `engine` compiles these inner loops, and `precompile` has
that done while the model is traced. If nothing fits, `limits` says why. Last, `overlapping` reorders the W tasks for
the replicas' reduction.

`replay` makes a plan from decisions that are already taken, `refitting` gives a plan a barrier or takes it away, and
`storage` reads and writes plan files. Before a step, `sequencing` gives its unequal micro-batches their places.
"""
