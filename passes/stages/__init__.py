"""Cut the graph into stages as a plan says, with their transfers, recomputation and offload."""
